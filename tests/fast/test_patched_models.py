"""An accelerated model must behave as the plain model does, whatever is done to both."""

import random
import subprocess
import sys
from copy import deepcopy
from types import MethodType

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision.models.feature_extraction import create_feature_extractor

import shiftbench as sb
from shiftbench.fast import private_api
from shiftbench.fast.tracing import plain_class

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def build_pair():
    with sb.seeded(0):
        model = timm.create_model("resnet10t", num_classes=7, zero_init_last=False).eval()
    return sb.accelerate(deepcopy(model)), model


def patch_instance_with_counter(model, patch):
    calls, original = [], plain_class(model).forward_head

    def forward_head(self, x):
        calls.append(None)
        return original(self, x) * len(calls)

    model.forward_head = MethodType(forward_head, model)


def patch_class_with_random_scale(model, patch):
    original, generator = plain_class(model).forward_features, random.Random(0)
    patch.setattr(
        plain_class(model), "forward_features", lambda m, x: original(m, x * generator.random())
    )


def patch_convolution_instance(model, patch):
    layer = model.layer2[0].conv2
    layer._conv_forward = lambda x, weight, bias: F.conv2d(x, -weight, bias, padding=1)


def patch_convolution_class(model, patch):
    original = nn.Conv2d._conv_forward
    patch.setattr(nn.Conv2d, "_conv_forward", lambda m, x, w, b: original(m, x, 1.1 * w, b))


def patch_activation(model, patch):
    patch.setattr(F, "relu", F.leaky_relu)


def patch_linear_function(model, patch):
    patch.setattr(F, "linear", lambda x, weight, bias: x @ weight.T)


def patch_torch_function(model, patch):
    patch.setattr(torch, "batch_norm", lambda x, *arguments: x.tanh())


def patch_library_global(model, patch):
    model.set_grad_checkpointing(True)
    patch.setattr(
        timm.models.resnet, "checkpoint_seq", lambda layers, x, **options: x.repeat(1, 8, 1, 1)
    )


def patch_call(model, patch):
    patch.setattr(nn.ReLU, "__call__", lambda self, x: x.abs(), raising=False)


def add_hook(model, patch):
    model.layer3.register_forward_hook(lambda _, __, output: output.view(-1).neg().view_as(output))


def edit_weights(model, patch):
    model.layer1[0].bn1.bias.data += 0.5


def switch_mode(model, patch):
    model.train(not model.training)


CHANGES = [
    patch_instance_with_counter,
    patch_class_with_random_scale,
    patch_convolution_instance,
    patch_convolution_class,
    patch_activation,
    patch_linear_function,
    patch_torch_function,
    patch_library_global,
    patch_call,
    add_hook,
    edit_weights,
    switch_mode,
]


@torch.no_grad()
def compute_outputs(model, changes):
    """Return two outputs before the changes, after each, and after the patches are undone."""
    outputs = [model(IMAGES)]
    with pytest.MonkeyPatch.context() as patch:
        for change in changes:
            change(model, patch)
            outputs += [model(IMAGES), model(IMAGES)]
    return torch.stack([*outputs, model(IMAGES)])


def assert_equal_behavior(changes):
    found, expected = (compute_outputs(model, changes) for model in build_pair())
    assert (
        (found - expected).flatten(1).norm(dim=1).le(1e-3 * expected.flatten(1).norm(dim=1)).all()
    )
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_takes_effect(change):
    expected = assert_equal_behavior([change])
    assert not torch.allclose(expected[0], expected[2], rtol=1e-2)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(CHANGES), min_size=2, max_size=4))
def test_any_sequence_of_changes_matches_the_plain_model(changes):
    assert_equal_behavior(changes)


def test_gradient_checkpointing_saves_as_little_as_in_the_plain_model():
    def count_saved_values(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()), lambda _: None
        ):
            model(IMAGES)
        return sum(sizes)

    accelerated, plain = build_pair()
    count_without = count_saved_values(accelerated)
    for model in (accelerated, plain):
        model.set_grad_checkpointing(True)
    assert count_saved_values(accelerated) == count_saved_values(plain) < count_without / 2


def test_feature_extractor_traces_an_accelerated_model():
    found, expected = (
        create_feature_extractor(model, ["layer3"])(IMAGES)["layer3"] for model in build_pair()
    )
    torch.testing.assert_close(found, expected)


def test_missing_private_symbol_switches_acceleration_off(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.delattr(torch, "_lazy_clone")
        private_api.has_private_api.cache_clear()
        try:
            accelerated, plain = build_pair()
            assert type(accelerated) is type(plain)
            assert sb.make_agent("tent", plain).act({"images": IMAGES.byte()}).isfinite().all()
        finally:
            private_api.has_private_api.cache_clear()
    assert capsys.readouterr().err.count("has no torch._lazy_clone") == 1


SCRIPT = """
import resource, torch
del torch._C._data_address
import shiftbench as sb
from shiftbench.models.resnets import resnet10
sb.make_agent("bn", resnet10())
torch._C._data_address = None
sb.fast.private_api.has_private_api.cache_clear()
sb.make_agent("bn", resnet10())

def count_resident_pages():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1])

before = count_resident_pages()
torch.ones(2**26)
print((count_resident_pages() - before) * resource.getpagesize())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_import_survives_a_missing_symbol_and_freed_memory_returns_to_the_system():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert "Acceleration is off" in process.stderr
    assert int(process.stdout) < 2**26
