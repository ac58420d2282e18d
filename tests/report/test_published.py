import numpy as np
import pytest

import shiftbench as sb
from shiftbench.corruptions import STANDARD
from shiftbench.report.files import write_report
from shiftbench.report.published import read_published
from shiftbench.report.tables import notes, tables
from shiftbench.report.terminal import print_leaderboard
from shiftbench.suites.suite import find_suite, read_suite


@pytest.fixture
def run_of(trace_of):
    def make(label, wrong, published="continual", sizes=10_000, **changes):
        """The first `wrong` answers are wrong. Domains are listed in reverse, as they may be."""
        domain = np.arange(15)[::-1].repeat(sizes)
        domains = tuple(f"{name}-5" for name in reversed(STANDARD))
        return trace_of(
            label,
            np.arange(len(domain)) >= wrong,
            samples={"domain": domain},
            stream={"published": published, "domains": domains},
            conditions={"suite": "cifar10-c"},
            **changes,
        )

    return make


@pytest.mark.parametrize("suite", ["cifar10-c", "cifar100-c", "imagenet-c"])
def test_each_published_row_averages_to_its_published_mean(suite):
    published = read_published(suite)
    assert published.corruptions == tuple(STANDARD)
    protocols = {name for figures in published.figures for name in figures.protocols}
    assert protocols <= set(read_suite(find_suite(suite)).streams)
    rows = [(f.mean[a], row) for f in published.figures for a, row in f.by_corruption.items()]
    assert {len(row) for _, row in rows} == {15}
    assert [np.mean(row) for _, row in rows] == pytest.approx([mean for mean, _ in rows], abs=0.1)


def test_published_errors_stand_beside_a_run_and_stay_out_of_its_scores(run_of, tmp_path, capsys):
    runs = [run_of("tent", 15_000), run_of("tent", 30_000, seed=1), run_of("tent:lr=1", 0)]
    results = sb.Results(runs)
    means, by_corruption = tables(results)[-2:]
    assert means.rows[:3] == [
        ["tent:lr=1", "0.0", ""],
        ["tent", "15.0", "20.0 [1], 20.4 [3]"],
        ["bn", "", "43.5 [1], 43.5 [2]"],
    ]
    assert by_corruption.header == ["Corruption", "tent", "published [3]"]
    assert by_corruption.rows[1] == ["shot_noise", "75.0", "20.5"]
    assert notes(results) == ["No rank, for lack of some streams or seeds: tent:lr=1."]
    write_report(results, tmp_path)
    print_leaderboard(results)
    pages = [(tmp_path / name).read_text("utf-8") for name in ("leaderboard.md", "report.html")]
    for text in (*pages, capsys.readouterr().out):
        assert all(word in text for word in ("Published", "roid", "16.2", "mariodoebler"))
    assert "roid" not in (tmp_path / "scores.csv").read_text()
    assert set(results.leaderboard["agent"]) == {"tent", "tent:lr=1"}


def test_corruptions_weigh_alike_whatever_their_size(run_of):
    run = run_of("tent", 80_000, "mixed", sizes=[80_000, *[5000] * 14])
    assert tables(sb.Results([run]))[-1].rows[0] == ["tent", "6.7", "44.1 [1]"]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"published": None}, "no published protocol is followed exactly"),
        ({"published": "gradual"}, "none are on file"),
        ({"sizes": 100}, "those for 10,000 images per corruption"),
    ],
)
def test_a_stream_that_is_not_comparable_gets_a_reason_and_no_figures(run_of, changes, why):
    results = sb.Results([run_of("tent", 0, **changes)])
    assert not any("Published" in table.header for table in tables(results))
    assert notes(results)[-1].startswith(f"Published errors are left out for s: {why}")
