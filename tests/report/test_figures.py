import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

import shiftbench as sb
from shiftbench.traces import Sweep

ODD = "_$x^{$"


@pytest.fixture(scope="module")
def results(trace_of):
    """Of 400 samples, half fog and half snow, the source gets every other one right."""
    time = np.arange(400)
    stream = {"name": ODD, "domains": ("fog", ODD), "shifts": ((0, "fog"), (200, ODD))}
    stream["sweep"] = Sweep(base=ODD, factor="severity", value=3)
    shared = {"samples": {"domain": time // 200}, "stream": stream, "source_seconds": 1.0}
    runs = [
        trace_of(
            ODD,
            time < 300,
            time % 2 == 0,
            seed=seed,
            seconds=4.0,
            probes={ODD: np.array([[100, 1 + seed], [200, np.nan], [400, 5 + seed]])},
            **shared,
        )
        for seed in (0, 1)
    ]
    runs += [
        trace_of("b", time < 100, time % 2 == 0, seed=s, seconds=2.0, **shared) for s in (0, 1)
    ]
    return sb.Results(runs)


@pytest.mark.parametrize(
    ("plot", "arguments"),
    [
        *((plot, ()) for plot in ("gain", "streams", "domains", "cost", "sweep")),
        ("drift", (ODD,)),
        ("probe", (ODD, ODD)),
    ],
)
def test_each_plot_draws_into_given_axes_and_keeps_names_as_text(results, plot, arguments):
    figure = Figure()
    other, ax = figure.subplots(2)
    assert getattr(results, f"plot_{plot}")(*arguments, ax=ax) is figure
    FigureCanvasAgg(figure).draw()
    assert ax.has_data()
    assert not other.has_data()
    assert ODD in {text.get_text() for text in ax.findobj(Text)}


def test_plots_hold_the_values_worked_by_hand(results):
    gain = results.plot_gain().axes[0].lines[1]
    assert gain.get_ydata().tolist() == [50, 50, 50, 50, 50, 0, -50]
    domains = results.plot_domains().axes[0]
    assert [text.get_text() for text in domains.texts] == ["100.0", "50.0", "50.0", "0.0"]
    assert domains.collections[0].get_array().tolist() == [[50, 0], [0, -50]]
    assert [text.get_text() for text in results.plot_streams().axes[0].texts] == ["75.0", "25.0"]
    points = [line.get_xydata().tolist() for line in results.plot_cost().axes[0].lines[1:]]
    assert points == [[[4, 75]], [[2, 25]]]


def test_a_probe_shares_the_time_axis_of_the_drift_plot(results):
    scores, probe = results.plot_drift(ODD, probes=ODD).axes[:2]
    assert probe.get_shared_x_axes().joined(scores, probe)
    assert probe.lines[0].get_xydata().tolist() == [[100, 1.5], [400, 5.5]]


def test_a_plot_with_nothing_to_show_says_why(results, runs_of):
    with pytest.raises(sb.InputError, match="Unknown probe 'loss'"):
        results.plot_probe(ODD, "loss")
    with pytest.raises(sb.InputError, match="open stream"):
        results.plot_unknowns()
    with pytest.raises(sb.InputError, match="no sweep"):
        sb.Results(runs_of("a", [1])).plot_sweep()


def test_the_users_agent_and_the_leaders_stand_out(newcomer):
    results = sb.Results([newcomer])
    ax = results.plot_drift("open-set").axes[0]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    leaders = [name for name in results.leaderboard["agent"] if name != "mine"]
    assert labels[:7] == ["source (bn)", "mine", *leaders[:5]]
    assert labels[7].startswith(f"{len(leaders) - 6} others")
    given = Figure().subplots()
    results.plot_unknowns(ax=given)
    expected = 100 * results.scores.loc[0, ["known_accuracy", "unknown_accuracy"]]
    assert given.lines[0].get_xydata()[0].tolist() == pytest.approx(expected.tolist())
