"""A suite: a dataset, source models, streams and seeds, as data."""

import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from shiftbench.data import Split
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath, shipped_boards
from shiftbench.models import SourceModel
from shiftbench.settings import Settings
from shiftbench.streams import Stream

MAX_SEEDS = 1000


class Suite(Settings):
    name: str = Field(min_length=1)
    version: int = Field(default=1, ge=1)
    description: str = ""
    dataset: str | dict[str, Any]
    """A name, or a table of `name` and that dataset's options."""
    seeds: int = Field(default=1, ge=1, le=MAX_SEEDS)
    agents: tuple[str, ...] = ()
    """Those that run when none is named."""
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Per agent, the settings that replace its own defaults."""
    models: dict[str, SourceModel] = Field(min_length=1)
    streams: dict[str, Stream] = Field(min_length=1)
    tuning: dict[str, Stream] = Field(default_factory=dict)
    """Streams over images that are never scored."""
    sweeps: dict[str, tuple[str, str, float]] = Field(default_factory=dict)
    """For each stream that a sweep derived: its base, the factor and the value."""

    def stream(self, name: str) -> Stream:
        streams = self.streams | self.tuning
        if name not in streams:
            raise unknown_name("stream", name, streams)
        return streams[name]

    def split_of(self, stream: str) -> Split:
        return "tuning" if stream in self.tuning else "scored"

    def model_of(self, stream: str) -> str:
        return self.stream(stream).model or next(iter(self.models))

    def with_stream_settings(self, stream: str, changes: dict[str, Any]) -> "Suite":
        """This suite with some of one stream's settings replaced."""
        values = self.stream(stream).model_dump(exclude_unset=True) | changes
        changed = Stream.parse(values, f"Stream {stream!r}")
        table = "tuning" if stream in self.tuning else "streams"
        update = {table: getattr(self, table) | {stream: changed}}
        return Suite.parse(dict(self) | update, f"Suite {self.name!r}")

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name in self.streams.keys() & self.tuning.keys():
            raise InputError(f"{name!r} names both a scored stream and a tuning stream.")
        for name, stream in (self.streams | self.tuning).items():
            if self.model_of(name) not in self.models:
                raise unknown_name("model", self.model_of(name), self.models)
            if (fitted_on := stream.threshold_stream) is None:
                if stream.label_set.unknown and name in self.streams:
                    raise InputError(
                        f"The open stream {name!r} needs a threshold_stream: the tuning stream "
                        "on which each agent's rejection threshold is fitted."
                    )
            elif fitted_on not in self.tuning:
                raise unknown_name("tuning stream", fitted_on, self.tuning)
            elif self.model_of(fitted_on) != self.model_of(name):
                raise InputError(f"{name!r} and its threshold_stream use different models.")
            elif not self.tuning[fitted_on].label_set.unknown:
                raise InputError(f"The threshold_stream {fitted_on!r} has no unknown classes.")
        return self


def find_suite(suite: StrPath) -> Path:
    """The file of a shipped suite's name, or of a `.toml` path."""
    path, boards = Path(suite).expanduser(), shipped_boards()
    if str(suite) in boards:
        return boards[str(suite)] / "suite.toml"
    if path.suffix == ".py":
        raise InputError(f"{suite} is not a suite. Name an agent's file with --agent.")
    if path.suffix.lower() != ".toml":
        raise unknown_name("suite", str(suite), boards)
    if not path.is_file():
        beside = (str(other) for other in path.parent.glob("*.toml"))
        raise unknown_name("suite file", str(suite), beside)
    return path.absolute()


def read_suite(path: Path) -> Suite:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    return Suite.parse({"name": path.stem} | values, str(path))
