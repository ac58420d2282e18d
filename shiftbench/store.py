"""Folders of traces, and the rule for which of them may share a table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from shiftbench.errors import InputError
from shiftbench.files import file_stem, shipped_boards
from shiftbench.packs import SUFFIX, read_pack, write_pack
from shiftbench.traces import MODEL_INPUT_PREFIX, AgentFacts, Conditions, Trace, read_trace

Cell = tuple[str, int]
"""A stream's name and a seed."""


def store_trace(folder: Path, trace: Trace) -> None:
    trace.save(_own_file(folder, trace))


def pack_traces(folder: Path, traces: Iterable[Trace]) -> None:
    """Store these as all the runs of their streams and seeds, in place of their single files."""
    cells = defaultdict(list)
    for trace in traces:
        cells[trace.cell].append(trace)
    for (stream, seed), runs in cells.items():
        write_pack(folder / "traces" / f"{file_stem(stream)}.{seed}{SUFFIX}", runs)
        for trace in runs:
            _own_file(folder, trace).unlink(missing_ok=True)
        with suppress(OSError):  # it holds more, or was never there
            _own_file(folder, runs[0]).parent.rmdir()


def stored_traces(folder: Path, cell: Cell | None = None) -> list[Trace]:
    """All of a folder's runs, or those of one stream and seed, whether packed or not."""
    packs, singles = _files(folder, cell)
    return latest_runs(
        [*(trace for path in packs for trace in read_pack(path)), *map(read_trace, singles)]
    )


def holds_traces(folder: Path) -> bool:
    return any(_files(folder, None))


def holds_packs(folder: Path) -> bool:
    return bool(_files(folder, None)[0])


def latest_runs(traces: Iterable[Trace]) -> list[Trace]:
    """Of two runs of the same job, the later is kept."""
    kept: dict[tuple[Cell, str], Trace] = {}
    for trace in traces:
        job = trace.cell, trace.label
        if kept.get(job, trace).record.created <= trace.record.created:
            kept[job] = trace
    return list(kept.values())


def select_current(traces: Iterable[Trace]) -> set[Trace]:
    """Return the runs of each agent's latest version, in each precision.

    A run is superseded by a later one with other code or settings, or that found other contents
    in the same input. A later version of a source model supersedes the runs of every agent.
    """
    latest: dict[tuple[str, str], AgentFacts] = {}
    values: dict[tuple[tuple[str, str] | None, str], str] = {}
    current = set()
    for trace in sorted(traces, key=lambda trace: trace.record.created)[::-1]:
        record, row = trace.record, (trace.label, trace.record.numerics.precision)
        inputs = dict(record.inputs)
        if record.agent.state and record.checkpoint:
            inputs[f"checkpoint:{record.conditions.model_name}"] = record.checkpoint
        scoped = {
            (None if name.startswith(MODEL_INPUT_PREFIX) else row, name): value
            for name, value in inputs.items()
        }
        is_latest = latest.setdefault(row, record.agent) == record.agent
        if is_latest and all(values.get(key, value) == value for key, value in scoped.items()):
            values |= scoped
            current.add(trace)
    return current


def _own_file(folder: Path, trace: Trace) -> Path:
    stream, seed = trace.cell
    return folder / "traces" / file_stem(stream) / f"{file_stem(trace.label)}.{seed}.npz"


def _files(folder: Path, cell: Cell | None) -> list[list[Path]]:
    """The packs, and the files of single runs."""
    stream, seed = (file_stem(cell[0]), cell[1]) if cell else ("*", "*")
    return [
        sorted(path for path in (folder / "traces").glob(pattern) if path.name[0] != ".")
        for pattern in (f"{stream}.{seed}{SUFFIX}", f"{stream}/*.{seed}.npz")
    ]


def conditions_of(traces: Iterable[Trace]) -> dict[Cell, Conditions]:
    return {trace.cell: trace.record.conditions for trace in traces}


def find_conflict(traces: Iterable[Trace], expected: Mapping[Cell, Conditions]) -> str | None:
    """Why these traces cannot stand beside runs made under the `expected` conditions."""
    first = next(iter(expected.values()))
    models = {conditions.model_name: conditions.source_model for conditions in expected.values()}
    for trace in traces:
        found = trace.record.conditions
        if (found.suite, found.suite_version) != (first.suite, first.suite_version):
            return (
                f"the suite differs ({found.suite} version {found.suite_version}, "
                f"against {first.suite} version {first.suite_version})"
            )
        if found.split != first.split:
            return "tuning streams and scored streams never share a table"
        if found.oracle != first.oracle:
            return "streams that reset agents at shifts are oracles, and have a table of their own"
        if models.get(found.model_name, found.source_model) != found.source_model:
            return f"the source model {found.model_name!r} differs"
        if name := found.difference(expected.get(trace.cell, found)):
            return f"the {name.replace('_', ' ')} of stream {trace.cell[0]!r} differs"
    return None


def merged_traces(folders: Iterable[Path]) -> list[Trace]:
    """The traces of comparable folders. Of two runs of the same job, the later is kept."""
    return latest_runs(comparable_traces(folders))


def comparable_traces(folders: Iterable[Path]) -> list[Trace]:
    """Every run of these folders, oldest first, if they may share a table."""
    traces: list[Trace] = []
    for folder in folders:
        if not (found := stored_traces(folder)):
            raise InputError(f"{folder} holds no results: there is nothing in its traces folder.")
        traces += found
    if not traces:
        raise InputError("Name at least one folder of results.")
    if conflict := find_conflict(traces, conditions_of(traces)):
        raise InputError(f"These results are not comparable: {conflict}.")
    return sorted(traces, key=lambda trace: trace.record.created)


def shipped_traces(expected: Mapping[Cell, Conditions]) -> tuple[list[Trace], list[str]]:
    """The shipped runs that match these conditions, and why any others were left out."""
    traces, conflicts = [], []
    for (stream, seed), conditions in expected.items():
        if board := shipped_boards().get(conditions.suite):
            found = stored_traces(board, (stream, seed))
            if conflict := find_conflict(found, {(stream, seed): conditions}):
                conflicts.append(conflict)
            else:
                traces += found
    return traces, list(dict.fromkeys(conflicts))
