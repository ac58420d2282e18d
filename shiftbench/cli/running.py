"""The commands that run, check and train."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import shiftbench as sb
from shiftbench.cli.options import Agents, Data, DeviceOption, Streams, SuiteArgument


def run(
    suite: SuiteArgument = "starter",
    agents: Agents = None,
    streams: Streams = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="How many seeds. By default, the suite's number.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where results go. By default results/SUITE.")
    ] = None,
    data: Data = None,
    device: DeviceOption = "auto",
    workers: Annotated[
        int | None,
        Option(metavar="N", help="By default one per core (up to 8) or GPU. 0 runs in-process."),
    ] = None,
    sweep: Annotated[
        str | None,
        Option(
            metavar="FACTOR=A,B",
            help="Run each stream at these values of batch_size, severity, concentration or "
            "unknown_share.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Run again what DIR holds already.")] = False,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop and fail a job that takes longer.")
    ] = None,
    executor: Annotated[
        str,
        Option(metavar="local|ray|slurm", help="With any options: slurm:partition=gpu,gpus=1."),
    ] = "local",
    precision: Annotated[
        str, Option(metavar="float32|bfloat16", help="bfloat16 runs agents under autocast.")
    ] = "float32",
    tf32: Annotated[
        bool | None,
        Option(help="TF32 everywhere on a GPU, or nowhere. By default, in convolutions alone."),
    ] = None,
    deterministic: Annotated[
        bool, Option(help="Whether a GPU keeps to cuDNN kernels that repeat exactly.")
    ] = True,
) -> None:
    """Run agents on a suite; write scores, leaderboard and plots."""
    results = sb.run(
        suite,
        agents,
        streams=streams,
        seeds=seeds,
        out=out,
        data=data,
        device=device,
        workers=workers,
        sweep=sweep,
        force=force,
        timeout=timeout,
        executor=executor,
        precision=precision,
        tf32=tf32,
        deterministic=deterministic,
    )
    from shiftbench.report.terminal import print_leaderboard

    print_leaderboard(results)
    print(f"Scores, leaderboard and plots are in {results.folder}")
    raise Exit(1 if results.failures else 0)


def check(
    agent: Annotated[str, Argument(help="A name, name:key=value, or a .py file.")],
    suite: Annotated[str, Option(help="The suite whose model and images to use.")] = "starter",
    data: Data = None,
    device: DeviceOption = "auto",
) -> None:
    """Test an agent's outputs, reset and seeding."""
    conformance = sb.check_agent(agent, suite=suite, device=device, data=data)
    print(conformance)
    raise Exit(0 if conformance else 1)


def train(
    suite: SuiteArgument = "starter",
    agents: Agents = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="By default trained/SUITE, or a .toml file's own folder."),
    ] = None,
    data: Data = None,
    device: DeviceOption = "auto",
) -> None:
    """Train a suite's source models and agents' checkpoints."""
    file = sb.train(suite, agents, out=out, data=data, device=device)
    print(f"The checkpoints are in {file.parent / 'checkpoints'}. Use them with:")
    print(f"  {shlex.join(['shiftbench', 'run', str(file)])}")
