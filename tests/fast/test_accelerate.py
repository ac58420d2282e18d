"""The expected values are those of the same model, unaccelerated and in double precision."""

import gc
import pickle
import weakref
from copy import deepcopy

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision import models

import shiftbench as sb
from shiftbench.compute import select_kernels
from shiftbench.fast.layout_analysis import takes_any_layout
from shiftbench.fast.packed import ConvUnit
from shiftbench.models.normalize import normalized
from shiftbench.models.resnets import resnet10, resnet20


def randomised(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.running_mean, layer.bias):
                nn.init.normal_(values, std=0.2)
            for values in (layer.running_var, layer.weight):
                nn.init.uniform_(values, 0.5, 1.5)
    return model.eval()


def pair(build=resnet10):
    torch.manual_seed(0)
    model = randomised(build())
    return sb.accelerate(deepcopy(model)), model.double()


def images(count=4, size=32):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(1))


def assert_close(found, expected, share=1e-4):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= share * expected.norm() + 1e-9


def assert_same_answers(fast, exact, x=None):
    x = images() if x is None else x
    with torch.no_grad():
        assert_close(fast(x), exact(x.double()))


def operations(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return {event.name for event in profile.events()}


class OwnBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 8, 3, padding=2, dilation=2), nn.BatchNorm2d(8)
        self.other, self.head = nn.Conv2d(8, 8, (1, 3), padding=(0, 1)), nn.Linear(128, 5)
        self.gain = 1.0

    def forward(self, x):
        x = self.bn(self.conv(x))
        alias = x
        x += self.other(F.relu(x))
        x = F.adaptive_avg_pool2d(x * alias * self.gain, 4)
        return self.head(x.view(x.size(0), -1))


BACKBONES = {
    "resnet20": resnet20,
    "own": OwnBlock,
    "bottlenecks": lambda: models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], 10, groups=2),
    "timm": lambda: normalized(timm.create_model("resnet10t"), [0.5] * 3, [0.2] * 3),
    "depthwise": lambda: timm.create_model("mobilenetv3_small_050"),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2),
}


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("trained", ["nothing", "norms", "everything"])
def test_answers_and_gradients_are_the_models_own(name, trained):
    fast, exact = pair(BACKBONES[name])
    x = images(16, 64 if name in ("vit", "depthwise") else 32)
    for model, inputs in ((fast, x), (exact, x.double())):
        model.requires_grad_(trained == "everything")
        for layer in model.modules():
            if trained == "norms" and isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
                layer.requires_grad_(True)
                layer.running_mean = layer.running_var = None
        if trained != "nothing":
            model(inputs).logsumexp(1).sum().backward()
    assert_same_answers(fast, exact, x)
    if trained != "nothing":
        gradients = [
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
            for model in (fast, exact)
        ]
        assert_close(*gradients, share=1e-2)  # rounding tips a few ReLUs over


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", BACKBONES)
def test_the_packed_kernels_are_what_runs(name):
    fast, _ = pair(BACKBONES[name])
    with torch.no_grad():
        assert "mkldnn::_convolution_pointwise" in operations(fast, images(2, 64))


def swap_layer(model):
    model.layer2[0].bn1 = nn.Tanh()


def restride(model):
    model.conv1.stride = (1, 1)


def reassign(model):
    model.conv1.weight.data = model.conv1.weight.data.flip(0)


def write_through_numpy(model):
    model.bn1.running_var.numpy()[:] = 3


class Negated(nn.BatchNorm2d):
    def forward(self, x):
        return -super().forward(x)


def swap_class(model):
    if isinstance(model.layer3[0].bn2, nn.BatchNorm2d):
        model.layer3[0].bn2.__class__ = Negated


def rebind(model):
    conv = model.layer3[0].conv1
    weight = -conv.weight.detach()
    del conv.weight
    conv.weight = weight


EDITS = [
    swap_class,
    rebind,
    swap_layer,
    restride,
    reassign,
    write_through_numpy,
    lambda model: model.layer1[0].conv2.weight.data.mul_(-2),
    lambda model: model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()}),
    lambda model: model.train(),
    lambda model: model.eval(),
    lambda model: setattr(model.bn1, "eps", 1.0),
    lambda model: model.layer1.register_forward_hook(lambda _, __, out: out * 2),
    lambda model: model.bn1.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
    lambda model: setattr(model.layer1[0].conv1, "forward", lambda x: x),
]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(EDITS), min_size=1, max_size=4))
def test_edits_between_calls_take_effect(edits):
    fast, exact = pair()
    for edit in [lambda model: None, *edits]:
        edit(fast)
        edit(exact)
        assert_same_answers(fast, exact)


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_takes_effect(edit):
    fast, exact = pair()
    assert_same_answers(fast, exact)
    edit(fast)
    edit(exact)
    assert_same_answers(fast, exact)


def test_weights_that_were_assigned_from_a_file_may_be_edited(tmp_path):
    fast, exact = pair()
    torch.save(fast.state_dict(), tmp_path / "weights.pt")
    fast.load_state_dict(torch.load(tmp_path / "weights.pt"), assign=True)
    for _ in range(2):
        assert_same_answers(fast, exact)
        for model in (fast, exact):
            model.conv1.weight.data.neg_()


