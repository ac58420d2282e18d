"""Writing a first suite for a user's own images, or a first agent."""

from shiftbench.scaffold.agent_file import init_agent
from shiftbench.scaffold.suite_file import init_suite

__all__ = ["init_agent", "init_suite"]
