"""The shipped suites, with their checkpoints and results."""
