import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import shiftbench as sb
from shiftbench.harness.selection import companions, select_agents

SCORES = ["stream", "agent", "seed", "accuracy", "h_score", "stability", "threshold"]
ANSWER = """
    @sb.register("{name}")
    class {name}(sb.Agent):
        def setup(self):
            self.batches = 0

        def act(self, obs):
            self.batches += 1
            scores = self.logits(obs).softmax(1)
            {body}
            return scores
"""


def agents_doing(**bodies):
    return "".join(ANSWER.format(name=name, body=body) for name, body in bodies.items())


@pytest.fixture
def run(small_suite, tmp_path):
    def call(agents=None, **options):
        defaults = {"out": tmp_path / "out", "workers": 0, "streams": "drift", "device": "cpu"}
        return sb.run(small_suite, agents, **defaults | options)

    return call


def test_a_run_writes_scores_leaderboard_and_plots(run, tmp_path):
    results = run(streams=None)
    stored = pd.read_csv(tmp_path / "out/scores.csv")
    pd.testing.assert_frame_equal(stored[SCORES], results.scores[SCORES], check_dtype=False)
    assert stored["h_score"].notna().tolist() == (stored["stream"] == "open").tolist()
    assert (stored.query("agent == 'bn'")["stability"] == 1).all()
    assert "| tent" in (tmp_path / "out/leaderboard.md").read_text()
    plots = sorted(path.name for path in (tmp_path / "out/plots").iterdir())
    assert plots == ["drift.png", "episodes.png", "open.png"]
    assert results.windows.query("agent == 'bn' and stream == 'drift'")["stop"].tolist() == [
        200,
        400,
        420,
    ]
    assert not list((tmp_path / "out").rglob(".*"))


@pytest.mark.parametrize("stream", ["drift", "open", "episodes"])
def test_the_harness_scores_what_the_public_loop_scores(run, small_suite, stream):
    row = run("tent", streams=stream).scores.iloc[0]
    threshold = {"threshold": row["threshold"]} if stream == "open" else {}
    env = gym.make("shiftbench/OpenSet-v0", suite=small_suite, stream=stream, **threshold)
    agent, hits = sb.make_agent("tent", env.unwrapped.source_model()), 0
    (obs, info), done = env.reset(seed=0), False
    while not done:
        if info["reset_agent"]:
            agent.reset()
        size = len(obs["images"])
        obs, reward, _, done, info = env.step(agent.act(obs))
        hits += reward * size
    assert row["accuracy"] == pytest.approx(hits / env.unwrapped.stream.samples)


def test_pixels_and_scores_repeat_for_any_number_of_workers(run, agent_file, tmp_path):
    file = agent_file("""
        import zlib

        @sb.register("checksum")
        class Checksum(sb.Frozen):
            def act(self, obs):
                self.crc = zlib.crc32(obs["images"].tobytes())
                return super().act(obs) + torch.rand(1, 1)

            def probes(self):
                return {"crc": self.crc}
    """)
    one, three = (
        run([file, "tent", "esbn"], streams=None, seeds=2, workers=n, out=tmp_path / str(n))
        for n in (1, 3)
    )
    pd.testing.assert_frame_equal(one.scores[SCORES], three.scores[SCORES], check_exact=True)
    checksums = [
        [t.probes["crc"].tolist() for t in r.traces if "crc" in t.probes] for r in (one, three)
    ]
    assert checksums[0] == checksums[1]
    assert len({str(run_checksums) for run_checksums in checksums[0]}) == 6


def test_a_failure_costs_only_its_own_run(run, agent_file, capfd):
    file = agent_file(
        agents_doing(
            raises="1 / (scores.shape[1] - 6)",
            nan="scores = scores / (self.batches - 2) * 0 if self.batches == 2 else scores",
            dies="__import__('os')._exit(3)",
            exits="raise SystemExit(0)",
            pads="scores = torch.ones(64, scores.shape[1])",
        )
    )
    results = run([file, "bn"], streams=["drift", "open"], workers=2)
    status = results.scores.set_index(["agent", "stream"])["status"]
    assert set(status[status == "ok"].index) == {
        ("bn", "drift"),
        ("bn", "open"),
        ("raises", "drift"),
    }
    board = results.leaderboard.set_index("agent")
    assert board.loc["raises", "status"] == "failed"
    assert board.drop("bn")[["rank", "score", "accuracy"]].isna().all().all()
    stderr = capfd.readouterr().err
    assert f'File "{file}"' in stderr
    assert "ZeroDivisionError" in stderr
    assert "NaN" in stderr


def test_the_threshold_does_not_depend_on_the_scale_of_entropy_or_on_scored_labels(
    run, small_suite
):
    first = run("bn", streams="open").scores.iloc[0]
    text = small_suite.read_text().replace("samples = 200", "samples = 300")
    small_suite.write_text(text)
    longer = run("bn", streams="open", out=small_suite.parent / "longer").scores.iloc[0]
    assert first["threshold"] == longer["threshold"] != 0.55
    assert first["h_score"] != longer["h_score"]


