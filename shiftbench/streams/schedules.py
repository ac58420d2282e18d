"""Domain schedules: which domain each sample comes from, and how strongly it is corrupted."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Annotated, Literal, Self

import numpy as np
from numpy.random import RandomState
from pydantic import Field, model_validator

from shiftbench.errors import InputError
from shiftbench.settings import Settings
from shiftbench.streams.chains import walk
from shiftbench.streams.domains import MAX_SEVERITY
from shiftbench.streams.paths import SEVERITIES, held_path, refined

STEPS = np.array([1, 2, 3, 4, 5, 4, 3, 2, 1])
LEAST_STAY_OF_A_VISIT = 0.99
"""A chain that stays for under 100 samples on average is a blend of domains, not a sequence."""


@dataclass(frozen=True)
class Layout:
    domain: np.ndarray
    """Per sample, an index into the stream's domains."""
    strength: np.ndarray
    """Per sample, the share of that domain's severity that applies."""
    visit_starts: np.ndarray
    visit_domains: np.ndarray
    lap_starts: tuple[int, ...] = ()
    second_severity: np.ndarray | None = None
    """Per sample, where domains are pairs of corruptions."""

    @classmethod
    def of(cls, domain: np.ndarray, *, blended: bool = False) -> Self:
        """At full strength, with a visit for each run of a domain. A blend is a single visit."""
        starts = np.array([0]) if blended else np.flatnonzero(np.diff(domain, prepend=-1))
        return cls(domain, np.ones(len(domain)), starts, domain[starts])


class _Schedule(Settings):
    domains: tuple[str, ...] = Field(min_length=1, max_length=10_000)
    severity: float = Field(default=5, ge=0, le=MAX_SEVERITY)
    """For corruptions that do not give their own, as `fog@3` does."""
    official: bool = False
    """Read corruptions from the dataset, as its domain `fog-5`, instead of generating them."""

    @property
    def blended(self) -> bool:
        """Whether the domain changes so often that the stream has no shifts to speak of."""
        return False


