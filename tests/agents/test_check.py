import random
from copy import deepcopy

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.agents.registry import agent_names
from shiftbench.agents.spec import parse_agents


@pytest.mark.parametrize("name", agent_names())
def test_every_shipped_agent_conforms(name, starter, brief):
    # The starter's own agents have shipped checkpoints.
    as_shipped = name.removesuffix("-frozen") in starter.suite.agents
    conformance = sb.check_agent(name if as_shipped else brief(name))
    assert conformance, str(conformance)
    (spec,) = parse_agents(name)
    few_shot = spec.agent.few_shot and spec.mode != "offline"
    assert [finding.status for finding in conformance.findings] == ["ok"] * (7 + few_shot)


class Plain(sb.Agent):
    @torch.no_grad()
    def act(self, obs):
        return self.answer(self.logits(obs))

    def answer(self, logits):
        return logits.softmax(1)


class Stepping(sb.Agent):
    def setup(self):
        self.weights = deepcopy(self.model.state_dict())
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-4)

    def act(self, obs):
        logits = self.logits(obs)
        self.optimizer.zero_grad()
        logits.logsumexp(1).mean().backward()
        self.optimizer.step()
        return logits.softmax(1)


class KeepsOptimizer(Stepping):
    def reset(self):
        self.model.load_state_dict(self.weights)


class KeepsGenerator(Plain):
    def answer(self, logits):
        return (logits + torch.rand(logits.shape, generator=self.generator)).softmax(1)

    def reset(self):
        pass


class BorrowsModel(Plain):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.theirs = model

    def act(self, obs):
        self.theirs.train()(self.images(obs))
        return super().act(obs)

    def reset(self):
        pass


class LearnsInPredict(Stepping):
    def predict(self, obs):
        return self.act(obs)


def drawing_in_predict(draw):
    def predict(self, obs):
        draw(self)
        return self.act(obs)

    return type("Drawing", (Plain,), {"predict": predict})


def answering(answer):
    return type("Faulty", (Plain,), {"answer": lambda self, logits: answer(logits)})


def noisy(draw):
    return answering(lambda logits: (logits * (1 + draw())).softmax(1))


@pytest.mark.parametrize(
    ("agent", "check", "advice"),
    [
        (
            type("Old", (KeepsGenerator,), {"__init__": lambda s, model: None}),
            "deployment",
            "**options",
        ),
        (
            type("Picky", (Plain,), {"setup": lambda s: sb.classifier_of(s.model.bn1)}),
            "deployment",
            "--suite",
        ),
        (type("Wordy", (Plain,), {"probes": lambda s: {"x": torch.ones(3)}}), "outputs", "probes"),
        (KeepsOptimizer, "reset", "optimiser"),
        (KeepsGenerator, "reset", "self.generator"),
        (BorrowsModel, "caller's model", "weights or buffers"),
        (LearnsInPredict, "predict", "changed later answers"),
        (drawing_in_predict(lambda s: np.random.rand()), "predict", "global random state"),
        (
            drawing_in_predict(lambda s: torch.rand(1, generator=s.generator)),
            "predict",
            "changed self.generator",
        ),
        (noisy(lambda: torch.rand(())), "seeding", "global random state"),
        (noisy(np.random.rand), "seeding", "global random state"),
        (noisy(random.random), "seeding", "global random state"),
        (noisy(lambda: np.random.default_rng().random()), "seeding", "unseeded generator"),
        (answering(lambda logits: logits), "outputs", "logits.softmax(1)"),
        (answering(lambda logits: logits.argmax(1)), "outputs", "shape [64, 10]"),
        (answering(lambda logits: logits * torch.nan), "outputs", "NaN"),
        (answering(lambda logits: logits.softmax(1).view(64, 10)), "outputs", "Traceback"),
        (answering(lambda logits: logits.softmax(1).squeeze()), "batch size 1", "squeeze()"),
        (answering(lambda z: (z / z.std(0)).softmax(1)), "batch size 1", "unbiased variances"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_each_fault_is_caught_alone_and_with_its_fix(agent, check, advice):
    conformance = sb.check_agent(agent)
    assert not conformance
    assert [finding.check for finding in conformance.failures] == [check]
    assert advice in str(conformance)
    assert "Fix: " in str(conformance)


def test_the_inherited_reset_is_complete_for_an_agent_that_trains():
    assert sb.check_agent(Stepping)
