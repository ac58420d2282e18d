"""Verifying stored results: their tables, their records, and reruns of a sample."""

import random
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from shiftbench.agents.registry import FROZEN_SUFFIX, AgentFile, agent_names
from shiftbench.agents.spec import AgentSpec, name_in, parse_agents
from shiftbench.agreement import differing_share, disagreements
from shiftbench.audit import Audit, agent_differences, first_difference, recorded_spec
from shiftbench.compute import Device, resolve_device
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath, file_stem, shipped_boards
from shiftbench.fingerprint import fingerprint
from shiftbench.harness.hardware import choose_numerics
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import check_counts
from shiftbench.store import Cell, holds_traces, merged_traces
from shiftbench.suites import Benchmark
from shiftbench.suites.benchmark import open_benchmark
from shiftbench.suites.suite import find_suite, read_suite
from shiftbench.suites.sweeps import swept
from shiftbench.table_check import check_tables
from shiftbench.traces import Trace
from shiftbench.verdict import Finding, Status, Verification

SAMPLE = 3
QUICK_SECONDS = 20
"""The default sample prefers runs that took no longer."""


def verify(
    *folders: StrPath,
    sample: int | None = None,
    rerun_all: bool = False,
    agents: Sequence[StrPath] = (),
    streams: Sequence[str] = (),
    seeds: Sequence[int] = (),
    suite: StrPath | None = None,
    data: StrPath | None = None,
    device: Device = "auto",
    workers: int | None = None,
) -> Verification:
    """Check every table and record of these results, and rerun some of them.

    Args:
        folders: Folders of results, or names of shipped suites. By default, `starter`.
        sample: How many runs to redo in each. By default, three quick ones.
        agents: Rerun only these: names, labels, or files. No other file is ever run.
        streams, seeds: Rerun only these.
        suite: The suite's file, if it is not a shipped one.
    """
    check_counts(None, workers)
    if sample is not None and (sample < 0 or rerun_all):
        raise InputError("Give --sample a number from 0, or give --all.")
    stored = {folder: merged_traces([folder]) for folder in map(_located, folders or ["starter"])}
    everything = [trace for traces in stored.values() for trace in traces]
    wanted, files = _selection(everything, agents, streams, seeds)
    count = len(everything) if rerun_all else sample
    options = _Options(wanted, files, count, rerun_all or bool(agents), resolve_device(device))
    findings: list[Finding] = []
    for folder, traces in stored.items():
        check = _FolderCheck(folder, traces, options)
        findings += check_tables(traces, folder, check.shipped)
        if benchmark := check.benchmark(suite, data):
            check.reruns(benchmark, check.records(benchmark), workers)
        findings += check.findings
    return Verification(tuple(findings))


@dataclass(frozen=True)
class _Options:
    wanted: Callable[[Trace], bool]
    files: dict[str, AgentFile | None]
    count: int | None
    may_train: bool
    device: torch.device


