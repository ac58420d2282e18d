"""Searching agents' settings on a suite's tuning streams, under one budget for all."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from shiftbench.agents.registry import AGENTS
from shiftbench.agents.search import HOW_TO_DECLARE, Point, Searcher, search_space
from shiftbench.agents.spec import AgentName, AgentSpec, parse_agents, specify
from shiftbench.agents.tuned import (
    FILE_NAME,
    NONE,
    Budget,
    TunedAgent,
    TunedFile,
    read_tuned,
    shipped_tuning,
)
from shiftbench.compute import Device, resolve_device
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath, data_root, file_stem, make_folder, write_text
from shiftbench.fingerprint import fingerprint
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import check_counts
from shiftbench.metrics.scores import overall_scores
from shiftbench.progress import notify
from shiftbench.scaffold.toml_text import toml_key, toml_value
from shiftbench.suites.benchmark import Benchmark, open_benchmark
from shiftbench.suites.suite import Suite, find_suite, read_suite
from shiftbench.traces import Trace


@dataclass(frozen=True)
class Tuned:
    """The outcome of one agent's search."""

    agent: str
    file: Path | None
    """What `run`, `check` and `make_agent` take as an agent. None if every trial failed."""
    settings: dict[str, Any]
    """The best trial's, or the defaults if it gained less than half a point."""
    trials: pd.DataFrame
    """A row per trial, the defaults first, with its settings and `score`, NaN if it failed."""


def tune(
    agents: Sequence[AgentName] | AgentName,
    suite: StrPath = "starter",
    *,
    trials: int | None = None,
    streams: Sequence[str] | None = None,
    out: StrPath | None = None,
    data: StrPath | None = None,
    device: Device = "auto",
    workers: int | None = None,
    force: bool = False,
) -> list[Tuned]:
    """Search each agent's declared ranges, and write the best settings as TOML.

    Finished trials are kept in the data folder, so a search that was stopped carries on.

    Args:
        agents: Names, `.py` files or registered classes. Settings given with them stay fixed.
        trials: By default, the suite's budget. Any other is recorded with the results.
        streams: Tuning streams. By default, those of the suite's budget.
        out: One file for all the agents, which is added to. By default `tuned/<agent>.toml`.
        force: Run every trial afresh.
    """
    suite_file = find_suite(suite)
    definition = read_suite(suite_file)
    check_counts(None, workers)
    budget = _budget(Benchmark(definition, suite_file, data_root(data)), trials, streams)
    specs = _searchable(definition, [agents] if isinstance(agents, str | Path | type) else agents)
    blank = TunedFile(suite=definition.name, suite_version=definition.version, budget=budget)
    files = {
        spec.name: Path(out or f"tuned/{file_stem(spec.name)}.toml").expanduser() for spec in specs
    }
    for file in files.values():
        _kept(file, blank, [name for name in files if files[name] == file])
        make_folder(file.parent)

    benchmark = open_benchmark(_with_fitted_thresholds(definition, budget), suite_file, data)
    grounds = definition.model_dump(mode="json", include={"version", "dataset", "models", "tuning"})
    identity = fingerprint(grounds, str(suite_file))
    folder = benchmark.root / "trials" / f"{file_stem(definition.name)}-{identity}"
    cells = [(stream, seed) for stream in budget.streams for seed in range(budget.seeds)]
    runner = Runner(benchmark, cells, folder, resolve_device(device), specs=specs, retrain=force)
    searches = [_Search(spec, definition, budget.trials) for spec in specs]
    while True:
        waiting = [trial for search in searches for trial in search.ask()]
        if not any(search.round for search in searches):
            break
        traces = runner.run(waiting, workers, force) if waiting else []
        for search in searches:
            search.tell(traces)

    outcomes = []
    for search in searches:
        name, file = search.spec.name, files[search.spec.name]
        if entry := search.entry(file):
            others = _kept(file, blank, [name for name in files if files[name] == file])
            write_text(file, _text(blank, others | {name: entry}))
        table = pd.DataFrame(point | {"score": score} for point, score in search.searcher.tried)
        found = entry.found if entry else {}
        outcomes.append(Tuned(name, file if entry else None, found, table.astype({"score": float})))
    return outcomes


class _Search:
    """One agent's trials, as specs for the runner and as scores for the searcher."""

    def __init__(self, spec: AgentSpec, suite: Suite, trials: int) -> None:
        self.spec, self._inherited = spec, suite.settings.get(spec.name, {})
        self._given = {key: spec.values[key] for key in spec.chosen}
        self._code = spec.version
        space = search_space(spec)
        self.searcher = Searcher(space, {key: spec.values[key] for key in space}, trials)
        self.round: list[AgentSpec | None] = []
        self._scores: dict[str, float | None] = {}
        self._samples = 0

    def ask(self) -> list[AgentSpec]:
        """The trials of the next round whose scores are not known."""
        self.round = [self._trial(point) for point in self.searcher.ask()]
        return list({t.label: t for t in self.round if t and t.label not in self._scores}.values())

    def tell(self, traces: Sequence[Trace]) -> None:
        runs = defaultdict(list)
        for trace in traces:
            runs[trace.label].append(trace)
        for label in {trial.label for trial in self.round if trial} - self._scores.keys():
            if errors := {t.record.error for t in runs[label] if t.record.status != "ok"}:
                self._scores[label] = None
                if all(trace.record.status != "failed" for trace in runs[label]):
                    notify(f"{label} is not applicable: {errors.pop()}")
            else:
                self._scores[label] = fmean(overall_scores(t)["score"] for t in runs[label])
                self._samples = sum(len(trace.samples["target"]) for trace in runs[label])
        self.searcher.tell([self._scores[trial.label] if trial else None for trial in self.round])

    def entry(self, file: Path) -> TunedAgent | None:
        if not (best := self.searcher.best):
            return None
        (found, score), default = best, self.searcher.tried[0][1]
        origin = self.spec.file and os.path.relpath(self.spec.file.path, file.resolve().parent)
        return TunedAgent(
            file=Path(origin).as_posix() if origin else None,
            code=self._code,
            samples=self._samples,
            score=round(score, 5),
            default_score=None if default is None else round(default, 5),
            found=found,
            given=self._given,
            inherited={k: v for k, v in self._inherited.items() if k not in found | self._given},
        )

    def _trial(self, point: Point) -> AgentSpec | None:
        try:
            trial = specify(self.spec.name, self.spec.agent, self._inherited, self._given | point)
        except InputError as error:
            notify(f"The trial {point} is lost. {error}")
            return None
        return replace(trial, trial=True)


