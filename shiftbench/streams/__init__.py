"""Schedules, label processes and label sets, and the plans that they make."""

from shiftbench.streams.plan import Plan
from shiftbench.streams.planner import make_plan, stream_domains
from shiftbench.streams.stream import Stream

__all__ = ["Plan", "Stream", "make_plan", "stream_domains"]
