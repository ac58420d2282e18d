import tomllib

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

import shiftbench as sb
from shiftbench.cli.listing import list_names
from shiftbench.models.resnets import resnet10


def save_images(folder, classes, count=12):
    """Each class has its own colour, under noise."""
    rng = np.random.RandomState(len(str(folder)))
    for channel, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.randint(100, size=(20, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def run(suite, **options):
    return sb.run(suite, out=suite.parent / "out", workers=0, device="cpu", **options)


def test_a_folder_of_domains_is_trained_on_and_run(tmp_path):
    odd = 'fog "é" # [x]@2'
    save_images(tmp_path / "my images/studio", ["red", "green"], count=30)
    save_images(tmp_path / "my images" / odd, ["red", "green", "blue"])
    suite = sb.init_suite(
        tmp_path / "my images", tmp_path / "sub/my.toml", source="studio", model="resnet10", size=16
    )
    assert 'no training image of ["blue"]' in suite.read_text("utf-8")
    results = run(suite, agents="bn")
    assert results.streams == ["domains", "gradual", "imbalanced"]
    assert results.traces[0].record.stream.shifts == ((0, odd),)
    assert results.scores["accuracy"][0] == pytest.approx(2 / 3, abs=0.03)


def test_a_manifest_is_replayed_whole_in_order_of_time_with_the_users_weights(tmp_path, capsys):
    save_images(tmp_path, ["a", "b"], count=3)
    rows = ["b/0.png,b,night,5", "a/0.png,a,day,1", "a/1.png,a,night,4", "b/1.png,b,day,2"]
    (tmp_path / "log.csv").write_text(
        "\n".join(["path,label,domain,time", *rows, "a/2.png,a,day,9"])
    )
    save_file(resnet10(classes=2).state_dict(), tmp_path / "w.safetensors")
    options = {"model": "resnet10", "weights": str(tmp_path / "w.safetensors"), "size": 16}
    suite = sb.init_suite(tmp_path / "log.csv", tmp_path / "log.toml", **options)
    list_names("streams", str(suite))
    assert "(all scored samples)" in capsys.readouterr().out
    results = run(suite, agents=["tent", "metaafn"], streams="recorded")
    trace = next(trace for trace in results.traces if trace.label == "tent")
    assert trace.samples["label"].tolist() == [0, 1, 0, 1, 0]
    assert trace.record.stream.shifts == ((0, "day"), (2, "night"), (4, "day"))
    assert results.leaderboard.set_index("agent").loc["metaafn", "status"] == "not applicable"
    with pytest.raises(sb.InputError, match="asks for 6 samples, but 5 were recorded"):
        gym.make("shiftbench/DomainSequence-v0", suite=suite, stream="recorded", samples=6)


@pytest.mark.parametrize(
    ("classes", "fine_tune"), [(["goldfish", "n01440764"], None), (["good", "dented"], "all")]
)
def test_a_hub_model_brings_its_preprocessing_and_keeps_its_head_if_it_can(
    tmp_path, classes, fine_tune
):
    save_images(tmp_path / "photos", classes)
    suite = sb.init_suite(tmp_path / "photos", tmp_path / "s.toml", model="timm:resnet50.tv_in1k")
    values = tomllib.loads(suite.read_text())
    assert (values["dataset"]["size"], values["dataset"]["resize"]) == (224, 256)
    assert values["models"]["source"].get("fine_tune") == fine_tune
    assert ("source" in values["dataset"]) == bool(fine_tune)
    assert len(values["streams"]["continual"]["schedule"]["domains"]) == 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--source: day, night"),
        ({"source": "dya"}, "Did you mean 'day'"),
        ({"source": "day", "model": "resnet1O"}, "Did you mean 'resnet10'"),
        ({"source": "day", "weights": "none.pt"}, "Unknown weights file"),
        ({"source": "day", "size": 10**6}, "size"),
        ({"source": "day"}, r"broken\.png"),
    ],
)
def test_nothing_is_written_for_bad_input(tmp_path, options, message):
    for domain in ("day", "night"):
        save_images(tmp_path / "images" / domain, ["a", "b"])
    (tmp_path / "images/night/a/broken.png").write_text("<html>")
    with pytest.raises(sb.InputError, match=message):
        sb.init_suite(tmp_path / "images", tmp_path / "s.toml", **{"model": "resnet10"} | options)
    assert not (tmp_path / "s.toml").exists()


def test_an_existing_suite_is_never_overwritten(tmp_path, small_suite):
    with pytest.raises(sb.InputError, match="exists already"):
        sb.init_suite(tmp_path, small_suite)
