"""What the harness does on streams with resets, a clock, a probe or two corruptions."""

from typing import ClassVar

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.agents.spec import parse_agents
from shiftbench.corruptions import corrupt
from shiftbench.envs import StreamEnv
from shiftbench.harness import meter
from shiftbench.harness.loop import play
from shiftbench.harness.pace import declared_cost
from shiftbench.harness.selection import select_streams
from shiftbench.streams.pacing import Speed
from shiftbench.suites import difficulty


class Counter(sb.Agent):
    """Answers with the number of batches that it has adapted to, modulo 4."""

    def setup(self):
        self.count = 0

    def act(self, obs):
        self.count += 1
        return np.eye(4)[[self.count % 4] * len(obs["images"])]

    def predict(self, obs):
        assert obs.keys() == {"images"}
        return np.eye(4)[[self.count % 4] * len(obs["images"])]


def answers(suite, stream, agent=Counter, cost=None, **changes):
    env = StreamEnv(stream, suite, **changes)
    return play(env, sb.make_agent(agent, env.source_model()), 0, cost)


@pytest.fixture
def clock(monkeypatch):
    """The harness's time. It passes by 1 over any call that is timed, and by what a test adds."""
    now = [0.0]

    def read():
        now[0] += 1
        return now[0]

    monkeypatch.setattr(meter, "work_clock", lambda: read)
    return now


def test_an_agent_is_reset_at_each_shift(tiny_suite):
    found = answers(tiny_suite, "reset-each-shift", samples=10, batch_size=2)
    assert found.prediction.tolist() == [1, 1, 2, 2, 3] * 2


def test_an_offline_agent_is_fitted_to_each_stretch_between_resets(tiny_suite):
    class Offline(Counter):
        fitted: ClassVar = []

        def fit(self, images):
            self.fitted.append(sorted(image.numpy().tobytes() for image in images))

    answers(tiny_suite, "reset-each-shift", Offline)
    frames = StreamEnv("reset-each-shift", tiny_suite).frames.take(0, 18).numpy()
    assert Offline.fitted == [sorted(map(bytes, half)) for half in np.split(frames, 2)]


def test_runs_with_resets_are_ranked_as_oracles_and_apart(tiny_suite, tmp_path):
    def run(*streams):
        return sb.run(tiny_suite, "ptbn", streams=streams, out=tmp_path, workers=0)

    results = run("reset-each-shift")
    assert results.leaderboard.set_index("agent").loc["ptbn", "mode"] == "oracle"
    assert "Oracle agents" in (tmp_path / "leaderboard.md").read_text("utf-8")
    with pytest.raises(sb.InputError, match="table of their own"):
        run("continual")
    with pytest.raises(sb.InputError, match="Run it without the other streams"):
        run("continual", "reset-each-shift")


def test_a_default_run_leaves_oracle_streams_out_and_says_so(tiny_suite, capfd):
    suite = sb.load_benchmark(tiny_suite).suite
    assert suite.streams.keys() - select_streams(suite, None) == {"reset-each-shift"}
    assert "--stream reset-each-shift" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("rate", "expected"), [(1, [1, 1, 1, 2, 2, 2, 3]), (0.5, [1, 1, 2, 2, 3, 3, 0])]
)
@pytest.mark.parametrize("measured", [False, True])
def test_an_agent_three_times_slower_misses_batches(tiny_suite, clock, rate, expected, measured):
    class Slow(Counter):
        def act(self, obs):
            clock[0] += 2 * measured
            return super().act(obs)

    changes = {"samples": 7, "batch_size": 1, "speed": {"rate": rate}}
    found = answers(tiny_suite, "speed-aware", Slow, None if measured else 3, **changes)
    assert found.prediction.tolist() == expected
    assert found.probes["missed_share"][-1].tolist() == [7, (7 - len(set(expected))) / 7]


def test_noise_in_measured_times_costs_no_batch(tiny_suite, clock):
    class Jittery(Counter):
        def act(self, obs):
            clock[0] += 5 if self.count == 3 else 0.05
            return super().act(obs)

    found = answers(tiny_suite, "speed-aware", Jittery, samples=7, batch_size=1)
    assert found.probes["missed_share"][-1].tolist() == [7, 0]


def test_a_windowed_agent_that_learns_nothing_forgets_nothing(tiny_suite):
    changes = {"batch_size": 1, "clean_probe": {"samples": 32, "times": 2}}
    windowed = answers(tiny_suite, "continual", "ptbn:window=16", **changes)
    batched = answers(tiny_suite, "continual", "ptbn", **changes | {"batch_size": 16})
    assert np.array_equal(windowed.probes["clean_accuracy"], batched.probes["clean_accuracy"])


def test_a_single_model_guesses_at_the_batches_that_it_misses(tiny_suite):
    changes = {"samples": 60, "batch_size": 30, "speed": {"missed": "random"}}
    adapted, missed = answers(tiny_suite, "speed-aware", cost=2, **changes).prediction.reshape(
        2, -1
    )
    assert (set(adapted), set(missed)) == ({1}, {0, 1, 2, 3})


def test_costs_are_declared_by_label_or_name_and_a_frozen_model_keeps_up():
    speed = Speed(cost={"tent": 3, "tent:lr=0.5": 5})
    costs = [declared_cost(speed, *parse_agents(a)) for a in ("tent:lr=1", "tent:lr=0.5", "bn")]
    assert costs == [3, 5, 1]
    with pytest.raises(sb.NotApplicable, match="no cost for 'ptbn'"):
        declared_cost(speed, *parse_agents("ptbn"))


