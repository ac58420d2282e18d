import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import shiftbench as sb
from shiftbench.agents.prototypes import prototype_logits
from shiftbench.models.anatomy import model_fingerprint


class Counting(nn.Module):
    def __init__(self, bn):
        super().__init__()
        self.bn, self.calls, self.noise = bn, 0, torch.randn(())

    def forward(self, x):
        self.calls += 1
        return self.bn(x) + 0.1 * self.calls + 0.1 * self.noise


class CountingNorm(sb.NormAgent):
    def make_layer(self, bn):
        return Counting(bn)


def test_a_norm_agents_reset_restores_plain_attributes_and_random_initialisation(network, digits):
    agent, obs = sb.make_agent(CountingNorm, network), {"images": digits[:8]}
    first, second = agent.act(obs), agent.act(obs)
    agent.reset()
    assert not torch.equal(first, second)
    assert torch.equal(agent.act(obs), first)
    assert not torch.equal(sb.make_agent(CountingNorm, network, seed=1).act(obs), first)


def test_making_an_agent_leaves_the_model_and_the_global_random_state(network, digits):
    before, state = model_fingerprint(network.train()), torch.get_rng_state()
    for name in ("tent", CountingNorm):
        sb.make_agent(name, network).act({"images": digits[:8]})
    assert model_fingerprint(network) == before
    assert network.training
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_is_off(digits):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(3072, 4), nn.BatchNorm1d(4))
    agent, obs = sb.make_agent("tent", model, lr=0), {"images": digits[:8]}
    assert torch.equal(agent.act(obs), agent.act(obs))


class NormThenRelu(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class NormThenHiddenRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def test_replacement_keeps_a_subclasss_activation_or_refuses():
    model = nn.Sequential(NormThenRelu(3)).eval()
    sb.replace_batch_norms(model, lambda bn: nn.Identity())
    x = torch.randn(2, 3, 4, 4)
    assert torch.equal(model(x), x.relu())
    with pytest.raises(sb.NotApplicable, match="NormThenHiddenRelu does more"):
        sb.replace_batch_norms(nn.Sequential(NormThenHiddenRelu(3)), lambda bn: nn.Identity())


def test_a_shared_layer_stays_shared():
    bn = nn.BatchNorm2d(3)
    model = nn.Sequential(bn, bn)
    assert sb.replace_batch_norms(model, lambda bn: nn.Identity()) == [model[0]] == [model[1]]


@pytest.mark.parametrize(
    ("name", "message"),
    [("adabn", "the model has none"), ("tent", "needs BatchNorm, GroupNorm or LayerNorm")],
)
def test_an_agent_that_cannot_apply_says_so(name, message):
    with pytest.raises(sb.NotApplicable, match=message):
        sb.make_agent(name, nn.Sequential(nn.Flatten(), nn.Linear(3072, 4)))


class MeanPixel(sb.Frozen):
    def prepare(self, source):
        self.mean = source.images.mean()


def test_missing_needs_are_named(network):
    with pytest.raises(sb.InputError, match=r"needs the trained checkpoint .*lstm_affine.*source="):
        sb.make_agent("lstm-affine", network)
    with pytest.raises(sb.InputError, match="needs source images"):
        sb.make_agent(MeanPixel, network)


@pytest.mark.parametrize(
    "image",
    [torch.full((3, 4, 4), 0.2), np.full((3, 4, 4), 51, np.uint8), Image.new("L", (4, 4), 51)],
)
def test_what_prepare_learns_from_any_dataset_survives_reset(network, image):
    agent = sb.make_agent(MeanPixel, network, source=[(image, 0), (image, 1)])
    agent.reset()
    assert agent.mean == 51


def test_normalised_source_images_are_refused(network):
    with pytest.raises(sb.InputError, match="normalize inside the model"):
        sb.make_agent(MeanPixel, network, source=[(torch.full((3, 4, 4), -1.0), 0)])


def test_a_checkpoint_is_trained_once_for_a_users_model(network, starter, capsys, digits):
    source = starter.dataset.part("uci", "tuning")
    first = sb.make_agent("metaafn", network, source=source, chunks=3, hidden=4)
    assert "Training" in capsys.readouterr().err
    second = sb.make_agent("metaafn:chunks=3,hidden=4", network)
    assert "Training" not in capsys.readouterr().err
    obs = {"images": digits[:8]}
    assert torch.equal(first.act(obs), second.act(obs))
    assert not torch.allclose(first.act(obs), sb.make_agent("bn", network).act(obs), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tnet", "Did you mean 'tent'"),
        ("TENT", "Did you mean 'tent'"),
        ("esbn-frozn", "Did you mean 'esbn-frozen'"),
        ("tent:step=2", "Did you mean 'steps'"),
        ("tent:optimizer=adm", "Did you mean 'adam'"),
        ("tent:lr=fast", "lr: Input should be a valid number"),
        ("tent:lr=nan", "finite"),
        ("tent:lr", "as in tent:lr=1e-4"),
        ("esbn-frozen:lr=1", "no effect on a frozen checkpoint"),
        ("nowhere.py", "Unknown Python file"),
    ],
)
def test_mistyped_agents(network, name, message):
    with pytest.raises(sb.InputError, match=message):
        sb.make_agent(name, network)


def test_registration_refuses_what_would_go_wrong_later():
    class WithConstructor(sb.Frozen):
        def __init__(self, model, **options):
            super().__init__(model, **options)

    with pytest.raises(sb.InputError, match="Move the code to setup"):
        sb.register("mine")(WithConstructor)
    with pytest.raises(sb.InputError, match="must define make_layer"):
        sb.register("mine")(sb.NormAgent)
    with pytest.raises(sb.InputError, match="'tent' is taken"):
        sb.register("tent")(CountingNorm)


def test_prototype_logits_are_negative_squared_distances():
    support, query = torch.tensor([[0.0], [2.0], [4.0]]), torch.tensor([[2.0]])
    assert prototype_logits(support, torch.tensor([0, 0, 1]), query).tolist() == [[-1, -4]]


def test_permuting_support_labels_permutes_the_columns(network, digits):
    agent, labels, order = sb.make_agent("bn", network), np.arange(6) % 3, np.array([2, 0, 1])
    obs = {"images": digits[:5], "support_images": digits[5:11], "support_labels": labels}
    permuted = agent.act(obs | {"support_labels": order[labels]})
    assert torch.allclose(permuted[:, order], agent.act(obs))


def test_constant_embeddings_score_chance():
    logits = prototype_logits(torch.ones(6, 4), torch.arange(6) % 3, torch.ones(5, 4))
    assert torch.allclose(logits.softmax(1), torch.tensor(1 / 3))


def test_a_baseline_can_be_imported_before_the_registry_is_used():
    code = "from shiftbench.baselines.lead import Lead; print(Lead.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "Lead"


def test_guarantees_are_withdrawn_from_a_subclass_that_adds_code():
    class PerImage(sb.Frozen):
        adapts, predicts_per_image, uncaptured_state = False, True, ("log",)

    class Renamed(PerImage):
        """It adds no code."""

    class TrainMode:
        def setup(self):
            self.model.train()

    class Mixed(TrainMode, PerImage):
        pass

    class Restated(Mixed):
        adapts = False

    def get_guarantees(agent):
        return agent.adapts, agent.predicts_per_image, agent.uncaptured_state

    assert get_guarantees(Renamed) == (False, True, ("log",))
    assert get_guarantees(Mixed) == (True, False, ())
    assert get_guarantees(Restated) == (False, False, ())
