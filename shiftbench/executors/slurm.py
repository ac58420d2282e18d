"""A Slurm job array, submitted through submitit."""

import shlex
import shutil
import signal
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from time import sleep
from typing import Any, Literal

import torch
from pydantic import Field

from shiftbench.errors import InputError
from shiftbench.executors.executor import WORKER_ENVIRONMENT, Cluster, R, T
from shiftbench.executors.slurm_monitor import JobMonitor, create_exit_trap
from shiftbench.files import make_folder, state_folder

AT_ONCE = 256
LARGEST_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""
SECONDS_BETWEEN_POLLS = 0.5


@dataclass
class _JobArray:
    """One submission. Slurm throttles each array separately."""

    jobs: dict[int, Any]
    """The submitit jobs that have not ended, by item index."""
    throttle: int

    @property
    def slot_count(self) -> int:
        """The maximum number of its jobs that can run at once."""
        return min(self.throttle, len(self.jobs))


class Slurm(Cluster):
    library = "submitit"
    extra = "slurm"

    gpus: int = Field(default=0, ge=0, le=1)
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str | None = None
    wckey: str | None = None
    minutes: int = Field(default=240, ge=1)
    """The time limit of each job. One that runs out carries on from its checkpoint, as a retry."""
    memory_gb: int = Field(default=8, ge=1)
    setup: str | None = None
    """A shell command that runs before each job, such as `module load cuda`."""
    folder: Path | None = None
    """For submitted jobs and their logs. It holds pickles, so nobody else may write to it."""
    cluster: Literal["slurm", "local"] = "slurm"
    """`local` tries the same jobs on this machine, without Slurm."""

    def check(self) -> None:
        super().check()
        if self.cluster == "slurm" and not shutil.which("sbatch"):
            raise InputError(
                "There is no sbatch here. Run on a login node, or try slurm:cluster=local."
            )

    def map(
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        workers: int | None,
        device: torch.device,
        abandoned: Callable[[], None] | None = None,
    ) -> Generator[tuple[T, R | str], None, None]:
        parent = make_folder(self.folder.expanduser() if self.folder else state_folder() / "slurm")
        folder = Path(mkdtemp(dir=parent)).absolute()
        is_slurm = self.cluster == "slurm"
        limit = workers or (AT_ONCE if is_slurm else 1)
        monitor = JobMonitor(folder, is_slurm)
        waiting = list(range(len(items)))
        arrays: list[_JobArray] = []
        deaths: Counter[int] = Counter()
        call, keep_logs = partial(_call, function), False
        try:
            while waiting or arrays:
                free_slots = limit - sum(array.slot_count for array in arrays)
                if waiting and free_slots:
                    # An array keeps its throttle to its end, so only one with every slot is large.
                    # The local executor has no throttle.
                    size = LARGEST_ARRAY if is_slurm and not arrays else free_slots
                    indices, waiting = waiting[:size], waiting[size:]
                    jobs = self._submit_array(folder, call, [items[i] for i in indices], free_slots)
                    arrays.append(_JobArray(dict(zip(indices, jobs, strict=True)), free_slots))
                sleep(SECONDS_BETWEEN_POLLS)
                ended = monitor.find_ended([job for a in arrays for job in a.jobs.values()])
                for array in arrays:
                    for index in [i for i, job in array.jobs.items() if job.job_id in ended]:
                        succeeded, result = monitor.collect_result(array.jobs.pop(index))
                        if not succeeded:
                            deaths[index] += 1
                            if deaths[index] <= self.retries:
                                waiting.append(index)
                                continue
                            result, keep_logs = f"{result}\nThe logs are in {folder}.", True
                        yield items[index], result
                arrays = [array for array in arrays if array.jobs]
        finally:
            for array in arrays:
                for job in array.jobs.values():
                    job.cancel(check=False)
            if not keep_logs:
                shutil.rmtree(folder, ignore_errors=True)

    def _submit_array(
        self, folder: Path, function: Callable[[T], R], items: Sequence[T], throttle: int
    ) -> list[Any]:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        try:
            return self._create_executor(folder, throttle).map_array(function, items)
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(f"Slurm refused the jobs: {error}") from None

    def _create_executor(self, folder: Path, throttle: int) -> Any:
        import submitit

        own_setup = [self.setup] if self.setup else []
        gpu_count = 0 if self.gres else self.gpus
        if self.cluster == "local":
            local = submitit.LocalExecutor(folder)
            local.update_parameters(
                timeout_min=self.minutes, gpus_per_node=gpu_count, setup=own_setup
            )
            return local
        exports = [f"export {name}={shlex.quote(v)}" for name, v in WORKER_ENVIRONMENT.items()]
        # `AutoExecutor` would replace wckey=None with "submitit", which some clusters refuse.
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(
            job_name="shiftbench",
            time=self.minutes,
            mem=f"{self.memory_gb}GB",
            cpus_per_task=1,
            gpus_per_node=gpu_count or None,
            partition=self.partition,
            account=self.account,
            qos=self.qos,
            constraint=self.constraint,
            gres=self.gres,
            wckey=self.wckey,
            array_parallelism=throttle,
            setup=[*create_exit_trap(folder), *exports, *own_setup],
        )
        return executor


def _call(function: Callable[[T], R], item: T) -> R:
    # Submitit's handlers raise inside the job, where running out of time would pass for a bug.
    for warning in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(warning, signal.SIG_DFL)
    return function(item)