@dataclass
class _FolderCheck:
    folder: Path
    traces: list[Trace]
    options: _Options
    findings: list[Finding] = field(default_factory=list)
    retrained: set[Trace] = field(default_factory=set)
    checkpoints: dict[Trace, Path] = field(default_factory=dict)
    """The recorded checkpoint of each run, where it was found."""

    @property
    def shipped(self) -> bool:
        return any(self.folder.samefile(board) for board in shipped_boards().values())

    def report(self, status: Status, subject: str | Trace, detail: str) -> None:
        if isinstance(subject, Trace):
            subject = f"{subject.label} on {subject.cell[0]}, seed {subject.cell[1]}"
        self.findings.append(Finding(str(self.folder), status, subject, detail))

    def benchmark(self, given: StrPath | None, data: StrPath | None) -> Benchmark | None:
        """A suite file can name code, so one that came with the results is only compared."""
        name, beside = self.traces[0].record.conditions.suite, self.folder / "suite.toml"
        if given is None and name not in shipped_boards():
            self.report("not checked", "records", f"give the file of suite {name!r} with --suite.")
            return None
        file = find_suite(name if given is None else given)
        suite = read_suite(file)
        if given is None and beside.is_file():
            parts = {"name", "version", "dataset", "models", "streams", "tuning"}
            theirs, ours = (s.model_dump(include=parts) for s in (read_suite(beside), suite))
            if changed := first_difference(theirs, ours):
                self.report("failed", "suite.toml", f"{changed} differs from the shipped suite.")
        for copy in sorted(self.folder.glob("checkpoints/*.safetensors")):
            original = file.parent / "checkpoints" / copy.name
            if original.is_file() and original.read_bytes() != copy.read_bytes():
                self.report("failed", copy.name, "checkpoint: it differs from the suite's own.")
        try:
            for sweep in dict.fromkeys(trace.record.stream.sweep for trace in self.traces):
                if sweep and sweep.base in suite.streams | suite.tuning:
                    suite, _ = swept(suite, sweep.base, sweep.factor, sweep.value)
            benchmark = open_benchmark(suite, file, data)
        except InputError as error:
            self.report("not checked", "records", str(error))
            return None
        return benchmark

    def records(self, benchmark: Benchmark) -> dict[Trace, AgentSpec]:
        """Check each record, and return the runs that are sound and can be redone."""
        audit, suite = Audit(benchmark, self.options.device), benchmark.suite
        cells: dict[Cell, list[Trace]] = defaultdict(list)
        for trace in self.traces:
            cells[trace.cell].append(trace)
        matching = []
        for (stream, seed), runs in cells.items():
            if stream not in suite.streams | suite.tuning:
                self.report("failed", stream, "stream: the suite has none of this name.")
                continue
            try:
                differences = list(audit.stream_differences(runs))
            except InputError as error:
                self.report("not checked", f"{stream}, seed {seed}", str(error))
                continue
            for trace, difference in differences:
                self.report("failed", trace, difference)
            matching += [trace for trace in runs if trace not in dict(differences)]
        if matching:
            count = f"{len(matching):,} of {len(self.traces):,} records"
            self.report("ok", count, "plan, data, labels and source model are the suite's.")
        # Only now, so that results can bring an agent's checkpoint but never a source model.
        benchmark.checkpoint_folders.append(self.folder / "checkpoints")
        specs = {t: self._spec(t, audit) for t in matching if t.record.status == "ok"}
        return {trace: spec for trace, spec in specs.items() if spec}

    def reruns(
        self, benchmark: Benchmark, specs: dict[Trace, AgentSpec], workers: int | None
    ) -> None:
        chosen = _sampled([t for t in specs if self.options.wanted(t)], self.options.count)
        if workers is None and len(chosen) <= SAMPLE:
            workers = 0
        # The runner takes an agent through all the streams and seeds that it is given.
        groups = defaultdict(list)
        for trace in chosen:
            record = trace.record
            groups[record.agent.model_dump_json(), record.numerics.precision].append(trace)
        for (_, precision), stored in groups.items():
            cells, device = [trace.cell for trace in stored], self.options.device
            numerics = choose_numerics(precision, False, True, device)
            with TemporaryDirectory() as fresh:
                spec = specs[stored[0]]
                runner = Runner(benchmark, cells, Path(fresh), device, numerics, specs=[spec])
                weights = {
                    trace.record.conditions.model_name: self.checkpoints[trace]
                    for trace in stored
                    if trace in self.checkpoints
                }
                redone = runner.run([spec], workers, weights=weights)
            for rerun in redone:
                self._compare(stored[cells.index(rerun.cell)], rerun)
        total = sum(trace.record.status == "ok" for trace in self.traces)
        status: Status = "note" if chosen or self.options.count == 0 else "not checked"
        rest = "" if len(chosen) == total else " The answers of the rest are taken on trust."
        self.report(status, "reruns", f"{len(chosen):,} of {total:,} runs were redone.{rest}")

    def _spec(self, trace: Trace, audit: Audit) -> AgentSpec | None:
        name, options = name_in(trace.label), self.options
        absent: Status = "not checked" if options.wanted(trace) else "note"
        if name not in agent_names():
            folder = self.folder / "agents" / file_stem(name.removesuffix(FROZEN_SUFFIX))
            found = (path for path in folder.glob("*.py") if b"register(" in path.read_bytes())
            files = " or ".join(sorted(shlex.quote(str(path)) for path in found)) or "FILE"
            self.report(absent, name, f"this runs its code. Read it, then give --agent {files}")
            return None
        try:
            spec = recorded_spec(trace)
            weights = audit.weights(spec, trace) if spec.recipe else None
        except InputError as error:
            self.report("not checked", trace.label, str(error))
            return None
        differences = list(agent_differences(spec, trace))
        if weights and weights.distributed and not weights.same:
            differences.append(f"checkpoint: {weights.path} is not the one that was recorded.")
        for difference in differences:
            self.report("failed", trace.label, difference)
        if differences:
            return None
        if (
            spec.code != trace.record.agent.code
            and name.removesuffix(FROZEN_SUFFIX) in options.files
        ):
            self.report("not checked", trace.label, "code: this is not the code that was run.")
        elif spec.code != trace.record.agent.code:
            self.report("note", trace.label, "code: it has changed since, so reruns use today's.")
        if weights and weights.path and weights.same:
            self.checkpoints[trace] = weights.path
        elif weights:
            detail = "checkpoint: the recorded one is not here. With --agent or --all, one trained "
            detail += "on this machine stands in, and only scores are compared."
            self.report("note" if self.shipped else "not checked", trace.label, detail)
            self.retrained.add(trace)
            if not options.may_train:
                return None
        speed = audit.benchmark.suite.stream(trace.cell[0]).speed
        if speed and speed.cost == "measured":
            self.report("note", trace.cell[0], "its answers depend on the machine's speed.")
            return None
        return spec

    def _compare(self, stored: Trace, rerun: Trace) -> None:
        if rerun.record.status != "ok":
            self.report("failed", stored, f"status: the rerun did not finish. {rerun.record.error}")
        elif found := list(disagreements(stored, rerun, stored in self.retrained)):
            self.report("failed", stored, " ".join(found))
        else:
            same = 1 - differing_share(stored, rerun)
            self.report("ok", stored, f"the rerun agrees, with {same:.2%} of answers the same.")


