from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import shiftbench as sb
from shiftbench.report.files import write_report
from shiftbench.report.tables import tables


def rows_by_title(results):
    return {table.title: [table.header, *table.rows] for table in tables(results)}


def test_scores_over_time_of_a_trace_worked_by_hand(trace_of, tmp_path):
    # Two laps of two visits. The source gets half right throughout. The agent misses the first
    # 200 samples of the second visit, and all of the second lap.
    time = np.arange(4000)
    trace = trace_of(
        "a",
        (time < 1000) | ((time >= 1200) & (time < 2000)),
        time % 4 < 2,
        stream={"shifts": tuple((n * 1000, "fog") for n in range(4)), "lap_starts": (0, 2000)},
        probes={"clean_accuracy": np.array([[0, 0.9], [2000, 0.95], [4000, 0.2]])},
        seconds=6.0,
        source_seconds=2.0,
        peak_memory=5_000_000_000,
    )
    results = sb.Results([trace])
    write_report(results, tmp_path)
    expected = {
        "worst_window": 0,
        "window_sd": (0.45 * 0.55) ** 0.5,
        "recovery_samples": 200,
        "collapsed": 1,
        "collapse_onset": 2000,
        "lap_decay": 0.9,
        "forgetting": 0.7,
        "relative_time": 3,
        "peak_memory": 5e9,
    }
    stored = pd.read_csv(tmp_path / "scores.csv").iloc[0]
    assert stored[list(expected)].to_dict() == pytest.approx(expected)
    assert pd.read_csv(tmp_path / "laps.csv")["accuracy"].tolist() == [0.9, 0]
    shown = rows_by_title(results)
    assert shown["Collapses"] == [["Agent", "s"], ["a", "2,000 (1/1)"]]
    assert shown["Over time"][1] == ["a", "0.0", "49.7", "200", "90.0", "70.0"]
    assert shown["Confidence and cost"] == [["Agent", "Time", "Memory"], ["a", "3.0×", "5,000 MB"]]


def test_confidence_scores_of_a_trace_worked_by_hand(trace_of):
    columns = {
        "target": [0, 1, 2, 2],
        "prediction": [0, 1, 0, 2],
        "confidence": [1, 0.75, 0.5, 0.5],
        "unknown_score": [0, 0.5, 0.5, 1],
    }
    samples = {name: np.array(values) for name, values in columns.items()}
    trace = trace_of("a", [True] * 4, samples=samples, stream={"unknown_from": 0})
    scores = sb.Results([trace]).scores.iloc[0]
    assert scores["auroc"] == 3.5 / 4
    assert scores["calibration_error"] == (0 + 0.25 + 0.5) / 3


def test_scores_are_empty_where_undefined(trace_of):
    scores = sb.Results([trace_of("a", [False] * 999, source_seconds=0.0)]).scores
    names = ["recovery_samples", "collapsed", "collapse_onset", "lap_decay", "forgetting", "auroc"]
    assert scores[[*names, "relative_time", "peak_memory"]].isna().all(axis=None)


def test_a_harder_lap_is_no_decay(trace_of):
    correct = np.arange(400) < 250
    trace = trace_of("a", correct, correct, stream={"lap_starts": (0, 200)})
    assert sb.Results([trace]).scores["lap_decay"].tolist() == [0]


def test_modes_of_access_are_ranked_apart_and_marked_in_plots(trace_of):
    agents = {"a": ("online", 60), "b": ("online", 50), "c": ("offline", 90), "d": ("oracle", 80)}
    results = sb.Results(
        trace_of(label, np.arange(100) < right, agent={"mode": mode})
        for label, (mode, right) in agents.items()
    )
    shown = rows_by_title(results)
    ranks = {title: [" ".join(row[:3]) for row in rows[1:]] for title, rows in shown.items()}
    assert ranks["Online agents"] == ["1 a 60.0", "2 b 50.0"]
    assert ranks["Offline agents"] == ["1 c 90.0"]
    assert ranks["Oracle agents"] == ["1 d 80.0"]
    legends = filter(None, (ax.get_legend() for ax in results.plot_drift(results.streams[0]).axes))
    labels = {text.get_text() for legend in legends for text in legend.get_texts()}
    assert {"a", "c (offline)", "d (oracle)"} <= labels


def test_a_long_plot_of_thirty_agents_marks_the_collapse_and_keeps_its_legends_apart(trace_of):
    time = np.arange(100_000)
    source = time % 10 < np.where(time // 1000 % 2, 3, 7)
    stream = {
        "shifts": tuple((start, "fog") for start in range(0, 100_000, 1000)),
        "lap_starts": tuple(range(0, 100_000, 10_000)),
    }
    steady = [f"agent:learning_rate=0.001,optimizer=sgd,steps={n}" for n in range(29)]
    traces = [trace_of(label, time % 10 < 8, source, stream=stream) for label in steady]
    traces.append(trace_of("tent", time < 60_000, source, stream=stream))
    figure = sb.Results(traces).plot_drift("s", agents=[trace.label for trace in traces])
    FigureCanvasAgg(figure).draw()
    crosses = [line for ax in figure.axes for line in ax.lines if line.get_marker() == "X"]
    assert [line.get_xdata()[0] for line in crosses] == [60_000]
    assert set(figure.axes[0].lines[0].get_ydata()) == {50}  # whole laps hide the domains' swing
    legends = [ax.get_legend() for ax in figure.axes if ax.get_legend()]
    assert legends[-1].get_texts()[-1].get_text() == "tent\n✖ collapses"
    boxes = [legend.get_window_extent() for legend in legends]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
