"""A paper's tables and figures, as the experiments that they are made from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from shiftbench.papers.experiment import Experiment, Measures
from shiftbench.papers.runs import Runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Cell:
    """For each seed, the mean over its parts. It has none if the tier lacks its dataset."""

    parts: Sequence["Experiment | Cell"] = ()
    seeds: int = 0
    measure: str = "score"
    published: float | None = None
    scale: float = 100

    def wanted(self) -> Iterator[tuple[Experiment, int]]:
        for part in self.parts:
            if isinstance(part, Cell):
                yield from part.wanted()
            else:
                yield from ((part, seed) for seed in range(self.seeds))

    def values(self, runs: Runs) -> np.ndarray:
        """One for each seed at which every part has run."""
        values = np.array([self._value(runs, seed) for seed in range(self.seeds)])
        return values[~np.isnan(values)]

    def measures(self, runs: Runs) -> list[Measures]:
        found = (runs.get((experiment.key, seed)) for experiment, seed in self.wanted())
        return [run.measures for run in found if run]

    def _value(self, runs: Runs, seed: int) -> float:
        def value(part: Experiment | Cell) -> float:
            if isinstance(part, Cell):
                return part._value(runs, seed)
            run = runs.get((part.key, seed))
            return self.scale * run.measures[self.measure] if run else np.nan

        return float(np.mean([value(part) for part in self.parts])) if self.parts else np.nan


Rows = Mapping[str, Mapping[Any, Cell]]


def with_mean(cells: Mapping[str, Cell], published: float | None = None) -> dict[str, Cell]:
    """The cells and their mean. It is measured only if all of them are."""
    seeds = min((cell.seeds for cell in cells.values()), default=0)
    return {**cells, "mean": Cell(list(cells.values()), seeds, published=published)}


@dataclass(frozen=True)
class Item:
    name: str
    """A published table's number, or a word."""
    title: str
    rows: Rows = field(default_factory=dict)
    notes: Sequence[str] = ()
    draw: Callable[[Rows, Runs], "Figure"] | None = None
    tabulated: bool = True
    text: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)
    """A table that measures nothing."""

    def wanted(self) -> Iterator[tuple[Experiment, int]]:
        for row in self.rows.values():
            for cell in row.values():
                yield from cell.wanted()


def task_name(task: tuple[str, str]) -> str:
    short = {"train": "synthetic", "validation": "real"}
    return "→".join(short.get(domain, domain[0].upper()) for domain in task)


def entry_name(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