def _located(name: StrPath) -> Path:
    boards, folder = shipped_boards(), Path(name).expanduser()
    if isinstance(name, str) and name in boards and not holds_traces(folder):
        if not holds_traces(boards[name]):
            raise InputError(f"The suite {name!r} has no measured board to verify.")
        return boards[name]
    if not folder.is_dir():
        raise unknown_name("folder or suite", str(name), boards)
    return folder


def _selection(
    traces: Sequence[Trace], agents: Sequence[StrPath], streams: Sequence[str], seeds: Sequence[int]
) -> tuple[Callable[[Trace], bool], dict[str, AgentFile | None]]:
    """Which runs may be redone, and the files that the user allowed to run."""
    labels = {trace.label for trace in traces}
    files: dict[str, AgentFile | None] = {}
    names = set()
    for agent in map(str, [agents] if isinstance(agents, str | Path) else agents):
        if agent.endswith((".py", ".toml")) and agent not in labels:
            found = {spec.name: spec.file for spec in parse_agents(agent)}
            names |= {name + suffix for name in found for suffix in ("", FROZEN_SUFFIX)}
            files |= found
        elif agent in labels or agent in map(name_in, labels):
            names.add(agent)
        else:
            raise unknown_name("agent", agent, labels)
    streams = [streams] if isinstance(streams, str) else streams
    for stream in set(streams) - (known := {trace.cell[0] for trace in traces}):
        raise unknown_name("stream", stream, known)

    def wanted(trace: Trace) -> bool:
        return (
            (not names or trace.label in names or name_in(trace.label) in names)
            and (not streams or trace.cell[0] in streams)
            and (not seeds or trace.cell[1] in seeds)
        )

    if not any(map(wanted, traces)):
        raise InputError("No stored run has that agent, stream and seed.")
    return wanted, files


def _sampled(traces: list[Trace], count: int | None) -> list[Trace]:
    """Spread over agents. The draw depends on the answers, so an edit changes it."""
    traces = sorted(traces, key=lambda trace: (trace.cell, trace.label))
    random.Random(fingerprint(*(t.samples["prediction"] for t in traces))).shuffle(traces)
    if count is None:
        traces.sort(key=lambda trace: max(trace.record.seconds or 0, QUICK_SECONDS))
        quick = [trace for trace in traces if (trace.record.seconds or 0) <= QUICK_SECONDS]
        traces, count = quick or traces[:1], SAMPLE
    turns: dict[str, int] = defaultdict(int)

    def turn(trace: Trace) -> int:
        turns[trace.label] += 1
        return turns[trace.label]

    return sorted(traces, key=turn)[:count]
