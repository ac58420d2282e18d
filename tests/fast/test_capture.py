"""Graph capture, with a recorder that works on the CPU.

Like a CUDA graph, it repeats the recorded operations on the recorded tensors and runs no Python.
Expected values are those of an agent that is never captured.
"""

import random
import re
from contextlib import contextmanager
from copy import deepcopy
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import shiftbench as sb
from shiftbench.compute import select_kernels
from shiftbench.fast import capture
from shiftbench.fast.audit import OperationAudit

CPU = torch.device("cpu")
WHOLE_STEP_AGENTS = [
    *("bn", "adabn", "adabn-ema", "adabn-prior", "ptbn", "unmix-tns", "metaafn", "lstm-affine"),
    *("tent", "tent:optimizer=sgd", "eta", "eta:optimizer=sgd", "eata", "rdumb:period=7"),
    *("sar", "sar:recover_below=0.3,keep_average=true"),
]
PARTLY_CAPTURED_AGENTS = ["roid", "deyo", "comet", "lame", "t3a", "kin", "kin-free", "roid+filter"]


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # Aliases keep their shape if a later operation changes that of the original in place.
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            self.entries.append((operation, *arguments, outputs))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, outputs in self.entries:
            if kwargs.get("generator"):
                continue  # a draw on the host is not part of a graph
            if operation is torch.ops.aten.mkldnn_rnn_layer.default:
                outputs = outputs[:3]  # the rest is a workspace for gradients
            results = tree_leaves(operation(*args, **kwargs))
            for output, result in zip(tree_leaves(outputs), results, strict=False):
                if isinstance(output, torch.Tensor):
                    output.data.copy_(result)


class CpuRecorder:
    def __init__(self, device):
        pass

    def record(self, function):
        with OperationLog() as log:
            result = function()
        return log.replay, result

    def get_free_bytes(self):
        return 2**40


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def enable_capture(device, monkeypatch):
    """Return a context manager outside of which nothing is captured, on either device."""
    recorder = capture.RECORDERS.get(device.type, CpuRecorder)
    monkeypatch.setattr(capture, "RECORDERS", {})
    # The compiled CPU loops cannot be recorded, and they round differently.
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)

    @contextmanager
    def enable():
        with monkeypatch.context() as patch:
            patch.setitem(capture.RECORDERS, device.type, recorder)
            yield

    with select_kernels(device, "cudnn", deterministic=True):
        yield enable


@pytest.fixture
def notices(monkeypatch):
    messages = []
    monkeypatch.setattr(capture, "_notify_once", messages.append)
    return messages


@pytest.fixture
def deploy(starter, device):
    def deploy_agent(name, **settings):
        model, source = starter.source_model("ten-digits"), starter.source_data("ten-digits")
        if name in ("eata", "kin"):
            source = source.select(np.arange(0, len(source), 50))
        return sb.make_agent(name, model, device=device, source=source, **settings)

    return deploy_agent


@pytest.fixture
def batches(digits, device):
    """Real images, with blank batches in which nothing is confident, and a short last batch."""
    images = torch.from_numpy(digits[:237].copy())
    images[:8], images[96:112] = images[:8] // 100, images[96:112] // 100
    return [{"images": part} for part in images.to(device).split(8)]


def run_agent(agent, batches):
    return torch.cat([agent.act(obs) for obs in batches])


def count_replays(*owners):
    return max((r.replay_count for o in owners for r in capture.get_recordings(o)), default=0)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", WHOLE_STEP_AGENTS)
def test_replayed_steps_equal_eager_steps(name, deploy, batches, enable_capture, notices):
    expected_agent, agent = deploy(name), deploy(name)
    expected = run_agent(expected_agent, batches)
    with enable_capture():
        assert_close(run_agent(agent, batches), expected)
    assert count_replays(agent) == len(batches) - 1 - capture.STEP_WARM_UP_CALLS
    assert agent.probes() == expected_agent.probes()
    assert not notices


