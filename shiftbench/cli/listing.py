"""The `list` command."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from shiftbench.errors import unknown_name


def list_names(
    kind: Annotated[
        str | None,
        Argument(metavar="[agents|suites|streams|datasets|models]", help="By default, all."),
    ] = None,
    suite: Annotated[str, Option(help="The suite whose streams to list.")] = "starter",
) -> None:
    """List agents, suites, streams, datasets or models."""
    sections: dict[str, Callable[[], dict[str, str]]] = {
        "agents": _agents,
        "suites": _suites,
        "streams": lambda: _streams(suite),
        "datasets": _datasets,
        "models": _models,
    }
    if kind is not None and kind not in sections:
        raise unknown_name("kind", kind, sections)
    for name in [kind] if kind else sections:
        entries = sections[name]()
        width = max(map(len, entries))
        print(f"{name.capitalize()}:")
        for key, text in entries.items():
            print(f"  {key:{width}}  {text}".replace("\n", "\n" + " " * (width + 4)).rstrip())


def _summary(documented: Any) -> str:
    return inspect.cleandoc(documented.__doc__ or "").partition("\n")[0]


def _agents() -> dict[str, str]:
    from shiftbench.agents.registry import agent_names
    from shiftbench.agents.spec import parse_agents

    entries = {}
    for name in agent_names():
        (spec,) = parse_agents(name)
        if spec.frozen:
            entries[name] = "The same checkpoint, with adaptation off."
        else:
            settings = ",".join(f"{key}={value}" for key, value in spec.values.items())
            entries[name] = f"{_summary(spec.agent)}\n  {settings}"
    return entries


def _suites() -> dict[str, str]:
    from shiftbench.files import shipped_boards
    from shiftbench.store import holds_traces
    from shiftbench.suites.suite import find_suite, read_suite

    return {
        name: f"{'measured' if holds_traces(board) else 'no board':8}  "
        + read_suite(find_suite(name)).description
        for name, board in shipped_boards().items()
    }


def _streams(name: str) -> dict[str, str]:
    from shiftbench.suites.suite import find_suite, read_suite

    suite = read_suite(find_suite(name))
    entries = {}
    for key, stream in (suite.streams | suite.tuning).items():
        count = "all" if stream.samples is None else f"{stream.samples:,}"
        entries[key] = f"{stream.description} ({count} {suite.split_of(key)} samples)"
    return entries


def _datasets() -> dict[str, str]:
    from shiftbench.data import DATASETS

    return {name: _summary(DATASETS.get(name)) for name in DATASETS.names()}


def _models() -> dict[str, str]:
    from shiftbench.models import MODELS

    return {name: _summary(MODELS.get(name)) for name in MODELS.names()}
