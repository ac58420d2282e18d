import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import shiftbench as sb
from shiftbench.agents.search import Searcher
from shiftbench.agents.spec import parse_agents
from shiftbench.agents.tuned import apply_shipped_tuning
from shiftbench.harness.selection import companions, select_agents
from shiftbench.scaffold.toml_text import toml_value
from shiftbench.suites.suite import read_suite

# It spoils a share |dial - 0.7| of its answers, so the best setting is known.
DIAL = """
from typing import Annotated
from pydantic import Field

@sb.register("dial")
class Dial(sb.Frozen):
    class Settings(sb.Settings):
        dial: Annotated[float, sb.Search(0, 1)] = Field(default=0.2, ge=0)
        fails_above: float | None = None

    def act(self, obs):
        dial, limit = self.settings.dial, self.settings.fails_above
        if limit is not None and dial > limit:
            raise RuntimeError("too far")
        scores = super().act(obs).clone()
        spoiled = round(abs(dial - 0.7) * len(scores))
        scores[:spoiled] = scores[:spoiled].roll(1, 1)
        return scores
"""


def explore(space, defaults, trials, score=lambda point: 0.5):
    searcher = Searcher(space, defaults, trials)
    while points := searcher.ask():
        searcher.tell([score(point) for point in points])
    return searcher


def test_a_few_trials_cover_every_range_evenly():
    space = {
        "lr": FloatDistribution(1e-6, 1, log=True),
        "steps": IntDistribution(1, 6),
        "kind": CategoricalDistribution(["a", "b", "c"]),
    }
    defaults = {"lr": 5.0, "steps": 1, "kind": "a"}
    searcher = explore(space, defaults, 7)
    first, *rest = (point for point, _ in searcher.tried)
    assert first == searcher.best[0] == defaults
    assert sorted(p["lr"] for p in rest) == [3.16e-6, 3.16e-5, 3.16e-4, 3.16e-3, 3.16e-2, 0.316]
    assert sorted(p["steps"] for p in rest) == [1, 2, 3, 4, 5, 6]
    assert sorted(p["kind"] for p in rest) == list("aabbcc")


@pytest.mark.parametrize(
    ("default_score", "other_score", "winner"), [(0.5, 0.504, 0), (0.5, 0.506, 1), (None, 0.001, 1)]
)
def test_the_defaults_give_way_only_to_half_a_point(default_score, other_score, winner):
    scores = [default_score, other_score]
    searcher = explore({"x": IntDistribution(0, 1)}, {"x": 0}, 2, lambda point: scores[point["x"]])
    assert searcher.best == ({"x": winner}, scores[winner])


def test_a_small_space_is_tried_whole_and_once():
    space = {"a": CategoricalDistribution([True, False]), "b": IntDistribution(1, 2)}
    tried = [tuple(point.values()) for point, _ in explore(space, {"a": False, "b": 2}, 16).tried]
    assert tried == [(False, 2), (True, 1), (True, 2), (False, 1)]


def test_later_rounds_close_in_and_repeat():
    space = {"x": FloatDistribution(0, 1)}
    first, again = (explore(space, {"x": 0}, 24, lambda p: 1 - abs(p["x"] - 0.7)) for _ in "ab")
    assert first.tried == again.tried
    assert len(first.tried) == 24
    assert first.best[1] > max(score for _, score in first.tried[:8])


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.integers(2, 9))
def test_trials_stay_in_range_and_differ(low, width, trials):
    searcher = explore({"x": FloatDistribution(low, low + width)}, {"x": low}, trials)
    values = [point["x"] for point, _ in searcher.tried]
    assert len(values) == trials
    assert all(low <= value <= low + width for value in values)
    assert len(set(values[:8])) == min(trials, 8)


@given(st.dictionaries(st.text(), st.text() | st.floats(-1e30, 1e30) | st.lists(st.booleans())))
def test_any_settings_survive_toml(values):
    assert tomllib.loads(f"x = {toml_value(values)}")["x"] == values


@pytest.mark.parametrize(
    "arguments",
    [{"low": 1}, {"low": 1, "high": 1}, {"low": 0, "high": 1, "log": True}, {"choices": "ab"}],
)
def test_a_bad_range_is_refused(arguments):
    with pytest.raises(sb.InputError, match="Search"):
        sb.Search(**arguments)


