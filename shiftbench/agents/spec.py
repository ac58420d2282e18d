"""An agent together with its settings, as a user names it."""

import inspect
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shiftbench.agents.agent import Agent, Frozen, Recipe, overrides
from shiftbench.agents.registry import (
    AGENT_FILES,
    AGENTS,
    FROZEN_SUFFIX,
    AgentFile,
    agent_names,
    check_class,
    has_frozen_form,
    load_agent_file,
)
from shiftbench.agents.tuned import Preset, read_tuned, suite_presets
from shiftbench.agents.wrappers import Wrapping
from shiftbench.code_state import CodeState
from shiftbench.errors import InputError, unknown_name
from shiftbench.fingerprint import fingerprint
from shiftbench.import_graph import ImportGraph, import_graph
from shiftbench.progress import notify
from shiftbench.settings import Settings
from shiftbench.source_code import (
    class_fingerprint,
    find_class_file,
    fingerprint_packages,
    list_user_classes,
)
from shiftbench.suites.suite import Suite
from shiftbench.traces import Tuning

AgentName = str | Path | type[Agent]
SuiteSettings = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class AgentSpec:
    name: str
    agent: type[Agent]
    settings: Settings
    recipe: Recipe | None
    chosen: tuple[str, ...] = ()
    """The settings that the user gave. They are part of the label."""
    frozen: bool = False
    """Whether this stands for the recipe's checkpoint alone."""
    file: AgentFile | None = None
    wrapping: Wrapping = field(default_factory=Wrapping)
    tuning: Tuning | None = None
    tuned: bool = False
    """Whether the user named a file of tuned settings. The label says so in one word."""
    trial: bool = False
    """Whether this is a step of a search, which needs no frozen form or control beside it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The settings before validation, from which `open_spec` parses them again."""

    @property
    def values(self) -> dict[str, Any]:
        recipe = self.recipe.model_dump(mode="json") if self.recipe else {}
        wrapping = self.wrapping.model_dump(mode="json", exclude_unset=True)
        return recipe | self.settings.model_dump(mode="json") | wrapping

    @property
    def label(self) -> str:
        chosen = [f"{key}={self.values[key]}" for key in sorted(self.chosen)]
        marks = ",".join([*chosen, "tuned"] if self.tuned else chosen)
        return f"{self.name}:{marks}" if marks else self.name

    @property
    def code(self) -> str:
        """A fingerprint of its source files, which is the same on every machine."""
        return class_fingerprint(self.agent, type(self.recipe))

    @cached_property
    def state(self) -> str | None:
        """A fingerprint of the packages and values that a user's code depends on."""
        return None if self.is_shipped else self._fingerprint_state(self.user_classes)

    @property
    def version(self) -> str:
        """`code` and `state` together."""
        return fingerprint(self.code, self.state) if self.state else self.code

    @cached_property
    def recipe_version(self) -> tuple[str, str]:
        """The `code` and `state` of a user's recipe alone, which its frozen form shares."""
        kind = type(self.recipe)
        return class_fingerprint(kind), self._fingerprint_state(list_user_classes([kind]))

    @property
    def user_classes(self) -> list[type]:
        return list_user_classes([self.agent, type(self.settings), type(self.recipe)])

    @property
    def is_shipped(self) -> bool:
        """Whether all of its code comes with shiftbench."""
        return not self.user_classes

    @property
    def has_user_recipe(self) -> bool:
        return bool(list_user_classes([type(self.recipe)]))

    @property
    def packages(self) -> set[str]:
        """The top-level modules that define its classes."""
        return {cls.__module__.partition(".")[0] for cls in self.user_classes}

    def list_own_files(self) -> set[Path]:
        """Return the user's files that define it, and those that they import."""
        if self.file:
            return set(dict(self.file.sources))
        return {file for graph in _build_import_graphs(self.user_classes) for file in graph.sources}

    def _fingerprint_state(self, classes: list[type]) -> str:
        if self.file:
            return self.file.state
        graphs = _build_import_graphs(classes)
        packages = {name: paths for graph in graphs for name, paths in graph.packages.items()}
        state = CodeState(classes, self.packages, bytecode=True)
        return fingerprint(fingerprint_packages(packages), state.fingerprint)

    @property
    def mode(self) -> str:
        if overrides(self.agent, "on_shift"):
            return "oracle"
        return "offline" if overrides(self.agent, "fit") else "online"

    @property
    def prepares(self) -> bool:
        return overrides(self.agent, "prepare")

    def controls(self, suite_settings: SuiteSettings | None = None) -> "list[AgentSpec]":
        """Its controls, each with those of the chosen settings that it has too."""
        found = []
        for name in () if self.trial else self.agent.controls:
            known = parse_agents(name)[0].values
            shared = {key: self.values[key] for key in self.chosen if key in known}
            found += parse_agents(name, suite_settings, **shared)
        return found

    def frozen_form(self) -> "AgentSpec | None":
        if self.recipe is None or self.frozen or self.trial or not has_frozen_form(self.agent):
            return None
        trained_with = type(self.recipe).model_fields
        chosen = tuple(key for key in self.chosen if key in trained_with)
        tuning = _narrowed(self.tuning, trained_with)
        return replace(
            self,
            name=self.name + FROZEN_SUFFIX,
            agent=Frozen,
            settings=Settings(),
            chosen=chosen,
            frozen=True,
            wrapping=Wrapping(),
            tuning=tuning,
            tuned=self.tuned and tuning is not None,
        )


