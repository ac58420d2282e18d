"""Streams that differ from one of a suite's in a single factor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shiftbench.corruptions import NAMES
from shiftbench.errors import InputError, unknown_name
from shiftbench.streams import Stream
from shiftbench.suites.suite import Suite

SweepChoice = str | Mapping[str, Sequence[float]]
"""`"batch_size=1,16,64"`, or `{"batch_size": [1, 16, 64]}`."""

MAX_VALUES = 100


def swept(suite: Suite, base: str, factor: str, value: float) -> tuple[Suite, str]:
    """The suite with one more stream, and that stream's name."""
    if factor not in FACTORS:
        raise unknown_name("sweep factor", factor, FACTORS)
    stream, name = suite.stream(base), f"{base}@{factor}={value:.12g}"
    if name in suite.sweeps:
        return suite, name
    if name in suite.streams | suite.tuning:
        raise InputError(f"The suite already has a stream named {name!r}.")
    where = f"Sweeping {factor} on stream {base!r}"
    try:
        table, setting = FACTORS[factor](stream)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    values = stream.model_dump(exclude_unset=True)
    values |= {table: values.get(table, {}) | {setting: value}} if table else {setting: value}
    values["description"] = f"{stream.description or base}, with {factor} = {value:.12g}"
    if factor == "batch_size" and stream.threshold_stream:
        # Entropies depend on the batch size, so the threshold is fitted at the same one.
        suite, values["threshold_stream"] = swept(suite, stream.threshold_stream, factor, value)
    kind = "tuning" if base in suite.tuning else "streams"
    update = {
        kind: getattr(suite, kind) | {name: Stream.parse(values, where)},
        "sweeps": suite.sweeps | {name: (base, factor, value)},
    }
    return Suite.parse(dict(suite) | update, where), name


def sweep_streams(
    suite: Suite, bases: Sequence[str], sweep: SweepChoice
) -> tuple[Suite, list[str]]:
    """`swept` for every stream in `bases` and every value of the sweep."""
    names = []
    for factor, values in _read(sweep).items():
        for base in bases:
            for value in values:
                suite, name = swept(suite, base, factor, value)
                names.append(name)
    return suite, list(dict.fromkeys(names))


def _read(sweep: SweepChoice) -> dict[str, list[float]]:
    advice = f"Write a sweep as batch_size=1,16,64, with 1 to {MAX_VALUES} numbers"
    given: Any = sweep
    if isinstance(sweep, str):
        factor, _, listed = sweep.partition("=")
        given = {factor.strip(): listed.split(",")}
    try:
        found = {factor: [float(value) for value in values] for factor, values in given.items()}
    except (AttributeError, TypeError, ValueError):
        found = {}
    texts = found and any(isinstance(values, str) for values in given.values())
    if texts or not found or not all(0 < len(values) <= MAX_VALUES for values in found.values()):
        raise InputError(f"{advice}, not {sweep!r:.80}.")
    return found


def _severity(stream: Stream) -> tuple[str, str]:
    schedule = stream.schedule
    if schedule.kind == "drift" or schedule.kind == "recorded":
        raise InputError(f"severity conflicts with a {schedule.kind} schedule.")
    if not any(domain.rpartition("+")[2] in NAMES for domain in schedule.domains):
        raise InputError("it has no corruption that takes the schedule's severity.")
    return "schedule", "severity"


def _concentration(stream: Stream) -> tuple[str, str]:
    if stream.labels.mix == "dirichlet":
        return "labels", "concentration"
    if stream.labels.order == "dirichlet":
        return "labels", "delta"
    raise InputError("neither its labels.mix nor its labels.order is 'dirichlet'.")


FACTORS: dict[str, Callable[[Stream], tuple[str | None, str]]] = {
    "batch_size": lambda _: (None, "batch_size"),
    "severity": _severity,
    "concentration": _concentration,
    "unknown_share": lambda _: ("label_set", "unknown_share"),
}
"""For a stream, the table and the setting that each factor changes."""