def test_a_patched_class_or_function_takes_effect(monkeypatch):
    fast, exact = pair()
    assert_same_answers(fast, exact)
    with monkeypatch.context() as patch:
        patch.setattr(nn.BatchNorm2d, "forward", lambda self, x: x.tanh())
        assert_same_answers(fast, exact)
    monkeypatch.setattr(F, "batch_norm", lambda x, *rest: x.sin())
    assert_same_answers(fast, exact)


def test_rows_of_one_bank_of_statistics_are_told_apart():
    models, bank = pair(), torch.randn(2, 16)
    banks = bank, bank.double()
    for row in (0, 1):
        for model, rows in zip(models, banks, strict=True):
            model.bn1.running_mean = rows[row]
        assert_same_answers(*models)


@pytest.mark.parametrize("spoilt", ["statistics", "images"])
def test_nan_is_not_hidden(spoilt):
    (fast, _), x = pair(), images()
    (fast.bn1.running_var if spoilt == "statistics" else x)[0] = torch.nan
    with torch.no_grad():
        assert fast(x)[0].isnan().all()


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.register_buffer("prompt", None)

    def forward(self, x):
        if self.prompt is not None:
            x = x + self.prompt
        return {"map": self.conv(x)}


def test_a_buffer_that_is_filled_later_is_used_and_outputs_are_ordinary():
    fast, exact = pair(Prompted)
    fast(images())
    fast.prompt = exact.prompt = torch.ones(1)
    output = fast(images())
    assert type(output) is dict
    assert_close(output["map"].view(-1), exact(images().double())["map"].view(-1))


def test_gradients_come_back_in_the_usual_layout():
    (fast, _), x = pair(), images().requires_grad_(True)
    gradients = torch.autograd.grad(fast(x).sum(), [x, *fast.parameters()])
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_a_changed_constant_of_a_users_block_takes_effect():
    fast, exact = pair(OwnBlock)
    assert_same_answers(fast, exact)
    fast.gain = exact.gain = -3.0
    assert_same_answers(fast, exact)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.seen = nn.Conv2d(3, 4, 3), []

    def forward(self, x):
        self.seen.append(1)
        return self.conv(x) * len(self.seen)


def test_a_forward_pass_with_state_still_runs_as_written():
    fast, exact = pair(lambda: nn.Sequential(Counting(), nn.Conv2d(4, 4, 1)))
    for _ in range(3):
        assert_same_answers(fast, exact)
    assert len(fast[0].seen) == 3


class Viewing(nn.Module):
    def forward(self, x):
        return F.normalize(x.view(len(x), -1)).view_as(x)


def test_unknown_layers_and_hooks_get_the_usual_layout():
    fast, exact = pair()
    fast.bn1 = exact.bn1 = Viewing()
    assert_same_answers(fast, exact)
    fast, _ = pair()
    seen = []
    fast.layer2.register_forward_hook(lambda _, __, out: seen.append(out.is_contiguous()))
    fast(images())
    assert seen == [True]


class Keeping(nn.Module):
    """Breaks every promise that `any_layout` makes."""

    def forward(self, x):
        self.kept = x.view(len(x), -1).tanh().view_as(x)
        if x.requires_grad:
            self.kept.register_hook(lambda gradient: gradient.view(-1).neg().view_as(gradient))
        return self.kept


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_convolutions_beside_unknown_layers_are_still_packed():
    results, models = [], pair()
    for model, x in zip(models, (images(), images().double()), strict=True):
        model.requires_grad_(False).bn1.requires_grad_(True)
        model.layer1[0].bn2, model.layer2[0].bn1 = Keeping(), Keeping()
        model.layer3[0].bn1 = nn.Identity()
        (y := model(x)).square().sum().backward()
        results.append([y, model.bn1.weight.grad, model.layer1[0].bn2.kept])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, share=1e-3)
    assert "mkldnn::_convolution_pointwise" in operations(models[0], images())


def test_second_derivatives():
    results = []
    for model in pair():
        model.requires_grad_(False)
        norm = model.bn1.requires_grad_(True)
        norm.running_mean = norm.running_var = None
        loss = model(images(64).to(norm.weight.dtype)).square().mean()
        (slope,) = torch.autograd.grad(loss, norm.weight, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), norm.weight)
    assert_close(*results, share=1e-2)


def test_second_derivatives_through_batch_statistics():
    results = []
    for kind, layout in ((torch.float32, torch.channels_last), (torch.float64, None)):
        x = images(96).to(kind, memory_format=layout).requires_grad_(True)
        weight, bias = torch.tensor([[1, 2, 3], [0, 1, 0]], dtype=kind)
        loss = sb.batch_normalize(x, weight, bias, 1e-5).sin().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*results, share=1e-3)


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_answer_alike_and_share_nothing(copy):
    fast, exact = pair()
    with torch.no_grad():
        before, other = fast(images()), copy(fast)
        assert torch.equal(other(images()), before)
        other.conv1.weight.zero_()
        other(images())
        assert torch.equal(fast(images()), before)
    assert fast.state_dict().keys() == exact.state_dict().keys()


