"""An agent's declared search space, and the trials that explore it."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, get_args

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy.stats.qmc import LatinHypercube

from shiftbench.agents.spec import AgentSpec
from shiftbench.errors import InputError
from shiftbench.settings import Search

Axis = CategoricalDistribution | FloatDistribution | IntDistribution
Point = dict[str, Any]

ROUND = 8
"""Trials that are chosen together. It is fixed, so that the number of workers changes nothing."""
SEED = 0
MARGIN = 0.005
"""On a few thousand samples a smaller gain is chance, and may pick a setting that fails later."""
HOW_TO_DECLARE = """Declare a range in the type of a setting:

    from typing import Annotated

    class Settings(sb.Settings):
        lr: Annotated[float, sb.Search(1e-5, 1e-2, log=True)] = 1e-3
        optimizer: Annotated[str, sb.Search(choices=("adam", "sgd"))] = "adam"
"""


def search_space(spec: AgentSpec) -> dict[str, Axis]:
    """The settings that declare a range, less those that the user gave."""
    space = {}
    for settings in filter(None, [spec.recipe, spec.settings]):
        for name, field in type(settings).model_fields.items():
            searches = [item for item in field.metadata if isinstance(item, Search)]
            if searches and name not in spec.chosen:
                space[name] = _axis(searches[-1], field.annotation, f"{spec.name}'s {name}")
    return space


def _axis(search: Search, kind: Any, where: str) -> Axis:
    if search.choices is not None:
        return CategoricalDistribution(search.choices)
    assert search.low is not None
    assert search.high is not None
    kinds = {kind, *get_args(kind)}
    if float in kinds:
        return FloatDistribution(search.low, search.high, log=search.log)
    if int in kinds and search.low % 1 == search.high % 1 == 0:
        return IntDistribution(int(search.low), int(search.high), log=search.log)
    raise InputError(
        f"{where} cannot range from {search.low} to {search.high}: a range needs a float, or an "
        "int with whole bounds. For anything else, give Search its choices."
    )


class Searcher:
    """Proposes rounds of trials. The first holds the defaults and covers the space evenly; in
    later ones Optuna's TPE sampler draws near the best so far."""

    def __init__(self, space: Mapping[str, Axis], defaults: Point, trials: int) -> None:
        self._space, self._defaults, self._left = dict(space), defaults, trials
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=SEED, n_startup_trials=1, constant_liar=True)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._asked: list[optuna.Trial] = []
        self.tried: list[tuple[Point, float | None]] = []
        """Each trial with its score, which is None if it failed."""
        self._round: list[Point] = []

    @property
    def best(self) -> tuple[Point, float] | None:
        """The defaults, unless a trial beats them by `MARGIN`. Among equals the earliest wins."""
        scored = [(point, score) for point, score in self.tried if score is not None]
        best = max(scored, key=lambda trial: trial[1], default=None)
        if best and self.tried[0][1] is not None and best[1] < scored[0][1] + MARGIN:
            return scored[0]
        return best

    def ask(self) -> list[Point]:
        """The next round, which is empty once the budget is spent."""
        count = min(self._left, ROUND)
        self._asked = []
        if self.tried:
            self._asked = [self._study.ask(dict(self._space)) for _ in range(count)]
            self._round = [self._rounded(trial.params) for trial in self._asked]
        elif (others := self._all_others(self._left - 1)) is not None:
            self._round, count = [self._defaults, *others], self._left
        else:
            self._round = [self._defaults, *map(self._rounded, self._spread(count - 1))]
        self._left -= count
        return self._round

    def tell(self, scores: list[float | None]) -> None:
        """The scores of the round that was last asked for."""
        for index, (point, score) in enumerate(zip(self._round, scores, strict=True)):
            self.tried.append((point, score))
            value = -1 if score is None else score  # so that the sampler avoids what fails
            if self._asked:
                self._study.tell(self._asked[index], value)
            elif all(_holds(axis, point[name]) for name, axis in self._space.items()):
                self._study.add_trial(
                    optuna.create_trial(params=point, distributions=dict(self._space), value=value)
                )

    def _all_others(self, most: int) -> list[Point] | None:
        """Every point but the defaults, if there are no more than `most`."""
        options: list[Any] = []
        for axis in self._space.values():
            if isinstance(axis, FloatDistribution):
                return None
            is_range = isinstance(axis, IntDistribution)
            options.append(range(axis.low, axis.high + 1) if is_range else axis.choices)  # type: ignore[union-attr]
        if math.prod(map(len, options)) > most + 1:
            return None
        points = (dict(zip(self._space, values, strict=True)) for values in product(*options))
        others = [point for point in points if point != self._defaults]
        return others if len(others) <= most else None

    def _spread(self, count: int) -> Iterator[Point]:
        """A Latin hypercube: each setting takes the middle of each of `count` equal parts."""
        optimization = "random-cd" if count > 1 else None
        design = LatinHypercube(
            len(self._space), scramble=False, optimization=optimization, seed=SEED
        )
        for row in design.random(count):
            yield {n: _at(axis, u) for (n, axis), u in zip(self._space.items(), row, strict=True)}

    def _rounded(self, point: Point) -> Point:
        """To three digits, which a paper can quote."""
        rounded = dict(point)
        for name, axis in self._space.items():
            if isinstance(axis, FloatDistribution):
                digits = 3 if axis.log else 3 + _shared_digits(axis.low, axis.high)
                rounded[name] = min(max(float(f"{point[name]:.{digits}g}"), axis.low), axis.high)
        return rounded


def _shared_digits(low: float, high: float) -> int:
    """The leading digits that say nothing within a narrow range, such as 0.99 to 0.999."""
    return int(math.log10(max(abs(low), abs(high), high - low) / (high - low)))


def _at(axis: Axis, share: float) -> Any:
    if isinstance(axis, CategoricalDistribution):
        return axis.choices[int(share * len(axis.choices))]
    margin = 0.5 if isinstance(axis, IntDistribution) else 0
    low, high = axis.low - margin, axis.high + margin
    value = low * (high / low) ** share if axis.log else low + (high - low) * share
    return round(value) if margin else float(value)


def _holds(axis: Axis, value: Any) -> bool:
    if isinstance(axis, CategoricalDistribution):
        return value in axis.choices
    return value is not None and axis.low <= value <= axis.high