@pytest.mark.parametrize("name", PARTLY_CAPTURED_AGENTS)
def test_replayed_passes_equal_eager_passes(name, deploy, batches, enable_capture, notices):
    expected, agent = run_agent(deploy(name), batches), deploy(name)
    with enable_capture():
        assert_close(run_agent(agent, batches), expected)
    owner = agent.model if name.startswith(("roid", "deyo")) else agent
    assert count_replays(owner) >= len(batches) - 1 - capture.PASS_WARM_UP_CALLS
    assert not notices


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [*((name, 0) for name in WHOLE_STEP_AGENTS), ("roid:consistency=false", 1)],
)
def test_host_reads_per_step(name, expected_count, deploy, batches, enable_capture, device):
    agent = deploy(name)
    with enable_capture():
        agent.act(batches[1])
        with OperationAudit(device) as audit:
            for obs in batches[2:10]:
                agent.act(obs)
                agent.probes()
    assert audit.host_read_count == 8 * expected_count


class Layer(nn.Module):
    def __init__(self, bn, transform):
        super().__init__()
        self.bn, self.transform = bn, transform
        self.mean, self.call_count = torch.zeros_like(bn.running_mean)[:, None, None], 0
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return self.bn(self.transform(self, x))


def make_norm_agent(transform):
    class Custom(sb.NormAgent):
        def make_layer(self, bn):
            return Layer(bn, transform)

    return Custom


def update_in_place(layer, x):
    return x - layer.mean.lerp_(x.mean((0, 2, 3))[:, None, None], 0.1)


def rebind_state(layer, x):
    layer.mean = layer.mean.lerp(x.mean((0, 2, 3))[:, None, None], 0.1)
    return x - layer.mean


def branch_on_tensor(layer, x):
    return x / 2 if x[0].mean() > x[1].mean() else x


def draw_on_host(layer, x):
    return x * torch.rand(len(x), 1, 1, 1, generator=layer.generator).to(x.device)


def count_in_attribute(layer, x):
    layer.call_count += 1
    return x / 2 if layer.call_count > 12 else x


COUNTS = {"calls": 0}


def count_in_global(layer, x):
    COUNTS["calls"] += 1
    return x / 2 if COUNTS["calls"] > 100 else x


def count_in_iterator(layer, x):
    return x / 2 if next(vars(layer).setdefault("counter", count())) > 12 else x


def draw_in_python(layer, x):
    return x / 2 if random.random() < 0.02 else x


def read_without_dispatch(layer, x):
    """Its host read bypasses PyTorch's dispatcher on a CPU, so only verification finds it."""
    return x / (1 + x[0].std().tolist())


@pytest.mark.parametrize(
    ("transform", "is_replayable"),
    [
        (update_in_place, True),
        (rebind_state, False),
        (branch_on_tensor, False),
        (draw_on_host, False),
    ],
)
def test_unchecked_replay_fails_for_negative_controls(transform, is_replayable, starter, digits):
    model, parts = starter.source_model("ten-digits"), torch.from_numpy(digits[:96]).split(8)
    eager, recorded = (sb.make_agent(make_norm_agent(transform), model) for _ in range(2))
    obs = {"images": parts[0].clone()}
    replay, output = CpuRecorder(CPU).record(lambda: recorded.act(obs))
    assert_close(output, eager.act(obs))
    errors = []
    for images in parts[1:]:
        obs["images"].copy_(images)
        replay()
        errors.append((output - eager.act(obs)).abs().max())
    assert max(errors) < 1e-4 if is_replayable else max(errors) > 1e-2


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (update_in_place, None),
        (rebind_state, "rebinds"),
        (branch_on_tensor, "on the host"),
        (draw_on_host, "random"),
        (count_in_attribute, "Python state"),
        (count_in_global, "Python state"),
        (count_in_iterator, "type count"),
        (draw_in_python, "random"),
        (read_without_dispatch, "differs|on the host"),
    ],
)
def test_users_layer_is_captured_only_if_safe(
    transform, reason, deploy, batches, enable_capture, notices
):
    def run_from_start(agent):
        COUNTS["calls"] = 0
        with sb.seeded(0):
            return run_agent(agent, batches)

    expected = run_from_start(deploy(make_norm_agent(transform)))
    with enable_capture():
        assert_close(run_from_start(agent := deploy(make_norm_agent(transform))), expected)
    assert bool(count_replays(agent, agent.model)) == (reason is None)
    assert bool(notices) == (reason is not None)
    assert all(re.search(reason, text) for text in notices), notices


