"""Agents, corruptions and the harness keep to their device, shown without a GPU.

Tensors on the pretend device call themselves `meta`, and hold real values, so that code which
branches on its data runs. Like CUDA, the device refuses to mix its tensors with the CPU's.
"""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import shiftbench as sb
from shiftbench.agents.factory import deploy, own_checkpoint
from shiftbench.agents.registry import AGENTS
from shiftbench.agents.spec import parse_agents
from shiftbench.corruptions import NAMES, corrupt
from shiftbench.envs import StreamEnv
from shiftbench.harness import loop
from shiftbench.harness.loop import play

aten = torch.ops.aten
AWAY, CPU = torch.device("meta"), torch.device("cpu")
COPIES = {aten._to_copy.default, aten.copy_.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
INDEXING |= {aten._index_put_impl_.default}


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=AWAY, **layout
        )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Operations().__torch_dispatch__(function, types, args, kwargs)

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            copy._is_param = True
        return copy

    def tolist(self):
        return self.cpu().tolist()


class Operations(TorchDispatchMode):
    reads = 0
    """How often the host has waited for values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        away, target = any(isinstance(t, Away) for t in tensors), kwargs.get("device")
        if not away and target != AWAY:
            return function(*args, **kwargs)
        if function in INDEXING and isinstance(args[0], Away):  # indices may be on the CPU
            tensors = [t for t in args[2:] if isinstance(t, torch.Tensor)]
        at_home = any(t.ndim and not isinstance(t, Away) for t in tensors)
        if (away and at_home and function not in COPIES) or kwargs.get("generator"):
            raise RuntimeError(f"{function} mixes two devices.")
        self.reads += target == CPU or function is aten._local_scalar_dense.default
        held_args, held = tree_map_only(Away, lambda t: t.held, (args, kwargs))
        result = function(*held_args, **(held | {"device": CPU} if target else held))
        if target == CPU or (function is aten.copy_.default and not isinstance(args[0], Away)):
            return result
        result = tree_map_only(torch.Tensor, Away, result)
        if function.__name__.startswith("_foreach") or not function._schema.is_mutable:
            return result
        return return_and_correct_aliasing(function, args, kwargs, result)


class Constructors(TorchFunctionMode):
    """These fill a tensor without passing through the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor and isinstance(args[0], Away):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(AWAY)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == AWAY:
            return function(*args, **kwargs | {"device": None}).to(AWAY)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            # Indexing makes tensors of its own, from lists and numbers.
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = [torch.tensor(i) if isinstance(i, list | np.ndarray) else i for i in index]
            values = [torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:]]
            args = (args[0], tuple(index), *values)
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def _as_capable_as_cuda(monkeypatch):
    """PyTorch asks by name whether a device has autocast and fused optimisers."""
    enabled = torch.is_autocast_enabled
    monkeypatch.setattr(
        torch, "is_autocast_enabled", lambda kind="cuda": kind != "meta" and enabled(kind)
    )
    for kind in (torch.optim.Adam, torch.optim.SGD):
        monkeypatch.setattr(kind, "__init__", unfused(kind.__init__))
        # Only a fused optimizer takes a mask, and this device skips unmasked steps on the host.
        monkeypatch.setattr(kind, "found_inf", property(lambda _: None), raising=False)


def unfused(construct):
    return lambda *args, fused=None, **options: construct(*args, **options)


@pytest.fixture
def away():
    with Constructors(), Operations() as operations:
        yield operations


@pytest.fixture(scope="module")
def benchmark(tiny_suite):
    benchmark = sb.load_benchmark(tiny_suite)
    benchmark.source_model("four-classes")
    return benchmark


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_the_pretend_device_refuses_what_cuda_does(away, mistake):
    x = torch.ones(3, device=AWAY)
    assert (x * torch.tensor(2.0)).sum().item() == 6
    with pytest.raises((RuntimeError, TypeError)):
        mistake(x)


@pytest.mark.parametrize("name", NAMES)
def test_a_corruption_keeps_to_its_device(away, name):
    images = torch.from_numpy(np.random.RandomState(0).randint(256, size=(3, 3, 32, 32))).byte()
    result = corrupt(images.to(AWAY), name, [0, 1.5, 5])
    assert result.device == AWAY
    assert (result.cpu().int() - corrupt(images, name, [0, 1.5, 5])).abs().float().mean() < 0.01


@pytest.mark.parametrize("name", AGENTS.names())
def test_an_agent_keeps_to_its_device(benchmark, brief, name):
    (spec,) = parse_agents(brief(name))
    model, source = benchmark.source_model("four-classes"), benchmark.source_data("four-classes")
    weights = spec.recipe and own_checkpoint(spec.recipe, model, source).find_or_train(
        benchmark.checkpoint_cache, CPU
    )
    with Constructors(), Operations():
        agent = deploy(spec, model, AWAY, 0, source, weights)
        env = StreamEnv("continual", benchmark, device=AWAY, samples=16, clean_probe=None)
        answers = play(env, agent, 0)
    assert np.count_nonzero(answers.confidence > 0) == 16


def test_the_harness_does_not_wait_for_the_device_at_each_step(benchmark, away, monkeypatch):
    class Probing(sb.Agent):
        def act(self, obs):
            self.brightness = self.images(obs).mean()
            return self.images(obs).flatten(1)[:, :4] + 1

        def probes(self):
            return {"brightness": self.brightness}

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_READS", np.inf)
    env = StreamEnv("single-sample", benchmark, device=AWAY, samples=60)
    agent, before = sb.make_agent(Probing, env.source_model()), away.reads
    answers = play(env, agent, 0)
    assert away.reads - before == 4  # answers and probes, after the first step and the last
    expected = env.frames.take(0, 60).cpu().float().mean((1, 2, 3)) / 255
    assert np.allclose(answers.probes["brightness"][:, 1], expected)
