"""What `Recipe.train` stores on its model is loaded exactly, or refused by name."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shiftbench as sb
from shiftbench.models.assignments import Assignment, ModelOutline, apply_assignment

SOURCE = sb.ImageSet(np.zeros((4, 3, 2, 2), np.uint8), np.arange(4) % 2)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner),
)


def train_with(store):
    class Stored(sb.Frozen):
        class Recipe(sb.Recipe):
            def build(self, model):
                model.register_buffer("unset", None)
                model.register_buffer("resized", torch.zeros(1))
                model.register_buffer("temporary", torch.zeros(2), persistent=False)
                model.removed = 1
                return model

            def train(self, model, source):
                store(model)

    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    return sb.make_agent(Stored, model, source=SOURCE).model


@given(VALUES)
def test_plain_attributes_round_trip(value):
    trained, loaded = nn.Identity(), nn.Identity()
    outline, trained.value = ModelOutline(trained), value
    (assignment,), tensors = outline.collect_assignments(trained)
    apply_assignment(loaded, Assignment.model_validate_json(assignment.model_dump_json()), tensors)
    assert repr(loaded.value) == repr(value)


def test_tensors_are_loaded_exactly():
    matrix = torch.tensor([[1e-8, 1e5], [0.1, -torch.inf]], dtype=torch.float64)

    def store(model):
        model[1].weight.data.fill_(0.1)
        model.unset, model.resized, model.temporary = matrix, matrix, matrix
        model[1].statistics = {3: matrix, "array": np.arange(3), "scalar": np.float32(0.5)}
        model.added = nn.Parameter(matrix.float())  # agents run float32 parameters
        del model.removed

    model = train_with(store)
    statistics = model[1].statistics
    for tensor in (model.unset, model.resized, model.temporary, statistics[3]):
        assert torch.equal(tensor, matrix)
    assert torch.equal(model.added, matrix.float())
    assert torch.equal(model[1].weight, torch.full((2, 12), 0.1))
    assert (statistics["array"].tolist(), repr(statistics["scalar"])) == (
        [0, 1, 2],
        "np.float32(0.5)",
    )
    assert "temporary" not in model.state_dict()
    assert not hasattr(model, "removed")


@pytest.mark.parametrize(
    ("store", "message"),
    [
        (lambda model: setattr(model[1], "scale", lambda x: x), "attribute '1.scale'"),
        (lambda model: model.append(nn.Tanh()), "replaced or hooked '2'"),
        (lambda model: model[1].register_forward_hook(print), "replaced or hooked '1'"),
    ],
)
def test_code_is_refused_by_name(store, message):
    with pytest.raises(sb.InputError, match=message):
        train_with(store)


def test_a_value_stored_outside_the_model_is_refused():
    class Calibrated(sb.Frozen):
        temperature = 1.0

        class Recipe(sb.Recipe):
            def train(self, model, source):
                Calibrated.temperature = 2.0

    with pytest.raises(sb.InputError, match="store the value on `model`"):
        sb.make_agent(Calibrated, nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), source=SOURCE)
