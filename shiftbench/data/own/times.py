"""A manifest's times, read only where they can mean one thing."""

import re
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np

from shiftbench.errors import InputError

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d{1,3})?")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_YEAR_FIRST = re.compile(r"^(\d{4})[-/.:](\d\d?)[-/.:](\d\d?)\b")


def rank_times(
    texts: Sequence[str], time_format: str | None, file: Path, lines: Sequence[int]
) -> np.ndarray:
    """Integers that sort as the times do."""
    times: list[Decimal | datetime] = []
    for text, line in zip(texts, lines, strict=True):
        try:
            times.append(_parse(text, time_format))
        except ValueError:
            fix = (
                f"It does not fit time_format = {time_format!r}."
                if time_format
                else "Write it like 2024-01-31 14:30 or 1200.5. Day and month are never guessed: "
                'for other dates, set time_format, such as "%d/%m/%Y %H:%M".'
            )
            raise InputError(f"{file}, line {line}: cannot read the time {text!r}. {fix}") from None
        if _kind(times[-1]) != _kind(times[0]):
            raise InputError(
                f"{file}, line {line}: the time {text!r} is {_kind(times[-1])}, but {texts[0]!r} "
                f"is {_kind(times[0])}. Write all of them alike."
            )
    dotted = [text for text in texts if "." in text]
    if 0 < len(dotted) < len(texts) and all(map(_MAYBE_THOUSANDS.fullmatch, dotted)):
        raise InputError(
            f"{file}, line {lines[texts.index(dotted[0])]}: the point in the time {dotted[0]!r} "
            "could mark thousands. Remove it, or give every time its decimals."
        )
    return np.unique(np.array(times, dtype=object), return_inverse=True)[1]


def _parse(text: str, time_format: str | None) -> Decimal | datetime:
    if time_format:
        return datetime.strptime(text, time_format)
    if _NUMBER.fullmatch(text):
        # A float cannot tell nanosecond timestamps apart.
        return Decimal(text)
    return datetime.fromisoformat(_YEAR_FIRST.sub(lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", text))


def _kind(time: Decimal | datetime) -> str:
    if isinstance(time, Decimal):
        return "a number"
    return "a date with a time zone" if time.tzinfo else "a date without a time zone"
