"""Every registered agent either runs on a backbone, or says that it does not apply."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from timm.layers import GroupNorm
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import shiftbench as sb
from shiftbench.agents.agent import overrides
from shiftbench.agents.registry import agent_names
from shiftbench.compute import seeded
from shiftbench.envs.actions import read_scores

SIDE = 16
ANY_NORM = {
    *("bn", "tent", "tent-episodic", "tent-reset", "eta", "eata", "rdumb", "sar", "deyo"),
    *("cotta", "rotta", "roid", "lame", "comet", "comet-p", "t3a"),
}
BATCH_NORM_ONLY = {"ptbn", "adabn", "note", "unmix-tns"}


def resnet(norm, channels, classes):
    model = ResNet(
        BasicBlock, (1, 1, 1, 1), classes, channels, channels=(64, 8, 8, 8), norm_layer=norm
    )
    model.init_weights(zero_init_last=False)
    return model


def vit(channels, classes):
    return VisionTransformer(SIDE, 8, channels, classes, embed_dim=16, depth=1, num_heads=2)


# Between them: grey and colour images, two classes and many, and maps of a single position.
BACKBONES = {
    "batch-norm": (partial(resnet, nn.BatchNorm2d), 1, 7),
    "group-norm": (partial(resnet, partial(GroupNorm, num_groups=2)), 3, 2),
    "vit": (vit, 3, 12),
}


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("name", agent_names())
def test_an_agent_runs_or_does_not_apply(name, backbone, brief):
    build, channels, classes = BACKBONES[backbone]
    with seeded(0):
        model = build(channels, classes).eval()
    # Confident, so that the methods that filter by entropy have something to learn from.
    sb.classifier_of(model).weight.data *= 50
    images = np.random.default_rng(0).integers(256, size=(240, channels, SIDE, SIDE), dtype="uint8")
    source = sb.ImageSet(images, np.arange(len(images)) % classes)
    refuses = name in BATCH_NORM_ONLY and backbone != "batch-norm"
    try:
        with pytest.raises(sb.NotApplicable, match="BatchNorm") if refuses else nullcontext():
            run(sb.make_agent(brief(name), model, source=source), images, classes)
    except sb.NotApplicable as reason:
        if name in ANY_NORM | BATCH_NORM_ONLY or not str(reason):
            raise


def run(agent, images, classes):
    if overrides(type(agent), "fit"):
        agent.fit(torch.from_numpy(images[:70]))
    for batch in np.split(images[:70], [1, 61, 68, 69]):
        with torch.inference_mode():
            predicted = read_scores(agent.predict({"images": batch}), len(batch), classes)
            if agent.predicts_per_image:
                alone = read_scores(agent.predict({"images": batch[-1:]}), 1, classes)
                assert np.allclose(alone, predicted[-1:], atol=1e-3)
            read_scores(agent.act({"images": batch}), len(batch), classes)
