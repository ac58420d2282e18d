from copy import deepcopy

import numpy as np
import pytest
import torch
from shiftbench.baselines import decomposition as parts
from shiftbench.baselines import esbn, lead
from torch import nn
from torch.nn import functional as F
from torchvision.models import resnet50

import shiftbench as sb
from shiftbench.compute import seeded
from shiftbench.envs.actions import decide
from shiftbench.metrics.measures import h_score
from shiftbench.models.anatomy import model_fingerprint


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


def answers(agent, images, size):
    return torch.cat(
        [agent.act({"images": images[i : i + size]}) for i in range(0, len(images), size)]
    )


def test_the_two_spaces_split_a_unit_feature():
    weight = torch.randn(3, 8)
    norms = parts.Decomposition(weight).norms
    outside = torch.randn(4, 8) @ (torch.eye(8) - torch.linalg.pinv(weight) @ weight)
    assert torch.allclose(norms(F.normalize(torch.randn(5, 8))).square().sum(1), torch.ones(5))
    assert torch.allclose(norms(F.normalize(weight))[:, 1], torch.zeros(3), atol=1e-5)
    assert torch.allclose(norms(F.normalize(outside))[:, 1], torch.ones(4))


def test_score_boundary_and_weight_worked_by_hand():
    score = parts.common_score(torch.tensor([1, 0.8, -0.5]), torch.tensor([1, 0.6, 1]))
    assert score.tolist() == pytest.approx([0.79506, 0.60756, 0], abs=1e-5)
    assert parts.boundary(torch.tensor(0.5), score[1], 0.9).item() == pytest.approx(
        0.74302, abs=1e-5
    )
    weights = parts.certainty(torch.tensor([0, 0.01, -0.1]))
    assert weights.tolist() == pytest.approx([0, 0.29292, 0.90052], abs=1e-5)


def test_the_three_losses_worked_by_hand():
    labels = parts.PseudoLabels(
        torch.tensor([[0.5, 0.5]]), torch.tensor([True]), torch.tensor([0.5])
    )
    probabilities, norms = torch.tensor([[0.8, 0.2]]), torch.tensor([[0.6, 0.8]])
    loss = parts.lead_loss(probabilities, norms, labels, torch.tensor([[1.0, 0.0]]), ce_weight=2)
    # 2·0.5·(0.22314 + 1.60944)/2 + 0.5·ln(1 + e^−0.2) + 0.22314
    assert loss.item() == pytest.approx(0.91629 + 0.29907 + 0.22314, abs=1e-4)


def test_blobs_in_the_unknown_space_are_flagged_and_counted():
    weight, blob = torch.eye(16)[:4], torch.arange(6).repeat_interleave(40)
    features = F.normalize(torch.eye(16)[blob] + 0.03 * torch.randn(240, 16))
    assert parts.count_clusters(features, classes=4) == 6
    labels = parts.Decomposition(weight).pseudo_labels(
        features, (5 * features @ weight.T).softmax(1), 6
    )
    assert torch.equal(labels.unknown, blob >= 4)
    assert torch.equal(labels.targets[:160].argmax(1), blob[:160])
    assert (labels.targets[160:] == 0.25).all()


def test_identical_features_break_nothing():
    features = F.normalize(torch.ones(300, 8))
    assert parts.count_clusters(features, classes=3) == 3
    labels = parts.Decomposition(torch.eye(8)[:3]).pseudo_labels(
        features, torch.ones(300, 3) / 3, 999
    )
    assert labels.weights.isfinite().all()


def test_a_sample_is_not_its_own_neighbour():
    angles = torch.arange(7) / 10
    bank = torch.stack([angles.cos(), angles.sin()], 1)
    consensus = parts.neighbour_consensus(bank[:1], bank, torch.eye(7), torch.tensor([0]))
    assert consensus.tolist() == [[0, 0.25, 0.25, 0.25, 0.25, 0, 0]]


def test_placements_in_resnet50():
    with torch.device("meta"):
        model = resnet50()
    counts = {"EE": 8, "EO": 8, "OE": 16, "OO": 16, "all": 48, "none": 0}
    assert {placement: len(esbn.placed(model, placement)) for placement in counts} == counts
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    assert esbn.placed(model, "EE") == [block.bn2 for block in blocks[1::2]]
    assert esbn.placed(model, "OO") == [bn for b in blocks[::2] for bn in (b.bn1, b.bn3)]


