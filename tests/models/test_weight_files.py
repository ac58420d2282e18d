"""Checkpoints as training scripts save them."""

import argparse
import collections
import datetime
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from shiftbench.errors import InputError
from shiftbench.models.state_dicts import load_weights
from shiftbench.models.weights import read_weights

both_formats = pytest.mark.parametrize("use_zip", [True, False])


@pytest.fixture
def load_content(net, tmp_path):
    """Save `content`, load it into a differently seeded network, and return that state dict."""

    def load(content, use_zip=True, model=None, **options):
        path, model = tmp_path / "weights.pt", model or net(seed=1)
        torch.save(content, path, _use_new_zipfile_serialization=use_zip, **options)
        load_weights(model, read_weights(path), path.name)
        return model.state_dict()

    return load


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_objects_beside_the_weights_are_ignored(use_zip, protocol, net, load_content):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(torch.rand(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    cycle = []
    cycle.append(cycle)
    extras = {
        "args": argparse.Namespace(lr=0.1, output_directory=Path("runs")),
        "numpy": [np.float64(0.9), np.arange(4), np.random.default_rng(0)],
        "containers": [collections.defaultdict(list, a=[1]), collections.deque([1]), {1}, cycle],
        "values": [datetime.datetime.now(datetime.UTC), enum.FlagBoundary.KEEP, b"\xff", len],
        "torch": [torch.device("cpu"), torch.float16, torch.get_rng_state(), nn.Linear(1, 1)],
        "optimizer": optimizer.state_dict(),
        "best_acc1": torch.tensor(0.9),
    }
    state = model.state_dict()
    for content in ({"net": state} | extras, state | extras):
        assert_equal(load_content(content, use_zip, pickle_protocol=protocol), state)


@both_formats
def test_code_beside_the_weights_is_not_run(use_zip, net, load_content, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    state = net().state_dict()
    assert_equal(load_content({"weights": state, "callback": Touch()}, use_zip), state)
    assert not (tmp_path / "marker").exists()


@both_formats
def test_pickled_model_is_refused(use_zip, net, load_content):
    with pytest.raises(InputError, match=r"pickled code \(torch.*Sequential.*state_dict\(\)"):
        load_content(net(), use_zip)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"run": {"best": {"network": state}}},
        lambda state: (3, state),
        lambda state: argparse.Namespace(weights=state),
        lambda state: {"a": state, "b": {key: tensor.clone() for key, tensor in state.items()}},
        lambda state: add_prefix("learner.backbone.", state),
        lambda state: add_prefix("_orig_mod.module.", state),
        lambda state: {key.replace(".", ".module.", 1): tensor for key, tensor in state.items()},
        lambda state: {"state_dict": add_prefix("net.", state) | {"loss_fn.weight": torch.ones(3)}},
        lambda state: {
            key: nn.Parameter(tensor, requires_grad=False) for key, tensor in state.items()
        },
    ],
)
def test_any_wrapper_key_or_prefix_loads(wrap, net, load_content):
    state = net().state_dict()
    assert_equal(load_content(wrap(state)), state)


def test_state_dicts_saved_per_child_module_load(net, load_content):
    content = {name: child.state_dict() for name, child in net().named_children()}
    assert_equal(load_content(content), net().state_dict())


def test_model_may_wrap_the_saved_network(net, load_content):
    wrapper = nn.ModuleDict({"network": net(seed=1)})
    state = net().state_dict()
    assert_equal(load_content(state, model=wrapper), add_prefix("network.", state))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_both_forms_of_weight_norm_share_files(load_content):
    saved = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)))
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))
    load_content(saved.state_dict(), model=model)
    torch.testing.assert_close(model[0].weight, saved[0].weight)


def test_two_fitting_state_dicts_are_ambiguous(net, load_content):
    student, teacher = net(seed=2).state_dict(), net(seed=3).state_dict()
    for content in (
        {"student": student, "teacher": teacher},
        add_prefix("student.", student) | add_prefix("teacher.", teacher),
    ):
        with pytest.raises(InputError, match=r"ambiguous: both student\.\* and teacher\.\*"):
            load_content(content)


def test_conventional_key_takes_precedence(net, load_content):
    state = net().state_dict()
    assert_equal(load_content({"ema": net(seed=2).state_dict(), "state_dict": state}), state)


def test_layers_outside_the_prefix_are_not_dropped(net, load_content):
    content = add_prefix("backbone.", net().state_dict()) | {"projection.weight": torch.ones(3, 3)}
    with pytest.raises(InputError, match=r"unexpected: projection\.weight"):
        load_content(content)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_are_cast_to_the_model_dtype(dtype, net, load_content):
    assert_equal(load_content(net().to(dtype).state_dict()), net().to(dtype).float().state_dict())


def test_format_is_detected_from_content(net, tmp_path):
    save_file(net().state_dict(), tmp_path / "weights.bin")
    assert_equal(read_weights(tmp_path / "weights.bin"), net().state_dict())


def test_truncated_legacy_file_is_refused(net, tmp_path):
    path = tmp_path / "weights.pt"
    torch.save(net().state_dict(), path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match=r"is damaged.*truncated"):
        read_weights(path)


@given(
    shape=st.lists(st.integers(0, 4), min_size=2, max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint8]),
    use_zip=st.booleans(),
)
def test_tensors_and_views_round_trip(shape, dtype, use_zip, tmp_path_factory):
    base = torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)
    expected = {"base": base, "view": base.transpose(0, 1)[1:, ::2], "scalar": base.sum()}
    path = tmp_path_factory.mktemp("round_trip") / "weights.pt"
    torch.save(expected, path, _use_new_zipfile_serialization=use_zip)
    assert_equal(read_weights(path), expected)
