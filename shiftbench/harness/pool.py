"""Running jobs so that no user's code affects any job but its own.

A job of shipped code shares a long-lived worker. Any other gets a child process of the worker,
which imports the user's code afresh. On a GPU, a worker interleaves the shipped jobs of a plan.
With no workers, users' agents run in the calling process.
"""

import os
import pickle
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import cloudpickle
import torch

from shiftbench.agents.loading import PackedSpec, observe_spec, pack_spec
from shiftbench.agents.spec import AgentSpec
from shiftbench.code_state import CodeState
from shiftbench.executors import Executor, Local
from shiftbench.executors.child_process import (
    ProcessDiedError,
    ProcessTimeoutError,
    call_in_child,
    call_in_helper,
    call_in_worker,
    stop_helper,
)
from shiftbench.harness.interleaving import DEVICE_CLASSES, Interleaver
from shiftbench.harness.isolation import ImportContext
from shiftbench.harness.jobs import Job, Outcome, Workbench, outcome_of
from shiftbench.harness.keys import LIBRARY
from shiftbench.harness.sharing import SOURCE
from shiftbench.models.catalogue import user_file
from shiftbench.patches import find_patching_files
from shiftbench.progress import notify
from shiftbench.suites import Suite
from shiftbench.user_code import contain_side_effects


class PackedJob(NamedTuple):
    position: int
    job: Job
    """With a placeholder for `spec`, because unpickling that may run a user's code."""
    spec: PackedSpec
    is_shipped: bool


@dataclass(frozen=True)
class WorkerEnvironment:
    imports: ImportContext
    library: str
    packed_bench: bytes
    timeout: float | None
    retries: int


def is_shipped_only(job: Job, suite: Suite) -> bool:
    """Whether neither the job's agent nor its source model is a user's code."""
    model = suite.models[suite.model_of(job.stream)]
    return job.spec.is_shipped and not user_file(model.architecture)