def test_a_model_is_freed_without_the_garbage_collector():
    fast, _ = pair(lambda: nn.Sequential(nn.Conv2d(3, 4, 1)))
    fast(images())
    fast = deepcopy(fast)  # which is bound without being traced
    fast(images())
    layer = weakref.ref(fast[0])
    gc.disable()
    try:
        del fast
        assert layer() is None
    finally:
        gc.enable()


def test_inference_mode_and_then_training():
    fast, exact = pair()
    with torch.inference_mode():
        fast(images())
    for model, x in ((fast, images()), (exact, images().double())):
        model.requires_grad_(False).bn1.requires_grad_(True)
        model(x).sum().backward()
    assert_close(fast.bn1.bias.grad, exact.bn1.bias.grad, share=1e-3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([(3, 5), (2, 4, 7), (2, 3, 4, 5), (40, 16, 12, 20)]), st.booleans())
def test_moments_and_affines_in_either_layout(shape, channels_last):
    torch.manual_seed(0)
    x = torch.randn(shape) + 100
    if channels_last and x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    values = x.double().reshape(*shape[:2], -1)
    mean, variance = sb.per_image_moments(x)
    assert_close(mean, values.mean(2))
    assert_close(variance, values.var(2, correction=0))
    slope, offset = torch.randn(shape[:2]), torch.randn(shape[1])
    expected = values * slope[:, :, None] + offset[:, None]
    assert_close(sb.scale_and_shift(x, slope, offset), expected.view(shape))


def use_batch_statistics(model):
    model.bn1.running_mean = model.bn1.running_var = None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("edit", "is_chunked"),
    [
        (lambda model: None, True),
        (use_batch_statistics, False),
        (lambda model: model.layer2.train(), False),
        (lambda model: setattr(model, "bn1", nn.Softmax(0)), False),
        (lambda model: model.conv1.register_forward_hook(lambda *args: args[2].flip(0)), False),
    ],
)
def test_only_a_per_image_model_runs_in_chunks(edit, is_chunked):
    (fast, exact), x = pair(), images(40 * torch.get_num_threads())
    assert_same_answers(fast, exact, x)
    for model in (fast, exact):
        edit(model)
    assert_same_answers(fast, exact, x)
    with torch.no_grad():
        assert ("aten::tensor_split" in operations(fast, x)) == is_chunked


def flatten_map(x):
    return x.view(len(x), -1)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.gain = nn.BatchNorm2d(16).eval(), 0.5

    def forward(self, x):
        return self.scale(F.instance_norm(x)) * self.bn.weight.view(1, -1, 1, 1)

    def scale(self, x):
        return self.gain * self.bn(x)


class ViewingInMethod(Scaled):
    def scale(self, x):
        return x.view(len(x), -1).softmax(1).expand(1, -1, -1)[0].unflatten(1, x.shape[1:])


class ViewingInFunction(Scaled):
    def scale(self, x):
        return flatten_map(x).softmax(1).unflatten(1, x.shape[1:])


class Storing(Scaled):
    def scale(self, x):
        self.latest = x
        return x


@pytest.mark.parametrize("cls", [Scaled, ViewingInMethod, ViewingInFunction, Storing])
def test_users_layer_gets_channels_last_maps_only_if_that_is_safe(cls):
    fast, exact = pair()
    fast.bn1, exact.bn1 = cls(), cls().double()
    assert takes_any_layout(fast.bn1) == (cls is Scaled)
    assert_same_answers(fast, exact)


def test_group_norm_and_its_gradients():
    results, x = [], images(16 * torch.get_num_threads())
    for model in pair():
        dtype = model.conv1.weight.dtype
        model.layer1[0].bn2 = norm = nn.GroupNorm(4, 16, dtype=dtype)
        norm.weight.data, norm.bias.data = model.bn1.weight.data, model.bn1.bias.data
        (y := model(x.to(dtype))).square().sum().backward()
        results.append([y, norm.weight.grad, norm.bias.grad, model.conv1.weight.grad])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, share=1e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["resnet20", "bottlenecks", "timm", "depthwise"])
def test_gpu_program_matches_the_plain_model(name, device, monkeypatch):
    def run_as_on_gpu(unit, x, other=None):
        x = x.contiguous(memory_format=torch.channels_last)
        return unit._run_on_gpu(x, sb.Tail(other, unit._relu))

    if device == "cpu":
        monkeypatch.setattr(ConvUnit, "__call__", run_as_on_gpu)
    results = []
    for model in pair(BACKBONES[name]):
        first = next(model.to(device).parameters())
        with select_kernels(torch.device(device), "cudnn", deterministic=True):
            (y := model(images(8, 64).to(first))).square().sum().backward()
        results.append([y, first.grad])
    assert_close(results[0][0], results[1][0], share=1e-2)  # TF32 keeps 10 bits
    assert_close(results[0][1], results[1][1], share=0.1)
