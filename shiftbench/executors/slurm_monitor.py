"""Detection of the Slurm jobs that have ended.

submitit's `Job.done()` is not used for this. It is true for every state outside a short list,
including SUSPENDED, and without `sacct` it is never true for a job that was killed.
"""

import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

TERMINAL_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"PREEMPTED", "TIMEOUT"}
)
"""From "Job state codes" in squeue(1). A job in any other state may still run."""
NOT_IN_QUEUE = "no longer in the queue"
SCRIPT_EXITED = "its batch script has exited"
MIN_QUERY_INTERVAL_SECONDS, MAX_QUERY_INTERVAL_SECONDS = 2.0, 30.0
"""Between these bounds, the interval between queries is a tenth of the elapsed time."""
QUERY_TIMEOUT_SECONDS = 60
RESULT_TIMEOUT_SECONDS = 15.0
"""How long after a job's end its result may take to appear, or Slurm to requeue the job."""
LOG_LINE_COUNT = 40


def create_exit_trap(directory: Path) -> list[str]:
    """Return batch script lines that create `<job id>.exited` in `directory` when it exits."""
    job_id = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    return [
        f'shiftbench_exit_file={shlex.quote(str(directory))}/"{job_id}.exited"',
        'rm -f "$shiftbench_exit_file"',  # A requeued job keeps its id.
        "trap 'touch \"$shiftbench_exit_file\"' EXIT",
    ]


class JobMonitor:
    """Follows submitit jobs whose files are in `directory`."""

    def __init__(self, directory: Path, is_slurm: bool) -> None:
        self._directory, self._is_slurm = directory, is_slurm
        self._start_time, self._next_query_time = monotonic(), -inf
        self._end_states: dict[str, str] = {}
        self._end_times: dict[str, float] = {}

    def find_ended(self, jobs: Sequence[Any]) -> set[str]:
        """Return the ids of the jobs that have a result or will never have one."""
        if not self._is_slurm:
            return {job.job_id for job in jobs if job.done()}
        with suppress(OSError):  # As in submitit, this refreshes NFS's attribute cache.
            self._directory.chmod(self._directory.stat().st_mode)
        ended = {job.job_id for job in jobs if job.paths.result_pickle.exists()}
        pending = [job.job_id for job in jobs if job.job_id not in ended]
        now = monotonic()
        if pending and now >= self._next_query_time:
            interval = max((now - self._start_time) / 10, MIN_QUERY_INTERVAL_SECONDS)
            self._next_query_time = now + min(interval, MAX_QUERY_INTERVAL_SECONDS)
            self._end_states = self._query_end_states(pending)
            self._end_times = {key: self._end_times.get(key, now) for key in self._end_states}
            ended |= {
                key for key, time in self._end_times.items() if now - time >= RESULT_TIMEOUT_SECONDS
            }
        return ended

    def collect_result(self, job: Any) -> tuple[bool, Any]:
        """Return (True, the result) for an ended job, or else (False, why it has none)."""
        from submitit.core.utils import UncompletedJobError

        if job.paths.result_pickle.exists():
            try:
                return True, job.result()
            except UncompletedJobError as error:
                return False, str(error)
        if self._is_slurm:
            # If Slurm requeued it after all, it must not run beside its retry.
            _run_command(["scancel", job.job_id])
        state = self._end_states.get(job.job_id, "its process has exited")
        log = []
        with suppress(OSError):
            log = job.paths.stderr.read_text(errors="replace").splitlines()[-LOG_LINE_COUNT:]
        return False, "\n".join([f"Job {job.job_id} ended without a result: {state}.", *log])

    def _query_end_states(self, job_ids: Sequence[str]) -> dict[str, str]:
        """Return the state of each job that has ended, from the first source that knows it."""
        array_ids = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
        if (states := _query_squeue(array_ids)) is not None:
            states = {job_id: states.get(job_id, NOT_IN_QUEUE) for job_id in job_ids}
        else:
            exited = [i for i in job_ids if (self._directory / f"{i}.exited").exists()]
            states = dict.fromkeys(exited, SCRIPT_EXITED) | _query_sacct(array_ids)
        end_states = TERMINAL_STATES | {NOT_IN_QUEUE, SCRIPT_EXITED}
        return {job_id: states[job_id] for job_id in job_ids if states.get(job_id) in end_states}


def _query_squeue(array_ids: str) -> dict[str, str] | None:
    """Return the state of each job that the controller holds, or None if it does not answer."""
    options = ["--noheader", "--array", "--states=all", "--format=%i %T", f"--jobs={array_ids}"]
    process = _run_command(["squeue", *options])
    if process.returncode:
        # With a single id that the controller has purged, squeue fails.
        return {} if "Invalid job id" in process.stderr else None
    rows = map(str.split, process.stdout.splitlines())
    return {row[0]: row[1] for row in rows if len(row) == 2}


def _query_sacct(array_ids: str) -> dict[str, str]:
    """Return the state of each job that the accounting database holds, if there is one."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    process = _run_command(["sacct", "-o", "JobID,State", "--parsable2", "-j", array_ids])
    rows = {} if process.returncode else SlurmInfoWatcher().read_info(process.stdout)
    # A state may have a suffix, as in "CANCELLED by 1000".
    return {job_id: row.get("State", "").partition(" ")[0] for job_id, row in rows.items()}


def _run_command(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Run `command`. If it is missing or times out, return a nonzero code."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=QUERY_TIMEOUT_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