def test_the_best_trial_is_written_and_runs_with_its_budget(suite, agent_file, capsys, network):
    file = agent_file(DIAL)
    (tuned,) = sb.tune(f"{file}:fails_above=0.8", suite, trials=6, workers=0)
    assert tuned.file == Path("tuned/dial.toml")
    assert tuned.trials["dial"][0] == 0.2
    assert list(tuned.trials["dial"][tuned.trials["score"].isna()]) == [0.9]
    assert tuned.settings == {"dial": 0.7}
    assert sb.make_agent(tuned.file, network).settings.dial == 0.7

    (trace,) = sb.run(suite, tuned.file, workers=0).traces
    assert trace.label == "dial:fails_above=0.8,tuned"
    assert trace.record.agent.settings["dial"] == 0.7
    budget = trace.record.agent.tuning
    assert (budget.trials, budget.streams, budget.samples) == (6, ("tune",), 64)
    assert budget.searched == ("dial",)
    assert parse_agents(f"{tuned.file}:dial=0.1")[0].tuning is None
    assert "Warning" not in capsys.readouterr().err

    file.write_text(file.read_text() + "\nEDITED = True\n")
    select_agents(read_suite(suite).model_copy(update={"name": "other"}), [tuned.file])
    warnings = capsys.readouterr().err
    assert "code of dial has changed" in warnings
    assert "tuned for little version 1, not for other" in warnings


def test_a_stopped_search_carries_on(suite, agent_file):
    file = agent_file(
        DIAL.replace(
            "        dial, limit =", "        note(self.settings.dial)\n        dial, limit ="
        )
        + """
def note(dial):
    with open("dials", "a+") as log:
        if log.tell() == 8:
            log.write("\\n")
            raise KeyboardInterrupt
        log.write(f"{dial} ")
"""
    )
    with pytest.raises(KeyboardInterrupt):
        sb.tune(file, suite, trials=6, workers=0)
    assert sb.tune(file, suite, trials=6, workers=0)[0].settings == {"dial": 0.7}
    before, after = (line.split() for line in Path("dials").read_text().splitlines())
    assert len(before) == 2
    assert sorted(after[:2]) == sorted(before)  # finished trials are only replayed
    assert sorted(before + after[2:]) == ["0.1", "0.2", "0.3", "0.5", "0.7", "0.9"]


def test_a_shipped_search_applies_by_name_and_sets_the_budget(shipped, agent_file):
    file = agent_file(
        DIAL + "\n@sb.register('other')\nclass Other(Dial):\n    controls = ('dial',)"
    )
    sb.tune(file, "little", trials=2, out=shipped / "tuned.toml", workers=0)
    suite = read_suite(shipped / "suite.toml")
    (other,) = select_agents(suite, ["other"])
    for spec in (other, *companions(suite, [other], [])):
        assert (spec.label, spec.values["dial"], spec.tuning.trials) == (spec.name, 0.5, 2)
    assert select_agents(suite.model_copy(update={"version": 2}), ["other"])[0].tuning is None
    (again,) = sb.tune("dial", "little", workers=0)
    assert list(again.trials["dial"]) == [0.2, 0.5]
    with pytest.raises(sb.InputError, match="holds other"):
        sb.tune("dial", "little", trials=3, out=shipped / "tuned.toml")


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("bn", {}, r"no setting to search(.|\n)*sb\.Search\(1e-5"),
        ("dial:dial=0.3", {}, "not fixed"),
        ("dial", {"streams": ["drift"]}, "nobody may tune on it"),
        ("dial", {"trials": 1}, "trials"),
        ("dial", {"out": "little.toml"}, "not a file of tuned settings"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(suite, agent_file, agent, options, message):
    parse_agents(agent_file(DIAL))
    with pytest.raises(sb.InputError, match=message):
        sb.tune(agent, suite, **options)


def test_shipped_tuning_is_matched_by_content(shipped, agent_file, run_into, tmp_path):
    sb.tune(agent_file(DIAL), "little", trials=2, out=shipped / "tuned.toml", workers=0)
    run_into(shipped, "little", "bn")
    state = sb.load_benchmark("little").source_model("ten-digits").state_dict()
    copy = tmp_path / "copy.toml"
    text = (shipped / "suite.toml").read_text()
    copy.write_text(
        text.replace("training = { epochs = 50, source_lr = 0.05 }", "weights = 'w.pt'")
    )

    def select_dial(weights):
        torch.save(weights, tmp_path / "w.pt")
        suite = apply_shipped_tuning(sb.load_benchmark(copy))
        return select_agents(suite, ["dial"])[0]

    changed, same = select_dial(state | {"bn1.bias": state["bn1.bias"] + 1}), select_dial(state)
    (trace,) = sb.run(copy, "dial", out=tmp_path / "out", workers=0, seeds=1).traces[:1]
    assert (trace.record.agent.settings["dial"], trace.record.agent.tuning.trials) == (0.5, 2)
    assert (same.label, same.values["dial"], same.tuning.trials) == ("dial", 0.5, 2)
    assert (changed.values["dial"], changed.tuning) == (0.2, None)
