from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shiftbench as sb
from shiftbench.errors import InputError
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.models.checkpoints import FORMAT, Checkpoint, read_header
from shiftbench.models.training import Training

CPU = torch.device("cpu")
SUITE = """
dataset = "starter-digits"
[models.tiny]
architecture = "{architecture}"
domain = "mnist"
classes = ["0", "1"]
{table}
[streams.clean]
samples = 20
schedule = {{ kind = "sequence", domains = ["mnist"] }}
"""


@pytest.fixture
def checkpoint(colours):
    return Checkpoint(
        name="toy",
        settings=Training(),
        seed=0,
        build=lambda: nn.Linear(2, 2),
        train=lambda model, _: model.weight.data.fill_(0.1),
        source=colours(),
        code="one",
    )


def test_only_trained_tensors_are_stored_in_half_precision(checkpoint, tmp_path):
    path = checkpoint.train_into(tmp_path, CPU)
    model = checkpoint.load(path)
    assert list(load_file(path)) == ["weight"]
    assert model.weight.flatten().tolist() == [1638 / 2**14] * 4
    assert torch.equal(model.bias, checkpoint.load(path).bias)


def test_what_identifies_a_checkpoint(checkpoint, colours, tmp_path):
    path = checkpoint.train_into(tmp_path, CPU)
    assert checkpoint.find(tmp_path) == path
    for change in ({"settings": Training(epochs=1)}, {"source": colours(6)}, {"parent": "other"}):
        assert replace(checkpoint, **change).find(tmp_path) is None
    edited = replace(checkpoint, code="two")
    assert edited.find(tmp_path) is None
    assert edited.find(tmp_path / "cache", [tmp_path]) == path


def test_damage_is_repaired_in_the_cache_and_reported_elsewhere(checkpoint, tmp_path):
    path = checkpoint.train_into(tmp_path, CPU)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="is damaged"):
        checkpoint.find(tmp_path / "cache", [tmp_path])
    assert checkpoint.find_or_train(tmp_path, CPU).read_bytes() == whole


def test_retraining_replaces_a_file_with_another_name(checkpoint, tmp_path):
    old = checkpoint.train_into(tmp_path, CPU).rename(tmp_path / "toy-0.safetensors")
    replace(checkpoint, train=lambda m, _: m.weight.data.fill_(2)).train_into(tmp_path, CPU)
    assert list(tmp_path.glob("*.safetensors")) == [old]
    assert checkpoint.load(old).weight[0, 0] == 2


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e25])
def test_divergence_stores_nothing(checkpoint, tmp_path, value):
    with pytest.raises(InputError, match="diverged"):
        replace(checkpoint, train=lambda m, _: m.weight.data.fill_(value)).train_into(tmp_path, CPU)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("value", [1e-8, 3e-6, 1e5, -1e9])
def test_values_outside_half_precision_are_stored_exactly(checkpoint, tmp_path, value):
    filled = replace(checkpoint, train=lambda model, _: model.weight.data.fill_(value))
    weight = filled.load(filled.train_into(tmp_path, CPU)).weight
    assert torch.equal(weight, torch.full((2, 2), value))


def test_a_newer_format_is_refused(checkpoint, tmp_path):
    path = checkpoint.train_into(tmp_path, CPU)
    header = read_header(path).model_copy(update={"format": FORMAT + 1})
    save_file({}, path, metadata={"shiftbench": header.model_dump_json()})
    with pytest.raises(InputError, match="newer shiftbench"):
        read_header(path)


def test_shipped_checkpoints_stay_readable(starter, tmp_path):
    """These fingerprints are in stored traces."""
    found = {}
    for name in starter.suite.models:
        checkpoint = starter.source_checkpoint(name)
        found[name] = model_fingerprint(checkpoint.load(checkpoint.find(tmp_path)))
    assert found == {"ten-digits": "676b58a59f554dbd", "six-digits": "2c0d7ceff7283216"}


@pytest.fixture
def suite(tmp_path, net):
    def write(architecture="net.py:make", table="training = { epochs = 1 }"):
        file = tmp_path / "tiny.toml"
        file.write_text(SUITE.format(architecture=architecture, table=table))
        return file

    return write


def test_train_stores_beside_the_suite(suite, tmp_path):
    assert sb.train(suite(), device="cpu") == tmp_path / "tiny.toml"
    (stored,) = (tmp_path / "checkpoints").iterdir()
    bias = sb.load_benchmark(suite()).source_model("tiny").fc.bias
    assert torch.equal(bias, load_file(stored)["fc.bias"])


def test_train_copies_a_suite_only_if_it_can_move(suite, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(InputError, match=r"would not find net\.py"):
        sb.train(suite(), out=out)
    assert not out.exists()
    copy = sb.train(suite(f"{tmp_path.as_posix()}/net.py:make"), out=out, device="cpu")
    checkpoint = sb.load_benchmark(copy).source_checkpoint("tiny")
    assert checkpoint.find(tmp_path / "cache", [out / "checkpoints"])


def test_train_skips_fixed_weights(suite, net, starter, tmp_path):
    channels = starter.source_data("ten-digits").images.shape[1]
    torch.save(net(classes=2, channels=channels).state_dict(), tmp_path / "w.pt")
    sb.train(suite(table='weights = "w.pt"'), device="cpu")
    assert not (tmp_path / "checkpoints").exists()


def test_train_does_not_copy_a_suite_away_from_its_data(suite, colours, tmp_path):
    np.savez(tmp_path / "mnist.npz", images=colours().images, labels=colours().labels)
    file = suite("resnet10")
    dataset = '{ name = "arrays", path = "mnist.npz" }'
    file.write_text(file.read_text().replace('"starter-digits"', dataset))
    with pytest.raises(InputError, match=r"would not find mnist\.npz"):
        sb.train(file, out=tmp_path / "out")
