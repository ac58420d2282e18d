"""Keeping a user's code from affecting any run or checkpoint but its own."""

import gc
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch

from shiftbench.agents.spec import AgentSpec
from shiftbench.executors.child_process import call_in_child, call_in_helper
from shiftbench.import_graph import USER_FOLDERS
from shiftbench.patches import find_patching_files
from shiftbench.progress import show_progress_in_worker


@dataclass(frozen=True)
class ImportContext:
    """What a worker on any machine needs, to import what this process would."""

    directory: Path
    search_path: tuple[str, ...]
    user_directories: frozenset[Path]

    @classmethod
    def capture(cls) -> Self:
        return cls(Path.cwd(), tuple(sys.path), frozenset(USER_FOLDERS))

    def apply(self) -> None:
        gc.freeze()  # collections need not go through PyTorch's objects again and again
        if self.directory.is_dir():
            os.chdir(self.directory)
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        USER_FOLDERS.update(self.user_directories)


def is_process_clean(specs: Iterable[AgentSpec]) -> bool:
    """Whether shipped code may compute in this process, which has imported `specs`."""
    return all(spec.is_shipped for spec in specs) and not find_patching_files()


def call_in_clean_process[R](function: Callable[[], R]) -> R:
    """Call `function` in a new process, with this one's thread count and with progress bars."""
    task = partial(_call_as_caller, function, ImportContext.capture(), torch.get_num_threads())
    return call_in_helper(partial(call_in_child, task))


def _call_as_caller[R](function: Callable[[], R], context: ImportContext, thread_count: int) -> R:
    context.apply()
    torch.set_num_threads(thread_count)
    show_progress_in_worker()
    return function()
