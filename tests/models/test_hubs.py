"""Hub models, with random weights placed where each library keeps its downloads."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torchvision.transforms.functional import normalize

import shiftbench as sb
from shiftbench.compute import seeded
from shiftbench.errors import InputError, NotApplicable
from shiftbench.models import describe_model
from shiftbench.models.anatomy import classifier_name, classifier_of, features_and_logits
from shiftbench.models.architecture import Preprocessing
from shiftbench.models.catalogue import find_architecture
from shiftbench.models.heads import keep_logits
from shiftbench.models.labels import imagenet_labels, match_classes, plain_labels

# ImageNet's classes 207, 0 and 954.
NAMES = ["Golden_Retriever", "n01440764", "banana"]
LOGITS = [207, 0, 954]


def random_model(name):
    architecture = find_architecture(name, Path())
    with seeded(0):
        return architecture, architecture.build(5, 3, pretrained=False).eval()


def test_imagenet_names():
    names = [*NAMES, "Carassius auratus", "n02012849-crane"]
    assert match_classes(names, imagenet_labels()) == [*LOGITS, 1, 134]
    assert match_classes(["a", "A"], plain_labels("Aa")) == [1, 0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["crane"], "ambiguous.*n02012849.*n03126707"),
        (["cardigan"], "ambiguous"),
        (["tench", "n01440764"], "both n01440764"),
        (["bananna"], "Did you mean 'banana'"),
    ],
)
def test_names_that_match_no_single_logit(names, message):
    with pytest.raises(InputError, match=message):
        match_classes(names, imagenet_labels())


@pytest.mark.parametrize(
    ("name", "preprocessing", "covers"),
    [
        ("timm:resnet50.tv_in1k", Preprocessing(224, 256, "bilinear", False), True),
        ("timm:vit_tiny_patch16_224", Preprocessing(224, 248, "bicubic", True), True),
        ("timm:resmlp_12_224.fb_dino", Preprocessing(224, 256, "bicubic", True), False),
        ("torchvision:resnet50", Preprocessing(224, 232, "bilinear", False), True),
        ("torchvision:resnet50@IMAGENET1K_V1", Preprocessing(224, 256, "bilinear", False), True),
        ("torchvision:vit_b_16", Preprocessing(224, 256, "bilinear", True), True),
        ("resnet20", None, False),
    ],
)
def test_descriptions(name, preprocessing, covers):
    description = describe_model(name, NAMES, Path())
    assert (description.preprocessing, description.covers_classes) == (preprocessing, covers)
    assert not describe_model(name, [*NAMES, "my part"], Path()).covers_classes


def test_a_timm_model_keeps_its_normalisation_and_named_logits(load, tmp_path):
    original = timm.create_model("test_resnet.r160_in1k").eval()
    cached = tmp_path / "hub/models--timm--test_resnet.r160_in1k"
    (cached / "snapshots/0").mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0")
    save_file(original.state_dict(), cached / "snapshots/0/model.safetensors")
    model = load(names=NAMES, size=32, architecture="timm:test_resnet.r160_in1k")
    x = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(model(x), original(2 * x - 1)[:, LOGITS])


@pytest.fixture
def shufflenet_file(tmp_path):
    url = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url
    file = tmp_path / "torch/hub/checkpoints" / url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    return file


def test_a_torchvision_model_keeps_its_normalisation_and_named_logits(load, shufflenet_file):
    original = torchvision.models.shufflenet_v2_x0_5()
    torch.save(original.state_dict(), shufflenet_file)
    model = load(names=NAMES, size=32, architecture="torchvision:shufflenet_v2_x0_5")
    x = torch.rand(2, 3, 32, 32)
    scaled = normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(model.model.conv1(model.normalize(x)), original.eval().conv1(scaled))
    torch.testing.assert_close(model(x), original(scaled)[:, LOGITS])


def test_torchvision_files_run_no_code(load, shufflenet_file, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Touch(), shufflenet_file)
    with pytest.raises(InputError, match="Cannot get the weights"):
        load(names=NAMES, architecture="torchvision:shufflenet_v2_x0_5")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["timm:test_resnet", "torchvision:resnet18"])
def test_a_failed_download_is_one_line(name, load):
    with pytest.raises(InputError, match=rf"^Cannot get the weights of {name}: [^\n]+\Z"):
        load(names=NAMES, architecture=name)


def test_a_vit_refuses_other_sizes_before_any_download(load):
    with pytest.raises(InputError, match="160×160"):
        load(names=NAMES, architecture="timm:test_vit")


def test_a_convolutional_head_becomes_a_linear_one():
    architecture, model = random_model("timm:dla46_c")
    x = torch.rand(2, 3, 32, 32)
    expected = model(x)
    architecture.simplify_head(model)
    features, logits = features_and_logits(model, x)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(classifier_of(model)(features), logits)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:levit_128s", "several classifiers"),
        ("timm:crossvit_tiny_240", "several classifiers"),
        ("torchvision:squeezenet1_1", "nn.Linear"),
    ],
)
def test_heads_without_features_can_still_be_narrowed(name, message):
    _, model = random_model(name)
    x = torch.rand(1, 3, 224, 224)
    expected = model(x)[:, [3, 1]]
    keep_logits(model, [3, 1])
    torch.testing.assert_close(model(x), expected)
    with pytest.raises(NotApplicable, match=message):
        classifier_of(model)


def test_an_auxiliary_head_is_not_the_classifier():
    model = nn.ModuleDict({"fc": nn.Linear(4, 2), "aux_head": nn.Linear(3, 2)})
    assert classifier_name(model) == "fc"


def test_norm_replacement_keeps_the_activation():
    _, model = random_model("timm:test_efficientnet")
    replaced, x = deepcopy(model), torch.rand(2, 3, 32, 32)
    layers = sb.replace_batch_norms(replaced, lambda bn: bn)
    assert {type(layer) for layer in layers} == {nn.BatchNorm2d}
    assert torch.equal(replaced(x), model(x))


@pytest.mark.parametrize(
    ("name", "kind"), [("timm:test_efficientnet_gn", nn.GroupNorm), ("timm:test_vit", nn.LayerNorm)]
)
def test_models_without_batch_norm(name, kind):
    _, model = random_model(name)
    with pytest.raises(NotApplicable):
        sb.make_agent("adabn", model)
    agent = sb.make_agent("tent", model)
    agent.act({"images": np.random.RandomState(0).randint(0, 255, (2, 3, 160, 160), np.uint8)})
    before, after = model.state_dict(), agent.model.state_dict()
    moved = {key.rpartition(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert moved == {key for key, module in model.named_modules() if isinstance(module, kind)}