def replace_weight(agent):
    agent.model.linear.weight.data = -agent.model.linear.weight.data


EDITS = {
    "rate": lambda agent: agent.optimizer.param_groups[0].update(lr=0.05),
    "hook": lambda agent: agent.model.layer1.register_forward_hook(lambda _, __, y: y / 2),
    "layer": lambda agent: setattr(agent.model.layer2[0], "bn1", nn.Identity()),
    "storage": replace_weight,
    "values": lambda agent: agent.model.conv1.weight.data.neg_(),
    "freeze": lambda agent: agent.affines[0].requires_grad_(False),
    "reset": lambda agent: agent.reset(),
    "forget": lambda agent: agent.forget(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edit_between_replays_takes_effect(edit, deploy, batches, enable_capture):
    def run_with_edit(agent):
        run_agent(agent, batches[:8])
        EDITS[edit](agent)
        return run_agent(agent, batches[8:20])

    expected = run_with_edit(deploy("tent"))
    with enable_capture():
        assert_close(run_with_edit(agent := deploy("tent")), expected)
    assert count_replays(agent)


@pytest.mark.parametrize("name", ["adabn", "eta", "lstm-affine"])
def test_predict_and_copy_between_replays(name, deploy, batches, enable_capture):
    def run_with_predictions(agent):
        outputs = [f(obs) for obs in batches[:16] for f in (agent.predict, agent.act)]
        return torch.cat([*outputs, run_agent(deepcopy(agent), batches[16:])])

    expected = run_with_predictions(deploy(name))
    with enable_capture():
        assert_close(run_with_predictions(agent := deploy(name)), expected)
    assert count_replays(agent) >= 8


@pytest.mark.parametrize("use", ["two passes", "second order", "retained", "unused"])
def test_gradients_through_replayed_passes(use, deploy, batches, enable_capture):
    def compute_gradients(agent):
        results = []
        for obs in batches[1:12]:
            loss = agent.logits(obs).logsumexp(1).mean()
            if use == "two passes":
                loss = loss * agent.model(agent.images(obs).flip(3)).square().mean()
            elif use == "unused":
                loss = agent.model(agent.images(obs).flip(3)).square().mean()
            elif use == "second order":
                (slope,) = torch.autograd.grad(loss, agent.affines[0], create_graph=True)
                loss = slope.square().sum()
            else:
                torch.autograd.grad(3 * loss, agent.affines, retain_graph=True)
            results += torch.autograd.grad(loss, agent.affines)
        return torch.cat(results)

    expected = compute_gradients(deploy("tent"))
    with enable_capture():
        assert_close(compute_gradients(agent := deploy("tent")), expected)
    assert count_replays(agent.model) > capture.VERIFIED_CALLS


@pytest.mark.cuda
def test_capture_error_leaves_the_device_usable(starter, digits, notices):
    def synchronize(layer, x):
        torch.cuda.current_stream().synchronize()
        return x

    model = starter.source_model("ten-digits")
    failing, source = (
        sb.make_agent(agent, model, device="cuda") for agent in (make_norm_agent(synchronize), "bn")
    )
    batches = [{"images": images} for images in np.split(digits[:64], 8)]
    torch.testing.assert_close(
        run_agent(failing, batches), run_agent(source, batches), atol=0.01, rtol=0
    )
    assert "recording failed" in notices[0]
    assert count_replays(source) == 6
    assert torch.rand(8, device="cuda").std() > 0
    torch.cuda.empty_cache()
