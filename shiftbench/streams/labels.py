"""Label processes and label sets: which class each sample has."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from numpy.random import RandomState
from pydantic import Field, model_validator

from shiftbench.errors import InputError
from shiftbench.settings import Settings
from shiftbench.streams.chains import interleave_runs, walk
from shiftbench.streams.chunks import dirichlet_order
from shiftbench.streams.draws import Deck, groups


class LabelProcess(Settings):
    """The class proportions, drawn anew for each episode, and the order within an episode."""

    mix: Literal["natural", "dirichlet", "long-tail", "rotating"] = "natural"
    concentration: float = Field(default=0.3, gt=0)
    """Of the Dirichlet distribution: smaller is more imbalanced."""
    ratio: float = Field(default=50, ge=1)
    """Of the commonest class to the rarest. Rotating, each class in turn is the commonest."""
    order: Literal["shuffled", "bursts", "sorted", "dirichlet", "markov"] = "shuffled"
    burst_length: int = Field(default=50, ge=2)
    delta: float = Field(default=0.1, ge=1e-3)
    """The concentration of the Dirichlet order: smaller gives longer runs."""
    chunks: int | None = Field(default=None, ge=1, le=10_000)
    """Over which the Dirichlet order splits each class; by default one per class."""
    even_chunks: bool = True
    stay: float = Field(default=0.95, ge=0, le=1)
    """The probability that a Markov chain's first class follows itself."""
    imbalance: float = Field(default=1, ge=1)
    """That class's share over the last's."""

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        for setting, choice, needed in (
            ("concentration", "mix", ["dirichlet"]),
            ("ratio", "mix", ["long-tail", "rotating"]),
            ("burst_length", "order", ["bursts"]),
            ("delta", "order", ["dirichlet"]),
            ("chunks", "order", ["dirichlet"]),
            ("even_chunks", "order", ["dirichlet"]),
            ("stay", "order", ["markov"]),
            ("imbalance", "order", ["markov"]),
        ):
            if setting in self.model_fields_set and getattr(self, choice) not in needed:
                values = " or ".join(map(repr, needed))
                raise InputError(f"{setting} has no effect unless {choice} = {values}.")
        if self.order == "markov" and self.mix != "natural":
            raise InputError(
                f"order = 'markov' conflicts with mix = {self.mix!r}: `imbalance` sets its shares."
            )
        return self

    @property
    def restarts_at_visits(self) -> bool:
        """Whether the order applies to each visit to a domain by itself."""
        return self.order in ("sorted", "dirichlet")

    def log_weights(self, classes: int, rng: RandomState) -> np.ndarray:
        """One episode's unnormalised log proportions; all equal for the natural mix."""
        if self.mix == "dirichlet":
            # Gamma(a) = Gamma(a + 1)·U^(1/a), in logs, because a small a underflows to zero.
            gamma = rng.standard_gamma(self.concentration + 1, classes)
            return np.log(gamma) + np.log1p(-rng.random_sample(classes)) / self.concentration
        if self.mix == "long-tail":
            return -np.log(self.ratio) * rng.permutation(classes) / max(classes - 1, 1)
        return np.zeros(classes)

    def arrange(self, labels: np.ndarray, rng: RandomState) -> np.ndarray:
        """Put already shuffled labels in this process's order, keeping their counts."""
        return labels[self.ordering(labels, rng)]

    def ordering(self, labels: np.ndarray, rng: RandomState) -> np.ndarray:
        """The permutation that `arrange` applies."""
        if self.order == "sorted":
            return np.argsort(labels, kind="stable")
        if self.order == "dirichlet":
            return dirichlet_order(labels, self.delta, self.chunks, self.even_chunks, rng)
        if self.order != "bursts":
            return np.arange(len(labels))
        bursts = [
            rows[start : start + self.burst_length]
            for _, rows in groups(labels)
            for start in range(0, len(rows), self.burst_length)
        ]
        return np.concatenate([bursts[index] for index in rng.permutation(len(bursts))])


