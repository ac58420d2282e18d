"""Running a suite from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shiftbench.agents.spec import AgentName
from shiftbench.agents.tuned import apply_shipped_tuning, suite_presets
from shiftbench.compute import Device
from shiftbench.files import StrPath, file_stem
from shiftbench.harness.hardware import choose_executor, choose_numerics
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import check_counts, check_timeout, select_agents, select_streams
from shiftbench.progress import notify
from shiftbench.store import stored_traces
from shiftbench.suites.benchmark import open_benchmark
from shiftbench.suites.suite import find_suite, read_suite
from shiftbench.suites.sweeps import SweepChoice, sweep_streams

if TYPE_CHECKING:
    from shiftbench.report.results import Results


def run(
    suite: StrPath = "starter",
    agents: Sequence[AgentName] | AgentName | None = None,
    *,
    streams: Sequence[str] | str | None = None,
    seeds: int | None = None,
    out: StrPath | None = None,
    data: StrPath | None = None,
    device: Device = "auto",
    workers: int | None = None,
    sweep: SweepChoice | None = None,
    force: bool = False,
    timeout: float | None = None,
    executor: str = "local",
    precision: str = "float32",
    tf32: bool | None = None,
    deterministic: bool = True,
) -> "Results":
    """Run agents on a suite's streams, and return their runs.

    Runs that `out` holds are reused if nothing that affects them has changed.
    A run that fails does not raise: see `Results.failures`. The report in `out` covers every run
    that was ever made there.

    Args:
        suite: A shipped suite's name or a `.toml` file.
        agents: Names, `name:key=value,...`, `.py` files or classes. By default, the suite's.
        streams: By default, every scored stream but the oracles, which run apart.
        seeds: How many, counting from 0. By default, the suite's number.
        out: The folder for traces and the report. By default, `results/<suite>`.
        data: The folder for datasets and caches.
        workers: Processes of one thread each. With 0, your agents run here, where a debugger
            can stop, unless there is a `timeout`.
        sweep: Run each stream at several values of a factor: `{"batch_size": [1, 16, 64]}`.
        force: Run everything afresh, and train the checkpoints of users' code again.
        timeout: The most seconds that a job may take. One that exceeds it is stopped, and fails.
        executor: `local`, `ray` or `slurm`, with any options: `slurm:partition=gpu,gpus=1`.
        precision: `float32`, or `bfloat16` for autocast.
        tf32: On a GPU, True allows TF32 everywhere and False nowhere. By default only cuDNN's
            convolutions and RNNs use it, as in PyTorch.
        deterministic: If False, cuDNN picks its fastest kernels, and reruns may differ.
    """
    file = find_suite(suite)
    spec = read_suite(file)
    agents = [agents] if isinstance(agents, str | Path | type) else agents
    chosen = select_agents(spec, agents)
    names = select_streams(spec, [streams] if isinstance(streams, str) else streams)
    if sweep is not None:
        spec, names = sweep_streams(spec, names, sweep)
    seeds = spec.seeds if seeds is None else seeds
    check_counts(seeds, workers)
    check_timeout(timeout)
    pool, target = choose_executor(executor, device, workers)
    numerics = choose_numerics(precision, tf32, deterministic, pool.job_device(target))
    if out is None:
        suffix = "-tuning" if names[0] in spec.tuning else ""
        suffix += "-oracle" if spec.stream(names[0]).reset_at_shifts else ""
        suffix += "" if sweep is None else "-sweep"
        out = Path("results", file_stem(spec.name) + suffix)
    folder = Path(out).expanduser()
    cells = [(name, seed) for name in names for seed in range(seeds)]
    benchmark = open_benchmark(spec, file, data)
    if (tuned := apply_shipped_tuning(benchmark)).settings != suite_presets(spec):
        # Its images and weights are a shipped suite's, which only loading them could show.
        benchmark = open_benchmark(tuned, file, data)
        chosen = select_agents(tuned, agents)
    runner = Runner(
        benchmark,
        cells,
        folder,
        target,
        numerics,
        pool,
        specs=chosen,
        timeout=timeout,
        retrain=force,
    )
    runner.report_clean_accuracy()
    try:
        traces = runner.run(chosen, workers, force)
    except KeyboardInterrupt:
        notify(f"Stopped. The finished runs are in {folder}, and the same command carries on.")
        raise
    # Imported once the workers have gone, to keep the peak memory down.
    from shiftbench.report.files import write_report
    from shiftbench.report.results import Results

    with runner.workspace.lock():  # or another run could replace this report with an older one
        write_report(Results(stored_traces(folder), folder), folder)
    return Results(traces, folder)
