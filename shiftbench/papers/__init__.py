"""Regenerating the tables and figures of the LSTM-Affine and ESBN papers."""
