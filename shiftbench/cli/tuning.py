"""The `tune` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import shiftbench as sb
from shiftbench.cli.options import Data, DeviceOption


def tune(
    agents: Annotated[
        list[str],
        Argument(metavar="AGENT...", help="Names or .py files. In name:steps=2, steps is fixed."),
    ],
    suite: Annotated[
        str, Argument(metavar="SUITE", help="A shipped suite's name, or a .toml file.")
    ],
    trials: Annotated[
        int | None, Option(metavar="N", help="By default, the suite's budget.")
    ] = None,
    streams: Annotated[
        list[str] | None,
        Option("--stream", metavar="S", help="Repeatable. By default, the suite's budget."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="One file for all the agents. By default tuned/AGENT.toml."),
    ] = None,
    data: Data = None,
    device: DeviceOption = "auto",
    workers: Annotated[
        int | None, Option(metavar="N", help="As for run. It does not change the outcome.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Run every trial afresh.")] = False,
) -> None:
    """Search agents' declared settings on a suite's tuning streams."""
    outcomes = sb.tune(
        agents,
        suite,
        trials=trials,
        streams=streams,
        out=out,
        data=data,
        device=device,
        workers=workers,
        force=force,
    )
    for tuned in outcomes:
        table = tuned.trials.drop_duplicates()
        scores = (100 * table["score"]).map("{:.2f}".format).replace("nan", "failed")
        print(f"{tuned.agent}, starting from its defaults:")
        print(table.assign(score=scores).to_string(index=False, float_format="{:g}".format))
        best = ",".join(f"{key}={value}" for key, value in tuned.settings.items())
        print(f"Best: {best}\n" if tuned.file else "Every trial failed.\n")
    if files := dict.fromkeys(str(tuned.file) for tuned in outcomes if tuned.file):
        options = [word for file in files for word in ("--agent", file)]
        print(f"Run with:\n  {shlex.join(['shiftbench', 'run', suite, *options])}")
    raise Exit(0 if all(tuned.file for tuned in outcomes) else 1)
