"""The compiled loops, against PyTorch's own operations in double precision."""

import os
import subprocess
import sys
from functools import partial

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import shiftbench as sb
from shiftbench.fast import packed, winograd
from shiftbench.fast.compiling import Loop
from shiftbench.fast.direct import Geometry
from shiftbench.fast.layout import in_channels_last, in_usual_layout
from shiftbench.harness.meter import Meter

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
quick = settings(max_examples=30, deadline=None, derandomize=True)
SAME_SIZE = Geometry((1, 1))


@pytest.fixture(autouse=True)
def one_thread():
    """With which the loops run on any machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def maps(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def assert_close(found, expected, share=1e-5):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= share * expected.abs().max()


def exact_tail(y, residual, relu):
    y = y if residual is None else y + residual.double()
    return y.relu() if relu else y


KERNELS = [
    (winograd.InOneLoop, 16, 16),
    (winograd.InOneLoop, 32, 32),
    (winograd.ThroughOneDNN, 32, 64),
]


@quick
@given(st.sampled_from(KERNELS), *[st.integers(1, 13)] * 3, *[st.booleans()] * 3)
def test_winograd_is_a_convolution(kernel, images, height, width, biased, adds, relu):
    torch.manual_seed(0)
    kind, inputs, outputs = kernel
    x, weight = maps(images, inputs, height, width), torch.randn(outputs, inputs, 3, 3)
    bias = torch.randn(outputs) if biased else None
    residual = 10 * maps(images, outputs, height, width) if adds else None
    found = kind(weight, bias, SAME_SIZE, x.shape)(x, sb.Tail(residual, relu))
    expected = F.conv2d(x.double(), weight.double(), bias.double() if biased else None, padding=1)
    assert_close(found, exact_tail(expected, residual, relu))


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((64, 16, 32, 32), winograd.InOneLoop),
        ((1, 64, 8, 8), winograd.InOneLoop),
        ((70, 32, 16, 16), winograd.ThroughOneDNN),  # in three parts, the last of them short
    ],
)
def test_a_model_takes_the_tiles_and_prepares_them_once(shape, kind, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_SINGLE_LOOP_CHANNELS", 16)  # as with AVX-512
    monkeypatch.setattr(packed, "_plan", packed._plan.__wrapped__)
    made, make = [], kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda *given: made.append(make(*given)))
    conv = nn.Conv2d(shape[1], shape[1], 3, padding=1).requires_grad_(False)
    model = sb.accelerate(nn.Sequential(conv, nn.ReLU()))
    for x in (maps(*shape), maps(*shape), maps(*shape[:3], shape[3] - 1)):
        expected = F.conv2d(x.double(), conv.weight.double(), conv.bias.double(), padding=1)
        assert_close(model(x), expected.relu())
    assert len(made) == 1


def per_image_norm(x, weight, bias, tail):
    mean, variance = sb.per_image_moments(x)
    slope = weight * (variance + 1e-5).rsqrt()
    return sb.scale_and_shift(x, slope, bias - slope * mean, tail)


NORMS = {
    "batch": (
        lambda x, w, b, tail: sb.batch_normalize(x, w, b, 1e-5, tail),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    ),
    "image": (per_image_norm, lambda x, w, b: F.instance_norm(x, weight=w, bias=b)),
    "fixed": (sb.scale_and_shift, lambda x, w, b: x * w[:, None, None] + b[:, None, None]),
}
SHAPES = [(3, 16, 16, 16), (1, 24, 19, 21), (5, 600, 2, 3), (40, 3, 9, 10), (2, 1, 64, 80)]


@pytest.mark.parametrize("norm", NORMS)
@quick
@given(
    st.sampled_from(SHAPES),
    st.sampled_from(["none", "map", "broadcast"]),
    st.booleans(),
    st.sampled_from([1, 2]),
)
def test_norms_and_their_derivatives(norm, shape, residual, relu, order):
    torch.manual_seed(0)
    ours, theirs = NORMS[norm]
    added = {"none": [], "map": [torch.randn(shape)], "broadcast": [torch.randn(shape[3])]}
    given = [maps(*shape) + 3, *torch.randn(2, shape[1]), *added[residual]]
    probe, results = torch.randn(shape), []
    for kind in (torch.float32, torch.float64):
        x, w, b, *rest = leaves = [t.to(kind, copy=True).requires_grad_() for t in given]
        tail = sb.Tail(rest[0] if rest else None, relu)
        y = ours(x, w, b, tail) if kind == torch.float32 else exact_tail(theirs(x, w, b), *tail)
        gradients = torch.autograd.grad((y.square() * probe).sum(), leaves, create_graph=order > 1)
        if order > 1:
            gradients = torch.autograd.grad(gradients[1].square().sum(), leaves)
        results.append([y, *gradients])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-3)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_relu_stops_an_infinite_gradient(norm, create_graph):
    x, ones = maps(3, 16, 16, 16).requires_grad_(), torch.ones(16)
    y = NORMS[norm][0](x, ones, ones, sb.Tail(relu=True))
    infinite_where_off = torch.ones_like(y).masked_fill(y == 0, torch.inf)
    assert (
        torch.autograd.grad(y, x, infinite_where_off, create_graph=create_graph)[0].isfinite().all()
    )


@pytest.mark.parametrize("norm", NORMS)
def test_autograd_holds_the_mask_and_may_store_it_as_it_likes(norm):
    x, ones, sizes = maps(3, 16, 16, 16).requires_grad_(), torch.ones(16), []
    run = partial(NORMS[norm][0], x, ones, ones, sb.Tail(relu=True))

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach().contiguous()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = run()
    assert x.numel() in sizes
    probe = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(result, x, probe)[0] for result in (y, run())))


def test_a_blank_image_has_no_variance():
    mean, variance = sb.per_image_moments(torch.full_like(maps(1, 16, 257, 257), 0.7))
    assert (mean == 0.7).all()
    assert not variance.any()


@pytest.mark.parametrize("norm", NORMS)
def test_batched_gradients(norm):
    x, (weight, bias) = maps(3, 16, 16, 16).requires_grad_(), torch.randn(2, 16)
    y, probes = NORMS[norm][0](x, weight, bias, sb.Tail(relu=True)), torch.randn(2, *x.shape)
    (together,) = torch.autograd.grad(y, x, probes, retain_graph=True, is_grads_batched=True)
    (mapped,) = torch.vmap(lambda probe: torch.autograd.grad(y, x, probe, retain_graph=True))(
        probes
    )
    (alone,) = torch.autograd.grad(y, x, probes[1])
    assert_close(together[1], alone)
    assert_close(mapped[1], alone)


def test_batch_statistics_far_from_zero():
    x, ones = maps(64, 16, 32, 32) + 100, torch.ones(16)
    expected = F.batch_norm(x.double(), None, None, training=True)
    assert_close(sb.batch_normalize(x, ones, 0 * ones, 1e-5), expected)


def test_values_of_the_wrong_length_are_refused():
    x, wrong = maps(3, 16, 16, 16), torch.ones(15)
    for norm, _ in NORMS.values():
        with pytest.raises(RuntimeError):
            norm(x, wrong, wrong, sb.NO_TAIL)
    with pytest.raises(RuntimeError):
        winograd.InOneLoop(torch.ones(16, 16, 3, 3), wrong)


def test_nan_passes_the_relu():
    x, ones, tail = maps(3, 16, 16, 16), torch.ones(16), sb.Tail(relu=True)
    x[1, 2, 3, 4] = torch.nan
    convolve = winograd.InOneLoop(torch.ones(16, 16, 3, 3), None)
    for y in (sb.scale_and_shift(x, ones, ones, tail), convolve(x, tail)):
        assert y.isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_a_layer_is_handed_what_follows_it():
    class Halving(nn.Module):
        any_layout = True

        def forward(self, x, tail=sb.NO_TAIL):
            seen.append(tail.relu)
            return tail(x / 2)

    seen, conv, x = [], nn.Conv2d(3, 4, 3), torch.rand(2, 3, 8, 8)
    model = sb.accelerate(nn.Sequential(conv, Halving(), nn.ReLU()))
    assert_close(model(x), conv(x).relu() / 2)
    assert seen == [True]
    Halving.forward = lambda self, x, tail=0.5: x / 2  # a parameter that only shares the name
    assert_close(model(x), conv(x).relu() / 2)


def test_threads_change_neither_the_answer_nor_their_own_number():
    torch.manual_seed(0)
    x, (weight, bias), results = maps(8, 16, 16, 16).requires_grad_(), torch.randn(2, 16), []
    convolve = sb.accelerate(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1))).requires_grad_(False)
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        y = sb.batch_normalize(x, weight, bias, 1e-5, sb.Tail(relu=True))
        results.append(torch.stack([convolve(y), *torch.autograd.grad(y, x, x)]))
        assert torch.get_num_threads() == threads
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_no_agent_is_charged_for_compiling():
    def fill(values):
        values[0] = 1

    fill.__code__ = fill.__code__.replace(co_filename="<no file, and so no cache>")
    loop, meter, before = Loop(fill), Meter(torch.device("cpu"), 1), Loop.seconds_compiling

    def answer(obs):
        loop((scores := torch.zeros(1, 1)).numpy()[0])
        return scores

    assert meter.ask(answer, {"images": torch.zeros(1, 1)}).item() == 1
    assert 0 <= meter.read() < Loop.seconds_compiling - before


PROGRAM = """
import multiprocessing, torch, shiftbench as sb
def work(threads):
    torch.set_num_threads(threads)
    x = torch.ones(8, 16, 16, 16).contiguous(memory_format=torch.channels_last)
    assert sb.per_image_moments(x)[0].sum() == 8 * 16
