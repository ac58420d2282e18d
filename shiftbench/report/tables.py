"""The leaderboard as text, and the tables that go with it."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from shiftbench.report.detail_tables import collapse_tables, detail_tables
from shiftbench.report.published_tables import published_notes, published_tables
from shiftbench.report.results import Results
from shiftbench.report.table import Table, agent_name, counted, percent, with_margin, with_mode

SHORT_STATUS = {"failed": "failed", "not applicable": "n/a", "incomplete": "incomplete"}
MEANINGS = {
    "Frozen": "the score of the agent's own starting weights, unadapted",
    "Stability": "the share of windows no worse than the source model",
    "Worst": "the score on the agent's worst stream",
    "Time": "a multiple of the source model's",
    "Tuning": "the recorded search, as trials × samples",
}


def title(results: Results) -> str:
    seeds = counted(len({trace.record.seed for trace in results.compared}), "seed")
    return f"{results.suite} (version {results.traces[0].record.conditions.suite_version}), {seeds}"


def tables(results: Results, details: bool = True) -> list[Table]:
    return [
        *ranking_tables(results),
        *stream_tables(results),
        *(paired_tables(results) if details else []),
        *collapse_tables(results),
        *(detail_tables(results) if details else []),
        *published_tables(results),
    ]


def notes(results: Results) -> list[str]:
    """Why runs, ranks or published figures are missing from the tables."""
    lines = [f"Shipped baselines are left out where {why}." for why in results.shipped_conflicts]
    runs = results.scores
    for status, verb in (("failed", "failed on"), ("not applicable", "does not apply to")):
        for agent, own in runs[runs["status"] == status].groupby("agent"):
            streams = ", ".join(own["stream"].unique())
            lines.append(f"{agent} {verb} {streams}: {own['error'].iloc[0]}")
    for agent in runs.loc[runs["status"] == "superseded", "agent"].unique():
        lines.append(f"{agent} has changed since some of its runs, which are left out.")
    board = results.leaderboard
    if lacking := board.loc[board["status"] == "incomplete", "agent"].tolist():
        lines.append(f"No rank, for lack of some streams or seeds: {', '.join(lacking)}.")
    if board["precision"].nunique() > 1:
        lines.append("The precision differs: float32, except where a name has another in brackets.")
    elif (precision := board["precision"].iloc[0]) != "float32":
        lines.append(f"Every run used {precision} precision.")
    return lines + published_notes(results)


def ranking_tables(results: Results) -> list[Table]:
    """One for each mode of access. A column that is empty in all of them is left out."""
    board = results.leaderboard
    columns: dict[str, Callable[[Any], str]] = {
        "#": lambda row: "" if pd.isna(row.rank) else f"{row.rank}{'=' if row.tied else ''}",
        "Agent": agent_name,
        "Score": _overall_score,
        "Frozen": lambda row: percent(row.frozen_score),
        "Accuracy": lambda row: percent(row.accuracy),
        "H-score": lambda row: percent(row.h_score),
        "Stability": lambda row: percent(row.stability),
        "Worst": lambda row: percent(row.worst_score),
        "Time": lambda row: "" if pd.isna(row.relative_time) else f"{row.relative_time:.1f}×",
        "Access": _access,
        "Tuning": _tuning,
    }
    texts = pd.DataFrame({h: list(map(text, board.itertuples())) for h, text in columns.items()})
    header = [name for name in texts if name == "#" or texts[name].ne("").any()]
    found = []
    for mode, field in board.groupby("mode", sort=False):
        rows = texts.loc[field.index, header].to_numpy().tolist()
        bold = {(row, 1) for row, name in enumerate(field["agent"]) if name in results.yours}
        found.append(Table(f"{mode.capitalize()} agents", header, rows, "", bold))
    return [*found[:-1], found[-1]._replace(caption=_ranking_caption(results, header))]


def _overall_score(row: Any) -> str:
    if pd.isna(row.score):
        return SHORT_STATUS[row.status]
    seeds = "" if row.status == "ok" else f" ({counted(row.seeds, 'seed')})"
    return with_margin(row.score, row.margin) + seeds


def _access(row: Any) -> str:
    return "own weights" if row.own_checkpoint else "source data" if row.source_data else ""


def _tuning(row: Any) -> str:
    return "" if pd.isna(row.tuning_trials) else f"{row.tuning_trials} × {row.tuning_samples:,}"


def _ranking_caption(results: Results, header: list[str]) -> str:
    board, runs = results.leaderboard, results.compared_scores
    aside = runs[~runs["counts"]]
    kinds = {"few-shot": (aside["few_shot"] & ~aside["swept"]).any(), "swept": aside["swept"].any()}
    left_out = " and ".join(kind for kind, present in kinds.items() if present)
    streams = counted(runs.loc[runs["counts"], "stream"].nunique(), "stream")
    streams += f", {left_out} ones aside," if left_out else ""
    parts = [
        f"Percent. Score is the mean over {streams} of the H-score on open streams and accuracy "
        "on the rest."
    ]
    if board.loc[board["status"] == "ok", "margin"].notna().any():
        parts.append(
            "± gives its 95% interval over seeds. = marks a tie: a paired test cannot tell the "
            "agent from the first of that rank."
        )
    else:
        parts.append(
            "Intervals and tests need the same two or more seeds on every stream, so this order "
            "is untested, and only equal scores tie (=)."
        )
    parts += [f"{name}: {meaning}." for name, meaning in MEANINGS.items() if name in header]
    if board["shipped"].any():
        parts.append("† Shipped results, not rerun.")
    return " ".join(parts)


def stream_tables(results: Results) -> list[Table]:
    """One of the suite's streams, and one for each sweep."""
    plain = {name: name for name, facts in results.stream_facts.items() if not facts.sweep}
    found = [_by_stream(results, "By stream", plain)] if plain else []
    for (base, factor), values in results.sweeps.items():
        headings = {stream: f"{value:g}" for stream, value in values.items()}
        found.append(_by_stream(results, f"{base} by {factor.replace('_', ' ')}", headings))
    return found


