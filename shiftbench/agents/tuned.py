"""The file that `tune` writes: agents, the settings found for them, and the budget spent."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from shiftbench.agents.shipped_inputs import declares_same_inputs, has_shipped_inputs
from shiftbench.errors import InputError
from shiftbench.files import shipped_boards
from shiftbench.settings import Settings
from shiftbench.suites.benchmark import Benchmark
from shiftbench.suites.suite import MAX_SEEDS, Suite, read_suite
from shiftbench.traces import Tuning

FILE_NAME = "tuned.toml"
"""Beside a suite file, it sets that suite's budget."""
MAX_TRIALS = 1000
NONE = "None"
"""TOML has no null, so this text stands for it, as on the command line."""


class Budget(Settings):
    trials: int = Field(default=16, ge=2, le=MAX_TRIALS)
    streams: tuple[str, ...] = ()
    """By default, every tuning stream of the kind that counts in the rank."""
    seeds: int = Field(default=1, ge=1, le=MAX_SEEDS)


class TunedAgent(Settings):
    file: str | None = None
    """Relative to the TOML file. None for a shipped or installed agent."""
    code: str
    samples: int
    """Seen in one trial."""
    score: float
    default_score: float | None = None
    """None if the agent failed with its defaults."""
    found: dict[str, Any]
    given: dict[str, Any] = Field(default_factory=dict)
    """By the user, and so not searched."""
    inherited: dict[str, Any] = Field(default_factory=dict)
    """From the suite's own settings."""

    @field_validator("found", "given", "inherited")
    @classmethod
    def _restore_none(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: None if value == NONE else value for key, value in values.items()}


class Preset(dict[str, Any]):
    """Settings that replace an agent's defaults, with the search that chose them."""

    def __init__(self, values: dict[str, Any], tuning: Tuning) -> None:
        super().__init__(values)
        self.tuning = tuning


class TunedFile(Settings):
    suite: str
    suite_version: int = 1
    budget: Budget = Budget()
    agents: dict[str, TunedAgent] = Field(default_factory=dict)

    def preset(self, name: str, base: dict[str, Any]) -> Preset:
        agent, budget = self.agents[name], self.budget
        tuning = Tuning(
            trials=budget.trials,
            streams=budget.streams,
            samples=agent.samples,
            searched=tuple(agent.found),
            suite=self.suite,
            suite_version=self.suite_version,
        )
        return Preset(base | agent.given | agent.found, tuning)


def read_tuned(path: Path) -> TunedFile:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    if "suite" not in values:
        raise InputError(f"{path} is not a file of tuned settings: it names no suite.")
    return TunedFile.parse(values, str(path))


def shipped_tuning(suite: Suite, benchmark: Benchmark | None = None) -> TunedFile | None:
    """Return the tuning of the shipped suite with this name and version, if it applies.

    It applies if `suite` declares the same dataset and models. Given the suite's `benchmark`, it
    also applies if the images and weights are the same, however they are declared.
    """
    board = shipped_boards().get(suite.name)
    if board is None or not (board / FILE_NAME).is_file():
        return None
    shipped = read_suite(board / "suite.toml")
    applies = suite.version == shipped.version and (
        declares_same_inputs(suite, shipped)
        or (benchmark is not None and has_shipped_inputs(benchmark, shipped))
    )
    return read_tuned(board / FILE_NAME) if applies else None


def suite_presets(suite: Suite, benchmark: Benchmark | None = None) -> dict[str, dict[str, Any]]:
    """Per agent, the settings that apply when the suite runs it by name."""
    presets = dict(suite.settings)
    if tuned := shipped_tuning(suite, benchmark):
        presets |= {name: tuned.preset(name, presets.get(name, {})) for name in tuned.agents}
    return presets


def apply_shipped_tuning(benchmark: Benchmark) -> Suite:
    """Return the benchmark's suite with the shipped tuning, matched by content, in `settings`."""
    suite = benchmark.suite
    return suite.model_copy(update={"settings": suite_presets(suite, benchmark)})
