"""Finding or training a run's checkpoints, each where no other code can affect it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shiftbench.agents.agent import Frozen
from shiftbench.agents.factory import get_spec_checkpoint
from shiftbench.agents.loading import PackedSpec, observe_spec, pack_spec
from shiftbench.agents.spec import AgentSpec
from shiftbench.errors import InputError
from shiftbench.executors.child_process import ProcessDiedError
from shiftbench.harness.isolation import call_in_clean_process, is_process_clean
from shiftbench.harness.jobs import Outcome, outcome_of
from shiftbench.models.checkpoints import Checkpoint
from shiftbench.patches import find_patching_files
from shiftbench.settings import Settings
from shiftbench.store import Cell
from shiftbench.streams.schedules import Drift
from shiftbench.suites import Benchmark
from shiftbench.user_code import contain_side_effects


class Trainer:
    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        self._benchmark, self._device = benchmark, device
        self.is_process_clean = True
        self._retrained: set[Path] = set()

    def note_agents(self, specs: Sequence[AgentSpec]) -> None:
        """Note that this process has imported `specs`."""
        self.is_process_clean = self.is_process_clean and is_process_clean(specs)

    def calibrate_schedules(self, cells: Sequence[Cell], force: bool) -> None:
        """Measure the source models for drift schedules, if this process may not."""
        benchmark = self._benchmark
        drifting = [cell for cell in cells if _has_drift(benchmark, cell[0])]
        for name in dict.fromkeys(benchmark.suite.model_of(stream) for stream, _ in drifting):
            self.provide_source_model(name, force)
        if drifting and not self.is_process_clean:
            call_in_clean_process(partial(_make_plans, benchmark, drifting, self._device))

    def provide_source_model(self, name: str, force: bool = False) -> None:
        """Train the model if its checkpoint is missing or, with `force`, if it is a user's."""
        if self._benchmark.suite.models[name].needs_training:
            checkpoint = self._benchmark.source_checkpoint(name)
            found, directory = self._find(checkpoint, force)
            if not found:
                self._retrained.add(self.train_source_model(name, directory))

    def train_source_model(self, name: str, directory: Path | None) -> Path:
        """Train into `directory`, or into the cache unless another process just has."""
        task = partial(_train_source_model, self._benchmark, name, directory, self._device)
        return self._call(task, in_process=self.is_process_clean)

    def provide_weights(
        self, spec: AgentSpec, model: str, force: bool, in_process: bool
    ) -> Path | Outcome:
        """Return the agent's checkpoint, or the outcome of jobs for which training has failed."""
        try:
            found, directory = self._find(_get_checkpoint(self._benchmark, spec, model), force)
            result = found or self.train_recipe(spec, model, directory, in_process)
        except Exception as error:
            return outcome_of(error)
        if force and isinstance(result, Path):
            self._retrained.add(result)
        return result

    def train_recipe(
        self, spec: AgentSpec, model: str, directory: Path | None, in_process: bool = False
    ) -> Path | Outcome:
        """With `in_process`, a user's recipe trains in this process unless others patch it."""
        task = partial(_train_recipe, self._benchmark, model, directory, self._device)
        if not spec.has_user_recipe:
            shipped = AgentSpec(spec.name, Frozen, Settings(), spec.recipe)
            return self._call(partial(task, shipped, {}), in_process=self.is_process_clean)
        checkpoint = _get_checkpoint(self._benchmark, spec, model)
        identity = {name: getattr(checkpoint, name) for name in ("name", "code", "state")}
        if in_process and find_patching_files() <= spec.list_own_files():
            with contain_side_effects():
                return task(spec, identity)
        return self._call(partial(task, pack_spec(spec), identity), in_process=False)

    def _find(self, checkpoint: Checkpoint, force: bool) -> tuple[Path | None, Path | None]:
        """Return the usable file, or else the directory in which `force` replaces one."""
        benchmark = self._benchmark
        found = checkpoint.find(benchmark.checkpoint_cache, benchmark.checkpoint_folders)
        if found and force and checkpoint.runs_user_code and found not in self._retrained:
            return None, found.parent
        return found, None

    @staticmethod
    def _call[R](task: Callable[[], R], in_process: bool) -> R:
        try:
            return task() if in_process else call_in_clean_process(task)
        except ProcessDiedError as error:
            raise InputError(f"Training did not finish. {error}") from None


def _has_drift(benchmark: Benchmark, name: str) -> bool:
    stream = benchmark.suite.stream(name)
    streams = [
        stream,
        *([benchmark.suite.stream(stream.threshold_stream)] if stream.threshold_stream else []),
    ]
    return any(isinstance(other.schedule, Drift) for other in streams)


def _make_plans(benchmark: Benchmark, cells: Sequence[Cell], device: torch.device) -> None:
    """Planning caches the source model's accuracy tables in the data directory."""
    for stream, seed in cells:
        for name in filter(None, [stream, benchmark.suite.stream(stream).threshold_stream]):
            benchmark.plan(name, seed, device)


def _get_checkpoint(benchmark: Benchmark, spec: AgentSpec, model: str) -> Checkpoint:
    source = benchmark.source_data(model)
    return get_spec_checkpoint(spec, benchmark.source_model(model), source)


def _train(
    checkpoint: Checkpoint, benchmark: Benchmark, directory: Path | None, device: torch.device
) -> Path:
    if directory:
        return checkpoint.train_into(directory, device)
    return checkpoint.find_or_train(benchmark.checkpoint_cache, device)


def _train_source_model(
    benchmark: Benchmark, name: str, directory: Path | None, device: torch.device
) -> Path:
    return _train(benchmark.source_checkpoint(name), benchmark, directory, device)


def _train_recipe(
    benchmark: Benchmark,
    model: str,
    directory: Path | None,
    device: torch.device,
    source: AgentSpec | PackedSpec,
    identity: dict[str, Any],
) -> Path | Outcome:
    """`identity` holds fields of the caller's `Checkpoint`, which pickling a class can change."""
    try:
        benchmark.source_data(model), benchmark.source_model(model)  # before any patch is applied
        with observe_spec(source) as (spec, _):
            checkpoint = replace(_get_checkpoint(benchmark, spec, model), **identity)
            return _train(checkpoint, benchmark, directory, device)
    except (Exception, SystemExit) as error:
        return outcome_of(error)
