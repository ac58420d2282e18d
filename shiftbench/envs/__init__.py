"""Gymnasium environments over plans."""

from shiftbench.envs.stream_env import StreamEnv

__all__ = ["StreamEnv"]
