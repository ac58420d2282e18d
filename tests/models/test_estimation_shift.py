from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import shiftbench as sb


def test_an_offset_moves_the_mean_by_its_size_times_the_root_of_the_channels():
    model = nn.Sequential(nn.BatchNorm2d(4))
    model[0].running_mean[:], model[0].running_var[:] = 0.2, 0.04
    # Sorted, so that no batch of 64 has the variance of the whole.
    images = np.repeat(np.uint8([0, 102]), 64 * 4).reshape(128, 4, 1, 1)
    (matched,), (offset,) = (sb.estimation_shift(model, images + by) for by in (0, 51))
    assert (matched.mean, matched.deviation) == pytest.approx((0, 0), abs=1e-6)
    assert offset == ("0", 4, pytest.approx(0.2 * 2), pytest.approx(0, abs=1e-6))


def test_measuring_leaves_the_model_alone(network, digits):
    before = deepcopy(network.train().state_dict())
    assert len(sb.estimation_shift(network, digits[:8])) == 9
    assert network.training
    assert all(torch.equal(value, before[key]) for key, value in network.state_dict().items())


def test_offline_adabn_is_ptbn_on_the_whole_set_and_has_no_estimation_shift(network, digits):
    images = digits[:150][np.argsort(digits[:150].mean((1, 2, 3)))]
    agent = sb.make_agent("adabn-offline", network)
    assert max(layer.mean for layer in sb.estimation_shift(agent.model, images)) > 1
    agent.fit(torch.from_numpy(images))
    whole = sb.make_agent("ptbn", network).act({"images": images})
    assert torch.allclose(agent.act({"images": images[:5]}), whole[:5], atol=1e-5)
    assert max(max(layer[2:]) for layer in sb.estimation_shift(agent.model, images)) < 1e-4


def test_a_model_without_batch_norm_is_refused(digits):
    with pytest.raises(sb.NotApplicable, match="BatchNorm"):
        sb.estimation_shift(nn.Sequential(nn.GroupNorm(1, 3)), digits[:2])
