"""Checking stored records against what their suite gives today, without running an agent."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from shiftbench.agents.factory import own_checkpoint
from shiftbench.agents.registry import FROZEN_SUFFIX
from shiftbench.agents.spec import AgentSpec, name_in, named_agent
from shiftbench.errors import InputError
from shiftbench.fingerprint import fingerprint
from shiftbench.harness.provenance import Recorder, describe_stream, plan_columns
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.suites import Benchmark
from shiftbench.traces import Trace

T = TypeVar("T")

SCORED_FACTS = ("choices", "few_shot", "shifts", "unknown_from", "lap_starts", "published")


class Weights(NamedTuple):
    """An agent's own checkpoint as it is found here."""

    path: Path | None
    same: bool
    """As the one in the record."""
    distributed: bool
    """Whether it came with the suite or the results, and was not trained on this machine."""


class Audit:
    """Its methods raise an `InputError` if data or weights are missing. Nothing is trained."""

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        self.benchmark, self._device = benchmark, device
        self._loaded: dict[Hashable, Any] = {}

    def stream_differences(self, runs: Sequence[Trace]) -> Iterator[tuple[Trace, str]]:
        """For the runs of one stream and seed, each field that is not what the suite gives."""
        benchmark, (stream, seed) = self.benchmark, runs[0].cell
        model_name = benchmark.suite.model_of(stream)
        model = self._once(("model", model_name), lambda: self._model_fingerprint(model_name))
        conditions = Recorder(benchmark, stream, seed, self._device).conditions(model)
        plan = benchmark.plan(stream, seed, self._device)
        facts, columns = describe_stream(benchmark, stream, plan), plan_columns(plan)
        for trace in runs:
            record = trace.record
            if name := record.conditions.difference(conditions):
                stored, today = getattr(record.conditions, name), getattr(conditions, name)
                yield trace, f"{name}: {stored} is recorded, and the suite now gives {today}."
                continue
            for name in SCORED_FACTS:
                if getattr(record.stream, name) != getattr(facts, name):
                    yield trace, f"{name}: the record is not what the suite gives."
            for name, column in columns.items() if trace.samples else ():
                if not np.array_equal(trace.samples.get(name, ()), column):
                    yield trace, f"{name}: the stored column is not the plan's."

    def weights(self, spec: AgentSpec, trace: Trace) -> Weights:
        benchmark, recipe = self.benchmark, spec.recipe
        name = benchmark.suite.model_of(trace.cell[0])

        def find() -> tuple[Path | None, str | None]:
            assert recipe is not None
            source = self._once(("source data", name), lambda: benchmark.source_data(name))
            checkpoint = own_checkpoint(recipe, benchmark.source_model(name), source)
            path = checkpoint.find(
                benchmark.checkpoint_cache, benchmark.checkpoint_folders, check_inputs=False
            )
            return path, fingerprint(path.read_bytes()) if path else None

        path, found = self._once(("checkpoint", name, f"{type(recipe)} {recipe}"), find)
        distributed = path is not None and path.parent != benchmark.checkpoint_cache
        return Weights(path, found is not None and found == trace.record.checkpoint, distributed)

    def _model_fingerprint(self, name: str) -> str:
        benchmark = self.benchmark
        folders = benchmark.checkpoint_cache, benchmark.checkpoint_folders
        trained = benchmark.suite.models[name].needs_training
        if trained and not benchmark.source_checkpoint(name).find(*folders):
            raise InputError(f"The trained source model {name!r} is not on this machine.")
        return model_fingerprint(benchmark.source_model(name))

    def _once(self, key: Hashable, load: Callable[[], T]) -> T:
        """Errors are remembered too, so that a download that fails is not tried for every run."""
        if key not in self._loaded:
            try:
                self._loaded[key] = load()
            except InputError as error:
                self._loaded[key] = error
        if isinstance(found := self._loaded[key], InputError):
            raise found
        return found


def recorded_spec(trace: Trace) -> AgentSpec:
    """The registered agent that the record names, with its settings. No file is ever run."""
    name, facts = name_in(trace.label), trace.record.agent
    marks = "," + facts.label.partition(":")[2]
    chosen = {k: v for k, v in facts.settings.items() if re.search(f",{re.escape(k)}=", marks)}
    presets = dict.fromkeys([name, name.removesuffix(FROZEN_SUFFIX)], facts.settings)
    spec = named_agent(name, presets, chosen)
    return replace(spec, tuned=marks.endswith(",tuned"), tuning=facts.tuning, trial=True)


def agent_differences(spec: AgentSpec, trace: Trace) -> Iterator[str]:
    """Where the record misstates the agent's settings or its access."""
    facts = trace.record.agent
    today: dict[str, Any] = {
        "label": spec.label,
        "mode": "oracle" if trace.record.conditions.oracle else spec.mode,
        "source_data": spec.prepares or spec.recipe is not None,
        "own_checkpoint": spec.recipe is not None,
    }
    for name, value in today.items():
        if getattr(facts, name) != value:
            yield f"{name}: {getattr(facts, name)} is recorded, and the agent gives {value}."


def first_difference(ours: Any, theirs: Any, path: str = "") -> str | None:
    """The dotted name of the first value in which two nested tables differ."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return None if ours == theirs else path.lstrip(".")
    found = (first_difference(ours.get(k), theirs.get(k), f"{path}.{k}") for k in ours | theirs)
    return next(filter(None, found), None)
