import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.agents.agent import overrides
from shiftbench.agents.spec import parse_agents


class Echo(sb.Agent):
    """Answers each image with its grey level, the batch's sum and the batches adapted to."""

    def setup(self):
        self.adapted = 0

    def act(self, obs):
        answer = self.predict(obs)
        self.adapted += 1
        self.last = len(answer)
        obs["images"][:] = 0
        return answer

    def predict(self, obs):
        levels = [int(image) for image in obs["images"].flatten()]
        return np.array([[level, sum(levels), self.adapted] for level in levels])

    def probes(self):
        return {"size": self.last}


def images(*levels):
    return {"images": np.array(levels, np.uint8).reshape(-1, 1, 1, 1)}


@pytest.mark.parametrize("container", [np.array, torch.tensor])
def test_a_window_adapts_when_it_is_all_new_and_predicts_in_between(network, container):
    agent, reused = sb.make_agent(Echo, network, window=3), container(images(0)["images"])
    for _ in range(2):
        answers = []
        for level in range(1, 8):
            reused[:] = level
            agent.predict({"images": reused})
            answers += agent.act({"images": reused}).tolist()
            assert agent.probes() == ({"size": 3} if level >= 3 else {})
        levels, sums, adapted = np.transpose(answers).tolist()
        assert levels == [1, 2, 3, 4, 5, 6, 7]
        assert sums == [1, 3, 6, 9, 12, 15, 18]
        assert adapted == [0, 0, 0, 1, 1, 1, 2]
        agent.reset()


def test_larger_batches_bypass_the_window(network):
    agent = sb.make_agent(Echo, network, window=3)
    assert agent.act(images(1, 2)).tolist() == [[1, 3, 0], [2, 3, 0]]
    assert agent.act(images(5)).tolist() == [[5, 5, 1]]


def test_a_window_makes_the_updates_of_whole_batches(network, digits):
    windowed, batched = sb.make_agent("roid:window=8", network), sb.make_agent("roid", network)
    for batch in np.split(digits[:16], 2):
        answers = [windowed.act({"images": image[None]}) for image in batch]
        assert torch.equal(answers[-1], batched.act({"images": batch})[-1:])


def test_a_periodic_reset_counts_the_batches_that_are_adapted_to(network):
    def adapted(**wrapping):
        agent, counts = sb.make_agent(Echo, network, **wrapping), []
        for _ in range(7):
            counts.append(agent.act(images(1))[0, 2])
            agent.predict(images(1))
            agent.probes()
        return counts

    assert adapted(reset_every=3) == [0, 1, 2, 0, 1, 2, 0]
    assert adapted(reset_every=2, window=2) == [0, 0, 1, 1, 0, 0, 1]


def test_a_periodic_reset_does_not_rewind_the_generator(network):
    class Random(sb.Agent):
        def act(self, obs):
            return torch.rand(1, 2, generator=self.generator)

    plain, wrapped = sb.make_agent(Random, network), sb.make_agent(Random, network, reset_every=1)
    for _ in range(3):
        assert torch.equal(wrapped.act(images(1)), plain.act(images(1)))


def test_wrappers_pass_on_the_hooks_that_the_agent_has(network):
    class Informed(Echo):
        def fit(self, images):
            self.adapted = 10 * len(images)

        def on_shift(self):
            self.adapted += 100

    plain, agent = (sb.make_agent(a, network, window=2, reset_every=1) for a in (Echo, Informed))
    for hook in ("fit", "on_shift"):
        assert overrides(type(agent), hook)
        assert not overrides(type(plain), hook)
    agent.fit(torch.zeros(3))
    assert [agent.act(images(level))[0].tolist() for level in (1, 2, 3)][-1] == [3, 5, 30]
    agent.on_shift()
    assert agent.act(images(4)).tolist() == [[4, 4, 130]]


def test_an_agents_own_setting_keeps_its_name(network):
    class Own(Echo):
        class Settings(sb.Settings):
            window: str = "hann"

    agent = sb.make_agent(Own, network, window="flat")
    assert (type(agent), agent.settings.window) == (Own, "flat")


def test_only_wrappers_in_use_are_among_the_settings():
    (plain,), (spec,) = parse_agents("bn"), parse_agents("bn:window=4", {"bn": {"reset_every": 9}})
    assert (plain.values, spec.values) == ({}, {"window": 4, "reset_every": 9})
    assert spec.label == "bn:window=4"
    assert parse_agents("lead:window=4")[0].frozen_form().label == "lead-frozen"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tent:window=0", "window: Input should be greater than or equal to 1"),
        ("tent:reset_every=often", "reset_every: Input should be a valid integer"),
        ("bn:windw=4", "Did you mean 'window'"),
        ("lead-frozen:window=4", "no effect on a frozen checkpoint"),
    ],
)
def test_bad_wrappers(network, name, message):
    with pytest.raises(sb.InputError, match=message):
        sb.make_agent(name, network)


def test_a_wrapped_agent_conforms():
    conformance = sb.check_agent("adabn-ema:window=8,reset_every=4")
    assert {finding.status for finding in conformance.findings} == {"ok"}, str(conformance)


def test_a_run_records_its_wrappers(small_suite, tmp_path):
    names = ["adabn:reset_every=1", "ptbn"]
    results = sb.run(small_suite, names, streams="drift", seeds=1, out=tmp_path / "out", workers=0)
    wrapped, ptbn = (next(t for t in results.traces if t.label == name) for name in names)
    assert wrapped.record.agent.settings == {"reset_every": 1}
    assert np.array_equal(wrapped.samples["prediction"], ptbn.samples["prediction"])


def test_a_compiled_agent_answers_alike_and_is_compiled_again_after_a_reset(
    network, digits, monkeypatch
):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # Inductor would take a minute
        return lambda *values: graphs.append(graph) or graph(*values)

    monkeypatch.setattr(
        torch, "compile", lambda function, mode: compile_(function, backend=backend)
    )
    eager, compiled = (sb.make_agent("tent", network, compile=c) for c in (False, True))
    for _ in range(2):
        graphs.clear()
        for images in (digits[:8], digits[8:16]):
            expected = eager.act({"images": images})
            assert torch.allclose(compiled.act({"images": images}), expected, atol=1e-3)
        assert len(graphs) == 2
        eager.reset()
        compiled.reset()
