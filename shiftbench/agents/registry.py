"""Agents by name, from baselines, users' files and installed packages."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from shiftbench.agents.agent import Agent, Recipe, overrides
from shiftbench.code_state import CodeState
from shiftbench.compute import seeded
from shiftbench.errors import InputError
from shiftbench.fingerprint import fingerprint
from shiftbench.import_graph import import_graph
from shiftbench.inputs import record_inputs
from shiftbench.registry import Registry
from shiftbench.settings import Settings
from shiftbench.source_code import fingerprint_packages, list_user_classes, pin_class_fingerprints
from shiftbench.user_code import contain_side_effects, find_new_user_modules, run_file

FROZEN_SUFFIX = "-frozen"
IMPORT_SEED = 0
"""Agent files are imported under this seed, so that every import gives the same module."""

A = TypeVar("A", bound=type[Agent])


class AgentFile(NamedTuple):
    """A user's file as it was when it was read."""

    path: Path
    module: str
    sources: tuple[tuple[Path, bytes], ...]
    """Its content, and that of the user's files that it imports."""
    packages: tuple[str, ...]
    """The installed or large packages that those import."""
    state: str
    """A fingerprint of those packages, of what the import read, and of the values that it left."""


AGENT_FILES: WeakKeyDictionary[type[Agent], AgentFile] = WeakKeyDictionary()


def _load_baselines() -> None:
    import_module("shiftbench.baselines")


AGENTS: Registry[type[Agent]] = Registry("agent", _load_baselines)


def register(name: str) -> Callable[[A], A]:
    """A class decorator that makes an agent known as `name`."""
    if not isinstance(name, str):
        raise InputError('register needs a name: write @sb.register("my-agent").')
    check_name(name)

    def decorate(agent: A) -> A:
        check_class(agent)
        AGENTS.add(name, agent)
        return agent

    return decorate


def check_name(name: str) -> None:
    if not name.strip() or ":" in name or not name.isprintable() or name.endswith((".py", ".toml")):
        raise InputError(
            f"{name!r} cannot name an agent: use printable text without ':', '.py' or '.toml'."
        )


def check_class(agent: type[Agent]) -> None:
    if not (inspect.isclass(agent) and issubclass(agent, Agent)):
        raise InputError(f"{agent!r} must be a subclass of sb.Agent or sb.NormAgent.")
    name = agent.__name__
    if inspect.isabstract(agent):
        raise InputError(f"{name} must define {' and '.join(sorted(agent.__abstractmethods__))}.")
    if not issubclass(agent.Settings, Settings):
        raise InputError(f"{name}.Settings must be a subclass of sb.Settings.")
    if agent.Recipe is not None and not issubclass(agent.Recipe, Recipe):
        raise InputError(f"{name}.Recipe must be a subclass of sb.Recipe.")
    if overrides(agent, "__init__") and not overrides(agent, "reset"):
        raise InputError(
            f"{name} defines __init__, but the inherited reset keeps only what setup(self) "
            "creates. Move the code to setup, and any arguments to a Settings class."
        )


def has_frozen_form(agent: type[Agent]) -> bool:
    """Whether `<name>-frozen` exists: the agent's own checkpoint, with adaptation off."""
    return agent.Recipe is not None and agent.adapts


def agent_names() -> list[str]:
    frozen = [name + FROZEN_SUFFIX for name, a in AGENTS.loaded().items() if has_frozen_form(a)]
    return sorted({*AGENTS.names(), *frozen})


def load_agent_file(file: str | Path) -> list[str]:
    """Run a user's file as it is now, undo its side effects, and return the names it registers."""
    before, modules_before = dict(AGENTS.loaded()), dict(sys.modules)
    with contain_side_effects():
        with seeded(IMPORT_SEED), record_inputs() as recording:
            module = run_file(file)
        agents = {name: a for name, a in AGENTS.loaded().items() if a is not before.get(name)}
        names = [name for name, agent in agents.items() if agent.__module__ == module.__name__]
        if not names:
            raise InputError(
                f'{file} registers no agent. Put @sb.register("name") above the class.'
            )
        path, modules = Path(str(module.__file__)), find_new_user_modules(modules_before)
        graph = import_graph(path)
        roots = [modules[name] for name in sorted(modules)]
        state = fingerprint(
            fingerprint_packages(graph.packages),
            list(recording.inputs.values()),
            CodeState([module, *roots], [module.__name__]).fingerprint,
        )
        sources = tuple((other, source.content) for other, source in graph.sources.items())
        origin = AgentFile(path, module.__name__, sources, tuple(graph.packages), state)
        AGENT_FILES.update(
            {a: origin for a in agents.values() if a.__module__ in {*modules, module.__name__}}
        )
        recipes = [agent.Recipe for agent in agents.values() if agent.Recipe]
        classes = list_user_classes([*agents.values(), *recipes])
        pin_class_fingerprints(cls for cls in classes if cls.__module__ in modules)
    return names
