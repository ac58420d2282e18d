"""The `show` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import shiftbench as sb
from shiftbench.cli.options import Data, Streams, SuiteArgument

MOST_STAYS = 40


def show(
    suite: SuiteArgument = "starter",
    streams: Streams = None,
    seed: Annotated[int, Option(help="The seed to plan for.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the pictures. By default results/SUITE/show.")
    ] = None,
    data: Data = None,
) -> None:
    """Print streams' schedules and draw their images over time."""
    from shiftbench.files import file_stem
    from shiftbench.report.files import save_figure

    benchmark = sb.load_benchmark(suite, data)
    out = out or Path("results", file_stem(benchmark.suite.name), "show")
    names = streams or benchmark.suite.streams
    for name, preview in {name: sb.Preview(benchmark, name, seed) for name in names}.items():
        stream, picture = benchmark.suite.stream(name), out / f"{file_stem(name)}.png"
        print(": ".join(filter(None, [name, stream.description])))
        print(preview.delivery())
        print(preview.schedule().round(2).to_string(index=False, max_rows=MOST_STAYS))
        save_figure(preview.plot(), picture)
        print(f"Its images are in {picture}\n")
