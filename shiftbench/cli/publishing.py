"""The commands that publish results and verify them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import shiftbench as sb
from shiftbench.cli.options import Data, DeviceOption


def publish(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders of results.")],
    out: Annotated[Path, Option(metavar="BOARD", help="The folder to add them to.")],
    agents: Annotated[
        list[str] | None,
        Option("--agent", metavar="FILE", help="Your agent, to include with its checkpoint."),
    ] = None,
    data: Data = None,
) -> None:
    """Pack results into a board, or an entry that others can verify."""
    results = sb.publish(*folders, out=out, agents=agents or (), data=data)
    print(f"{out} holds {len(results.traces):,} runs, with their tables and plots.")


def verify(
    folders: Annotated[
        list[str] | None,
        Argument(metavar="[DIR|SUITE]...", help="Results, or shipped boards. By default starter."),
    ] = None,
    sample: Annotated[
        int | None, Option(metavar="N", help="How many runs to redo. By default, 3 quick ones.")
    ] = None,
    rerun_all: Annotated[bool, Option("--all", help="Redo every run.")] = False,
    agents: Annotated[
        list[str] | None,
        Option("--agent", metavar="A", help="Redo only this name, or this file, which is run."),
    ] = None,
    streams: Annotated[
        list[str] | None, Option("--stream", metavar="S", help="Redo only this stream.")
    ] = None,
    seeds: Annotated[
        list[int] | None, Option("--seed", metavar="N", help="Redo only this seed.")
    ] = None,
    suite: Annotated[
        str | None, Option(metavar="FILE", help="The suite, if it is not a shipped one.")
    ] = None,
    data: Data = None,
    device: DeviceOption = "auto",
    workers: Annotated[int | None, Option(metavar="N", help="As for run.")] = None,
) -> None:
    """Check stored tables and records, and rerun a sample.

    Exits with 1 if anything differs, and with 2 if anything could not be checked.
    """
    verification = sb.verify(
        *folders or (),
        sample=sample,
        rerun_all=rerun_all,
        agents=agents or (),
        streams=streams or (),
        seeds=seeds or (),
        suite=suite,
        data=data,
        device=device,
        workers=workers,
    )
    print(verification)
    raise Exit(1 if verification.failures else 2 if verification.unchecked else 0)
