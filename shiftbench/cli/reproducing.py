"""The command that reproduces a paper."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import shiftbench as sb
from shiftbench.cli.options import Data, DeviceOption


def reproduce(
    paper: Annotated[str, Argument(metavar="lstm-affine|esbn")],
    tables: Annotated[
        list[str] | None,
        Option("--table", metavar="N", help="A number, or an item's name. Repeatable."),
    ] = None,
    tier: Annotated[str, Option(metavar="cpu|paper", help="Or a .toml file like theirs.")] = "cpu",
    seeds: Annotated[int | None, Option(metavar="N", help="By default, the tier's number.")] = None,
    precision: Annotated[
        str, Option(metavar="float32|bfloat16", help="For the ResNets' blocks.")
    ] = "float32",
    stored: Annotated[
        bool, Option("--stored", help="Run nothing: report the runs that the folder holds.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="By default results/PAPER-TIER.")
    ] = None,
    data: Data = None,
    device: DeviceOption = "auto",
    workers: Annotated[int | None, Option(metavar="N", help="By default one per core.")] = None,
) -> None:
    """Regenerate a paper's tables and figures beside its own."""
    result = sb.reproduce(
        paper,
        tables,
        tier=tier,
        seeds=seeds,
        precision=precision,
        stored=stored,
        out=out,
        data=data,
        device=device,
        workers=workers,
    )
    print(result.markdown)
    print(f"The tables and figures are in {result.folder}")
    raise Exit(1 if result.failures else 0)
