import pickle
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import shiftbench as sb
from shiftbench.files import shipped_boards
from shiftbench.report.files import write_report
from shiftbench.report.terminal import print_leaderboard
from shiftbench.store import store_trace, stored_traces
from shiftbench.traces import Trace

BOARD = shipped_boards()["starter"]


@pytest.fixture(scope="module")
def shipped():
    return sb.load_results(BOARD)


def made_up(template, label, right, stream="s", seed=0, status="ok"):
    """400 samples of two classes: the source gets all right, the agent the first `right`."""
    record = template.record
    target = np.arange(400) % 2
    samples = {name: np.zeros(400, int) for name in ("domain", "severity", "episode")}
    samples |= {"label": target, "target": target, "source_prediction": target}
    samples["prediction"] = np.where(np.arange(400) < right, target, 1 - target)
    changes = {
        "conditions": record.conditions.model_copy(update={"suite": "made-up"}),
        "stream": record.stream.model_copy(update={"name": stream, "shifts": ((0, "$a^"),)}),
        "agent": record.agent.model_copy(update={"label": label}),
        "seed": seed,
        "status": status,
        "error": None if status == "ok" else "<b>why</b>",
    }
    return Trace(record.model_copy(update=changes), samples if status == "ok" else {})


@pytest.fixture(scope="module")
def template():
    return next(t for t in stored_traces(BOARD, ("gradual", 0)) if t.label == "bn")


def test_scores_of_a_trace_worked_by_hand(template):
    results = sb.Results([made_up(template, "a", 301)])
    expected = {"accuracy": 301 / 400, "stability": 0.5, "worst_window": 0.505, "source_score": 1}
    assert results.scores.iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    assert results.windows[["accuracy", "harmed"]].to_numpy().tolist() == [[1, 0], [0.505, 1]]


def test_agents_are_ranked_by_their_mean_over_streams_and_only_if_whole(template):
    rights = {"best": (400, 200), "tie": (100, 300), "also": (200, 200), "broken": (400, 400)}
    traces = [
        made_up(template, label, right, stream, seed)
        for label, per_stream in rights.items()
        for stream, right in zip("st", per_stream, strict=True)
        for seed in (0, 1)
    ]
    traces[-1] = made_up(template, "broken", 0, "t", 1, "failed")
    results = sb.Results([*traces, made_up(template, "partial", 400)])
    board = results.leaderboard
    assert board["agent"].tolist() == ["best", "also", "tie", "broken", "partial"]
    assert board["rank"].tolist() == [1, 2, 2, pd.NA, pd.NA]
    assert board["score"].tolist()[:3] == [0.75, 0.5, 0.5]
    assert np.isnan(results.stream_scores.loc[("broken", "t"), "mean"])


def test_names_stay_text_in_every_format(template, tmp_path, capsys):
    names = ["=1+1", "<script>x</script>", "a|b", "_$x^{$", "[/bold]", "../../up", "A", "a", "9%"]
    for name in names:
        store_trace(tmp_path, made_up(template, name, 300, stream="../s"))
    store_trace(tmp_path, made_up(template, "bad", 0, stream="../s", status="failed"))
    results = sb.load_results(tmp_path)
    write_report(results, tmp_path, "csv,md,tex,html,svg")
    print_leaderboard(results)
    terminal, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert all(name in terminal for name in names)
    assert len({path.name.lower() for path in tmp_path.glob("traces/*/*.npz")}) == 10
    assert len(list(tmp_path.glob("plots/*"))) == 1
    assert "'=1+1" in pd.read_csv(tmp_path / "scores.csv")["agent"].tolist()
    assert "<script>" not in page
    assert "<b>" not in page
    assert r"a\|b" in (tmp_path / "leaderboard.md").read_text()
    assert r"\<script\>" in (tmp_path / "leaderboard.md").read_text()
    assert "'=1+1" in pd.read_csv(tmp_path / "pairs.csv")["against"].tolist()
    latex = (tmp_path / "leaderboard.tex").read_text("utf-8")
    assert all(text in latex for text in (r"a\textbar{}b", r"\_\$x\textasciicircum{}\{\$", r"9\%"))
    for figure in (results.plot_drift("../s"), results.plot_streams()):
        assert set(names) <= {text.get_text() for text in figure.findobj(Text)}
    assert not any("<script" in svg.read_text("utf-8") for svg in tmp_path.glob("*/*.svg"))


def test_damaged_newer_and_pickled_traces_are_named(template, tmp_path):
    path = tmp_path / "traces/s/a.0.npz"
    Trace(template.record.model_copy(update={"format": 99})).save(path)
    with pytest.raises(sb.InputError, match="newer shiftbench"):
        stored_traces(tmp_path)
    template.save(path)
    for content in (path.read_bytes()[:500], b"", pickle.dumps({"record": 1})):
        path.write_bytes(content)
        with pytest.raises(sb.InputError, match=r"a\.0\.npz is damaged"):
            stored_traces(tmp_path)


@pytest.mark.parametrize("stream", ["gradual", "domains", "imbalanced", "open-set", "few-shot"])
def test_a_drift_plot_names_leaders_and_shifts_with_no_label_cut_off_or_overlapping(
    shipped, stream
):
    figure = shipped.plot_drift(stream)
    FigureCanvasAgg(figure).draw()
    words = " ".join(text.get_text() for text in figure.findobj(Text))
    shifts = next(t for t in shipped.traces if t.cell == (stream, 0)).record.stream.shifts
    leaders = shipped.leaderboard["agent"][:2]
    assert all(name in words for name in [*leaders, *dict(shifts).values()])
    labels = [*figure.texts, figure.axes[-1].xaxis.label]
    for ax in figure.axes:
        labels += [*ax.texts, ax.yaxis.label, *ax.get_yticklabels()]
        labels += ax.get_legend().get_texts() if ax.get_legend() else []
    labels += [t for t in figure.axes[0].child_axes[0].get_xticklabels() if not t.get_rotation()]
    boxes = [label.get_window_extent().padded(-1) for label in labels if label.get_text()]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_results_stored_in_format_1_still_open():
    """The folder is never regenerated. The figures are those of the scores.csv written with it."""
    results = sb.load_results(Path(__file__).parent / "format-1")
    scores = results.scores.iloc[0][["accuracy", "h_score", "stability"]]
    assert scores.tolist() == pytest.approx([0.7454166667, 0.7735725862, 1.0])
    assert list(results.traces[0].probes) == ["layers_on_source_statistics"]
