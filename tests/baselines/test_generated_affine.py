import math
from copy import deepcopy
from itertools import islice

import numpy as np
import pytest
import torch
from shiftbench.baselines import drift_augmentations, lstm_affine, metaafn
from shiftbench.baselines.generated_affine import calibrate, sites_of
from torch import nn
from torch.nn import functional as F

import shiftbench as sb
from shiftbench.compute import seeded
from shiftbench.corruptions import NAMES
from shiftbench.models.digit_nets import lenet

MODES = ("full", "no-hidden", "no-memory")


def converted(network, recipe, randomise=True):
    """A zero projection would make every test of state pass, so it is randomised."""
    with seeded(0):
        model = recipe.build(deepcopy(network))
        for site in sites_of(model) if randomise else ():
            site.projection.data.normal_(0, 0.1)
    return model.eval()


def recurrent(network, memory="full"):
    return lstm_affine.LSTMAffine(converted(network, lstm_affine.Training(memory=memory)))


def answers(agent, images, size):
    return torch.cat(
        [agent.act({"images": images[i : i + size]}) for i in range(0, len(images), size)]
    )


@pytest.mark.parametrize("recipe", [lstm_affine.Training(), metaafn.Training()])
def test_a_freshly_converted_network_equals_the_source(network, digits, recipe):
    source = nn.Sequential(network, nn.BatchNorm1d(10)).eval()
    model, images = converted(source, recipe, randomise=False), torch.tensor(digits[:16]) / 255
    assert len(sites_of(model)) == 10
    assert torch.allclose(model(images), source(images), atol=1e-4)


@pytest.mark.parametrize("memory", MODES)
def test_lstm_answers_do_not_depend_on_the_batch_size(network, digits, memory):
    whole = answers(recurrent(network, memory), digits[:64], 64)
    for size in (16, 1):
        assert torch.allclose(
            answers(recurrent(network, memory), digits[:64], size), whole, atol=1e-5
        )


def test_a_sample_affects_later_answers_only(network, digits):
    first = answers(recurrent(network), digits[[0, 1, 2, 3]], 4)
    second = answers(recurrent(network), digits[[0, 1, 9, 3]], 4)
    assert torch.allclose(first[:2], second[:2], atol=1e-7)
    assert not torch.allclose(first[3], second[3], atol=1e-5)


@pytest.mark.parametrize(
    ("memory", "second"), [("full", 0.17918), ("no-hidden", 0.17918), ("no-memory", 0.12246)]
)
def test_the_cell_worked_by_hand(memory, second):
    site = lstm_affine.RecurrentAffine(nn.BatchNorm1d(3), hidden=1, memory=memory)
    for parameter in site.lstm.parameters():
        parameter.data.zero_()
    site.lstm.bias_ih_l0.data[2] = math.atanh(0.5)
    assert site.encode(torch.ones(2, 3)).flatten().tolist() == pytest.approx(
        [0.12246, second], abs=1e-5
    )


def test_a_site_has_the_published_size_and_a_forget_bias_of_one():
    site = lstm_affine.RecurrentAffine(nn.BatchNorm2d(64), hidden=128)
    assert sum(parameter.numel() for parameter in site.parameters()) == 115_840
    assert ((site.lstm.bias_ih_l0 + site.lstm.bias_hh_l0)[128:256] == 1).all()


def test_acting_changes_no_parameter_and_keeps_no_graph(network, digits):
    agent = recurrent(network)
    before = deepcopy(agent.model.state_dict())
    assert not agent.act({"images": digits[:8]}).requires_grad
    assert all(torch.equal(value, before[key]) for key, value in agent.model.state_dict().items())
    assert not any(part.requires_grad for site in sites_of(agent.model) for part in site.state)


def test_the_ablations_agree_on_the_first_sample_only(network, digits):
    results = [answers(recurrent(network, memory), digits[:2], 2) for memory in MODES]
    for a, b in ((0, 1), (0, 2), (1, 2)):
        assert torch.allclose(results[a][0], results[b][0], atol=1e-6)
        assert not torch.allclose(results[a][1], results[b][1], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "stateless"), [("metaafn", True), ("lstm-affine-frozen", True), ("lstm-affine", False)]
)
def test_permuting_inputs_only_permutes_a_stateless_agents_outputs(
    starter, digits, name, stateless
):
    model, order = starter.source_model("ten-digits"), np.random.RandomState(0).permutation(32)
    straight = answers(sb.make_agent(name, model), digits[:32], 32)
    permuted = answers(sb.make_agent(name, model), digits[order], 1)
    assert torch.allclose(permuted, straight[order], atol=1e-5) == stateless