def _budget(benchmark: Benchmark, trials: int | None, streams: Sequence[str] | None) -> Budget:
    suite, file = benchmark.suite, benchmark.file
    stated = shipped_tuning(suite, benchmark)
    if (beside := file.with_name(FILE_NAME)).is_file() and read_tuned(beside).suite == suite.name:
        stated = read_tuned(beside)
    standard = stated.budget if stated else Budget()
    usable = [name for name, stream in suite.tuning.items() if not stream.reset_at_shifts]
    if not usable:
        raise InputError(f"The suite {suite.name!r} has no [tuning.NAME] stream to tune on.")
    ranked = [name for name in usable if suite.tuning[name].few_shot is None] or usable
    standard = standard.model_copy(update={"streams": standard.streams or tuple(ranked)})
    names = [streams] if isinstance(streams, str) else streams or standard.streams
    for name in names:
        if name in suite.streams:
            raise InputError(f"{name!r} is scored, so nobody may tune on it. Choose from {usable}.")
        if name not in usable:
            raise unknown_name("tuning stream", name, usable)
    changes = {"streams": list(dict.fromkeys(names))}
    budget = Budget.parse(
        dict(standard) | changes | ({} if trials is None else {"trials": trials}), "The budget"
    )
    if stated and budget != standard:
        notify(f"This is not the suite's budget ({standard}). The results will record that.")
    return budget


def _searchable(suite: Suite, agents: Sequence[AgentName]) -> list[AgentSpec]:
    """With the suite's settings but without earlier tuning, which would add to the budget."""
    specs: dict[str, AgentSpec] = {}
    for agent in agents:
        named = parse_agents(agent, suite.settings)
        if any(spec.tuned for spec in named):
            raise InputError(f"{agent} is tuned already. Name the agent or its .py file.")
        if not (searchable := [spec for spec in named if not spec.frozen and search_space(spec)]):
            fixed = " that is not fixed" if named[0].chosen else ""
            raise InputError(f"{agent} has no setting to search{fixed}. {HOW_TO_DECLARE}".strip())
        for spec in searchable:
            if spec.name not in AGENTS.names():
                raise InputError(f'Put @sb.register("name") above {spec.name} to tune it.')
            if spec.name in specs:
                raise InputError(f"{spec.name} is named twice. Tune each form into its own --out.")
            specs[spec.name] = spec
    if not specs:
        raise InputError("Name at least one agent to tune.")
    return list(specs.values())


def _with_fitted_thresholds(suite: Suite, budget: Budget) -> Suite:
    """As on the leaderboard. At a fixed threshold, the search would tune the scale of logits."""
    for name in budget.streams:
        if suite.tuning[name].label_set.unknown and not suite.tuning[name].threshold_stream:
            suite = suite.with_stream_settings(name, {"threshold_stream": name})
    return suite


def _kept(file: Path, wanted: TunedFile, replaced: Sequence[str]) -> dict[str, TunedAgent]:
    """The agents that `file` holds, if more may be added under the `wanted` budget."""
    if file.suffix != ".toml":
        raise InputError(f"The file for tuned settings must end in .toml, unlike {file}.")
    if not file.exists():
        return {}
    held = read_tuned(file)
    if held.suite != wanted.suite:
        raise InputError(f"{file} is for the suite {held.suite!r}. Choose another file with --out.")
    if (held.suite_version, held.budget) == (wanted.suite_version, wanted.budget):
        return held.agents
    if others := sorted(held.agents.keys() - set(replaced)):
        raise InputError(
            f"{file} holds {others[0]}, tuned on version {held.suite_version} of the suite with "
            f"{held.budget}. All agents in a file share those: choose another file with --out."
        )
    return {}


def _text(blank: TunedFile, agents: dict[str, TunedAgent]) -> str:
    def lines(values: dict[str, Any]) -> list[str]:
        return [f"{key} = {toml_value(v)}" for key, v in values.items() if v not in (None, {})]

    text = ["# Written by `shiftbench tune`. Scores are means over the tuning streams."]
    text += lines(blank.model_dump(exclude={"agents"}))
    for name in sorted(agents):
        values = agents[name].model_dump()
        for key in ("found", "given", "inherited"):
            values[key] = {k: NONE if v is None else v for k, v in values[key].items()}
        text += ["", f"[agents.{toml_key(name)}]", *lines(values)]
    return "\n".join(text) + "\n"
