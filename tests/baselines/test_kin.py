import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.fft import dctn
from shiftbench.baselines import kin_memory
from shiftbench.baselines.kin import KinNorm, Kinship
from shiftbench.baselines.kin_memory import Memory
from shiftbench.baselines.kin_spectrum import FLOOR, SLACK, Spectrum, remove_excess
from shiftbench.baselines.label_filter import LabelFilter, _smoothed
from torch import nn

import shiftbench as sb


def noise(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 20), st.integers(1, 20))
def test_no_excess_leaves_an_image_of_any_size_as_it_is(channels, height, width):
    images = noise(2, channels, height, width)
    spectrum = Spectrum(images)
    assert spectrum.style().isfinite().all()
    assert torch.allclose(
        remove_excess(spectrum.coefficients, 0 * spectrum.levels()), images, atol=1e-5
    )


def test_the_highest_band_of_one_cosine_is_its_share_of_the_power():
    images = torch.tensor([[[[1.0, 0], [0, 1]]]])
    expected = dctn(images[0, 0].numpy(), norm="ortho")[1, 1] ** 2
    levels = Spectrum(images).levels()[0]
    assert float(levels[-2]) == pytest.approx(np.log(expected + FLOOR), abs=1e-5)
    assert float(levels[-1]) == pytest.approx(0.5)


def test_lost_contrast_and_brightness_are_restored_but_for_the_slack():
    images = 0.25 + noise(4, 3, 16, 16) / 2
    means = images.mean((2, 3), keepdim=True)
    faint = Spectrum((images - means) / 2 + means - 0.1)
    restored = remove_excess(faint.coefficients, faint.levels() - Spectrum(images).levels())
    assert torch.allclose(restored, (images - means) * np.exp(-SLACK / 2) + means, atol=0.01)


def test_a_layer_undoes_what_an_images_kin_share():
    """Each pair has mean m and deviation s, so the source's 0 and 1 leave values of ±1."""
    kinship = Kinship(torch.block_diag(*[torch.full((2, 2), 0.5)] * 2))
    kinship.recalled, kinship.trust = (torch.zeros(4, 2),), (torch.ones(4, 1),)
    layer = KinNorm(nn.BatchNorm1d(1, eps=1e-9), kinship, slack=0)
    answers = layer(torch.tensor([[8.0], [12], [-1.5], [-0.5]]))
    assert answers.flatten().tolist() == pytest.approx([-1, 1, -1, 1], abs=1e-4)


def test_kin_share_a_style_and_the_oldest_are_dropped():
    styles = torch.tensor([[0.0], [20]]).repeat(6, 1)
    memory = Memory(8, half_life=4, style=styles, width=1)
    memory.add(styles, torch.arange(12.0)[:, None])
    assert sorted(memory.excess.flatten().tolist()) == list(range(4, 12))
    weights = memory.weights(styles[:1], neighbours=2)[0]
    kin = {int(n): float(w / weights[-1]) for n, w in zip(memory.excess, weights, strict=False)}
    assert kin == pytest.approx({n: 0.5 ** ((12 - n) / 4) * (1 - n % 2) for n in kin}, abs=1e-5)


def test_the_memory_of_a_wide_model_is_bounded(monkeypatch):
    monkeypatch.setattr(kin_memory, "MOST_BYTES", 4000)
    memory = Memory(1024, 400, torch.zeros(1, 2), width=100)
    memory.add(torch.zeros(64, 2), torch.zeros(64, 100))
    assert memory.excess.shape == (10, 100)


def test_smoothing_agrees_with_summing_over_every_path():
    stay, jump, before = 0.7, 0.3 * np.array([0.2, 0.8]), np.array([0.5, 0.5])
    first, second = np.array([0.9, 0.2]), np.array([0.3, 0.6])
    moves = stay * np.eye(2) + jump
    joint = ((before @ moves) * first)[:, None] * moves * second
    forward = np.stack([(before @ moves) * first, joint.sum(0)])
    posterior, _ = _smoothed(before, forward / forward.sum(1, keepdims=True), stay, jump)
    assert posterior == pytest.approx(np.stack([joint.sum(1), joint.sum(0)]) / joint.sum())


