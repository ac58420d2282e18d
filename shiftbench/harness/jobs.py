"""A job: one agent on one stream with one seed."""

import gc
import traceback
from collections.abc import Generator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shiftbench.agents.agent import Agent
from shiftbench.agents.factory import deploy
from shiftbench.agents.spec import AgentSpec
from shiftbench.compute import RandomStates, in_precision, repeatable
from shiftbench.envs import StreamEnv
from shiftbench.envs.actions import DEFAULT_THRESHOLD
from shiftbench.errors import ActionError, InputError, NotApplicable
from shiftbench.files import file_stem, make_folder
from shiftbench.harness.loop import Answers, Playback
from shiftbench.harness.pace import declared_cost
from shiftbench.harness.snapshots import Snapshots
from shiftbench.harness.threshold import fit_threshold
from shiftbench.inputs import Inputs, adopt_inputs, get_recording
from shiftbench.progress import notify
from shiftbench.store import Cell
from shiftbench.suites import Benchmark
from shiftbench.traces import Numerics, Status

type Slices[Result] = Generator[Playback, None, Result]

REPLAYED_BATCHES = 4
MEMORY_ADVICE = (
    "The job ran out of memory. Run the same command with fewer --workers: only the failed jobs "
    "run again. If one alone does not fit, try --precision bfloat16 or a smaller batch_size."
)


class Replay(NamedTuple):
    """Limits a job to the first batches of its stream, for comparison with a stored run."""

    threshold: float | None


@dataclass(frozen=True)
class Job:
    spec: AgentSpec
    stream: str
    seed: int
    weights: Path | None = None
    """The agent's own checkpoint."""
    key: str | None = None
    replay: Replay | None = None

    @property
    def cell(self) -> Cell:
        return self.stream, self.seed


@dataclass(frozen=True)
class Outcome:
    status: Status
    error: str | None = None
    answers: Answers | None = None
    threshold: float | None = None
    as_keyed: bool = True
    """False if the worker's libraries were not those that the job's key describes."""
    inputs: Inputs = field(default_factory=dict)
    prefix: tuple[np.ndarray, np.ndarray] | None = None
    """The predictions and confidences of a replay."""
    has_timed_out: bool = False


def outcome_of(error: BaseException) -> Outcome:
    """Errors that explain themselves keep only their message; bugs keep their traceback."""
    if isinstance(error, NotApplicable):
        return Outcome("not applicable", str(error))
    if isinstance(error, ActionError | InputError):
        return Outcome("failed", str(error))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
        return Outcome("failed", f"{MEMORY_ADVICE}\n{error}".rstrip())
    return Outcome("failed", "".join(traceback.format_exception(error)).rstrip())


class Stage(NamedTuple):
    """A job in mid-stream."""

    stream: str
    """The job's own, or the one on which its threshold is being fitted."""
    threshold: float | None
    playback: Playback
    generators: RandomStates
    inputs: Inputs


