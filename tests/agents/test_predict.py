import threading

import pytest
import torch

import shiftbench as sb


class Awkward(sb.Agent):
    """Keeps what `deepcopy` shares or refuses: hooks that write to it, and a graph."""

    def setup(self):
        self.features = []
        head = sb.classifier_of(self.model)
        head.register_forward_hook(lambda _, inputs, __: self.features.append(inputs[0]))
        head.register_forward_pre_hook(lambda _, inputs, kept=self.features: kept.append(inputs))
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def act(self, obs):
        logits = self.logits(obs) * len(self.features)
        logits.logsumexp(1).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return (logits + torch.rand(logits.shape, generator=self.generator)).softmax(1)


def test_the_default_gives_the_answer_of_act_and_leaves_no_trace(network, digits):
    asked, undisturbed = (sb.make_agent(Awkward, network) for _ in range(2))
    for start in (0, 8, 16):
        obs = {"images": digits[start : start + 8]}
        with torch.inference_mode():
            predicted = asked.predict(obs)
        expected = undisturbed.act(obs)
        assert torch.equal(predicted, expected)
        assert torch.equal(asked.act(obs), expected)


def test_the_default_leaves_the_global_generator(network, digits):
    class Noisy(sb.Agent):
        def act(self, obs):
            return torch.rand(len(obs["images"]), 10)

    agent, before = sb.make_agent(Noisy, network), torch.get_rng_state()
    agent.predict({"images": digits[:8]})
    assert torch.equal(torch.get_rng_state(), before)


def test_an_agent_that_cannot_be_copied_is_told_to_write_predict(network, digits):
    class Locked(sb.Frozen):
        def setup(self):
            self.lock = threading.Lock()

    with pytest.raises(sb.NotApplicable, match=r"cannot be copied.*Write predict"):
        sb.make_agent(Locked, network).predict({"images": digits[:8]})
    conformance = sb.check_agent(Locked)
    assert conformance
    assert "skipped Locked: predict" in str(conformance)