def _by_stream(results: Results, heading: str, headings: dict[str, str]) -> Table:
    scores = results.stream_scores.query("stream in @headings")
    cells, best = {}, set(scores.index[scores["best"]])
    for key, cell in scores.to_dict("index").items():
        seeds = "" if cell["all_seeds"] else f" ({counted(cell['count'], 'seed')})"
        text = with_margin(cell["mean"], cell["margin"]) + seeds
        cells[key] = SHORT_STATUS.get(cell["status"], text)
    board = results.leaderboard
    board = board[board["agent"].isin([agent for agent, _ in cells])]
    rows, bold = [], set()
    for index, row in enumerate(board.itertuples()):
        keys = [(row.agent, stream) for stream in headings]
        name = with_mode(agent_name(row), row.mode)
        rows.append([name, *(cells.get(key, "") for key in keys)])
        bold |= {(index, column) for column, key in enumerate(keys, 1) if key in best}
    caption = "H-score on open streams and accuracy on the rest, in percent"
    if scores["margin"].notna().any():
        caption += ", with 95% intervals over seeds"
    caption += ". Bold: the best of its mode of access, and those that tie with it."
    return Table(heading, ["Agent", *headings.values()], rows, caption, bold)


def paired_tables(results: Results) -> list[Table]:
    """The user's best agent, or else the leader, against each other one of its mode."""
    pairs = results.pairs
    if pairs.empty:
        return []
    agents = pairs["agent"].tolist()
    agent = next((name for name in results.yours if name in agents), agents[0])
    names = {row.agent: agent_name(row) for row in results.leaderboard.itertuples()}
    rows = [
        [names[p.against], with_margin(p.difference, p.margin), str(p.seeds), _verdict(p)]
        for p in pairs[pairs["agent"] == agent].itertuples()
    ]
    caption = (
        f"The score of {agent} minus each agent's, in points, on the seeds that both ran. It is a "
        "tie if the 95% interval holds 0. No allowance is made for the number of comparisons."
    )
    header = ["Agent", "Difference", "Seeds", "Verdict"]
    return [Table(f"Paired comparisons with {agent}", header, rows, caption)]


def _verdict(pair: Any) -> str:
    if pd.isna(pair.margin):
        return "untested"
    if abs(pair.difference) <= pair.margin:
        return "tie"
    return f"{pair.agent} is {'ahead' if pair.difference > 0 else 'behind'}"
