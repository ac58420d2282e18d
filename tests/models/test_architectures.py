"""Counts and key names are those of RobustBench's checkpoints."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from shiftbench.errors import InputError
from shiftbench.models import MODELS
from shiftbench.models.catalogue import find_architecture
from shiftbench.models.wide_resnet import WideUnit

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"


def skeleton(name):
    with torch.device("meta"):
        return MODELS.get(name)()


@pytest.mark.parametrize(
    ("name", "parameters", "norms", "affines", "size", "classes"),
    [
        ("wrn-28-10", 36_479_194, 25, 17_952, 32, 10),
        ("resnext29", 6_900_132, 31, 25_216, 32, 100),
        ("resnet50", 25_557_032, 53, 53_120, 224, 1000),
    ],
)
def test_published_counts(name, parameters, norms, affines, size, classes):
    model = skeleton(name)
    layers = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    assert sum(p.numel() for p in model.parameters()) == parameters
    assert (len(layers), sum(2 * bn.num_features for bn in layers)) == (norms, affines)
    assert model(torch.empty(2, 3, size, size, device="meta")).shape == (2, classes)


@pytest.mark.parametrize(
    ("name", "module", "children"),
    [
        ("wrn-28-10", "", "conv1 block1 block2 block3 bn1 fc"),
        ("wrn-28-10", "block2.layer.0", "bn1 conv1 bn2 conv2 convShortcut"),
        ("wrn-28-10", "block2.layer.3", "bn1 conv1 bn2 conv2"),
        ("resnext29", "", "conv_1_3x3 bn_1 stage_1 stage_2 stage_3 classifier"),
        (
            "resnext29",
            "stage_1.0",
            "conv_reduce bn_reduce conv_conv bn conv_expand bn_expand downsample",
        ),
        ("resnet50", "", "normalize model"),
    ],
)
def test_module_order(name, module, children):
    found = skeleton(name).get_submodule(module).named_children()
    assert [key for key, _ in found] == children.split()


def test_state_keys():
    assert len(skeleton("wrn-28-10").state_dict()) == 155
    assert list(skeleton("resnext29").state_dict())[:2] == ["mu", "sigma"]
    assert {"normalize.mean", "model.layer1.0.conv1.weight"} < {*skeleton("resnet50").state_dict()}


def test_only_a_projecting_shortcut_sees_the_activation():
    x = -torch.ones(1, 2, 4, 4)
    same, wider = WideUnit(2, 2, 1).eval(), WideUnit(2, 4, 1).eval()
    assert torch.equal(same(x), x)
    assert not wider(x).any()


def test_the_authors_resnet20_scores_as_published(shared, tmp_path, load):
    (tmp_path / "models").mkdir()
    file = "models/resnet20-12fca82f.th"
    (tmp_path / file).write_bytes((shared / "data" / file).read_bytes())
    test = np.load(shared / "data/cifar10/test.npz")
    names = CIFAR10.split()[::-1]
    model = load(names=names, size=32, architecture="resnet20", weights="cifar10-resnet20")
    images = torch.from_numpy(test["images"][:500]).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        right = 9 - model(images).argmax(1).numpy() == test["labels"][:500]
    # Three standard errors of 500 images around the published 91.73%.
    assert right.mean() == pytest.approx(0.9173, abs=0.037)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("resnet2O", "Did you mean 'resnet20'"),
        ("tim:resnet18", "Did you mean 'timm'"),
        ("timm:resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("torchvision:resnet_18", "Did you mean 'resnet18'"),
        ("torchvision:resnet18@IMAGENET1K_V2", "Did you mean 'IMAGENET1K_V1'"),
        ("net.py:mak", "Did you mean 'make'"),
        ("nett.py:make", "Did you mean '.*net.py'"),
        ("net.py", "file.py:name"),
    ],
)
def test_mistyped_names(name, hint, tmp_path, net):
    with pytest.raises(InputError, match=hint):
        find_architecture(name, tmp_path)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("make = nn.Linear(1, 1)", "function or class"),
        ("def make(depth): ...", "only classes and channels.*depth"),
        ("def make(): return 3", "must return an nn.Module, not int"),
        ("def make(): return nn.Flatten()", r"shape \[2, 192\], but there are 3 classes"),
        ("def make(): return nn.Conv2d(1, 3, 8)", r"cannot take .* \[3, 8, 8\]"),
    ],
)
def test_faulty_factories(code, message, tmp_path, load):
    (tmp_path / "faulty.py").write_text(f"from torch import nn\n{code}\n")
    with pytest.raises(InputError, match=message):
        load(architecture="faulty.py:make")


def test_a_class_that_brings_its_own_weights(tmp_path, load):
    (tmp_path / "mean.py").write_text(
        "from torch import nn\n"
        "class Mean(nn.Module):\n"
        "    def forward(self, x): return x.mean((2, 3))\n"
    )
    model = load(architecture="mean.py:Mean", pretrained=True, split="scored")
    x = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(model(x), F.avg_pool2d(x, 8).flatten(1))


def test_hubs_are_imported_only_on_request():
    code = "import sys, shiftbench.suites; sys.exit(bool({'timm', 'torchvision'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
