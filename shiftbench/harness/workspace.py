"""The `cache` folder inside a folder of results, which several runs may use at once."""

import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from shiftbench.errors import InputError
from shiftbench.files import make_folder, remove_scratch_files
from shiftbench.store import Cell, find_conflict, store_trace, stored_traces
from shiftbench.traces import Conditions, Trace


class Workspace:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.cache = out.absolute() / "cache"
        self.source = self.cache / "source"
        """The source model's answers, as a folder of traces."""
        self.snapshots = self.cache / "unfinished"

    def lock(self) -> FileLock:
        """Held to begin a run, and to write the report."""
        return FileLock(make_folder(self.cache) / "lock")

    def source_traces(self) -> list[Trace]:
        try:
            return stored_traces(self.source)
        except InputError:  # damaged, and only a cache
            shutil.rmtree(self.source, ignore_errors=True)
            return []

    def check(self, traces: Sequence[Trace], conditions: Mapping[Cell, Conditions]) -> None:
        if conflict := find_conflict(traces, conditions):
            raise InputError(
                f"{self.out} holds results that are not comparable with this run: {conflict}. "
                "Choose another folder with --out, or delete that one."
            )

    @contextmanager
    def running(self, claims: Sequence[Trace]) -> Iterator[Path]:
        """A scratch folder for one run. What killed runs left behind is removed first.

        `claims` holds a trace for each stream and seed. With them, a run that has stored nothing
        yet still keeps out one that is not comparable.
        """
        scratch = self.cache / f"run-{uuid.uuid4().hex}"
        alive = FileLock(scratch / "alive")
        try:
            with self.lock():
                others = [run for run in self.cache.glob("run-*") if _survives_sweep(run)]
                if not others:
                    for folder in (self.out, self.out / "plots", self.snapshots):
                        remove_scratch_files(folder)
                    for folder in [*self.out.glob("traces/*"), *self.source.glob("traces/*")]:
                        remove_scratch_files(folder)
                present = [trace for run in [self.out, *others] for trace in stored_traces(run)]
                self.check(present, {claim.cell: claim.record.conditions for claim in claims})
                make_folder(scratch)
                alive.acquire()
                for claim in claims:
                    store_trace(scratch, claim)
            yield scratch
        finally:
            with self.lock():
                alive.release()
                shutil.rmtree(scratch, ignore_errors=True)


def _survives_sweep(run: Path) -> bool:
    """The system releases a killed process's locks."""
    try:
        with FileLock(run / "alive", blocking=False):
            pass
    except (Timeout, PermissionError):
        return True
    shutil.rmtree(run, ignore_errors=True)
    return False
