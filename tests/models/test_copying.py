import collections
import dataclasses
import functools
import types
import weakref

import pytest
import torch
from torch import nn

from shiftbench.agents.copying import independent_copy
from shiftbench.models.anatomy import classifier_of
from shiftbench.models.copying import copy_model

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Pair = collections.namedtuple("Pair", "function other")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    function: object


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reparametrize", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_model_with_non_leaf_weight_is_copied(reparametrize, net):
    model = net()
    reparametrize(model.fc)
    expected = model(IMAGES)
    copied = copy_model(model)
    assert torch.equal(copied(IMAGES), expected)
    copied(IMAGES).sum().backward()
    assert all(parameter.grad is not None for parameter in copied.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_classifier_weight_is_current_after_loading(net):
    model, saved = net(seed=1), net(seed=2)
    for network in (model, saved):
        nn.utils.weight_norm(network.fc)
    model.load_state_dict(saved.state_dict())
    torch.testing.assert_close(classifier_of(model).weight, saved.fc.weight)


def test_patched_method_refers_to_the_copy_and_shares_other_variables(net):
    model, calls = net(), []
    expected, original_forward = model(IMAGES), model.fc.forward
    model.fc.forward = lambda x: calls.append(1) or original_forward(x)
    copied = copy_model(model)
    model.fc.weight.data.zero_()
    assert torch.equal(copied(IMAGES), expected)
    assert calls == [1]


@pytest.mark.parametrize(
    ("store", "retrieve"),
    [
        (lambda f: f, lambda stored: stored),
        (lambda f: [f], lambda stored: stored[0]),
        (lambda f: ((f,),), lambda stored: stored[0][0]),
        (lambda f: {f}, lambda stored: next(iter(stored))),
        (lambda f: collections.deque([f]), lambda stored: stored[0]),
        (lambda f: Pair(f, 0), lambda stored: stored.function),
        (Slotted, lambda stored: stored.function),
        (functools.partial, lambda stored: stored),
        (lambda f: types.MethodType(lambda _, x: f(x), nn.Identity()), lambda stored: stored),
        (lambda f: lambda x, *, inner=f: inner(x), lambda stored: stored),
    ],
)
@pytest.mark.parametrize("is_builtin", [False, True])
def test_stored_callable_writes_to_the_copy(store, retrieve, is_builtin):
    owner = types.SimpleNamespace(values=[])
    owner.stored = store(owner.values.append if is_builtin else lambda x: owner.values.append(x))
    copied = independent_copy(owner)
    retrieve(copied.stored)(1)
    assert (owner.values, copied.values) == ([], [1])


def test_weak_reference_refers_to_the_copy(net):
    model = net()
    model.fc.parent = weakref.ref(model)
    copied = copy_model(model)
    assert copied.fc.parent() is copied


def test_functions_that_share_a_variable_share_its_copy():
    count = 0

    def increment():
        nonlocal count
        count += 1

    copied_increment, get_count = independent_copy([increment, lambda: count])
    copied_increment()
    assert (count, get_count()) == (0, 1)
