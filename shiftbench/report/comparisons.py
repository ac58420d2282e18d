"""Scores by stream, and paired comparisons between agents on identical streams."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from shiftbench.metrics.intervals import estimate, is_ahead

PAIR_COLUMNS = ["difference", "margin", "seeds", "p"]


class ScoreGrid:
    """Each agent's scores by stream and seed. One unfinished run blanks its stream."""

    def __init__(self, runs: pd.DataFrame) -> None:
        agent, agents = pd.factorize(runs["agent"])
        stream, streams = pd.factorize(runs["stream"])
        seed, seeds = pd.factorize(runs["seed"], sort=True)
        scores = np.full((len(agents), len(streams), len(seeds)), np.nan)
        scores[agent, stream, seed] = runs["score"]
        unfinished = (runs["status"] != "ok").to_numpy()
        scores[agent[unfinished], stream[unfinished]] = np.nan
        self._scores = dict(zip(agents, scores, strict=True))
        self._row = {name: row for row, name in enumerate(streams)}
        self.counted: list[str] = list(runs.loc[runs["counts"], "stream"].unique())

    def of(self, agent: str, streams: Sequence[str] | None = None) -> np.ndarray:
        """A row per stream, by default those that count in the rank, and a column per seed."""
        return self._scores[agent][[self._row[name] for name in streams or self.counted]]

    def difference(self, agent: str, other: str, streams: Sequence[str] | None = None) -> list[Any]:
        """The values of `PAIR_COLUMNS`, from the seeds that both agents ran."""
        return list(estimate(self.of(agent, streams) - self.of(other, streams)))


def score_by_stream(runs: pd.DataFrame, grid: ScoreGrid) -> pd.DataFrame:
    """`best` marks, in each mode, the stream's highest mean and those that tie with it."""
    groups = runs.groupby(["agent", "stream"])
    table = groups["score"].agg(["mean", "std", "count"])
    table["status"] = groups["status"].min()  # "failed" sorts first, "ok" last
    table.loc[table["status"] != "ok", ["mean", "std"]] = np.nan
    table["margin"] = [estimate(grid.of(agent, [stream])).margin for agent, stream in table.index]
    seeds = runs.groupby("stream")["seed"].nunique()
    table["all_seeds"] = table["count"].eq(seeds, level="stream")
    rivals = table.assign(mode=groups["mode"].first()).query("all_seeds and status == 'ok'")
    best = []
    for (stream, _), field in rivals.groupby(["stream", "mode"]):
        top = grid.of(field["mean"].idxmax()[0], [stream])
        best += [key for key in field.index if not is_ahead(top, grid.of(key[0], [stream]))]
    return table.assign(best=table.index.isin(best))


def all_pairs(board: pd.DataFrame, grid: ScoreGrid) -> pd.DataFrame:
    """Every ordered pair of agents that have an overall score and the same mode."""
    rows = [
        [agent, other, *grid.difference(agent, other)]
        for _, field in board.dropna(subset="score").groupby("mode", sort=False)
        for agent, other in permutations(field["agent"], 2)
    ]
    return pd.DataFrame(rows, columns=["agent", "against", *PAIR_COLUMNS])
