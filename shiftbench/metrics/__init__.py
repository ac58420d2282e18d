"""Scores, as pure functions of traces."""
