"""The agent contract, its registry, a toolkit for norm layers, and conformance checks."""