def _build_import_graphs(classes: list[type]) -> list[ImportGraph]:
    return [import_graph(file) for file in dict.fromkeys(map(find_class_file, classes)) if file]


def suite_agents(suite: Suite, text: AgentName) -> list[AgentSpec]:
    """The agents meant by `text`, with the suite's own settings and shipped tuning."""
    specs = parse_agents(text, suite_presets(suite))
    for spec in specs:
        tuning = spec.tuning if spec.tuned else None
        if tuning and (tuning.suite, tuning.suite_version) != (suite.name, suite.version):
            notify(
                f"Warning: {spec.name} was tuned for {tuning.suite} version "
                f"{tuning.suite_version}, not for {suite.name} version {suite.version}."
            )
    return specs


def parse_agents(
    text: AgentName, suite_settings: SuiteSettings | None = None, /, **given: Any
) -> list[AgentSpec]:
    """The agents meant by a name, `name:key=value,...`, a `.py` or `.toml` file or a class."""
    suite_settings = suite_settings or {}
    if inspect.isclass(text):
        names = [name for name, agent in AGENTS.loaded().items() if agent is text]
        name = names[0] if names else text.__name__
        return [specify(name, text, suite_settings.get(name, {}), given)]
    if not isinstance(text, str | Path):
        raise InputError(f"Give an agent's name, file or class, not a {type(text).__name__}.")
    text = str(text)
    found = re.fullmatch(r"(.*?(\.py|\.toml))(?::(.*))?", text, re.DOTALL)
    if found and not re.search(r":\w+=", found[1]):
        file, given = found[1], _read_assignments(found[3] or "") | given
        if found[2] == ".toml":
            return _from_tuned(Path(file).expanduser(), given)
        return [named_agent(name, suite_settings, given) for name in load_agent_file(file)]
    name, _, assignments = text.partition(":")
    return [named_agent(name, suite_settings, _read_assignments(assignments) | given)]


def name_in(label: str) -> str:
    """The agent's name, without the settings that follow it in a label."""
    return label.partition(":")[0]


def _from_tuned(path: Path, given: Mapping[str, Any]) -> list[AgentSpec]:
    tuned, specs = read_tuned(path), []
    if not tuned.agents:
        raise InputError(f"{path} holds no tuned agent.")
    for file in dict.fromkeys(entry.file for entry in tuned.agents.values() if entry.file):
        load_agent_file(path.parent / file)
    for name, entry in tuned.agents.items():
        spec = named_agent(
            name, {name: tuned.preset(name, entry.inherited)}, {**entry.given, **given}
        )
        if entry.code not in (spec.version, spec.code):
            notify(f"Warning: the code of {name} has changed since {path} was written.")
        specs.append(replace(spec, tuned=True))
    return specs


def _read_assignments(text: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    outside_lists = r",(?![^\[]*\])"
    for assignment in filter(None, map(str.strip, re.split(outside_lists, text))):
        key, equals, value = map(str.strip, assignment.partition("="))
        if not equals or key in values:
            raise InputError(f"Write each setting once, as in tent:lr=1e-4, not {assignment!r}.")
        values[key] = _read_value(value)
    return values


def _read_value(text: str) -> Any:
    """None, a list written as [a,b], or text for the setting's own type to read."""
    if text.startswith("[") and text.endswith("]"):
        return [_read_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return None if text in ("None", "null") else text.strip("'\"")


def named_agent(name: str, suite_settings: SuiteSettings, given: Mapping[str, Any]) -> AgentSpec:
    if name in AGENTS.names():
        return specify(name, AGENTS.get(name), suite_settings.get(name, {}), given)
    parent = name.removesuffix(FROZEN_SUFFIX)
    if parent in AGENTS.names() and (
        frozen := named_agent(parent, suite_settings, given).frozen_form()
    ):
        for key in given.keys() - set(frozen.chosen):
            raise InputError(f"Agent {name!r}: {key} has no effect on a frozen checkpoint.")
        return frozen
    raise unknown_name("agent", name, agent_names())


def specify(
    name: str, agent: type[Agent], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> AgentSpec:
    check_class(agent)
    where, values = f"Agent {name!r}", {**defaults, **given}
    own = [*agent.Settings.model_fields, *(agent.Recipe.model_fields if agent.Recipe else ())]
    known = list(dict.fromkeys([*own, *Wrapping.model_fields]))
    for key in values:
        if key not in known:
            raise InputError(f"{where}: {unknown_name('setting', key, known)}")

    def parse(kind: Any) -> Any:
        return kind.parse({k: v for k, v in values.items() if k in kind.model_fields}, where)

    recipe = parse(agent.Recipe) if agent.Recipe else None
    wrapping = Wrapping.parse({k: v for k, v in values.items() if k not in own}, where)
    tuning = defaults.tuning if isinstance(defaults, Preset) else None
    return AgentSpec(
        name,
        agent,
        parse(agent.Settings),
        recipe,
        tuple(given),
        file=AGENT_FILES.get(agent) if AGENTS.loaded().get(name) is agent else None,
        wrapping=wrapping,
        arguments=values,
        tuning=_narrowed(tuning, values.keys() - given.keys()),
    )


def _narrowed(tuning: Tuning | None, in_effect: Container[str]) -> Tuning | None:
    """The search, as far as the settings that it chose still apply."""
    searched = tuple(key for key in tuning.searched if key in in_effect) if tuning else ()
    return tuning.model_copy(update={"searched": searched}) if tuning and searched else None