def test_training_teaches_the_memory_a_task_that_needs_it(monkeypatch):
    """A pixel holds the label plus an offset that lasts a segment, so one image is ambiguous."""

    def offset(x, strength, rng):
        return x + 0.1 * rng.randint(1, 6)

    monkeypatch.setattr(drift_augmentations, "FAMILIES", (offset,))
    monkeypatch.setattr(drift_augmentations, "CLEAN_SHARE", 0)
    labels = np.arange(400) % 2
    source = sb.ImageSet((25.5 * labels).round().astype(np.uint8).reshape(-1, 1, 1, 1), labels)
    with seeded(0):
        model = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[0].running_mean[:], model[0].running_var[:] = 0.35, 0.02

    def accuracy(kind):
        recipe = kind(chunks=600, hidden=16, generator_lr=0.02, backbone_lr=0.02)
        trained = converted(model, recipe, randomise=False)
        recipe.train(trained, source)
        rng, cpu = np.random.RandomState(1), torch.device("cpu")
        chunks = islice(drift_augmentations.drifting_chunks(source, 64, True, rng, cpu), 200)
        return np.mean([(trained(x).argmax(1) == y).float().mean() for x, y in chunks])

    # Without memory only 2 of the 10 (offset, label) pairs are certain: 0.2 + 0.8 / 2 = 0.6.
    assert accuracy(metaafn.Training) < 0.68
    assert accuracy(lstm_affine.Training) > 0.75


@pytest.mark.parametrize("family", drift_augmentations.FAMILIES)
@pytest.mark.parametrize("channels", [1, 3])
def test_drift_families_are_not_corruptions_and_grow_from_nothing(digits, family, channels):
    images = torch.tensor(digits[:8, :channels]) / 255

    def change(strength):
        shifted = family(images, torch.full((8, 1, 1, 1), strength), np.random.RandomState(0))
        assert 0 <= shifted.min() <= shifted.max() <= 1 + 1e-6
        return (shifted - images).abs().mean()

    assert family.__name__ not in NAMES
    assert change(0.0) < 0.003 < change(1.0)


def with_settings(network, kind=lstm_affine.LSTMAffine, **settings):
    return kind(converted(network, lstm_affine.Training()), settings=kind.Settings(**settings))


def test_each_reset_policy_restarts_where_it_says(network, digits):
    def fresh(start, stop):
        return answers(recurrent(network), digits[start:stop], 8)

    per_batch = answers(with_settings(network, reset_policy="batch"), digits[:8], 4)
    assert torch.allclose(per_batch, torch.cat([fresh(0, 4), fresh(4, 8)]), atol=1e-6)
    assert not torch.allclose(per_batch, fresh(0, 8), atol=1e-5)
    per_sample = answers(with_settings(network, reset_policy="sample"), digits[:3], 3)
    assert torch.allclose(per_sample, torch.cat([fresh(i, i + 1) for i in range(3)]), atol=1e-5)
    oracle = with_settings(network, lstm_affine.ResetLSTMAffine)
    answers(oracle, digits[:4], 4)
    oracle.on_shift()
    assert torch.allclose(answers(oracle, digits[4:8], 4), fresh(4, 8), atol=1e-6)


def test_a_batch_mean_step_is_one_step_on_the_mean_descriptor():
    with seeded(0):
        site = lstm_affine.RecurrentAffine(nn.BatchNorm1d(1), 4, time_step="batch-mean")
    expected = site.lstm(torch.tensor([[1.0], [5.0]]))[0]
    for batch, hidden in zip(([[0.0], [2.0]], [[4.0], [6.0]]), expected, strict=True):
        assert torch.allclose(site.encode(torch.tensor(batch)), hidden.expand(2, -1))


def test_sites_added_to_lenet_standardise_inside_and_leave_its_function_alone(digits):
    with seeded(0):
        source = lenet(channels=3).eval()
    model = converted(source, lstm_affine.Training(bare_convolutions=True), randomise=False)
    added = [site for site in sites_of(model) if site.added]
    assert [len(site.mean) for site in added] == [20, 50]
    calibrate(model, added, sb.ImageSet(digits[:100], np.zeros(100)), as_identity=True)
    images = torch.tensor(digits[:100]) / 255
    assert torch.allclose(model(images), source(images), atol=1e-4)
    first = source.backbone[0](2 * F.interpolate(images, 28, mode="bilinear", antialias=True) - 1)
    assert torch.allclose(1 / added[0].scale, first.std((0, 2, 3)), atol=1e-3)
