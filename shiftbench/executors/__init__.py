"""Where jobs run: in local processes, on a Ray cluster or under Slurm."""

import re

from shiftbench.errors import InputError, unknown_name
from shiftbench.executors.executor import Cluster, Executor
from shiftbench.executors.local import Local, default_workers
from shiftbench.executors.ray import Ray
from shiftbench.executors.slurm import Slurm

__all__ = ["Cluster", "Executor", "Local", "default_workers", "parse_executor"]

EXECUTORS: dict[str, type[Executor]] = {"local": Local, "ray": Ray, "slurm": Slurm}


def parse_executor(text: str) -> Executor:
    """From a name, or `name:key=value,...`. A value may hold commas, as in `partition=a,b`."""
    name, _, assignments = text.partition(":")
    if name not in EXECUTORS:
        raise unknown_name("executor", name, EXECUTORS)
    values: dict[str, str] = {}
    for assignment in filter(None, re.split(r",\s*(?=\w+=)", assignments)):
        key, equals, value = map(str.strip, assignment.partition("="))
        if not equals or key in values:
            raise InputError(f"Write each option once, as in slurm:gpus=1, not {assignment!r}.")
        values[key] = value
    executor = EXECUTORS[name].parse(values, f"Executor {name!r}")
    executor.check()
    return executor
