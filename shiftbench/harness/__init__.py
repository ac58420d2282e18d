"""Jobs, the processes that run them, and training."""