def test_esbn_without_batch_free_layers_is_lead(network, starter, digits):
    options = {"source": starter.dataset.part("uci", "tuning"), "epochs": 1}
    plain = sb.make_agent("esbn", network, placement="none", feature_norm="off", **options)
    control = sb.make_agent("lead", network, **options)
    assert torch.equal(answers(plain, digits[:384], 64), answers(control, digits[:384], 64))


def test_a_swapped_layer_keeps_the_affine_and_ignores_batch_mates(network):
    model = esbn.Training().build(deepcopy(network))
    swapped = [name for name, module in model.named_modules() if isinstance(module, nn.GroupNorm)]
    assert swapped == ["layer2.0.bn2", "layer3.0.bn2"]
    layer, x = model.layer3[0].bn2, torch.randn(5, 64, 4, 4)
    assert torch.equal(layer.weight, network.layer3[0].bn2.weight)
    assert torch.allclose(layer.train()(x)[:1], layer.eval()(x[:1]), atol=1e-6)
    assert [esbn.group_norm(nn.BatchNorm2d(c), 32).num_groups for c in (64, 48, 16)] == [32, 24, 16]


def test_fresh_feature_normalisation_standardises_each_row(network):
    model = esbn.Training().build(network).eval()
    features, _ = sb.features_and_logits(model, torch.rand(4, 3, 32, 32))
    assert torch.allclose(features.mean(1), torch.zeros(4), atol=1e-5)
    assert torch.allclose(features.var(1, correction=0), torch.ones(4), atol=1e-3)


def test_esbn_needs_residual_blocks():
    with pytest.raises(sb.NotApplicable, match="needs residual blocks"):
        esbn.Training().build(nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 2)))


@pytest.mark.parametrize("name", ["lead", "esbn"])
def test_the_online_form(starter, digits, name):
    model = starter.source_model("six-digits")
    agent = sb.make_agent(name, model)
    classifier = model_fingerprint(sb.classifier_of(agent.model))
    adapted = answers(agent, digits, 100)
    frozen = answers(sb.make_agent(f"{name}-frozen", model), digits[:320], 64)
    assert torch.allclose(adapted[:256], frozen[:256], atol=1e-5)
    assert not torch.allclose(adapted[256:320], frozen[256:], atol=1e-2)
    assert model_fingerprint(sb.classifier_of(agent.model)) == classifier
    assert not torch.equal(agent.model.conv1.weight, sb.make_agent(name, model).model.conv1.weight)
    assert len(agent.features) == len(agent.probabilities) == lead.LARGEST_BANK
    assert sum(map(len, agent.pending)) == 1200 % 64
    # One image at a time, an agent cannot see later ones.
    assert torch.allclose(
        answers(sb.make_agent(name, model), digits[:400], 1), adapted[:400], atol=1e-3
    )


@pytest.mark.parametrize(("norm", "groups"), [("gn", 32), ("ln", 1), ("in", 64)])
def test_each_type_of_batch_free_norm_has_its_groups(network, norm, groups):
    layer = esbn.Training(norm=norm).build(network).layer3[0].bn2
    assert (layer.num_groups, len(layer.weight)) == (groups, 64)


def test_instance_norm_on_a_single_pixel_is_refused(network):
    model = esbn.Training(norm="in").build(network).eval()
    with pytest.raises(sb.NotApplicable, match="1×1 map"):
        model(torch.rand(2, 3, 8, 8))


def test_offline_lead_drops_short_batches_and_freezes_the_classifier(starter, digits):
    agent = sb.make_agent("lead-offline", starter.source_model("six-digits"), target_epochs=2)
    before, sizes = model_fingerprint(sb.classifier_of(agent.model)), []
    agent.model.register_forward_pre_hook(lambda m, x: sizes.append((m.training, len(x[0]))))
    agent.fit(torch.from_numpy(digits[:140]))
    assert sizes == [(False, 64), (False, 64), (False, 12), (True, 64), (True, 64)] * 2
    assert model_fingerprint(sb.classifier_of(agent.model)) == before


def test_offline_lead_learns_to_reject_unknown_digits(starter):
    target = starter.dataset.part("uci", "scored")
    target = target.select(np.random.RandomState(0).permutation(len(target))[:400])
    agent = sb.make_agent("lead-offline", starter.source_model("six-digits"), target_epochs=6)

    def score():
        scores = agent.act({"images": target.images}).double().numpy()
        return h_score(np.minimum(target.labels, 6), decide(scores, 6, 0.55).prediction, 6)

    before = score()
    agent.fit(torch.from_numpy(target.images))
    assert score() > before + 0.03
