"""Named protocols: presets of a stream's settings, which combine and can be overridden."""

from collections.abc import Mapping
from typing import Any

from shiftbench.corruptions import STANDARD
from shiftbench.errors import InputError, unknown_name
from shiftbench.settings import Settings
from shiftbench.streams.schedules import SCHEDULES

PROTOCOLS: dict[str, dict[str, Any]] = {
    "continual": {"schedule.kind": "sequence"},
    "reset-each-shift": {"reset_at_shifts": True, "cut_batches": True},
    "gradual": {"schedule.kind": "gradual", "schedule.steps": True},
    "mixed": {"schedule.kind": "mixed"},
    "class-sorted": {"labels.order": "sorted"},
    "dirichlet": {"labels.order": "dirichlet"},
    "label-shift": {
        "labels.mix": "rotating",
        "labels.ratio": 500_000,
        "episode_length": 100,
        "images": "drawn",
    },
    "single-sample": {"batch_size": 1},
    "recurring": {"schedule.laps": 20},
    "markov-domains": {"schedule.kind": "markov", "reuse_images": True},
    "markov-classes": {"labels.order": "markov"},
    "long-drift": {
        "schedule.kind": "drift",
        "schedule.domains": tuple(name for name in STANDARD if name != "brightness"),
        "reuse_images": True,
    },
    "speed-aware": {"speed.rate": 1},
    "everything": {
        "schedule.kind": "gradual",
        "labels.mix": "dirichlet",
        "labels.order": "bursts",
        "label_set.unknown_share": 0.3,
        "episode_length": 500,
    },
    "published": {"schedule.official": True, "images": "published", "cut_batches": True},
}
DEFAULTS = {"schedule.kind": "sequence", "schedule.domains": STANDARD}
DEFINING = ("schedule.kind", "labels.mix", "labels.order", "reset_at_shifts")
"""A stream that changed one of these would no longer be the protocol that it names."""


def with_presets(values: Mapping[str, Any]) -> dict[str, Any]:
    """A stream's settings, with those that its `protocol` supplies."""
    names = [values["protocol"]] if isinstance(values["protocol"], str) else values["protocol"]
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"protocol is a name or a list of names, not {names!r}.")
    if not names:
        return dict(values)
    preset, origin = _combined(names)
    own = _flat(values)
    for key in DEFINING:
        if key in preset and own.get(key, preset[key]) != preset[key]:
            raise InputError(f"The protocol {origin[key]!r} conflicts with {key} = {own[key]!r}.")
    merged = preset | own | {"protocol": tuple(names)}
    kind = merged.setdefault("schedule.kind", DEFAULTS["schedule.kind"])
    if schedule := SCHEDULES.get(str(kind)):
        fields = {f"schedule.{field}" for field in schedule.model_fields}
        for key in preset:
            if key.startswith("schedule.") and key not in fields:
                raise InputError(f"The protocol {origin[key]!r} conflicts with a {kind} schedule.")
        merged = {key: value for key, value in DEFAULTS.items() if key in fields} | merged
    if "label_set.unknown_share" in preset and not own.get("label_set.unknown"):
        name = origin["label_set.unknown_share"]
        raise InputError(f"The protocol {name!r} needs classes in label_set.unknown.")
    return _nested(merged)


def _combined(names: list[str] | tuple[str, ...]) -> tuple[dict[str, Any], dict[str, str]]:
    """The presets' settings, and the protocol that each came from."""
    preset: dict[str, Any] = {}
    origin: dict[str, str] = {}
    for name in names:
        if name not in PROTOCOLS:
            raise unknown_name("protocol", name, PROTOCOLS)
        for key, value in PROTOCOLS[name].items():
            if preset.setdefault(key, value) != value:
                raise InputError(
                    f"The protocols {origin[key]!r} and {name!r} conflict: both choose {key}."
                )
            origin[key] = name
    return preset, origin


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        table = value.model_dump(exclude_unset=True) if isinstance(value, Settings) else value
        if isinstance(table, Mapping) and table:
            flat |= {f"{name}.{key}": setting for key, setting in table.items()}
        else:
            flat[name] = table
    return flat


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is not a table, such as `speed = None`, replaces the preset's table."""
    tables: dict[str, dict[str, Any]] = {}
    plain = {}
    for path, value in flat.items():
        name, dot, key = path.partition(".")
        if dot:
            tables.setdefault(name, {})[key] = value
        elif value == {}:
            tables.setdefault(name, {})
        else:
            plain[name] = value
    return tables | plain
