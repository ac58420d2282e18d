"""The errors that shiftbench raises on purpose."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """A name, file or setting is wrong. The message is all that the user needs."""


class NotApplicable(InputError):
    """An agent cannot work on this model or stream."""


class StorageError(InputError):
    """A directory cannot be written: it is full, read-only or unreachable."""


class ActionError(ValueError):
    """An agent answered with something other than class scores."""


def check_utf8(text: str, kind: str) -> None:
    """Raise `InputError` if `text` came from a file name or argument that is not valid UTF-8."""
    if not text.isascii() and (escaped := escape_non_utf8(text)) != text:
        raise InputError(f"The {kind} '{escaped}' is not valid UTF-8. Rename it.")


def escape_non_utf8(text: str) -> str:
    """Return `text` with each byte that is not valid UTF-8 written as an escape sequence."""
    # Python decodes the invalid byte 0xNN of a file name or argument as U+DCNN.
    return re.sub("[\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) - 0xDC00:02x}", text)


def find_symlink_loop(path: str | Path) -> InputError | None:
    """Return the error for a `path` that leads into a symbolic link loop, and otherwise None."""
    try:
        Path(path).stat()
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ELOOP:
            return InputError(f"Cannot access {path}: the path contains a symbolic link loop.")
    return None


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """A one-line error for a mistyped name, with the nearest valid one."""
    # A name may be a path, and `Path.exists` is false for a loop.
    if loop_error := find_symlink_loop(name):
        return loop_error
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    if close := get_close_matches(name.lower(), by_lower, n=1):
        hint = f"Did you mean {by_lower[close[0]]!r}?"
    elif by_lower:
        names = list(by_lower.values())
        hint = f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"
    else:
        hint = f"No {kind} was found."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
