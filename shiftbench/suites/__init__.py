"""Suites as data, and the plans and source models that they stand for."""

from shiftbench.suites.benchmark import Benchmark, load_benchmark
from shiftbench.suites.suite import Suite

__all__ = ["Benchmark", "Suite", "load_benchmark"]
