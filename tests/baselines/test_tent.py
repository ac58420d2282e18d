import numpy as np
import pytest
import torch
from torch import nn

import shiftbench as sb
from shiftbench.agents.spec import parse_agents


def replay(agent, digits, batches=3):
    return torch.stack(
        [agent.act({"images": b}) for b in np.split(digits[: 32 * batches], batches)]
    )


def test_tent_answers_before_it_steps(network, digits):
    ptbn, tent = (replay(sb.make_agent(name, network), digits) for name in ("ptbn", "tent"))
    assert torch.equal(tent[0], ptbn[0])
    assert not torch.allclose(tent[1], ptbn[1], atol=1e-5)
    assert torch.equal(replay(sb.make_agent("tent", network, lr=0), digits), ptbn)


def test_the_first_step_moves_only_norm_affines_by_the_learning_rate(network, digits):
    agent, before = sb.make_agent("tent", network), dict(network.named_parameters())
    agent.act({"images": digits[:32]})
    for name, parameter in agent.model.named_parameters():
        moved = (parameter - before[name]).abs().detach()
        if "bn" in name:
            assert moved.median() == pytest.approx(1e-3, rel=0.02)
            assert moved.max() < 1.01e-3
        else:
            assert not moved.any()


def test_a_replay_after_reset_is_identical(network, digits):
    agent = sb.make_agent("tent", network)
    first = replay(agent, digits)
    agent.reset()
    assert torch.equal(replay(agent, digits), first)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_repeating_a_batch_lowers_its_entropy_whatever_the_callers_mode(network, digits, mode):
    with mode():
        agent = sb.make_agent("tent", network)
        answers = [agent.act({"images": digits[:32]}) for _ in range(4)]
    entropies = [torch.special.entr(p).sum().item() for p in answers]
    assert (np.diff(entropies) < 0).all()


def test_tent_trains_group_and_layer_norms(digits):
    model = nn.Sequential(nn.GroupNorm(1, 3), nn.Flatten(), nn.Linear(3072, 5), nn.LayerNorm(5))
    agent = sb.make_agent("tent", model)
    agent.act({"images": digits[:8]})
    assert [torch.equal(agent.model[i].weight, model[i].weight) for i in (0, 2, 3)] == [0, 1, 0]


def test_episodic_tent_with_one_step_is_ptbn(network, digits):
    episodic = sb.make_agent("tent-episodic", network, steps=1)
    assert torch.equal(replay(episodic, digits), replay(sb.make_agent("ptbn", network), digits))


def test_episodic_tent_answers_every_batch_like_a_new_tent_on_its_second_pass(network, digits):
    answers = replay(sb.make_agent("tent-episodic", network), digits)
    for answer, batch in zip(answers, np.split(digits[:96], 3), strict=True):
        assert torch.equal(answer, sb.make_agent("tent", network, steps=2).act({"images": batch}))


def test_tent_reset_is_an_oracle_that_starts_again_at_a_shift(network, digits):
    agent, expected = sb.make_agent("tent-reset", network), sb.make_agent("tent", network)
    first = replay(agent, digits)
    assert torch.equal(first, replay(expected, digits))
    agent.on_shift()
    assert torch.equal(replay(agent, digits), first)
    assert [parse_agents(name)[0].mode for name in ("tent", "tent-reset")] == ["online", "oracle"]


@pytest.mark.parametrize(("nesterov", "factor"), [({}, 1), ({"nesterov": True}, 1.9)])
def test_sgd_has_plain_momentum_unless_asked(network, digits, nesterov, factor):
    agent = sb.make_agent("tent", network, optimizer="sgd", lr=1, **nesterov)
    agent.act({"images": digits[:8]})
    logits = network.train()(sb.as_input(digits[:8], "cpu"))
    torch.distributions.Categorical(logits=logits).entropy().mean().backward()
    expected = network.bn1.bias - factor * network.bn1.bias.grad
    assert torch.allclose(agent.model.bn1.bias, expected, atol=1e-3)
