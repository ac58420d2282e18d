import pytest
import torch
from shiftbench.baselines.adabn import Cumulative, Moments, MovingAverage, WithPrior, mix
from torch import nn

import shiftbench as sb

FAMILY = ["bn", "adabn", "adabn-ema", "adabn-prior", "adabn-prior:prior=0", "ptbn", "tent"]


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def numbers(moments):
    return pytest.approx([moments.mean.item(), moments.variance.item()])


def test_adabn_holds_the_moments_of_everything_seen():
    layer = Cumulative(nn.BatchNorm1d(1))
    layer(column(0, 2))
    output = layer(column(4, 6))
    assert numbers(layer.state) == [3, 5]
    assert torch.allclose(output, column(1, 3) / 5**0.5)


def test_the_prior_has_no_cross_term_and_mix_has():
    batch = column(*[2 - 3**0.5, 2 + 3**0.5] * 8)
    assert numbers(WithPrior(nn.BatchNorm1d(1), 16).estimate(batch)) == [1, 2]
    source, target = (Moments(*torch.tensor(pair)) for pair in ([0.0, 1.0], [2.0, 3.0]))
    assert numbers(mix(source, target, 0.5)) == [1, 3]


def test_the_moving_average_weighs_images_not_batches():
    whole, halves = (MovingAverage(nn.BatchNorm1d(1), 0.1) for _ in range(2))
    whole(column(*[10] * 64))
    for _ in range(2):
        halves(column(*[10] * 32))
    # μ = 0.1·10, v = 0.9·1 + 0.1·0.9·10².
    assert numbers(whole.state) == [1, 9.9]
    assert numbers(halves.state) == [1, 9.9]


def test_the_prior_spans_ptbn_to_bn_and_ptbn_is_train_mode(network, digits):
    def answer(name):
        return sb.make_agent(name, network).act({"images": digits[:32]})

    assert torch.allclose(answer("adabn-prior:prior=0"), answer("ptbn"), atol=1e-5)
    assert torch.allclose(answer("adabn-prior:prior=1e12"), answer("bn"), atol=1e-5)
    assert torch.allclose(answer("adabn"), answer("ptbn"), atol=1e-5)
    assert not torch.allclose(answer("bn"), answer("ptbn"), atol=1e-2)
    ptbn = answer("ptbn")
    expected = network.train()(torch.tensor(digits[:32]) / 255).softmax(1)
    assert torch.allclose(ptbn, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "depends"), [("bn", False), ("ptbn", True)])
def test_batch_mates_matter_only_to_batch_statistics(network, digits, name, depends):
    agent = sb.make_agent(name, network)
    first, second = (agent.act({"images": digits[rows]})[0] for rows in ([0, 1, 2], [0, 3, 4]))
    assert torch.allclose(first, second, atol=1e-6) != depends


@pytest.mark.parametrize("name", FAMILY)
def test_one_value_per_channel_stays_finite_and_input_dependent(network, digits, name):
    model = nn.Sequential(network, nn.BatchNorm1d(10))
    first, second = (sb.make_agent(name, model).act({"images": digits[[i]]}) for i in (0, 1))
    assert first.isfinite().all()
    assert not torch.allclose(first, second, atol=1e-5)


def test_falling_back_on_source_statistics_is_recorded(network, digits):
    agent = sb.make_agent("ptbn", nn.Sequential(network, nn.BatchNorm1d(10)))
    for size, layers in ((1, 1), (2, 0)):
        agent.act({"images": digits[:size]})
        assert agent.probes() == {"layers_on_source_statistics": layers}
