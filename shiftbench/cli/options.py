"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SuiteArgument = Annotated[
    str, Argument(metavar="[SUITE]", help="A shipped suite's name, or a .toml file.")
]
Agents = Annotated[
    list[str] | None,
    Option(
        "--agent",
        metavar="A",
        help="A name, name:lr=1e-4,steps=2, or a .py file. Repeatable. By default, the suite's.",
    ),
]
Streams = Annotated[
    list[str] | None,
    Option("--stream", metavar="S", help="Repeatable. By default, every scored stream."),
]
Data = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Datasets and caches. By default $SHIFTBENCH_DATA, then your cache folder.",
    ),
]
DeviceOption = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