def noisy_logits(labels, scale=1.0):
    errors = torch.randn(len(labels), 10, generator=torch.Generator().manual_seed(0))
    return scale * (2 * torch.eye(10)[labels] + errors)


def filtered(logits, batch=64):
    label_filter = LabelFilter(logits.shape[1])
    return torch.cat([label_filter(part) for part in logits.split(batch)]).argmax(1)


@pytest.mark.parametrize("scale", [0.2, 1, 5])
@pytest.mark.parametrize("batch", [1, 64])
def test_the_filter_halves_errors_along_runs_and_leaves_a_shuffled_stream(scale, batch):
    runs = torch.arange(1000) // 25 % 10
    logits = noisy_logits(runs, scale)
    assert (filtered(logits, batch) != runs).sum() < (logits.argmax(1) != runs).sum() / 2
    shuffled = logits[np.random.RandomState(0).permutation(1000)]
    assert (filtered(shuffled, batch) == shuffled.argmax(1)).float().mean() > 0.99


def test_a_model_that_favours_one_class_is_not_taken_for_a_run_of_it():
    labels = torch.from_numpy(np.random.RandomState(0).randint(10, size=1000))
    logits = noisy_logits(labels, 0.3) + 0.6 * torch.eye(10)[3]
    assert (logits.argmax(1) == 3).float().mean() > 0.45
    assert (filtered(logits) == labels).sum() > 0.85 * (logits.argmax(1) == labels).sum()


def test_classes_that_never_come_are_marked_down():
    labels = torch.from_numpy(np.random.RandomState(0).randint(3, size=1000))
    logits = noisy_logits(labels)
    assert (filtered(logits) > 2).sum() < 0.7 * (logits.argmax(1) > 2).sum()


def accuracy(agent, images, labels, batch=64):
    answers = [agent.act({"images": part}) for part in torch.as_tensor(images).split(batch)]
    return np.mean(torch.cat(answers).argmax(1).numpy() == labels)


@pytest.mark.parametrize("batch", [2, 64])
def test_kin_separates_mixed_domains_that_defeat_batch_statistics(starter, batch):
    model, source = starter.source_model("ten-digits"), starter.source_data("ten-digits")
    part = starter.dataset.part("mnist", "tuning")
    part = part.select(np.random.RandomState(0).permutation(len(part))[:384])
    images = part.images.copy()
    images[::2] = images[::2] // 6 + 120
    scores = {
        name: accuracy(sb.make_agent(name, model, source=source), images, part.labels, batch)
        for name in ("bn", "ptbn", "kin")
    }
    assert scores["kin"] > max(0.9, scores["bn"] + 0.1, scores["ptbn"] + 0.1)


def test_kin_reads_no_source_labels_and_serves_other_sizes(network, digits):
    agents = [
        sb.make_agent("kin", network, source=sb.ImageSet(digits[:64], labels))
        for labels in (np.zeros(64, int), np.arange(64) % 10)
    ]
    for images in (digits[64:80], digits[80:96, :, 4:28, 4:28]):
        first, second = (agent.act({"images": images}) for agent in agents)
        assert torch.equal(first, second)


def test_a_layer_over_tokens_keeps_its_statistics(digits):
    tokens = [nn.Flatten(0, 2), nn.BatchNorm1d(32), nn.Unflatten(0, (-1, 96)), nn.Flatten()]
    model = nn.Sequential(*tokens, nn.Linear(96 * 32, 4)).eval()
    answers = sb.make_agent("kin-free", model, label_filter=False).act({"images": digits[:8]})
    assert torch.allclose(answers, model(sb.as_input(digits[:8], "cpu")).softmax(1), atol=1e-5)


def test_the_model_is_the_source_model_between_passes(network, digits):
    agent = sb.make_agent("kin-free", network)
    agent.act({"images": digits[:8]})
    images = sb.as_input(digits[8:12], "cpu")
    assert torch.allclose(agent.model(images), network(images), atol=1e-4)
