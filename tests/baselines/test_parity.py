"""Output for output against mariodoebler/test-time-adaptation, on its recorded stream.

Set SHIFTBENCH_ALL_BATCHES=1 to compare all 30 batches, which takes about three minutes.
"""

import os
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shiftbench as sb
from shiftbench.models.resnets import resnet20

BATCH = 100
MULTIPLE = 3
# How far the toolbox's own outputs move under another memory layout: batches 1, 2, 3, and any.
SMOOTH = (2.4e-4, 2.3e-4, 1.8e-3, 1.5e-2)
THRESHOLDED = (2.4e-4, 5.4e-3, 9.6e-3, 6.5e-2)
SCALED_DOWN = (2.5e-5, 3.0e-5, 4.9e-5, 6.5e-3)
STATELESS = (2.4e-4,) * 4

METHODS = {
    "source": ("bn", STATELESS),
    "ptbn": ("ptbn", STATELESS),
    "tent": ("tent", SMOOTH),
    "eta": ("eta", THRESHOLDED),
    "eata": ("eata", THRESHOLDED),
    "eata_strong": ("eata:fisher_weight=1e6", THRESHOLDED),
    "rdumb": ("rdumb:period=10", THRESHOLDED),
    "sar": ("sar", SMOOTH),
    "deyo": ("deyo", THRESHOLDED),
    "lame": ("lame", STATELESS),
    "roid": ("roid", SCALED_DOWN),
    "rotta": ("rotta", SMOOTH),
    "cotta": ("cotta", THRESHOLDED),
}
SHUFFLED_ONLY = ("eata_strong/sorted", "cotta/sorted")
RECORDINGS = [
    key
    for method in METHODS
    for order in ("shuffled", "sorted")
    if (key := f"{method}/{order}") not in SHUFFLED_ONLY
]
# RDumb resets after batch 10, SAR first recovers after batch 16, and CoTTA makes 34 passes.
BATCHES = {"rdumb/shuffled": 12, "rdumb/sorted": 12, "sar/shuffled": 18, "cotta/shuffled": 2}
# Two classes tie for one image of batch 5. Rounding decides whether DeYO learns from it.
TIED = "deyo/sorted"


class Toolbox:
    def __init__(self, shared):
        self.model = resnet20()
        self.model.load_state_dict(load_file(shared / "data/models/cifar10-resnet20.safetensors"))
        with np.load(shared / "reference/methods/stream.npz") as stream:
            images = stream["images"]
            self.images = {"shuffled": images, "sorted": images[stream["sorted_order"]]}
        self.outputs = dict(np.load(shared / "reference/methods/outputs.npz"))
        with np.load(shared / "data/cifar10/train15k.npz") as train:
            images = np.moveaxis(train["images"][:2000], -1, 1).copy()
            self.source = list(zip(images, train["labels"][:2000], strict=True))
        self.agent, self.answers = cache(self._agent), cache(self._answers)

    def _agent(self, name):
        return sb.make_agent(name, self.model, source=self.source)

    def _answers(self, name, order, batches):
        agent, images = self.agent(name), self.images[order][: batches * BATCH]
        agent.reset()
        return torch.cat([agent.act({"images": batch}) for batch in np.split(images, batches)])

    def excess(self, name, recording):
        """The largest gap to the recording, as a multiple of the drift on that batch."""
        method, order = recording.split("/")
        expected = torch.tensor(self.outputs[recording])
        if not os.environ.get("SHIFTBENCH_ALL_BATCHES") or recording == TIED:
            expected = expected[: BATCHES.get(recording, 5) * BATCH]
        batches = len(expected) // BATCH
        answers = self.answers(name, order, batches)
        gaps = answers - expected if method == "lame" else answers.log() - expected.log_softmax(1)
        drift = torch.tensor(METHODS[method][1])[torch.arange(batches).clamp(max=3)]
        return (gaps.abs().view(batches, -1).amax(1) / drift).max().item()


@pytest.fixture(scope="module")
def toolbox(shared):
    return Toolbox(shared)


def test_every_recording_is_compared(toolbox):
    assert sorted(toolbox.outputs) == sorted(RECORDINGS)


@pytest.mark.parametrize("recording", RECORDINGS)
def test_outputs_match(toolbox, recording):
    name, _ = METHODS[recording.partition("/")[0]]
    assert toolbox.excess(name, recording) < MULTIPLE


@pytest.mark.parametrize("recording", RECORDINGS)
def test_the_comparison_fails_when_ptbn_stands_in(toolbox, recording):
    stand_in = "bn" if recording.startswith("ptbn") else "ptbn"
    assert toolbox.excess(stand_in, recording) > MULTIPLE


@pytest.mark.parametrize(
    ("stand_in", "recording"),
    [
        ("eta", "eata_strong/shuffled"),
        ("eta", "rdumb/shuffled"),
        ("roid:consistency=false", "roid/shuffled"),
    ],
)
def test_the_comparison_fails_without_the_methods_own_idea(toolbox, stand_in, recording):
    assert toolbox.excess(stand_in, recording) > MULTIPLE


def test_sar_recovers_when_the_toolbox_does(toolbox):
    batches = len(toolbox.outputs["sar/shuffled"]) // BATCH
    batches = batches if os.environ.get("SHIFTBENCH_ALL_BATCHES") else BATCHES["sar/shuffled"]
    ours, ptbn = (toolbox.answers(name, "shuffled", batches) for name in ("sar", "ptbn"))
    on_source_weights = (ours - ptbn).abs().view(batches, -1).amax(1) < 1e-6
    # The toolbox recovers after batches 16 to 24.
    expected = [batch == 1 or 17 <= batch <= 25 for batch in range(1, batches + 1)]
    assert on_source_weights.tolist() == expected
