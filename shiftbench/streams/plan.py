"""A plan: one stream for one seed, as a table without pixels."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from shiftbench.data import Split
from shiftbench.fingerprint import fingerprint
from shiftbench.streams.domains import Domain
from shiftbench.streams.pacing import Speed

if TYPE_CHECKING:
    import pandas as pd

ROW = np.dtype(
    [
        ("image", "<i4"),  # index into the images of the domain's base
        ("label", "<i4"),  # the dataset's class
        ("target", "<i4"),  # the column of the action that is right
        ("domain", "<i2"),
        ("severity", "<f4"),
        ("episode", "<i4"),
        ("key", "<i8"),  # fixes the corruption's noise
        ("support", "?"),  # shown with its label, and not scored
    ]
)


@dataclass(frozen=True, eq=False)
class Plan:
    rows: np.ndarray
    domains: tuple[Domain, ...]
    split: Split
    choices: int
    """K: the known classes that an action chooses from. The target K means *unknown*."""
    batch_bounds: np.ndarray
    """Batch i is rows `batch_bounds[i]` up to `batch_bounds[i + 1]`."""
    shifts: tuple[tuple[int, str], ...]
    """The scored sample at which each stay in a domain starts, with the domain's name."""
    lap_starts: tuple[int, ...] = ()
    resets: tuple[int, ...] = ()
    """The rows before which an oracle resets the agent."""
    speed: Speed | None = None
    second_severity: np.ndarray | None = None
    """Per row, where domains are pairs of corruptions."""

    def __len__(self) -> int:
        return len(self.rows)

    def __hash__(self) -> int:
        return int(self.fingerprint, 16)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.fingerprint == other.fingerprint

    def __str__(self) -> str:
        return str(self.table())

    @cached_property
    def fingerprint(self) -> str:
        domains = [(domain.base, domain.corruption) for domain in self.domains]
        # A part that a plan does not use stays out of its hash, so that stored hashes hold.
        parts: list[Any] = [self.rows, self.batch_bounds, domains, self.split, self.choices]
        if self.resets:
            parts.append({"resets": self.resets})
        if speed := self.speed:
            # A table of costs may grow with the agents, without parting their results.
            cost = "by agent" if isinstance(speed.cost, dict) else speed.cost
            parts.append({"speed": [float(speed.rate), cost, speed.missed]})
        if self.second_severity is not None:
            parts += [self.second_severity, [domain.second_corruption for domain in self.domains]]
        return fingerprint(*parts)

    @property
    def scored(self) -> np.ndarray:
        support = self.rows["support"]
        return self.rows[~support] if support.any() else self.rows

    @property
    def bases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(domain.base for domain in self.domains))

    def table(self) -> "pd.DataFrame":
        """The rows as a DataFrame, with domains by name."""
        import pandas as pd

        names = np.array([domain.name for domain in self.domains])
        table = pd.DataFrame(self.rows).assign(domain=names[self.rows["domain"]])
        second = self.second_severity
        return table if second is None else table.assign(second_severity=second)
