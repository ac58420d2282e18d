import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shiftbench as sb
from shiftbench.compute import seeded
from shiftbench.data import ImageSet
from shiftbench.errors import InputError
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.models.heads import tuned_modules
from shiftbench.models.training import Training, source_optimizer, train_classifier

QUICK = {"epochs": 8, "batch_size": 12, "source_lr": 0.1}


def accuracy(model, images):
    return np.mean(model(torch.from_numpy(images.images) / 255).argmax(1).numpy() == images.labels)


def test_training_follows_the_order_of_the_listed_classes(load, colours):
    model = load(classes=["blue", "red"], training=QUICK)
    red_green_blue = torch.from_numpy(colours(3).images) / 255
    assert model(red_green_blue)[[2, 0]].argmax(1).tolist() == [0, 1]
    assert not model.training


def test_pretrained_layers_get_a_tenth_of_the_rate(net):
    model = net()
    groups = source_optimizer(model, 0.5, new=model.fc).param_groups
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(2, 0.5), (8, 0.05)]


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"shift": 0}, {(0, 1, 2, 3)}),
        ({"shift": 0, "flip": True}, {(0, 1, 2, 3), (3, 2, 1, 0)}),
        ({"shift": 0.25}, {(0, 0, 1, 2), (0, 1, 2, 3), (1, 2, 3, 3)}),
        ({"shift": 0.25, "fill": "black"}, {(0, 0, 1, 2), (0, 1, 2, 3), (1, 2, 3, 0)}),
    ],
)
def test_augmentation(settings, rows):
    model, seen = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), set()
    model.register_forward_pre_hook(
        lambda _, x: seen.update(map(tuple, (255 * x[0]).round().flatten(1).tolist()))
    )
    ramps = np.tile(np.arange(4, dtype=np.uint8), (200, 1, 1, 1))
    train_classifier(model, ImageSet(ramps, np.arange(200) % 2), Training(epochs=1, **settings))
    assert seen == rows


@pytest.mark.parametrize(
    ("fine_tune", "trained"),
    [("head", {"fc"}), ("late", {"late", "fc"}), ("all", {"early", "late", "fc"})],
)
def test_fine_tuning_changes_and_stores_only_what_it_trains(
    fine_tune, trained, net, load, colours, tmp_path
):
    given = net(classes=11).state_dict()
    torch.save(given, tmp_path / "w.pt")
    model = load(
        weights="w.pt", fine_tune=fine_tune, training=QUICK | {"epochs": 40, "source_lr": 0.5}
    )
    (file,) = (tmp_path / "cache").glob("*.safetensors")
    changed = {key for key, t in model.state_dict().items() if not torch.equal(t, given[key])}
    assert {key.partition(".")[0] for key in changed} == trained
    assert load_file(file).keys() == changed
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert accuracy(model, colours()) > 0.9


def test_the_batch_norms_and_the_head_can_be_tuned_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
    assert tuned_modules(model, "batch-norms") == [model[1], model[3]]


def test_another_backbone_is_noticed(net, load, tmp_path):
    prints = []
    for seed in (1, 1, 2):
        torch.save(net(seed=seed).state_dict(), tmp_path / "w.pt")
        prints.append(model_fingerprint(load(weights="w.pt", fine_tune="head", training=QUICK).fc))
    assert prints[0] == prints[1] != prints[2]
    assert len(list((tmp_path / "cache").glob("*.safetensors"))) == 2


def test_an_edited_factory_is_retrained(load, tmp_path):
    before = model_fingerprint(load(training=QUICK))
    file = tmp_path / "net.py"
    file.write_text(file.read_text().replace("ReLU", "Tanh"))
    assert model_fingerprint(load(training=QUICK)) != before


def test_a_mistyped_stage(net, load, tmp_path):
    torch.save(net().state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="Did you mean 'late'"):
        load(weights="w.pt", fine_tune="lat")


def test_rotation_keeps_a_point_at_its_distance_and_within_the_angle():
    images = torch.zeros(200, 1, 41, 61)
    images[:, 0, 20, 45] = 1
    with seeded(0):
        turned = sb.Augmentation(shift=0, rotate=30).augment(images).flatten(1).argmax(1)
    y, x = turned // 61 - 20, turned % 61 - 30
    assert ((x**2 + y**2).sqrt() - 15).abs().max() < 1
    assert 27 < torch.atan2(y, x).rad2deg().abs().max() < 33


def test_validation_keeps_the_best_iterate_and_not_the_last():
    """The validation labels are the opposite, so every epoch is worse than the one before."""
    images = np.linspace(0, 255, 64).astype(np.uint8).reshape(-1, 1, 1, 1)
    labels = (np.arange(64) >= 32).astype(np.int64)
    opposite, scores = ImageSet(images, 1 - labels), []
    for validation in (None, opposite):
        model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
        model[1].load_state_dict({"weight": torch.tensor([[1.0], [-1]]), "bias": torch.zeros(2)})
        training = Training(epochs=10, source_lr=0.3, batch_size=16, shift=0)
        with seeded(0):
            train_classifier(model, ImageSet(images, labels), training, validation=validation)
        scores.append(accuracy(model, opposite))
    assert scores[0] < 0.1 < 0.4 < scores[1]
