"""Source models as users write them."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from shiftbench.compute import seeded
from shiftbench.errors import InputError, NotApplicable
from shiftbench.models import anatomy
from shiftbench.models.anatomy import features_and_logits, model_fingerprint
from shiftbench.models.copying import copy_model
from shiftbench.models.standardize import standardize_model

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self, finish=None):
        super().__init__()
        with seeded(0):
            self.conv, self.fc = nn.Conv2d(3, 8, 3), nn.Linear(8, 3)
        self.finish = finish

    def forward(self, x):
        features = self.conv(x).mean((2, 3))
        logits = self.fc(features)
        return self.finish(self, features, logits) if self.finish else logits


class Squeezing(Network):
    def forward(self, x):
        return F.log_softmax(self.fc(self.conv(x).mean((2, 3), True).squeeze()), dim=1)


class HalfPrecision(Network):
    def forward(self, x):
        return super().forward(x.half())


class ReturningNone(Network):
    def train(self, mode=True):
        super().train(mode)


@pytest.mark.parametrize(
    "finish",
    [
        lambda _, features, logits: (logits, features),
        lambda _, features, logits: [features, logits],
        lambda _, features, logits: (logits, -logits, None),
        lambda _, features, logits: {"auxiliary": -logits, "logits": logits},
        lambda _, features, logits: {"embedding": features, "out": logits},
        lambda _, features, logits: SimpleNamespace(logits=logits),
        lambda model, features, logits: (logits, -logits) if model.training else logits,
        lambda _, features, logits: logits[:, :, None, None],
        lambda _, features, logits: logits.squeeze(),
        lambda _, features, logits: logits.double(),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_any_output_becomes_logits(finish, batch_size):
    model, images = copy_model(standardize_model(Network(finish))), IMAGES[:batch_size]
    assert model_fingerprint(model) == model_fingerprint(Network())
    for training in (False, True):
        actual = features_and_logits(model.train(training), images)
        torch.testing.assert_close(actual, features_and_logits(Network(), images))


def test_ambiguous_output_needs_the_class_count():
    def finish(_, features, logits):
        return features[:, :5], logits

    with pytest.raises(InputError, match=r"Cannot identify the logits.*\[4, 5\], \[4, 3\]"):
        standardize_model(Network(finish))(IMAGES)
    model = standardize_model(Network(finish), class_counts=[3])
    assert torch.equal(model(IMAGES), Network()(IMAGES))


def test_squeezed_features_keep_their_batch_dimension():
    features, logits = features_and_logits(standardize_model(Squeezing()), IMAGES[:1])
    assert features.shape == (1, 8)
    torch.testing.assert_close(logits, Squeezing()(IMAGES)[:1])


def test_float16_model_computes_in_float32():
    model = standardize_model(HalfPrecision().half())
    assert torch.equal(model(IMAGES), Network().half().float()(IMAGES.half().float()))


def test_train_and_eval_return_the_model():
    model = standardize_model(ReturningNone())
    for copied in (copy_model(model), pickle.loads(pickle.dumps(model))):
        assert copied.train() is copied
        assert (copied.conv.training, model.conv.training) == (True, False)
        assert copied.eval() is copied


def test_conforming_model_is_left_unchanged(net):
    model, random_state = standardize_model(net()), torch.get_rng_state()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert model_fingerprint(model) == model_fingerprint(net())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("table", [{}, {"head_classes": ["blue", "pink", "red", "green"]}])
def test_suite_loads_a_nonconforming_model(table, net, load, tmp_path):
    expected = net(classes=4 if table else 3).half()
    torch.save(expected.state_dict(), tmp_path / "w.pt")
    (tmp_path / "odd.py").write_text("""
from torch import nn
from net import make as make_layers

class Model(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.layers = make_layers(classes, 3).half()
    def train(self, mode=True):
        super().train(mode)
    def forward(self, x):
        features = self.layers[:-1](x.half()).squeeze()
        return features, self.layers.fc(features)
""")
    model = load(architecture="odd.py:Model", weights="w.pt", **table)
    logits = expected.float()(IMAGES[:1].half().float())
    torch.testing.assert_close(model.eval()(IMAGES[:1]), logits[:, [2, 3, 0]] if table else logits)


@pytest.mark.parametrize(
    "finish",
    [
        lambda _, features, logits: logits[:, [2, 0, 1]],
        lambda _, features, logits: logits + features[:, :3],
        lambda _, features, logits: logits.neg_(),
    ],
)
def test_features_are_refused_unless_the_classifier_produces_the_logits(finish):
    model = Network(finish)
    for _ in range(2):
        with pytest.raises(NotApplicable, match="does not produce its logits"):
            features_and_logits(model, IMAGES)


def test_classifier_output_is_compared_once(monkeypatch):
    model = Network()
    features_and_logits(model, IMAGES)
    monkeypatch.setattr(anatomy, "_have_equal_softmax", lambda *_: pytest.fail("compared again"))
    features_and_logits(model, IMAGES)
