"""A trace: what one agent answered on one plan, with its provenance. Scores derive from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from lzma import LZMAError
from pathlib import Path
from typing import Any, Literal, Self
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from pydantic import BaseModel, ConfigDict

from shiftbench.errors import InputError
from shiftbench.files import replacing

FORMAT = 1
PROBE_PREFIX = "probe."
MODEL_INPUT_PREFIX = "model:"

Status = Literal["ok", "failed", "not applicable"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Conditions(_Frozen):
    """Runs on one stream and seed are comparable only if all of these agree."""

    suite: str
    suite_version: int
    split: str
    """scored or tuning."""
    plan: str
    data: str
    model_name: str
    source_model: str
    threshold_plan: str | None
    oracle: bool = False
    """Whether the stream resets agents at its shifts."""

    def difference(self, other: "Conditions") -> str | None:
        """The name of the first field that differs."""
        return next((name for name, value in self if value != getattr(other, name)), None)


class Sweep(_Frozen):
    """A stream that is another with one factor changed."""

    base: str
    factor: str
    """batch_size, severity, concentration or unknown_share."""
    value: float


class Tuning(_Frozen):
    """The search that chose an agent's settings."""

    trials: int
    streams: tuple[str, ...]
    samples: int
    """Seen in one trial."""
    searched: tuple[str, ...]
    """The names of the settings."""
    suite: str | None = None
    suite_version: int | None = None


class Numerics(_Frozen):
    precision: str = "float32"
    tf32: bool | Literal["cudnn"] = False
    """`cudnn` is PyTorch's default on a GPU: TF32 in convolutions and RNNs alone."""
    deterministic: bool = True


class StreamFacts(_Frozen):
    name: str
    position: int
    """Its place in the suite."""
    description: str
    classes: tuple[str, ...]
    """The dataset's, which the column `label` indexes."""
    domains: tuple[str, ...]
    choices: int
    """K. In the columns `target` and `prediction`, K means *unknown*."""
    few_shot: bool
    shifts: tuple[tuple[int, str], ...]
    unknown_from: int | None
    """The first sample that may be unknown; None on a closed stream."""
    lap_starts: tuple[int, ...] = ()
    """The sample at which each lap of a recurring stream begins, from 0. Empty without laps."""
    published: str | None = None
    """The published protocol that the stream follows exactly, such as "continual". None if its
    scores cannot be compared with published figures."""
    sweep: Sweep | None = None


class AgentFacts(_Frozen):
    label: str
    settings: dict[str, Any]
    code: str
    mode: str
    """online, offline or oracle."""
    source_data: bool
    own_checkpoint: bool
    frozen_form: str | None
    """The label of its own checkpoint without adaptation."""
    controls: tuple[str, ...]
    tuning: Tuning | None = None
    state: str | None = None
    """For a user's agent, a fingerprint of what it imports and of the values in its modules."""
    revision: int = 0
    """How often a replay has shown a change that neither `code`, `state` nor inputs show."""


class Record(_Frozen):
    format: int = FORMAT
    conditions: Conditions
    stream: StreamFacts
    agent: AgentFacts
    seed: int
    status: Status
    error: str | None
    checkpoint: str | None
    threshold: float | None
    seconds: float | None
    """Spent answering the stream's batches."""
    source_seconds: float | None
    peak_memory: int | None = None
    """The most bytes that tensors held on the GPU while the agent answered. None on a CPU."""
    device: str
    numerics: Numerics = Numerics()
    key: str | None = None
    """A fingerprint of all that affects the answers. A run with the same key need not be redone."""
    inputs: dict[str, str] = {}
    """Fingerprints of the files and environment variables that users' code read, by `kind:name`,
    and of a user's source model in memory, by `model:name`."""
    versions: dict[str, str]
    created: datetime


@dataclass(frozen=True, eq=False)
class Trace:
    record: Record
    samples: dict[str, np.ndarray] = field(default_factory=dict)
    """Per scored sample: label, target, domain, severity, episode, prediction, confidence,
    unknown_score and source_prediction; under two corruptions, second_severity too. Empty unless
    the status is ok."""
    probes: dict[str, np.ndarray] = field(default_factory=dict)
    """Per name, rows of (samples seen, value)."""

    @property
    def cell(self) -> tuple[str, int]:
        return self.record.stream.name, self.record.seed

    @property
    def label(self) -> str:
        return self.record.agent.label

    def whole(self) -> Self:
        """This trace, if it has what scores are computed from. Otherwise a `ValueError`."""
        shapes = {column.shape for column in self.samples.values()}
        lacking = {"target", "prediction", "source_prediction"} - self.samples.keys()
        if self.record.status == "ok" and (lacking or len(shapes) > 1):
            raise ValueError("Its columns are missing or differ in length.")
        return self

    def save(self, path: Path) -> None:
        record = np.frombuffer(self.record.model_dump_json().encode(), dtype=np.uint8)
        probes = {PROBE_PREFIX + name: values for name, values in self.probes.items()}
        arrays: dict[str, Any] = {"record": record, **self.samples, **probes}
        with replacing(path) as scratch:
            np.savez_compressed(scratch, **arrays)


def read_trace(path: Path) -> Trace:
    with reading(path, "Delete it and run again."):
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        record = parse_record(json.loads(arrays.pop("record").tobytes()), path)
        names = [name for name in arrays if name.startswith(PROBE_PREFIX)]
        probes = {name.removeprefix(PROBE_PREFIX): arrays.pop(name) for name in names}
        return Trace(record, arrays, probes).whole()


def parse_record(values: Any, path: Path) -> Record:
    require_format(values["format"], FORMAT, path)
    return Record.model_validate(values)


def require_format(found: int, newest: int, path: Path) -> None:
    if found > newest:
        raise InputError(f"{path} was written by a newer shiftbench. Upgrade to read it.")


@contextmanager
def reading(path: Path, advice: str) -> Iterator[None]:
    """Turns whatever a damaged file raises into one message."""
    broken = (OSError, ValueError, LookupError, EOFError, TypeError, AttributeError)
    try:
        yield
    except InputError:
        raise
    except (*broken, BadZipFile, ZlibError, LZMAError):
        raise InputError(f"{path} is damaged, or is not a trace. {advice}") from None
