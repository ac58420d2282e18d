"""A rerun computes what is missing or changed, and nothing else."""

import sys

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.harness import keys
from shiftbench.harness.jobs import Job
from shiftbench.harness.ordering import longest_first
from shiftbench.harness.pool import Pool
from shiftbench.harness.selection import select_agents
from shiftbench.harness.sharing import SOURCE
from shiftbench.traces import Numerics

DIGIT = """
    {top}

    @sb.register("digit")
    class Digit(sb.Agent):
        def act(self, obs):
            {inside}
            return torch.eye(10)[[helper.DIGIT] * len(obs["images"])]
"""


@pytest.fixture
def ran(monkeypatch):
    """Returns the labels of the jobs that have run since it was last asked."""
    labels, run_jobs = [], Pool.run_jobs

    def record_jobs(pool, jobs):
        labels.extend(job.spec.label for job in jobs if not job.replay)
        return run_jobs(pool, jobs)

    monkeypatch.setattr(Pool, "run_jobs", record_jobs)
    return lambda: sorted(labels.pop() for _ in labels[:])


def digit(traces):
    (found,) = set(traces["digit", "drift"].samples["prediction"].tolist())
    return found


def test_only_missing_runs_are_made(run_jobs, ran, answers_of, capfd):
    first = run_jobs("ptbn")
    assert ran() == ["ptbn", "source"]
    assert answers_of(run_jobs("ptbn").values()) == answers_of(first.values())
    assert ran() == []
    assert len(run_jobs("ptbn", "adabn-ema", "bn")) == 3
    assert ran() == ["adabn-ema"]
    assert "Reusing 1 of 3 runs" in capfd.readouterr().err
    run_jobs("ptbn", force=True)
    assert ran() == ["ptbn", "source"]


@pytest.mark.parametrize("change", ["library", "precision", "settings", "probe"])
def test_whatever_affects_answers_is_in_the_key(run_jobs, ran, small_suite, monkeypatch, change):
    run_jobs("tent")
    ran()
    text, options = small_suite.read_text(), {}
    if change == "library":
        monkeypatch.setattr(keys, "LIBRARY", "upgraded")
    elif change == "precision":
        options = {"numerics": Numerics(precision="bfloat16")}
    elif change == "settings":
        small_suite.write_text(text + "[settings.tent]\nreset_every = 2\n")
    else:
        probe = "[streams.drift]\nclean_probe = { samples = 8, times = 2 }"
        small_suite.write_text(text.replace("[streams.drift]", probe))
    (trace,) = run_jobs("tent", **options).values()
    assert ran() == (["tent"] if change == "settings" else ["source", "tent"])
    assert trace.record.status == "ok"
    assert trace.record.numerics == options.get("numerics", Numerics())


@pytest.mark.parametrize(
    ("folder", "top", "inside"),
    [
        (".", "import {} as helper", "pass"),
        (".", "", "import {} as helper"),
        ("on-path", "import {} as helper", "pass"),
        ("added", "import sys; sys.path.append(FOLDER); import {} as helper", "pass"),
        (".", "import importlib; helper = importlib.import_module('{}')", "pass"),
    ],
)
def test_an_edit_to_an_imported_module_is_run_and_a_comment_is_not(
    run_jobs, ran, agent_file, tmp_path, monkeypatch, folder, top, inside
):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "on-path")])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (home := tmp_path / folder).mkdir(exist_ok=True)
    outer, inner = f"outer_{tmp_path.name}", home / f"inner_{tmp_path.name}.py"
    (home / f"{outer}.py").write_text(f"from {inner.stem} import DIGIT")
    top = top.format(outer).replace("FOLDER", repr(str(home)))
    file = agent_file(DIGIT.format(top=top, inside=inside.format(outer)))
    for text, expected, runs in [("1", 1, True), ("2", 2, True), ("2  # two", 2, False)]:
        inner.write_text(f"DIGIT = {text}")
        assert digit(run_jobs(file)) == expected
        assert ("digit" in ran()) == runs


