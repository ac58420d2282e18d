import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from shiftbench.baselines import shot
from shiftbench.baselines.generated_affine import sites_of
from shiftbench.baselines.metabn import episode_norms

import shiftbench as sb
from shiftbench.compute import seeded
from shiftbench.models.digit_nets import lenet

NAMES = ["shot", "shot-im", "shot+metabn", "shot+metaafn", "shot+lstm-affine"]


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        (torch.full((8, 4), 0.25), 0),
        (torch.eye(4)[[2] * 8], 0),
        (torch.eye(4).repeat(2, 1), -math.log(4)),
    ],
)
def test_the_information_loss_worked_by_hand(probabilities, expected):
    assert float(shot.information_loss(probabilities)) == pytest.approx(expected, abs=1e-4)


def test_for_a_partial_target_diversity_is_not_rewarded():
    loss = shot.information_loss(torch.eye(4).repeat(2, 1), diversity=False)
    assert float(loss) == pytest.approx(0, abs=1e-4)


def blobs():
    labels = torch.arange(90) % 3
    with seeded(0):
        features = 5 * torch.eye(3)[labels] + 0.3 * torch.randn(90, 3)
    guesses = torch.where(torch.arange(90) % 10 == 0, (labels + 1) % 3, labels)
    return features, labels, guesses


def test_centroids_repair_wrong_labels_and_never_use_an_empty_class():
    features, labels, guesses = blobs()
    probabilities = (3 * torch.eye(4)[guesses]).softmax(1)
    assert torch.equal(shot.centroid_labels(features, probabilities), labels)
    assert torch.equal(shot.centroid_labels(features, torch.eye(4)[guesses]), labels)


def test_a_partial_target_drops_classes_with_ten_predictions_or_fewer():
    features, labels, _ = blobs()
    kept = (labels < 2) | (torch.arange(90) < 30)
    features, probabilities = features[kept], torch.eye(3)[labels[kept]]
    assert set(shot.centroid_labels(features, probabilities).tolist()) == {0, 1, 2}
    assert set(shot.centroid_labels(features, probabilities, 11).tolist()) == {0, 1}


def deployed(name, digits):
    with seeded(0):
        model = lenet(channels=3)
    source = sb.ImageSet(digits[:100], np.arange(100) % 10)
    own = {"chunks": 2, "hidden": 8, "bare_convolutions": True} if name in NAMES[3:] else {}
    return sb.make_agent(name, model, source=source, target_epochs=2, **own)


@pytest.mark.parametrize("name", NAMES)
def test_fitting_trains_all_but_the_classifier_and_reset_undoes_it(name, digits):
    agent, obs = deployed(name, digits), {"images": digits[:8]}
    before, unadapted = deepcopy(dict(agent.model.named_parameters())), agent.act(obs)
    agent.fit(torch.from_numpy(digits[:65]))
    unchanged = {key for key, p in agent.model.named_parameters() if torch.equal(p, before[key])}
    assert unchanged == {key for key in before if key.startswith("classifier.")}
    assert len(unchanged) == 3  # the bias and both factors of the weight
    assert not any(module.training for module in agent.model.modules())
    assert all(site.state is None for site in sites_of(agent.model))
    adapted = agent.act(obs)
    agent.reset()
    assert torch.equal(agent.act(obs), unadapted)
    agent.fit(torch.from_numpy(digits[:65]))
    assert torch.equal(agent.act(obs), adapted)


def test_metabn_answers_with_the_statistics_of_target_images(digits):
    agent, images = deployed("shot+metabn", digits), torch.from_numpy(digits[:65])
    agent.fit(images)
    (layer,) = episode_norms(agent.model)
    mean, variance = sb.input_moments(agent.model, [layer], images)[layer]
    assert torch.allclose(layer.mean, mean, atol=1e-4)
    assert torch.allclose(layer.variance, variance, atol=1e-4)


def test_shot_raises_accuracy_on_a_real_shift(starter):
    target = starter.dataset.part("uci", "scored")
    target = target.select(np.random.RandomState(0).permutation(len(target))[:640])
    agent = sb.make_agent("shot", starter.source_model("ten-digits"), target_epochs=3)

    def accuracy():
        return np.mean(agent.act({"images": target.images}).argmax(1).numpy() == target.labels)

    before = accuracy()
    agent.fit(torch.from_numpy(target.images))
    assert accuracy() > before + 0.08
