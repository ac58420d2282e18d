"""Paths from one corruption to the next at a held difficulty, as in CCC (Press et al., 2023)."""

import numpy as np

from shiftbench.streams.domains import MAX_SEVERITY

SEVERITIES = np.linspace(0, MAX_SEVERITY, 21)


def refined(table: np.ndarray) -> np.ndarray:
    """A table over evenly spaced severities, interpolated to all of `SEVERITIES`."""
    measured = np.linspace(0, MAX_SEVERITY, len(table))
    for axis in (0, 1):
        table = np.apply_along_axis(lambda row: np.interp(SEVERITIES, measured, row), axis, table)
    return table


def held_path(accuracy: np.ndarray, target: float) -> list[tuple[int, int]]:
    """Cells of `accuracy[first, second]`, from the first corruption alone to the second alone.

    Each move lowers the first or raises the second by one notch. Paths are built backwards,
    keeping their mean accuracy close to `target`.
    """
    size = len(accuracy)
    paths = {(0, second): [(0, second)] for second in range(size)}

    def miss(path: list[tuple[int, int]]) -> float:
        # Rounded, so that a tie does not depend on the order of a sum.
        return round(abs(sum(accuracy[cell] for cell in path) / len(path) - target), 9)

    for first in range(1, size):
        for second in reversed(range(size)):
            moves = [move for move in ((first, second + 1), (first - 1, second)) if move in paths]
            paths[first, second] = min(([(first, second), *paths[m]] for m in moves), key=miss)
    return min((paths[first, 0] for first in range(1, size)), key=miss)