def test_a_reinstalled_package_is_a_change(run_jobs, ran, agent_file, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(packages)
    file = agent_file(DIGIT.format(top="import installed_digit as helper", inside="pass"))
    for text, runs in [("DIGIT = 1", True), (None, False), ("DIGIT = 1 + 1", True)]:
        if text:
            (packages / "installed_digit.py").write_text(text)
            sys.modules.pop("installed_digit", None)
        run_jobs(file)
        assert ("digit" in ran()) == runs


def test_code_loaded_by_path_is_an_input(run_jobs, ran, agent_file, tmp_path):
    top = "import runpy, types"
    inside = f"helper = types.SimpleNamespace(**runpy.run_path({str(tmp_path / 'chosen.py')!r}))"
    file = agent_file(DIGIT.format(top=top, inside=inside))
    for value, is_run in [(1, True), (2, True), (2, False)]:
        (tmp_path / "chosen.py").write_text(f"DIGIT = {value}")
        assert digit(run_jobs(file)) == value
        assert ("digit" in ran()) == is_run


def test_a_class_in_memory_gets_no_key_from_its_edited_file(run_jobs, agent_file, monkeypatch):
    monkeypatch.syspath_prepend(agent_file("DIGIT = 1", "kept_helper.py").parent)
    agent_file(DIGIT.format(top="import kept_helper as helper", inside="pass"), "kept.py")
    from kept import Digit

    agent_file("DIGIT = 2", "kept_helper.py")
    traces = run_jobs(Digit)
    assert (digit(traces), traces["digit", "drift"].record.key) == (1, None)


def test_a_closure_is_part_of_a_class(run_jobs):
    def answering(value):
        class Digit(sb.Agent):
            def act(self, obs):
                return torch.eye(10)[[value] * len(obs["images"])]

        return sb.register("digit")(Digit)

    assert [digit(run_jobs(answering(value))) for value in (1, 2)] == [1, 2]


def test_a_failed_run_is_tried_again(run_jobs, agent_file, tmp_path):
    needed = tmp_path / "needed"
    file = agent_file(DIGIT.format(top="class helper: DIGIT = 4", inside=f"open({str(needed)!r})"))
    assert run_jobs(file)["digit", "drift"].record.status == "failed"
    needed.touch()
    assert digit(run_jobs(file)) == 4


def test_going_back_to_earlier_code_makes_its_runs_current_again(run_jobs, agent_file, tmp_path):
    for value, stream in [(1, "drift"), (2, "open"), (1, "drift")]:
        file = agent_file(DIGIT.format(top=f"class helper: DIGIT = {value}", inside="pass"))
        run_jobs(file, streams=[stream])
    scores = sb.load_results(tmp_path / "out").scores.set_index("stream")
    assert scores["status"].to_dict() == {"drift": "ok", "open": "superseded"}
    stale = tmp_path / "out/plots/open.pdf"
    stale.parent.mkdir()
    stale.touch()
    sb.load_results(tmp_path / "out").report(tmp_path / "out", ["csv"])
    assert not stale.exists()


class Same(sb.Frozen):
    adapts = False


class Damaged(Same):
    def setup(self):
        sb.classifier_of(self.model).bias.data[3] = 1000


def test_the_source_models_answers_serve_only_an_agent_that_is_that_model(run_jobs, ran):
    traces = run_jobs(Same, Damaged)
    assert ran() == ["Damaged", "source"]
    same, damaged = traces["Same", "drift"], traces["Damaged", "drift"]
    assert np.array_equal(same.samples["prediction"], damaged.samples["source_prediction"])
    assert same.record.seconds == same.record.source_seconds > 0
    assert set(damaged.samples["prediction"]) == {3}


def test_long_jobs_start_first_but_after_the_source_models(run_jobs):
    suite = sb.load_benchmark().suite.with_stream_settings("domains", {"batch_size": 1})
    suite = suite.with_stream_settings("domains", {"samples": suite.stream("gradual").samples})
    ptbn, tent = select_agents(suite, ["ptbn", "tent"])
    jobs = [Job(spec, name, 0) for spec in (ptbn, tent, SOURCE) for name in ("gradual", "domains")]
    assert [jobs.index(job) for job in longest_first(jobs, suite, [])] == [5, 4, 3, 1, 2, 0]
    (slow,) = run_jobs("ptbn").values()
    slow = type(slow)(slow.record.model_copy(update={"seconds": 100, "source_seconds": 1}))
    assert [jobs.index(job) for job in longest_first(jobs, suite, [slow])] == [5, 4, 1, 0, 3, 2]
