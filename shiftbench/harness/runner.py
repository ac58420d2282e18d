"""Running agents × streams × seeds into a folder of traces."""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from shiftbench.agents.spec import AgentSpec
from shiftbench.errors import InputError, NotApplicable
from shiftbench.executors import Executor, Local
from shiftbench.files import make_folder
from shiftbench.fingerprint import fingerprint
from shiftbench.harness import snapshots
from shiftbench.harness.checkpointing import Trainer
from shiftbench.harness.isolation import call_in_clean_process
from shiftbench.harness.jobs import Job, Outcome, Replay, Workbench, outcome_of
from shiftbench.harness.keys import Keys
from shiftbench.harness.ordering import longest_first
from shiftbench.harness.pool import Pool
from shiftbench.harness.provenance import Recorder, beside_source, describe_agent, restated
from shiftbench.harness.reuse import find_latest_revision, index_reusable, matches_replay
from shiftbench.harness.selection import companions
from shiftbench.harness.sharing import SOURCE, is_the_source_model
from shiftbench.harness.workspace import Workspace
from shiftbench.inputs import are_unchanged
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.patches import find_patching_files
from shiftbench.progress import notify, track
from shiftbench.store import Cell, select_current, shipped_traces, store_trace, stored_traces
from shiftbench.suites import Benchmark
from shiftbench.suites.clean_accuracy import report_clean_accuracy
from shiftbench.traces import Numerics, Trace


