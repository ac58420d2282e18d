"""The `init` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import shiftbench as sb
from shiftbench.cli.options import Data


def init(
    images: Annotated[
        str | None,
        Argument(metavar="[ROOT]", help="A folder, a manifest, .npz arrays or file.py:factory."),
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help="Write an agent's template instead of a suite.")
    ] = None,
    source: Annotated[
        str | None, Option(metavar="DOMAIN", help="The domain to train the model on.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="M",
            help="timm:NAME, torchvision:NAME, a built-in or file.py:factory. "
            "By default an ImageNet ResNet-18.",
        ),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="Trained weights, to use as they are.")
    ] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="By default, the model's own input size.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default suite.toml, or NAME.py.")
    ] = None,
    data: Data = None,
) -> None:
    """Write a suite for your own images and model, or a new agent."""
    if agent is not None:
        if any(option is not None for option in (images, source, model, weights, size)):
            raise sb.InputError("--agent writes an agent, and takes no other option but --out.")
        file = str(sb.init_agent(agent, out))
        print(f"Wrote {file}. Edit it, then:")
        for words in (["check", file], ["tune", file, "starter"], ["run", "--agent", file]):
            print(f"  {shlex.join(['shiftbench', *words])}")
        return
    if images is None:
        raise sb.InputError("Name your images, or give --agent NAME for an agent's template.")
    out = out or Path("suite.toml")
    sb.init_suite(images, out, source=source, model=model, weights=weights, size=size, data=data)
    print(f"Wrote {out}. Read it, then:")
    for command in ("show", "run"):
        print(f"  {shlex.join(['shiftbench', command, str(out)])}")
