from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from shiftbench.errors import InputError, NotApplicable
from shiftbench.models import MODELS
from shiftbench.models.state_dicts import load_weights

X = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("prefix", ["", "module.", "module.model."])
@pytest.mark.parametrize("nested", [False, True])
def test_wrapped_state_dicts(prefix, nested, net, load, tmp_path):
    state = {prefix + k: t for k, t in net().state_dict().items() if "num_batches" not in k}
    torch.save({"state_dict": state, "epoch": 3} if nested else state, tmp_path / "w.pt")
    assert torch.equal(load(weights="w.pt")(X), net()(X))


def test_a_head_is_matched_by_name(net, load, tmp_path):
    save_file(net(classes=4).state_dict(), tmp_path / "w.safetensors")
    model = load(weights="w.safetensors", head_classes=["Blue", "pink", "red", "green"])
    torch.testing.assert_close(model(X), net(classes=4)(X)[:, [2, 3, 0]])


def test_normalisation_may_be_left_out_of_a_file():
    model = MODELS.get("resnext29")()
    state = {k: t + 1 for k, t in model.state_dict().items() if k not in ("mu", "sigma")}
    load_weights(model, state, "file")
    assert model.mu.flatten().tolist() == [0.5] * 3
    assert torch.equal(model.classifier.bias, state["classifier.bias"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("fc.bias"), "missing: fc.bias"),
        (lambda s: s.update(extra=torch.ones(1)), "unexpected: extra"),
        (lambda s: s.update({"fc.bias": torch.ones(5)}), r"fc.bias is \[5\], not \[3\]"),
        (lambda s: s["fc.bias"].fill_(torch.nan), "NaN: fc.bias"),
        (lambda s: s.clear(), "must hold named tensors"),
    ],
)
def test_weights_that_do_not_fit(change, message, net, load, tmp_path):
    state = net().state_dict()
    change(state)
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message) as caught:
        load(weights="w.pt")
    assert "\n" not in str(caught.value)


def test_pickled_code_is_not_run(load, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"fc.bias": Touch()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="holds pickled code"):
        load(weights="w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_damaged_files(name, net, load, tmp_path):
    file = tmp_path / name
    (torch.save if name == "w.pt" else save_file)(net().state_dict(), file)
    for content in (file.read_bytes()[:2000], b"<html>Quota exceeded</html>", b""):
        file.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            load(weights=name)


def test_fixed_weights_need_no_source_and_are_read_once(net, loader, tmp_path):
    torch.save(net().state_dict(), tmp_path / "w.pt")
    source = loader(weights="w.pt", split="scored")
    source.model(tmp_path, [], torch.device("cpu")).fc.bias.data.zero_()
    (tmp_path / "w.pt").unlink()
    assert torch.equal(source.model(tmp_path, [], torch.device("cpu"))(X), net()(X))
    with pytest.raises(NotApplicable, match="needs source images"):
        _ = source.images


def test_a_wrong_resnet20_file_is_fetched_again(load, tmp_path):
    (tmp_path / "models").mkdir()
    torch.save(MODELS.get("resnet20")().state_dict(), tmp_path / "models/resnet20-12fca82f.th")
    with pytest.raises(InputError, match=r"download of .*resnet20-12fca82f\.th failed"):
        load(names=["cat", "dog"], size=32, architecture="resnet20", weights="cifar10-resnet20")


def test_robustbench_files_are_asked_for(load):
    wanted = r"1ocnHbvDdOBLvgNr6K7vEYL08hUdkD1Rv.*cifar100.corruptions.Hendrycks2020AugMix_ResNeXt"
    with pytest.raises(InputError, match=wanted):
        load(size=32, architecture="resnext29", weights="cifar100-resnext29")


@pytest.mark.parametrize(
    ("images", "message"),
    [({"size": 28}, "32×32 pixels.* 28×28"), ({"size": 32, "channels": 1}, "3 channels.* 1")],
)
def test_images_that_the_weights_were_not_made_for(images, message, load):
    with pytest.raises(InputError, match=message):
        load(names=["cat", "dog"], architecture="resnet20", weights="cifar10-resnet20", **images)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"weights": "cifar10-resnet2"}, "Did you mean 'cifar10-resnet20'"),
        ({"weights": "cifar10-resnet20"}, 'needs architecture = "resnet20"'),
        ({"weights": "w.pt", "pretrained": True}, "not both"),
        ({"architecture": "resnet20", "pretrained": True}, "no weights of its own"),
        ({"fine_tune": "head"}, "needs weights to start from"),
        ({"head_classes": ["a", "b"]}, "trains its own"),
        ({"weights": "w.pt", "training": {"epochs": 1}}, "no effect"),
        ({"weights": "w.pt", "head_classes": ["red", "green"]}, "'blue'.*fine_tune"),
        ({"domain": "hom"}, "Did you mean 'home'"),
    ],
)
def test_conflicting_settings(table, message, loader):
    with pytest.raises(InputError, match=message):
        loader(**table)