class Runner:
    """Construction checks the streams and the folder. No agent runs before `run`."""

    def __init__(
        self,
        benchmark: Benchmark,
        cells: Sequence[Cell],
        out: Path,
        device: torch.device,
        numerics: Numerics | None = None,
        executor: Executor | None = None,
        *,
        specs: Sequence[AgentSpec] = (),
        timeout: float | None = None,
        retrain: bool = False,
    ) -> None:
        """Checkpoints are trained on `device`. Jobs run there too, unless on a cluster.

        Args:
            specs: The agents that will run, which this process has imported already.
            timeout: The most seconds that a job may take.
            retrain: Train users' source models again.
        """
        self._benchmark, self._out, self._device = benchmark, out, device
        self._numerics, self._executor = numerics or Numerics(), executor or Local()
        self._job_device, self._timeout = self._executor.job_device(device), timeout
        self._trainer = Trainer(benchmark, device)
        self._trainer.note_agents(specs)
        self._trainer.calibrate_schedules(cells, retrain)
        self._recorders = {cell: Recorder(benchmark, *cell, device) for cell in cells}
        earlier = stored_traces(make_folder(out))
        suite = benchmark.suite
        names = dict.fromkeys(suite.model_of(stream) for stream, _ in cells)
        for name in names:
            self._trainer.provide_source_model(name, retrain)
        self._models = {name: benchmark.source_model(name, train_on=device) for name in names}
        prints = {name: model_fingerprint(model) for name, model in self._models.items()}
        self._conditions = {
            cell: recorder.conditions(prints[suite.model_of(cell[0])])
            for cell, recorder in self._recorders.items()
        }
        self.workspace = Workspace(out)
        self.workspace.check(earlier, self._conditions)

    def report_clean_accuracy(self) -> None:
        """Print each source model's clean accuracy, measured where no user's patch applies."""
        streams = [stream for stream, _ in self._conditions]
        report = partial(report_clean_accuracy, self._benchmark, streams, self._device)
        if find_patching_files():
            call_in_clean_process(report)
        else:
            report()

    def run(
        self,
        specs: Sequence[AgentSpec],
        workers: int | None,
        force: bool = False,
        weights: Mapping[str, Path] | None = None,
    ) -> list[Trace]:
        """The trace of every job, with any frozen form or control that is not shipped.

        Args:
            force: Reuse no stored run, and no checkpoint of a user's recipe.
            weights: By source model, the checkpoint that the agents use in place of their own.
        """
        shipped = shipped_traces(self._conditions)[0]
        present = {spec.label for spec in specs} | self._everywhere(shipped)
        specs = [*specs, *companions(self._benchmark.suite, specs, present)]
        self._trainer.note_agents(specs)
        self._facts = {id(spec): describe_agent(spec) for spec in [SOURCE, *specs]}
        self._keys = Keys(self._benchmark, self._models, self._cell_keys())
        jobs, settled = self._jobs(specs, workers, force, weights or {})
        claims = [self._trace(Job(SOURCE, *cell), Outcome("failed")) for cell in self._conditions]
        with self.workspace.running(claims) as scratch:
            earlier, bench = stored_traces(self._out), self._create_workbench(scratch)
            is_clean = self._trainer.is_process_clean
            pool = Pool(bench, workers, self._executor, self._timeout, is_clean)
            pool.add_agents(specs)
            self._assign_revisions(jobs, earlier, pool, force)
            jobs = [self._add_key(job) for job in jobs]
            stored = {} if force else index_reusable(earlier)
            traces = self._reused([job for job in jobs if job.key in stored], stored, earlier)
            if traces:
                notify(
                    f"Reusing {len(traces):,} of {len(jobs):,} runs from {self._out}. "
                    "To run them again, give --force."
                )
            missing = [job for job in jobs if job.key not in stored]
            measured, reported = [*shipped, *earlier], set()
            with closing(self._made(missing, settled, measured, bench, pool, force)) as made:
                for trace in made:
                    store_trace(self._out, trace)
                    traces.append(trace)
                    (stream, seed), failure = trace.cell, (trace.label, trace.record.error)
                    if trace.record.status == "failed" and failure not in reported:
                        reported.add(failure)
                        notify(f"{trace.label} failed on {stream}, seed {seed}:\n{failure[1]}")
        return traces

    def _create_workbench(self, scratch: Path) -> Workbench:
        return Workbench(
            self._benchmark,
            self._job_device,
            self._numerics,
            scratch,
            self.workspace.snapshots,
            snapshots.users_secret(),
            snapshots.SECONDS_BETWEEN_SAVES,
        )

    def _add_key(self, job: Job) -> Job:
        return self._keys.add_key(job, self._facts[id(job.spec)])

    def _assign_revisions(
        self, jobs: Sequence[Job], earlier: Sequence[Trace], pool: Pool, force: bool
    ) -> None:
        """Replay one stored run of each user's agent. A mismatch supersedes all of its runs."""
        replays: dict[int, tuple[Job, Trace]] = {}
        examples = {id(job.spec): job for job in jobs if not job.spec.is_shipped}
        for spec_id, example in examples.items():
            revision = find_latest_revision(self._facts[spec_id], earlier)
            facts = self._facts[spec_id].model_copy(update={"revision": revision})
            self._facts[spec_id] = facts
            runs = [trace for trace in earlier if trace.record.agent == facts]
            if force:  # these are about to be replaced
                runs = [trace for trace in runs if trace.cell not in self._conditions]
            own_jobs = [job for job in jobs if job.spec is example.spec]
            for trace in sorted(runs, key=lambda trace: trace.record.seconds or 0):
                if replay := self._plan_replay(trace, own_jobs):
                    replays[spec_id] = replay, trace
                    break
        with closing(pool.run_jobs([job for job, _ in replays.values()])) as finished:
            for job, outcome in finished:
                facts = self._facts[id(job.spec)]
                if not matches_replay(replays[id(job.spec)][1], outcome):
                    notify(
                        f"{facts.label} no longer repeats its stored predictions, so it runs again."
                    )
                    self._facts[id(job.spec)] = facts.model_copy(
                        update={"revision": facts.revision + 1}
                    )

    def _plan_replay(self, trace: Trace, jobs: Sequence[Job]) -> Job | None:
        """Return a job that repeats the start of `trace` if the agent of `jobs` is unchanged."""
        suite, record, (stream, seed) = self._benchmark.suite, trace.record, trace.cell
        if stream not in suite.streams | suite.tuning or record.status != "ok":
            return None
        job = next((j for j in jobs if suite.model_of(j.stream) == suite.model_of(stream)), None)
        is_repeatable = (
            job is not None
            and (record.device, record.numerics) == (self._job_device.type, self._numerics)
            and record.checkpoint == (job.weights and fingerprint(job.weights.read_bytes()))
            and record.inputs.items() >= self._keys.get_model_inputs(stream).items()
            and getattr(suite.stream(stream).speed, "cost", None) != "measured"
            and are_unchanged(record.inputs)
        )
        if not (job and is_repeatable):
            return None
        return replace(job, stream=stream, seed=seed, replay=Replay(record.threshold))

    def _everywhere(self, shipped: Sequence[Trace]) -> set[str]:
        cells = defaultdict(set)
        for trace in shipped:
            cells[trace.label].add(trace.cell)
        return {label for label in cells if len(cells[label]) == len(self._conditions)}

    def _cell_keys(self) -> dict[Cell, str]:
        machine = [self._job_device.type, self._numerics.model_dump()]
        return {
            cell: fingerprint(cell, found.model_dump(), self._recorders[cell].inputs(), machine)
            for cell, found in self._conditions.items()
        }

    def _reused(
        self, jobs: Sequence[Job], stored: dict[str | None, Trace], earlier: Sequence[Trace]
    ) -> list[Trace]:
        """A report takes an agent's latest run for its present form, so some are stamped anew."""
        current, traces = select_current(earlier), []
        for job in jobs:
            trace = stored[job.key]
            facts = self._recorders[job.cell].facts(self._facts[id(job.spec)])
            if trace not in current or any(
                getattr(trace.record, name) != facts[name] for name in facts
            ):
                store_trace(self._out, trace := restated(trace, **facts))
            traces.append(trace)
        return traces

    def _made(
        self,
        jobs: Sequence[Job],
        settled: Sequence[tuple[Job, Outcome]],
        measured: Sequence[Trace],
        bench: Workbench,
        pool: Pool,
        force: bool,
    ) -> Generator[Trace, None, None]:
        """Each job's trace, once both it and the source model's job on the same plan have ended."""
        stored = {} if force else index_reusable(self.workspace.source_traces())
        cells = dict.fromkeys(job.cell for job in [*jobs, *(job for job, _ in settled)])
        wanted = [self._add_key(Job(SOURCE, *cell)) for cell in cells]
        sources = {job.cell: stored[job.key] for job in wanted if job.key in stored}
        own = [job for job in jobs if not self._equals_source_model(job.spec)]
        own += [job for job in wanted if job.cell not in sources]
        known = [*settled, *((job, None) for job in jobs if self._equals_source_model(job.spec))]
        if not own and not known:
            return
        for job in own if force else ():
            bench.snapshots(job).discard()
        own = longest_first(own, self._benchmark.suite, measured)
        held: dict[Cell, list[tuple[Job, Outcome | None]]] = defaultdict(list)
        with closing(pool.run_jobs(own)) as running:
            for job, outcome in track(chain(known, running), "Runs", len(known) + len(own)):
                if job.spec is not SOURCE:
                    held[job.cell].append((job, outcome))
                elif outcome and outcome.answers:
                    trace = self._trace(job, outcome)
                    sources[job.cell] = beside_source(trace, trace)
                    store_trace(self.workspace.source, sources[job.cell])
                elif outcome:
                    raise InputError(f"The source model cannot run {job.stream}: {outcome.error}")
                if source := sources.get(job.cell):
                    for ended, result in held.pop(job.cell, []):
                        trace = self._trace(ended, result) if result else self._twin(ended, source)
                        yield beside_source(trace, source)

    def _trace(self, job: Job, outcome: Outcome) -> Trace:
        if not outcome.as_keyed:
            job = replace(job, key=None)
        if outcome.has_timed_out:
            name = f"{job.spec.label} on {job.stream}, seed {job.seed}"
            outcome = replace(outcome, error=f"{name}: {outcome.error}")
        outcome = replace(outcome, inputs=outcome.inputs | self._keys.get_model_inputs(job.stream))
        facts, conditions = self._facts[id(job.spec)], self._conditions[job.cell]
        return self._recorders[job.cell].trace(
            job, outcome, facts, conditions, self._job_device, self._numerics
        )

    def _equals_source_model(self, spec: AgentSpec) -> bool:
        """A user's class with nothing of its own may still patch a library when it is imported."""
        return is_the_source_model(spec) and (
            spec.is_shipped or not (spec.file or find_patching_files())
        )

    def _twin(self, job: Job, source: Trace) -> Trace:
        """The run of an agent that is the source model: the same answers, at the same cost."""
        facts = self._recorders[job.cell].facts(self._facts[id(job.spec)])
        return restated(source, **facts, key=source.record.key and job.key)

    def _jobs(
        self,
        specs: Sequence[AgentSpec],
        workers: int | None,
        force: bool,
        given_weights: Mapping[str, Path],
    ) -> tuple[list[Job], list[tuple[Job, Outcome]]]:
        """The jobs to run, and those whose outcome is known already."""
        suite, jobs, settled = self._benchmark.suite, [], []
        for spec in specs:
            weights: dict[str, Path | Outcome] = dict(given_weights)
            for stream, seed in self._conditions:
                model = suite.model_of(stream)
                if reason := _why_not(spec, few_shot=suite.stream(stream).few_shot is not None):
                    settled.append((Job(spec, stream, seed), outcome_of(NotApplicable(reason))))
                    continue
                if spec.recipe and model not in weights:
                    weights[model] = self._trainer.provide_weights(
                        spec, model, force, in_process=workers == 0
                    )
                if isinstance(found := weights.get(model), Outcome):
                    settled.append((Job(spec, stream, seed), found))
                else:
                    jobs.append(Job(spec, stream, seed, found))
        return jobs, settled


def _why_not(spec: AgentSpec, few_shot: bool) -> str | None:
    if few_shot and spec.mode == "offline":
        return "Offline agents do not run few-shot streams."
    if few_shot and not spec.agent.few_shot:
        return "To run few-shot streams, answer from self.logits(obs) and set few_shot = True."
    return None
