import numpy as np
import pandas as pd
import pytest

import shiftbench as sb
from shiftbench.report.tables import notes, paired_tables, ranking_tables, stream_tables
from shiftbench.store import store_trace
from shiftbench.traces import Numerics, Sweep, Tuning


def cells(table, *columns):
    return pd.DataFrame(table.rows, columns=table.header)[list(columns)].to_numpy().tolist()


def test_pairing_parts_agents_whose_intervals_overlap(runs_of):
    rights = {"a": (50, 60, 70), "noisy": (70, 48, 59), "b": (45, 54, 66)}
    results = sb.Results(run for label, own in rights.items() for run in runs_of(label, own))
    assert cells(ranking_tables(results)[0], "#", "Agent", "Score") == [
        ["1=", "a", "60.0 ± 24.8"],
        ["1=", "noisy", "59.0 ± 27.3"],
        ["3", "b", "55.0 ± 26.2"],
    ]
    # a leads b by 5, 6 and 4, so the margin is 4.303 × 1 / √3.
    assert cells(paired_tables(results)[0], "Agent", "Difference", "Verdict") == [
        ["noisy", "1.0 ± 45.2", "tie"],
        ["b", "5.0 ± 2.5", "a is ahead"],
    ]
    assert results.compare("b", "a").loc["overall", "difference"] == pytest.approx(-0.05)
    assert stream_tables(results)[0].bold == {(0, 1), (1, 1)}
    with pytest.raises(sb.InputError, match="Did you mean 'noisy'"):
        results.compare("a", "nosy")


def test_an_agent_with_fewer_seeds_or_streams_shows_its_scores_without_a_rank(runs_of):
    runs = [*runs_of("whole", (60, 70)), *runs_of("whole", (20, 30), "t")]
    runs += [*runs_of("slow", [90]), *runs_of("slow", [80], "t"), *runs_of("part", (99, 99))]
    results = sb.Results(runs)
    assert cells(ranking_tables(results)[0], "#", "Agent", "Score", "Worst") == [
        ["1", "whole", "45.0 ± 63.5", "25.0"],
        ["", "slow", "85.0 (1 seed)", "80.0"],
        ["", "part", "incomplete", ""],
    ]
    assert stream_tables(results)[0].rows[1:] == [
        ["slow", "90.0 (1 seed)", "80.0 (1 seed)"],
        ["part", "99.0 ± 0.0", ""],
    ]
    assert results.leaderboard["worst_stream"][0] == "t"
    assert paired_tables(results)[0].rows == [["slow", "-45.0", "1", "untested"]]


def test_swept_streams_leave_the_rank_alone_even_where_an_agent_fails(runs_of):
    def swept(label, right, size, **changes):
        sweep = Sweep(base="s", factor="batch_size", value=size)
        return runs_of(label, [right], f"s-{size}", {"sweep": sweep}, **changes)

    sweeps = [*swept("a", 10, 16), *swept("b", 90, 16), *swept("b", 80, 2)]
    sweeps += swept("a", 0, 2, status="failed", error="too small")
    results = sb.Results([*runs_of("a", [70]), *runs_of("b", [60]), *sweeps])
    assert cells(ranking_tables(results)[0], "#", "Score") == [["1", "70.0"], ["2", "60.0"]]
    plain, by_size = stream_tables(results)
    assert (plain.header, by_size.header) == (["Agent", "s"], ["Agent", "2", "16"])
    assert by_size.rows == [["a", "failed", "10.0"], ["b", "80.0", "90.0"]]
    line = results.plot_sweep(agents="b").axes[0].lines[1]
    assert line.get_xydata().tolist() == [[2, 80], [16, 90]]
    assert sb.Results(sweeps).leaderboard["score"][0] == 0.85


def test_precisions_are_named_and_never_averaged(runs_of, tmp_path):
    half = runs_of("a", (10, 20), numerics=Numerics(precision="bfloat16"))
    for folder, runs in {"half": half, "full": runs_of("a", (80, 90))}.items():
        for run in runs:
            store_trace(tmp_path / folder, run)
    results = sb.load_results(tmp_path / "half", tmp_path / "full")
    scores = results.leaderboard.set_index("agent")["score"].to_dict()
    assert scores == {"a": 0.85, "a [bfloat16]": 0.15}
    assert "precision differs" in notes(results)[0]
    assert notes(sb.Results(half)) == ["Every run used bfloat16 precision."]


def test_access_and_the_tuning_budget_are_shown(runs_of):
    tuning = Tuning(trials=20, streams=("t",), samples=6000, searched=("lr",))
    tuned = runs_of("a", [80], agent={"tuning": tuning, "source_data": True})
    table = ranking_tables(sb.Results([*tuned, *runs_of("b", [70])]))[0]
    assert cells(table, "Access", "Tuning") == [["source data", "20 × 6,000"], ["", ""]]
    assert "untested" in table.caption


def test_a_user_meets_the_shipped_baselines_on_exactly_the_runs_made(newcomer):
    results = sb.Results([newcomer])
    assert {trace.cell for trace in results.compared} == {("open-set", 1)}
    board = results.leaderboard.set_index("agent")
    assert board["rank"].notna().all()
    assert board.loc["mine", "rank"] == board.loc["tent", "rank"]
    assert results.yours == ["mine"]


def test_known_and_unknown_accuracy_and_calibration_need_no_unknown_score(trace_of):
    columns = {"target": [0, 0, 1, 2, 2], "prediction": [0, 1, 1, 2, 0], "confidence": [1.0] * 5}
    samples = {name: np.array(values) for name, values in columns.items()}
    trace = trace_of("a", [True] * 5, samples=samples, stream={"unknown_from": 0})
    scores = sb.Results([trace]).scores.iloc[0]
    names = ["known_accuracy", "unknown_accuracy", "h_score", "calibration_error"]
    assert scores[names].tolist() == pytest.approx([0.75, 0.5, 0.6, 0.5])
