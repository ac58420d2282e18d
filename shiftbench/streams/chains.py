"""Markov chains that move at every sample, as in UniTTA (Du et al., 2024)."""

import numpy as np
from numpy.random import RandomState

RUNS_PER_DRAW = 4096


def walk(states: int, stay: float, imbalance: float, count: int, rng: RandomState) -> np.ndarray:
    """`count` steps from state 0, which stays with probability `stay` and is the commonest.

    Shares fall by a constant factor from state to state, and by `imbalance` over all of them.
    """
    if states == 1 or count == 0:
        return np.zeros(count, np.int32)
    rarity = imbalance ** np.linspace(0, 1, states)
    leave = (1 - stay) * rarity
    # Beyond this bound the rarest state would repeat less often than by chance.
    if stay < 1 and leave[-1] <= 1 - 1 / states + 1e-9:
        return _free_walk(leave, count, rng)
    return _walk_with_quotas(1 / rarity, stay, count, rng)


def interleave_runs(walks: list[np.ndarray], rng: RandomState) -> np.ndarray:
    """Merge walks at random, keeping each one's order and never cutting a run."""
    values = np.concatenate(walks)
    times = []
    for steps in walks:
        run = np.cumsum(np.diff(steps, prepend=steps[:1]) != 0)
        times.append(np.sort(rng.random_sample(run.max(initial=0) + 1))[run])
    return values[np.argsort(np.concatenate(times), kind="stable")]


def _free_walk(leave: np.ndarray, count: int, rng: RandomState) -> np.ndarray:
    """Drawn run by run: a run's length is geometric, and the next state is any other."""
    states, state, pieces = len(leave), 0, []
    while count:
        jumps = rng.randint(1, states, RUNS_PER_DRAW, dtype=np.int32)
        visited = (state + np.append(0, np.cumsum(jumps))) % states
        ends = np.minimum(np.cumsum(rng.geometric(leave[visited[:-1]])), count)
        pieces.append(visited[:-1].astype(np.int32).repeat(np.diff(ends, prepend=0)))
        state, count = visited[-1], count - ends[-1]
    return np.concatenate(pieces)


def _walk_with_quotas(weights: np.ndarray, stay: float, count: int, rng: RandomState) -> np.ndarray:
    """Every state stays alike, and closes once it has had its share."""
    bounds = np.rint(np.cumsum(weights) / weights.sum() * count).astype(np.int64)
    left = np.diff(bounds, prepend=0)
    steps = np.arange(len(weights), dtype=np.int32).repeat(left)
    if stay == 1:
        return steps
    others = np.flatnonzero(left).tolist()
    state, done = others.pop(0), 0
    while others:
        length = min(rng.geometric(1 - stay), left[state])
        steps[done : done + length] = state
        done, left[state] = done + length, left[state] - length
        following = others.pop(rng.randint(len(others), dtype=np.int32))
        others += [state] if left[state] else []
        state = following
    steps[done:] = state
    return steps