class LabelSet(Settings):
    """The classes in the stream, by name."""

    known: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The source model's classes that appear; by default all of them."""
    unknown: tuple[str, ...] = ()
    """Classes that the source model has never seen."""
    unknown_share: float | None = Field(default=None, gt=0, lt=1)
    """Their share of the samples; by default they are mixed like any other class."""
    unknown_from: float = Field(default=0, ge=0, lt=1)
    """The share of the stream that passes before they arrive."""

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if not self.unknown and (self.unknown_share or self.unknown_from):
            raise InputError("unknown_share and unknown_from need classes in `unknown`.")
        return self

    def arrival(self, samples: int) -> int:
        """The first sample that may be unknown."""
        return round(self.unknown_from * samples)


def draw_classes(
    classes: np.ndarray, log_weights: np.ndarray, count: int, rng: RandomState
) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return rng.choice(classes, size=count, p=weights / weights.sum())


class LabelSampler:
    """Draws labels for samples whose domains are already fixed."""

    def __init__(
        self,
        process: LabelProcess,
        pools: Sequence[np.ndarray],
        class_count: int,
        rng: RandomState,
    ) -> None:
        """`pools` holds, for each base domain, the labels of its images."""
        self._process, self._pools, self._rng = process, pools, rng
        self._available = np.stack([np.bincount(pool, minlength=class_count) > 0 for pool in pools])
        self._decks: dict[tuple[int, bytes], Deck] = {}
        self._turns: dict[bytes, Deck] = {}
        self.new_episode()

    def new_episode(self) -> None:
        self._log_weights: dict[bytes, np.ndarray] = {}

    def draw(
        self, base: np.ndarray, known: np.ndarray, unknown: np.ndarray, share: float | None
    ) -> np.ndarray:
        """A label for each entry of `base`. The process applies within knowns and unknowns."""
        if share is None or not len(unknown):
            sets = [np.concatenate([known, unknown])]
            choice = np.zeros(len(base), dtype=np.int64)
        else:
            sets = [known, unknown]
            choice = (self._rng.random_sample(len(base)) < share).astype(np.int64)
        if self._process.order == "markov":
            labels = self._walk(sets, choice)
        else:
            labels = self._process.arrange(self._draw_from(sets, choice, base), self._rng)
        # An order can carry a label into a domain that lacks its class.
        stranded = ~self._available[base, labels]
        choice = np.isin(labels[stranded], sets[0], invert=True).astype(np.int64)
        labels[stranded] = self._draw_from(sets, choice, base[stranded])
        return labels

    def _walk(self, sets: Sequence[np.ndarray], choice: np.ndarray) -> np.ndarray:
        stay, imbalance = self._process.stay, self._process.imbalance
        walks = [
            classes[walk(len(classes), stay, imbalance, int(np.sum(choice == index)), self._rng)]
            for index, classes in enumerate(sets)
        ]
        return walks[0] if len(walks) == 1 else interleave_runs(walks, self._rng)

    def _draw_from(
        self, sets: Sequence[np.ndarray], choice: np.ndarray, base: np.ndarray
    ) -> np.ndarray:
        labels = np.empty(len(base), dtype=np.int64)
        for cell, rows in groups(base * len(sets) + choice):
            domain, chosen = divmod(cell, len(sets))
            labels[rows] = self._draw_in_domain(domain, sets[chosen], len(rows))
        return labels

    def _draw_in_domain(self, domain: int, classes: np.ndarray, count: int) -> np.ndarray:
        key = classes.tobytes()
        if self._process.mix == "natural":
            if (domain, key) not in self._decks:
                pool = self._pools[domain]
                self._decks[domain, key] = Deck(pool[np.isin(pool, classes)], self._rng)
            return self._decks[domain, key].deal(count)
        if key not in self._log_weights:
            self._log_weights[key] = self._new_log_weights(classes)
        present = self._available[domain, classes]
        return draw_classes(classes[present], self._log_weights[key][present], count, self._rng)

    def _new_log_weights(self, classes: np.ndarray) -> np.ndarray:
        if self._process.mix != "rotating":
            return self._process.log_weights(len(classes), self._rng)
        turns = self._turns.setdefault(classes.tobytes(), Deck(classes, self._rng))
        return np.log(self._process.ratio) * (classes == turns.deal(1))