def test_an_agent_that_rejects_by_itself_gets_no_threshold(run, agent_file):
    file = agent_file(agents_doing(rejects="scores = nn.functional.pad(scores, (0, 1), value=9)"))
    (trace,) = run(file, streams="open").traces
    assert trace.record.threshold is None
    assert (trace.samples["prediction"] == 6).all()


class Spy(sb.Frozen):
    def setup(self):
        self.seen = {"batches": 0, "offline images": 0, "shifts": 0, "keys": 0}

    def act(self, obs):
        self.seen["batches"] += 1
        self.seen["keys"] = len(obs)
        return super().act(obs)

    def probes(self):
        return self.seen


class Offline(Spy):
    def fit(self, images):
        self.seen["offline images"] = len(images)


class Oracle(Spy):
    def on_shift(self):
        self.seen["shifts"] += 1


def test_hooks_give_their_access_and_are_ranked_apart(run):
    results = run([Spy, Offline, Oracle], streams=["drift", "episodes"])
    probes = {
        (t.label, t.cell[0]): {k: v[:, 1].tolist() for k, v in t.probes.items()}
        for t in results.traces
    }
    assert probes["Spy", "drift"]["keys"] == [1] * 7
    assert probes["Spy", "drift"]["batches"] == [1, 2, 3, 4, 5, 6, 7]
    assert probes["Spy", "episodes"]["batches"] == [1, 1, 1]
    assert probes["Offline", "drift"]["offline images"] == [420] * 7
    assert probes["Oracle", "drift"]["shifts"] == [0, 0, 0, 1, 1, 1, 1]
    board = results.leaderboard
    assert board["mode"].tolist() == ["online", "offline", "oracle"]
    assert board["rank"].tolist() == [1, 1, 1]


def test_an_own_checkpoint_brings_its_frozen_form_and_controls(run):
    board = run("esbn").leaderboard.set_index("agent")
    assert set(board.index) == {"esbn", "esbn-frozen", "lead", "lead-frozen"}
    assert board.loc["esbn", "frozen_score"] == board.loc["esbn-frozen", "score"]
    assert board.loc["esbn", "score"] != board.loc["esbn-frozen", "score"]


def test_a_control_gets_the_chosen_settings_that_it_shares(starter):
    specs = select_agents(starter.suite, ["lstm-affine:chunks=5,hidden=8"])
    labels = {spec.label for spec in companions(starter.suite, specs, present=())}
    assert labels == {"lstm-affine-frozen:chunks=5,hidden=8", "bn-augmented:chunks=5"}


def test_a_folder_gathers_runs_but_never_mixes_an_agent_with_its_former_self(
    run, agent_file, tmp_path
):
    run([agent_file(agents_doing(mine="pass")), "bn"], seeds=2)
    run(agent_file(agents_doing(mine="scores = 1 - scores")))
    results = sb.load_results(tmp_path / "out")
    mine = results.scores.query("agent == 'mine'")
    assert mine["status"].tolist() == ["ok", "superseded"]
    assert mine["accuracy"].iloc[0] < 0.1
    assert results.leaderboard.set_index("agent")["status"].to_dict() == {
        "bn": "ok",
        "mine": "incomplete",
    }


def test_results_that_are_not_comparable_are_refused_and_kept(run, small_suite, tmp_path):
    run("bn")
    before = (tmp_path / "out/scores.csv").read_text()
    small_suite.write_text(small_suite.read_text().replace("420", "400"))
    with pytest.raises(sb.InputError, match="the plan of stream 'drift' differs"):
        run("bn")
    assert (tmp_path / "out/scores.csv").read_text() == before
    run("bn", out=tmp_path / "other")
    with pytest.raises(sb.InputError, match="not comparable"):
        sb.load_results(tmp_path / "out", tmp_path / "other")


def test_suite_settings_apply_unless_the_user_gives_their_own(run, small_suite):
    small_suite.write_text(small_suite.read_text() + "[settings.tent]\nlr = 0.5\nsteps = 2\n")
    settings = {t.label: t.record.agent.settings for t in run(["tent", "tent:lr=1e-4"]).traces}
    assert {label: (s["lr"], s["steps"]) for label, s in settings.items()} == {
        "tent": (0.5, 2),
        "tent:lr=0.0001": (1e-4, 2),
    }


def test_tuning_may_not_share_a_corruption_with_scoring(run, small_suite):
    extra = (
        '[tuning.more]\nsamples = 9\nschedule = {kind = "gradual", domains = ["gaussian_noise"]}'
    )
    small_suite.write_text(small_suite.read_text() + extra)
    with pytest.raises(sb.InputError, match="may not use scored corruptions"):
        run()


def test_running_in_process_leaves_the_callers_random_state(run):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1]
    run("tent")
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)
