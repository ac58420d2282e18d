"""The rule that ranks agents."""

from typing import Any

import numpy as np
import pandas as pd

from shiftbench.metrics.intervals import estimate, tied_ranks
from shiftbench.report.comparisons import ScoreGrid

MODES = ("online", "offline", "oracle")
MEANS = ("accuracy", "h_score", "stability", "source_score", "relative_time")
FACTS = ("mode", "source_data", "own_checkpoint", "tuning_trials", "tuning_samples", "precision")
COLUMNS = [
    *("rank", "tied", "agent", "score", "margin", "seeds", "frozen_score", "accuracy", "h_score"),
    *("stability", "worst_score", "worst_stream", "relative_time", "status", *FACTS, "shipped"),
]


def counts_in_rank(runs: pd.DataFrame) -> pd.Series:
    """Few-shot streams count only if there are no plain ones, and swept ones after those."""
    tier = 2 * runs["swept"].astype(int) + runs["few_shot"].astype(int)
    return tier == tier.min()


def rank_agents(runs: pd.DataFrame, grid: ScoreGrid) -> pd.DataFrame:
    """Rank by the mean over streams of the mean score over seeds, within each mode of access.

    An agent that failed a run, or lacks a stream that counts, gets no means or rank. One that
    only lacks seeds gets means and no rank.
    """
    cells = runs[runs["counts"]].groupby(["stream", "seed"]).ngroups
    board = pd.DataFrame([_summary(own, cells, grid) for _, own in runs.groupby("agent")])
    board = board.reindex(columns=[*COLUMNS, "frozen_form", "source_score"])
    frozen = board.set_index("agent").reindex(board["frozen_form"]).set_axis(board.index)
    checkpoint_score = frozen["score"].where(frozen["seeds"] == board["seeds"])
    # `prepare` may have trained the model, so the source's score says nothing about such an agent.
    source_score = board["source_score"].mask(board["source_data"])
    board["frozen_score"] = checkpoint_score.where(board["own_checkpoint"], source_score)
    board = board.assign(order=board["mode"].map(MODES.index), unranked=board["status"] != "ok")
    keys = {"order": True, "unranked": True, "score": False, "agent": True}
    board = board.sort_values(list(keys), ascending=list(keys.values()), ignore_index=True)
    for _, field in board[~board["unranked"]].groupby("mode"):
        board.loc[field.index, "rank"] = tied_ranks([grid.of(agent) for agent in field["agent"]])
    board["tied"] = board.duplicated(["mode", "rank"], keep=False) & ~board["unranked"]
    whole_numbers = ("rank", "seeds", "tuning_trials", "tuning_samples")
    return board[COLUMNS].astype(dict.fromkeys(whole_numbers, "Int64"))


def _summary(runs: pd.DataFrame, cells: int, grid: ScoreGrid) -> dict[str, Any]:
    counted = runs[runs["counts"]]
    # A sweep looks for an agent's limits, and finding one must not cost it its rank.
    if (runs.loc[runs["counts"] | ~runs["swept"], "status"] == "failed").any():
        status = "failed"
    elif (counted["status"] != "ok").any():
        status = "not applicable"
    else:
        status = "ok" if len(counted) == cells else "incomplete"
    facts = runs.iloc[0][["agent", "frozen_form", *FACTS]]
    summary = {**facts, "status": status, "shipped": runs["shipped"].all()}
    overall = estimate(grid.of(facts["agent"]))
    if status == "failed" or np.isnan(overall.mean):
        return summary
    by_stream = counted.groupby("stream")[["score", *MEANS]].mean()
    return {
        **summary,
        **by_stream.mean(),
        "score": overall.mean,
        "margin": overall.margin,
        "seeds": overall.seeds,
        "worst_score": by_stream["score"].min(),
        "worst_stream": by_stream["score"].idxmin(),
    }