class Pool:
    """Runs the jobs of one call to `Runner.run`."""

    def __init__(
        self,
        bench: Workbench,
        workers: int | None,
        executor: Executor,
        timeout: float | None,
        is_process_clean: bool,
    ) -> None:
        self._bench, self._workers, self._executor = bench, workers, executor
        self._is_process_clean, self._timeout = is_process_clean, timeout
        self._packed: dict[int, PackedSpec | Outcome] = {}
        self._states: dict[type, str] = {}
        self._moved: set[str] = set()

    def add_agents(self, specs: Sequence[AgentSpec]) -> None:
        """Note the agents' state before any job can change it."""
        for spec in specs:
            self._pack_once(spec)
            self._is_state_unchanged(spec)

    def run_jobs(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Outcome], None, None]:
        """Start the jobs in order, and yield each as it ends."""
        remaining = {id(job): job for job in jobs}
        with closing(self._run_interleaved(list(filter(self._can_interleave, jobs)))) as finished:
            for job, outcome in finished:
                del remaining[id(job)]
                yield job, outcome
        yield from self._run_separately(list(remaining.values()))

    def _can_interleave(self, job: Job) -> bool:
        return (
            self._bench.device.type in DEVICE_CLASSES
            and isinstance(self._executor, Local)
            and self._timeout is None
            and (self._workers != 0 or self._is_process_clean)
            and is_shipped_only(job, self._bench.benchmark.suite)
        )

    def _run_interleaved(self, jobs: list[Job]) -> Generator[tuple[Job, Outcome], None, None]:
        """Give a worker all the jobs of one plan. If it dies, they are not yielded."""
        if not jobs:
            return
        if self._workers == 0:
            with _use_one_thread():
                yield from Interleaver(self._bench).run_jobs(jobs)
            return
        groups = defaultdict(list)
        for position, job in enumerate(jobs):
            if isinstance(item := self._pack(position, job), PackedJob):
                groups[job.cell].append(item)
        with closing(self._map_items(_run_group, list(groups.values()))) as finished:
            for _, result in finished:
                for position, outcome in {}.items() if isinstance(result, str) else result.items():
                    yield jobs[position], outcome
                    self._bench.snapshots(jobs[position]).discard()

    def _map_items[T, R](
        self, function: Callable[[WorkerEnvironment, T], R], items: list[T]
    ) -> Generator[tuple[T, R | str], None, None]:
        abandoned = partial(shutil.rmtree, self._bench.scratch, ignore_errors=True)
        work = partial(function, self._create_environment())
        return self._executor.map(work, items, self._workers, self._bench.device, abandoned)

    def _run_separately(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        if self._workers == 0:
            yield from self._run_in_turn(jobs)
            return
        packed = []
        for position, job in enumerate(jobs):
            if isinstance(item := self._pack(position, job), Outcome):
                yield job, item
            else:
                packed.append(item)
        if not packed:
            return
        with closing(self._map_items(_run_in_worker, packed)) as finished:
            for item, result in finished:
                outcome = Outcome("failed", result) if isinstance(result, str) else result
                yield jobs[item.position], outcome

    def _run_in_turn(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        suite = self._bench.benchmark.suite
        try:
            for job in jobs:
                if self._can_run_here(job.spec):
                    yield job, self._run_here(job)
                elif isinstance(item := self._pack(0, job), Outcome):
                    yield job, item
                else:
                    try:
                        outcome = call_in_helper(
                            partial(_run_in_worker, self._create_environment(), item)
                        )
                    except ProcessDiedError as error:
                        outcome = Outcome("failed", str(error))
                    yield job, outcome
        finally:
            # The helper outlives this run, and must keep neither users' modules nor GPU memory.
            if self._bench.device.type == "cuda" or ".py" in suite.model_dump_json():
                stop_helper()

    def _run_here(self, job: Job) -> Outcome:
        with _use_one_thread():
            if is_shipped_only(job, self._bench.benchmark.suite):
                return self._bench.run(job)
            with contain_side_effects():
                return _run_observed(self._bench, job, job.spec)

    def _can_run_here(self, spec: AgentSpec) -> bool:
        if self._timeout is not None:
            return False
        if spec.is_shipped:
            return self._is_process_clean
        if foreign := sorted(find_patching_files() - spec.list_own_files()):
            reason = f"{foreign[0]} has patched a library in this process"
        elif not self._is_state_unchanged(spec) and isinstance(self._packed[id(spec)], PackedSpec):
            reason = "an earlier job has changed its class or module in this process"
        else:
            return True
        if spec.label not in self._moved:
            self._moved.add(spec.label)
            notify(f"{spec.label} runs in a worker process: {reason}.")
        return False

    def _is_state_unchanged(self, spec: AgentSpec) -> bool:
        """Compare what this process does not import afresh with its state at the first call."""
        if self._workers != 0 or spec.is_shipped:
            return True
        roots: list[object] = list(spec.user_classes)
        if spec.file:
            own_files = set(map(str, spec.list_own_files() - {spec.file.path}))
            modules = sys.modules.copy().values()
            roots = [m for m in modules if getattr(m, "__dict__", {}).get("__file__") in own_files]
        state = CodeState(roots, spec.packages).fingerprint
        return self._states.setdefault(spec.user_classes[0], state) == state

    def _pack_once(self, spec: AgentSpec) -> PackedSpec | Outcome:
        if id(spec) not in self._packed:
            try:
                self._packed[id(spec)] = pack_spec(spec)
            except Exception as error:
                self._packed[id(spec)] = outcome_of(error)
        return self._packed[id(spec)]

    def _pack(self, position: int, job: Job) -> PackedJob | Outcome:
        if isinstance(spec := self._pack_once(job.spec), Outcome):
            return spec
        is_shipped = is_shipped_only(job, self._bench.benchmark.suite)
        return PackedJob(position, replace(job, spec=SOURCE), spec, is_shipped)

    def _create_environment(self) -> WorkerEnvironment:
        bench, retries = cloudpickle.dumps(self._bench), self._executor.retries
        return WorkerEnvironment(ImportContext.capture(), LIBRARY, bench, self._timeout, retries)


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """As in a worker: the number of threads changes rounding."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@lru_cache(maxsize=1)
def _initialize_worker(environment: WorkerEnvironment) -> Workbench:
    torch.set_num_threads(1)
    environment.imports.apply()
    return pickle.loads(environment.packed_bench)


def _run_in_worker(environment: WorkerEnvironment, packed: PackedJob) -> Outcome:
    bench, timeout = _initialize_worker(environment), environment.timeout
    if packed.is_shipped and timeout is None:
        _exit_if_cuda_is_broken(bench.device)
        return call_in_worker(partial(_run_packed, environment, packed))
    _load_inputs(bench, packed.job.stream)
    for _ in range(environment.retries + 1):
        try:
            return call_in_child(partial(_run_packed, environment, packed), timeout)
        except ProcessTimeoutError:
            return Outcome("failed", f"The job timed out after {timeout:g} s.", has_timed_out=True)
        except ProcessDiedError as error:
            cause = str(error)
    return Outcome("failed", cause)


def _run_group(environment: WorkerEnvironment, group: list[PackedJob]) -> dict[int, Outcome]:
    """Return outcomes by position. Until then each is a snapshot, which survives a kill."""
    bench, outcomes = _initialize_worker(environment), {}
    _exit_if_cuda_is_broken(bench.device)
    jobs = [replace(item.job, spec=pickle.loads(item.spec.content)) for item in group]
    positions = {id(job): item.position for job, item in zip(jobs, group, strict=True)}
    for job, outcome in Interleaver(bench).run_jobs(jobs):
        _exit_if_cuda_is_broken(bench.device)
        if outcome.status == "ok":
            bench.snapshots(job).save(outcome)
        outcomes[positions[id(job)]] = replace(outcome, as_keyed=environment.library == LIBRARY)
    return outcomes


def _exit_if_cuda_is_broken(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            os._exit(1)  # an earlier job broke the context for good; a new worker takes this one


def _load_inputs(bench: Workbench, stream: str) -> None:
    """Load the dataset and source model: once for all forks, and before any patch is applied."""
    with suppress(Exception):  # the job meets the same error, and reports it
        bench.benchmark.source_model(bench.benchmark.suite.model_of(stream))


def _run_packed(environment: WorkerEnvironment, packed: PackedJob) -> Outcome:
    bench, is_as_keyed = _initialize_worker(environment), environment.library == LIBRARY
    job = packed.job if is_as_keyed else replace(packed.job, key=None)
    if packed.is_shipped:
        outcome = bench.run(replace(job, spec=pickle.loads(packed.spec.content)))
    else:
        _load_inputs(bench, job.stream)
        outcome = _run_observed(bench, job, packed.spec)
    return replace(outcome, as_keyed=is_as_keyed)


def _run_observed(bench: Workbench, job: Job, source: AgentSpec | PackedSpec) -> Outcome:
    try:
        with observe_spec(source) as (spec, recording):
            outcome = bench.run(replace(job, spec=spec))
    except (Exception, SystemExit) as error:
        return outcome_of(error)
    return replace(outcome, inputs=recording.inputs)