@dataclass(frozen=True)
class Workbench:
    """What all the jobs of one run share."""

    benchmark: Benchmark
    device: torch.device
    numerics: Numerics
    scratch: Path
    """Removed when the run ends."""
    unfinished: Path
    secret: bytes = field(repr=False)
    seconds_between_saves: float

    def run(self, job: Job) -> Outcome:
        slices = self.run_in_slices(job)
        try:
            while True:
                next(slices)
        except StopIteration as stop:
            return stop.value
        finally:
            slices.close()

    def run_in_slices(self, job: Job, frames: Tensor | None = None) -> Slices[Outcome]:
        """Run a job, and yield before each few steps.

        Args:
            frames: The images of the job's stream, if they are rendered already.
        """
        snapshots, numerics = self.snapshots(job), self.numerics
        try:
            with repeatable(
                job.seed, self.device, tf32=numerics.tf32, deterministic=numerics.deterministic
            ):
                if job.replay:
                    outcome = self._replay(job, job.replay)
                else:
                    outcome = yield from self._run(job, snapshots, frames)
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error)
        if not job.replay:
            snapshots.discard()
        self.free_gpu()
        return outcome

    def snapshots(self, job: Job) -> Snapshots:
        """Those of a job without a key serve only this run's retries."""
        name = f"{job.spec.label} on {job.stream}, seed {job.seed}"
        file = (self.unfinished if job.key else self.scratch) / file_stem(name)
        secret = self.secret + (job.key or self.scratch.name).encode()
        return Snapshots(file, secret, name, self.seconds_between_saves)

    def _replay(self, job: Job, replay: Replay) -> Outcome:
        env = self._open_stream(job, job.stream, replay.threshold)
        with in_precision(self.numerics.precision, self.device):
            prefix = self._start_playback(job, env).play_prefix(env, REPLAYED_BATCHES)
        return Outcome("ok", prefix=prefix)

    def _run(self, job: Job, snapshots: Snapshots, frames: Tensor | None) -> Slices[Outcome]:
        stage: Stage | Outcome | None = snapshots.load()
        if isinstance(stage, Outcome):  # it ended, but the others in its group did not
            return stage
        if stage and not adopt_inputs(stage.inputs):
            stage = None
        threshold = stage.threshold if stage else None
        if stage:
            notify(f"{snapshots.name}: resuming {stage.stream} after {stage.playback.seen:,}.")
        tuning = self.benchmark.suite.stream(job.stream).threshold_stream
        if tuning and not (stage and stage.stream != tuning):
            # This agent is thrown away, so nothing that it learns can reach the scored stream.
            answers, env = yield from self._play(job, tuning, 1, stage, snapshots, None)
            target, stage = env.plan.scored["target"], None
            threshold = None
            if not answers.rejects_by_itself:
                scores = answers.prediction, answers.unknown_score
                threshold = fit_threshold(target, *scores, env.plan.choices)
        answers, _ = yield from self._play(job, job.stream, threshold, stage, snapshots, frames)
        return Outcome("ok", answers=answers, threshold=threshold)

    def _play(
        self,
        job: Job,
        stream: str,
        threshold: float | None,
        stage: Stage | None,
        snapshots: Snapshots,
        frames: Tensor | None,
    ) -> Slices[tuple[Answers, StreamEnv]]:
        env, recording = self._open_stream(job, stream, threshold), get_recording()
        if frames is not None:
            env.frames.use_rendered(frames)
        self.free_gpu()

        def save_if_due() -> None:
            if not snapshots.due:
                return
            if recording and recording.has_global_changes():
                snapshots.disable("it changes module-level or class-level state.")
            else:
                inputs = recording.inputs if recording else {}
                snapshots.save(
                    Stage(stream, threshold, playback, RandomStates(self.device), inputs)
                )

        with in_precision(self.numerics.precision, self.device):
            playback = stage.playback if stage else self._start_playback(job, env)
        if stage:
            stage.generators.restore()
        while True:
            yield playback
            with in_precision(self.numerics.precision, self.device):
                if not playback.advance(env):
                    return playback.collect_answers(), env
            save_if_due()

    def _open_stream(self, job: Job, stream: str, threshold: float | None) -> StreamEnv:
        env = StreamEnv(
            stream,
            self.benchmark,
            device=None if self.device.type == "cpu" else self.device,
            threshold=DEFAULT_THRESHOLD if threshold is None else threshold,
            frame_store=self._select_frame_store(job),
        )
        env.reset(seed=job.seed)
        return env

    def _select_frame_store(self, job: Job) -> Path:
        """A user's patch can change the frames that its job renders, so those are not shared."""
        if job.spec.is_shipped:
            return self.scratch
        return make_folder(self.scratch / file_stem(f"frames-{job.spec.name}"))

    def _start_playback(self, job: Job, env: StreamEnv) -> Playback:
        cost = declared_cost(speed, job.spec) if (speed := env.stream.speed) else None
        return Playback(env, self._agent(job), job.seed, cost)

    def free_gpu(self) -> None:
        """An earlier agent must neither count towards this one's memory, nor crowd other jobs."""
        if self.device.type == "cuda":
            gc.collect()
            with suppress(RuntimeError):  # a broken context is the next job's to report
                torch.cuda.empty_cache()

    def _agent(self, job: Job) -> Agent:
        name = self.benchmark.suite.model_of(job.stream)
        source = deepcopy(self.benchmark.source_data(name)) if job.spec.prepares else None
        model = self.benchmark.source_model(name)
        return deploy(job.spec, model, self.device, job.seed, source, job.weights)
