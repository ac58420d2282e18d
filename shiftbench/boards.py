"""Publishing results: a shipped board, or an outside entry that others can verify."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from shiftbench.agents.registry import FROZEN_SUFFIX, agent_names
from shiftbench.agents.spec import AgentName, AgentSpec, name_in, parse_agents
from shiftbench.errors import InputError
from shiftbench.files import StrPath, data_root, file_stem, make_folder, replacing, shipped_boards
from shiftbench.fingerprint import fingerprint
from shiftbench.import_graph import import_graph
from shiftbench.progress import notify
from shiftbench.report.board import write_board
from shiftbench.report.results import Results
from shiftbench.store import comparable_traces, holds_traces, pack_traces, stored_traces
from shiftbench.suites.suite import read_suite
from shiftbench.traces import Trace


def publish(
    *folders: StrPath,
    out: StrPath,
    agents: Sequence[AgentName] | AgentName = (),
    data: StrPath | None = None,
) -> Results:
    """Pack the runs of `folders` into `out`, beside those there, and write its tables and plots.

    Args:
        agents: Those whose file and own checkpoint are copied too, which an outside entry needs.
        data: The data folder, where own checkpoints are cached.
    """
    sources, board = [Path(folder).expanduser() for folder in folders], Path(out).expanduser()
    if not sources:
        raise InputError("Name at least one folder of results.")
    traces = _newest(comparable_traces([board, *sources] if holds_traces(board) else sources))
    _check_suite(traces[0], board)
    named = [agents] if isinstance(agents, str | Path | type) else agents
    specs = [spec for agent in named for spec in parse_agents(agent)]
    carried = {name_in(trace.label) for trace in stored_traces(board)}
    for name in {name_in(trace.label) for trace in traces} - carried - set(agent_names()):
        raise InputError(f"Nobody could rerun {name} without its file. Name that with --agent.")

    stores = [board, *sources, data_root(data), Path(), *Path().glob("trained/*")]
    copies: dict[Path, Path] = {}
    for spec in specs:
        runs = [t for t in traces if name_in(t.label) in (spec.name, spec.name + FROZEN_SUFFIX)]
        if runs:
            copies |= _code_copies(spec, runs, board) | _checkpoint_copies(runs, stores, board)
    for target, source in copies.items():
        with replacing(target) as scratch:
            shutil.copyfile(source, scratch)
    pack_traces(make_folder(board), traces)
    # Read back, because the tables must follow from what is stored.
    results = Results(stored_traces(board), board)
    write_board(results, board)
    return results


def _newest(oldest_first: Sequence[Trace]) -> list[Trace]:
    """A later run of a job replaces an earlier one, unless it is a failure of the same agent."""
    kept: dict[tuple[object, str], Trace] = {}
    replaced = 0
    for trace in oldest_first:
        old = kept.get((trace.cell, trace.label), trace).record
        if (old.status, trace.record.status, old.agent) != ("ok", "failed", trace.record.agent):
            replaced += old.created != trace.record.created
            kept[trace.cell, trace.label] = trace
    if replaced:
        notify(f"Later runs of the same agent, stream and seed replace {replaced} earlier.")
    return list(kept.values())


def _check_suite(trace: Trace, board: Path) -> None:
    made = trace.record.conditions
    if made.split != "scored":
        raise InputError("These runs are on tuning streams. Only scored streams are published.")
    if (file := board / "suite.toml").is_file():
        suite = read_suite(file)
        if (suite.name, suite.version) != (made.suite, made.suite_version):
            raise InputError(
                f"{board} is the board of {suite.name} version {suite.version}, and these runs "
                f"are of {made.suite} version {made.suite_version}."
            )


def _code_copies(spec: AgentSpec, runs: Sequence[Trace], board: Path) -> dict[Path, Path]:
    if spec.file is None:
        return {}
    for trace in runs:
        if name_in(trace.label) == spec.name and trace.record.agent.code != spec.code:
            raise InputError(
                f"{spec.file.path}, or a file that it imports, has changed since {trace.label} ran "
                f"{trace.cell[0]} with seed {trace.cell[1]}. Run that again."
            )
    home, folder = spec.file.path.parent, board / "agents" / file_stem(spec.name)
    paths = import_graph(spec.file.path).sources
    for path in paths:
        if not path.is_relative_to(home):
            notify(f"Warning: {spec.name} imports {path}, which is not beside it and is left out.")
    return {folder / path.relative_to(home): path for path in paths if path.is_relative_to(home)}


def _checkpoint_copies(
    runs: Sequence[Trace], stores: Sequence[Path], board: Path
) -> dict[Path, Path]:
    wanted = {t.record.checkpoint: t.label for t in runs if t.record.checkpoint}
    shipped, copies = list(shipped_boards().values()), {}
    for store, path in _checkpoints([*shipped, *stores]):
        if not wanted:
            break
        if wanted.pop(fingerprint(path.read_bytes()), None) and store not in (*shipped, board):
            copies[board / "checkpoints" / path.name] = path
    for label in wanted.values():
        raise InputError(
            f"The checkpoint that {label} ran with is gone, or was retrained. Give --data the "
            "folder that the run used, or run again."
        )
    return copies


def _checkpoints(stores: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    return ((store, p) for store in stores for p in sorted(store.glob("checkpoints/*.safetensors")))
