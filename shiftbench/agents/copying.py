"""Copies of a running agent that share nothing with it."""

from collections.abc import Iterable
from typing import Any

from shiftbench.models.copying import Copier


def independent_copy[T](original: T, sharing: Iterable[Any] = ()) -> T:
    """Return a deep copy whose hooks and other closures have their own captured variables."""
    return Copier(copies_captured_variables=True, shared=sharing).copy(original)