work(1)
child = multiprocessing.get_context("fork").Process(target=work, args=[1])
child.start()
child.join()
assert child.exitcode == 0
multiprocessing.set_start_method(None, force=True)
work(2)
multiprocessing.set_start_method("spawn")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("settings", [{}, {"NUMBA_DISABLE_JIT": "1"}])
def test_a_program_may_still_start_processes_and_set_up_numba(settings, tmp_path):
    command, environment = [sys.executable, "-c", PROGRAM], os.environ | settings
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 0


def test_a_damaged_cache_is_passed_over(tmp_path, monkeypatch):
    def double(values):
        return 2 * values[0]

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert Loop(double)(np.ones(1)) == 2
    (stored,) = tmp_path.rglob("*.nbc")
    stored.write_bytes(stored.read_bytes()[:100])
    assert Loop(double)(np.ones(1)) == 2


@pytest.mark.parametrize(
    "shape", [(5, 16, 31, 33), (1, 3, 160, 150), (70, 1000, 1, 1), (2, 3, 4, 5)]
)
def test_changing_the_layout_keeps_the_values(shape):
    x = torch.randn(shape)
    there = in_channels_last(x)
    back = in_usual_layout(there)
    assert there.is_contiguous(memory_format=torch.channels_last)
    assert back.is_contiguous()
    assert torch.equal(there, x)
    assert torch.equal(back, x)