def test_the_clean_probe_follows_the_agent_and_is_not_timed(tiny_suite, clock):
    class Forgetful(Counter):
        def predict(self, obs):
            clock[0] += 100
            right = self.model(self.images(obs)).softmax(1).detach()
            return right if self.count < 2 else super().predict(obs)

    probe = {"samples": 64, "times": 3}
    found = answers(tiny_suite, "continual", Forgetful, clean_probe=probe)
    # The middle is sample 12, which the second batch passes. A constant answer gets 1 in 4 right.
    assert found.probes["clean_accuracy"].tolist() == [[0, 1], [16, 0.25], [24, 0.25]]
    assert (found.seconds, found.peak_memory) == (3, None)


class Noisy(sb.Agent):
    def act(self, obs):
        return torch.rand(len(obs["images"]), 4)

    predict = act


@pytest.mark.parametrize("agent", ["tent", "adabn-ema", Noisy])
def test_the_clean_probe_changes_no_answer(tiny_suite, agent):
    found = []
    for probe in (None, {"samples": 8, "times": 4}):
        torch.manual_seed(0)
        found.append(answers(tiny_suite, "continual", agent, clean_probe=probe))
    assert np.array_equal(found[0].confidence, found[1].confidence)
    assert ["clean_accuracy" in run.probes for run in found] == [False, True]


def test_a_drifting_frame_has_the_first_corruption_and_then_the_second(tiny_suite):
    env = StreamEnv("long-drift", tiny_suite, samples=300)
    plan, clean = env.plan, env.benchmark.dataset.part("shapes", "scored").images
    index = np.flatnonzero(plan.rows["severity"] * plan.second_severity)[-1]
    row = plan.rows[index]
    first, second = plan.domains[row["domain"]].name.split(">")
    once = corrupt(clean[[row["image"]]], first, row["severity"], keys=[row["key"]])
    twice = corrupt(once, second, plan.second_severity[index], keys=[row["key"]])
    assert np.abs(env.frames.take(index, index + 1).numpy() - twice.astype(int)).max() <= 1
    assert np.abs(once - twice.astype(int)).max() > 1


def test_difficulty_is_tabulated_by_the_first_and_then_the_second_severity(tmp_path):
    class DarkIsZero(torch.nn.Linear):
        def forward(self, x):
            return torch.stack([0.3 - x.mean((1, 2, 3)), x.mean((1, 2, 3)) - 0.3], 1)

    # Contrast leaves a flat image alone, and brightness 5 adds 0.3 to its 0.2.
    images = sb.ImageSet(np.full((60, 3, 32, 32), 51, np.uint8), np.repeat([0, 1], [45, 15]))
    pair = ("contrast", "brightness")
    table = difficulty.accuracy_table(DarkIsZero(1, 1), images, pair, 2, tmp_path)
    assert table.tolist() == [[0.75, 0.25], [0.75, 0.25]]


@pytest.mark.parametrize(
    ("stream", "strips", "words"),
    [
        ("long-drift", {"Severity", "Second severity", "Class mix"}, "in batches of 8"),
        ("mixed", {"Severity", "Domain mix", "Class mix"}, "in batches of 8"),
        ("reset-each-shift", {"Severity", "Class mix"}, "reset by an oracle"),
        ("speed-aware", {"Severity", "Class mix"}, "100% of the source model's speed"),
    ],
)
def test_a_preview_shows_what_sets_a_protocol_apart(tiny_suite, stream, strips, words):
    axes = sb.Preview(sb.load_benchmark(tiny_suite), stream).plot().axes
    assert {text.get_text() for ax in axes for text in ax.texts} == strips
    assert words in axes[-1].get_xlabel()


def test_merged_batches_change_no_answer_and_are_timed_at_the_streams_size(tiny_suite, clock):
    class Separate(sb.Frozen):
        calls = 0

        def logits(self, obs):
            type(self).calls += 1
            return self.images(obs).flatten(1)[:, :4]

    class Merged(Separate):
        adapts, calls = False, 0

    changes = {"samples": 1601, "batch_size": 2, "reuse_images": True}
    changes["clean_probe"] = {"samples": 8, "times": 4}
    one, other = (answers(tiny_suite, "continual", a, **changes) for a in (Separate, Merged))
    assert np.allclose(one.confidence, other.confidence, rtol=1e-6)
    assert np.array_equal(one.probes["clean_accuracy"], other.probes["clean_accuracy"])
    assert one.seconds == other.seconds == 801
    assert Merged.calls < Separate.calls / 4


def test_batches_are_not_merged_if_that_changes_predictions(tiny_suite):
    class Centered(sb.Frozen):
        def logits(self, obs):
            pixels = self.images(obs).flatten(1)[:, :4]
            return 10 * (pixels - pixels.mean(0))

    class Misdeclared(Centered):
        adapts = False

    changes = {"samples": 1601, "batch_size": 2, "reuse_images": True, "clean_probe": None}
    expected, found = (
        answers(tiny_suite, "continual", agent, **changes) for agent in (Centered, Misdeclared)
    )
    assert np.array_equal(found.confidence, expected.confidence)


def test_an_action_may_be_a_buffer_that_the_agent_writes_again(tiny_suite):
    class Thrifty(Counter):
        def act(self, obs):
            buffer = vars(self).setdefault("buffer", torch.empty(1, 4))
            return buffer.copy_(torch.from_numpy(super().act(obs)))

    found = answers(tiny_suite, "single-sample", Thrifty)
    assert found.prediction.tolist() == [1, 2, 3, 0, 1]


def test_a_bad_action_is_reported_before_the_crash_that_follows_it(tiny_suite):
    class Diverges(Counter):
        def act(self, obs):
            return super().act(obs) * [1, 1, 1, np.nan][self.count]

    with pytest.raises(sb.ActionError, match=r"NaN.*shape \[1, 4\]"):
        answers(tiny_suite, "single-sample", Diverges)
