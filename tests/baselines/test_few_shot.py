from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shiftbench.baselines import lstm_affine, protonet
from shiftbench.baselines.generated_affine import calibrate, sites_of
from shiftbench.baselines.metabn import SupportNorm
from torch import nn

import shiftbench as sb
from shiftbench.compute import seeded
from shiftbench.models.conv4 import conv4

NORMS = ["bn", "tbn", "metabn", "metaafn", "lstm-affine"]


def episode(digits, queries=slice(10, 18)):
    support = {"support_images": digits[:10], "support_labels": np.arange(10) % 5}
    return support | {"images": digits[queries]}


def untrained(network, norm, **settings):
    with seeded(0):
        model = protonet.Episodic(norm=norm, hidden=8).build(deepcopy(network))
        for site in sites_of(model):
            site.projection.data.normal_(0, 0.3)
    return protonet.ProtoNet(model, settings=protonet.ProtoNet.Settings(**settings))


@torch.no_grad()
def logits(agent, obs):
    agent.reset()
    return agent.logits(obs)


@pytest.mark.parametrize(
    ("norm", "query_state", "transductive"),
    [
        ("bn", "carried", False),
        ("metabn", "carried", False),
        ("metaafn", "carried", False),
        ("tbn", "carried", True),
        ("lstm-affine", "carried", True),
        ("lstm-affine", "frozen", False),
    ],
)
def test_whether_a_query_depends_on_the_others(network, digits, norm, query_state, transductive):
    agent = untrained(network, norm, query_state=query_state)
    among = logits(agent, episode(digits))[-1]
    alone = logits(agent, episode(digits, slice(17, 18)))[0]
    assert torch.allclose(alone, among, rtol=1e-3, atol=1e-6) != transductive


@pytest.mark.parametrize("memory", ["full", "no-hidden"])
def test_a_frozen_query_is_the_first_query_of_a_carried_state(network, digits, memory):
    obs = episode(digits, slice(17, 18))
    frozen = untrained(network, "lstm-affine", query_state="frozen", test_memory=memory)
    carried = untrained(network, "lstm-affine", test_memory=memory)
    assert torch.allclose(logits(frozen, obs), logits(carried, obs), rtol=1e-3)


def test_metabn_equals_tbn_when_the_queries_are_the_support(network, digits):
    obs = episode(digits, slice(0, 10))
    metabn, tbn = (logits(sb.make_agent(name, network), obs) for name in ("metabn", "tbn"))
    assert torch.allclose(metabn, tbn, atol=1e-3)


@pytest.mark.parametrize(("norm", "changes"), [("metabn", True), ("metaafn", False)])
def test_rescaling_the_support_changes_query_features_under_metabn_only(
    network, digits, norm, changes
):
    agent, features = untrained(network, norm), []
    sb.classifier_of(agent.model).register_forward_pre_hook(lambda _, x: features.append(x[0][10:]))
    for divisor in (1, 3):
        agent.act(episode(digits) | {"support_images": digits[:10] // divisor})
    assert torch.allclose(*features, atol=1e-5) != changes


@given(st.integers(1, 100))
def test_on_a_stream_metabn_uses_the_previous_64_images_whatever_the_batch(size):
    layer = SupportNorm(nn.BatchNorm1d(1, eps=1e-12))
    x = torch.arange(100.0)[:, None]
    y = torch.cat([layer(batch) for batch in x.split(size)]).detach()
    # 64 consecutive integers have variance (64² − 1) / 12, and the next is 32.5 above their mean.
    assert torch.allclose(y[:64], x[:64])
    assert torch.allclose(y[64:], torch.tensor(32.5 / 341.25**0.5))


def test_metabn_passes_gradients_to_the_support():
    layer, x = SupportNorm(nn.BatchNorm1d(1, eps=1e-12)), torch.tensor([[0.0], [2.0], [1.0]])
    layer.support = 2
    # The query sits at the mean, so only −∂μ/σ = −1/2 reaches each support value.
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_())[2].sum(), x)
    assert gradient.flatten().tolist() == pytest.approx([-0.5, -0.5, 1])


def test_calibrating_from_scratch_standardises_every_site(network, digits):
    with seeded(0):
        model = protonet.Episodic(norm="metaafn", hidden=4).build(network)
    calibrate(model, sites_of(model), sb.ImageSet(digits[:100], np.zeros(100)), as_identity=False)
    outputs = []
    for site in sites_of(model):
        site.register_forward_hook(lambda _, __, y: outputs.append(y.detach()))
    model(torch.from_numpy(digits[:100]) / 255)
    for y in outputs:
        assert y.mean((0, 2, 3)).abs().max() < 1e-3
        assert (y.std((0, 2, 3)) - 1).abs().max() < 1e-2


def test_training_episodes_hide_the_label_from_the_position(monkeypatch):
    seen = []
    monkeypatch.setattr(
        sb,
        "prototype_logits",
        lambda s, labels, q: seen.append((s, labels, q)) or q @ torch.ones(1, 4),
    )
    labels = np.arange(40) % 4
    source = sb.ImageSet(np.arange(40, dtype=np.uint8).reshape(-1, 1, 1, 1), labels)
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 1), nn.Linear(1, 4))
    model[1].load_state_dict({"weight": torch.tensor([[255.0]]), "bias": torch.zeros(1)})
    with seeded(0):
        protonet.Episodic(shots=2, queries=3, episodes=200, episode_lr=1e-30).train(model, source)
    for support, ways, queries in seen:
        rows = torch.cat([support, queries]).round().int().flatten().tolist()
        assert len(set(rows)) == 20
        assert len({(int(way), row % 4) for way, row in zip(ways, rows, strict=False)}) == 4
    for part in (0, 2):
        classes = np.array([episode[part].detach().round().flatten() % 4 for episode in seen])
        repeats, count = np.mean(classes[:, 1:] == classes[:, :-1]), classes.shape[1]
        assert repeats == pytest.approx((count / 4 - 1) / (count - 1), abs=0.04)


@pytest.mark.parametrize("norm", NORMS)
def test_episodic_training_learns_and_serves_plain_streams_too(starter, norm):
    source = starter.source_data("six-digits")
    source = sb.ImageSet(np.array(source.images[:, :1, ::2, ::2]), source.labels)
    settings = {"norm": norm, "episodes": 40, "hidden": 8, "shots": 3, "queries": 3}
    with seeded(0):
        agent = sb.make_agent("protonet", conv4(6, 1), source=source, **settings)
    test = source.select(np.random.RandomState(0).permutation(len(source))[:200])
    assert np.mean(agent.act({"images": test.images}).argmax(1).numpy() == test.labels) > 0.75


def test_too_few_images_for_an_episode_are_refused(network, digits):
    source = sb.ImageSet(digits[:20], np.arange(20) % 10)
    with pytest.raises(sb.InputError, match="each with over 5 images"):
        sb.make_agent("protonet", network, source=source)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4))
def test_the_cell_without_a_hidden_state_is_an_lstm_without_recurrent_weights(sizes):
    with seeded(0):
        site = lstm_affine.RecurrentAffine(nn.BatchNorm1d(3), 4, "no-hidden")
        x = torch.randn(sum(sizes), 3)
    plain = deepcopy(site.lstm)
    plain.weight_hh_l0.data.zero_()
    ours = torch.cat([site.encode(batch) for batch in x.split(sizes)])
    assert torch.allclose(ours, plain(x)[0], atol=1e-5)