class _InOrder(_Schedule):
    laps: int = Field(default=1, ge=1, le=10_000)

    def _visits(self, samples: int, each: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Equal visits to the domains in turn, `each` in a row: starts, lengths and domains."""
        count = len(self.domains) * self.laps * each
        if count > samples:
            raise InputError(f"{count} visits to domains do not fit in {samples} samples.")
        bounds = np.arange(count + 1) * samples // count
        return bounds[:-1], np.diff(bounds), np.arange(count) // each % len(self.domains)

    def _lap_starts(self, samples: int) -> tuple[int, ...]:
        laps = range(self.laps if self.laps > 1 else 0)
        return tuple(lap * samples // self.laps for lap in laps)


class Sequence(_InOrder):
    """One domain after another."""

    kind: Literal["sequence"] = "sequence"
    fade: int = Field(default=0, ge=0)
    """Samples over which one domain gives way to the next; 0 is abrupt."""

    def lay_out(self, samples: int, episode_length: int, rng: RandomState) -> Layout:
        starts, lengths, domains = self._visits(samples)
        if self.fade > lengths.min():
            raise InputError(f"fade = {self.fade} is longer than a visit ({lengths.min()}).")
        # Blurring each position uniformly makes the next domain's share rise linearly.
        blurred = np.arange(samples) + 0.5 + self.fade * (rng.random_sample(samples) - 0.5)
        visit = np.searchsorted(starts[1:], blurred)
        return Layout(domains[visit], np.ones(samples), starts, domains, self._lap_starts(samples))


class Gradual(_InOrder):
    """Each corruption in turn rises from nothing to its severity and falls back."""

    kind: Literal["gradual"] = "gradual"
    steps: bool = False
    """Nine visits, at 1, 2, 3, 4, 5, 4, 3, 2 and 1 fifths of the severity, instead of a ramp."""

    @model_validator(mode="after")
    def _check_official(self) -> Self:
        if self.official and not self.steps:
            raise InputError("Official files have whole severities, so they need steps = true.")
        return self

    def lay_out(self, samples: int, episode_length: int, rng: RandomState) -> Layout:
        starts, lengths, domains = self._visits(samples, len(STEPS) if self.steps else 1)
        levels = np.resize(STEPS, len(starts))
        if self.official:  # each level is a domain of its own
            domains, strength = domains * MAX_SEVERITY + levels - 1, np.ones(samples)
        elif self.steps:
            strength = (levels / MAX_SEVERITY).repeat(lengths)
        else:
            phase = (np.arange(samples) - starts.repeat(lengths) + 0.5) / lengths.repeat(lengths)
            strength = 1 - np.abs(2 * phase - 1)
        return Layout(domains.repeat(lengths), strength, starts, domains, self._lap_starts(samples))


class Random(_Schedule):
    """Each episode draws its own domain."""

    kind: Literal["random"] = "random"
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Makes the draws the same for every run, so that curves over seeds line up."""

    def lay_out(self, samples: int, episode_length: int, rng: RandomState) -> Layout:
        rng = rng if self.seed is None else RandomState(self.seed)
        starts = np.arange(0, samples, episode_length)
        domains = rng.randint(len(self.domains), size=len(starts), dtype=np.int32)
        per_sample = domains[np.arange(samples) // episode_length]
        return Layout(per_sample, np.ones(samples), starts, domains)


class Mixed(_Schedule):
    """Equal shares of all domains, shuffled together."""

    kind: Literal["mixed"] = "mixed"

    @property
    def blended(self) -> bool:
        return True

    def lay_out(self, samples: int, episode_length: int, rng: RandomState) -> Layout:
        return Layout.of(rng.permutation(samples) % len(self.domains), blended=True)


class Markov(_Schedule):
    """After each sample the domain may change to any other."""

    kind: Literal["markov"] = "markov"
    stay: float = Field(default=0.85, ge=0, le=1)
    """The probability that the first domain follows itself."""
    imbalance: float = Field(default=1, ge=1)
    """The first domain's share over the last's."""

    @property
    def blended(self) -> bool:
        return self.stay < LEAST_STAY_OF_A_VISIT

    def lay_out(self, samples: int, episode_length: int, rng: RandomState) -> Layout:
        domain = walk(len(self.domains), self.stay, self.imbalance, samples, rng)
        return Layout.of(domain, blended=self.blended)


class Drift(Settings):
    """Two corruptions at once. One fades as the next grows, holding the source's accuracy."""

    kind: Literal["drift"] = "drift"
    domains: tuple[str, ...] = Field(min_length=2, max_length=100)
    accuracy: float = Field(default=0.4, ge=0, le=1)
    hold: int = Field(default=1000, ge=1)
    """Samples at each pair of severities."""
    grid: int = Field(default=6, ge=2, le=len(SEVERITIES))
    """The severities of each corruption at which accuracy is measured. Others are interpolated."""
    grid_images: int = Field(default=500, ge=1)

    @property
    def blended(self) -> bool:
        return False

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The stream's domains, as indices into `domains`."""
        return [(first, second) for first, second in permutations(range(len(self.domains)), 2)]

    def follow(self, samples: int, table: Callable[[int], np.ndarray], rng: RandomState) -> Layout:
        """`table` gives the source's accuracy on the grid, for an index into `pairs`."""
        count, index = len(self.domains), {pair: i for i, pair in enumerate(self.pairs)}
        first = int(rng.randint(count, dtype=np.int32))
        paths: dict[int, list[tuple[int, int]]] = {}
        points: list[tuple[int, int, int]] = []
        while len(points) * self.hold < samples:
            second = (first + int(rng.randint(1, count, dtype=np.int32))) % count
            if (pair := index[first, second]) not in paths:
                paths[pair] = held_path(refined(table(pair)), self.accuracy)
            points += [(pair, *cell) for cell in paths[pair]]
            first = second
        domain, *notches = np.array(points, np.int16)[np.arange(samples) // self.hold].T
        starts = np.flatnonzero(np.diff(domain, prepend=-1))
        strength, second_severity = SEVERITIES[notches[0]] / MAX_SEVERITY, SEVERITIES[notches[1]]
        return Layout(domain, strength, starts, domain[starts], (), second_severity.astype("<f4"))


class Recorded(Settings):
    """The dataset's own order, as in a manifest. It fixes domains, labels and images at once."""

    kind: Literal["recorded"] = "recorded"

    @property
    def blended(self) -> bool:
        return False


_KINDS = (Sequence, Gradual, Random, Mixed, Markov, Drift, Recorded)
SCHEDULES: dict[str, type[Settings]] = {kind.model_fields["kind"].default: kind for kind in _KINDS}
Schedule = Annotated[
    Sequence | Gradual | Random | Mixed | Markov | Drift | Recorded, Field(discriminator="kind")
]
