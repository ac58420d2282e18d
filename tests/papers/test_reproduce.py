import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shiftbench as sb
from shiftbench.papers import esbn, lstm_affine
from shiftbench.papers.drifting import Drifting
from shiftbench.papers.experiment import Lab
from shiftbench.papers.grounds import Photos, capped
from shiftbench.papers.items import Cell, with_mean
from shiftbench.papers.label_splits import OFFICE31_ORDER, published_order
from shiftbench.papers.photo_network import Backbone, RandomCrop
from shiftbench.papers.runs import Run, read_runs
from shiftbench.papers.tiers import read_tier

TINY = Backbone(architecture="timm:test_resnet", pretrained=False, size=40, crop=36)
CPU = torch.device("cpu")


@pytest.fixture
def reproduce(tiny_data, tiny_tier, tmp_path):
    def run(paper, tables=None, **options):
        options = {"data": tiny_data, "out": tmp_path / "out", "workers": 0} | options
        return sb.reproduce(paper, tables, device="cpu", **options)

    return run


@pytest.mark.parametrize(
    ("paper", "figures", "datasets"),
    [
        ("lstm-affine", ["affines"], ["omniglot", "mini-imagenet", "tiered-imagenet", "S→M"]),
        (
            "esbn",
            ["confusion", "groups", "shift", "unknowns"],
            ["office-home", "office31", "visda"],
        ),
    ],
)
def test_the_paper_tier_runs_end_to_end(reproduce, paper, figures, datasets):
    result = reproduce(paper)
    assert not result.failures
    assert sorted(path.stem for path in result.folder.glob("*.png")) == figures
    assert "not run" not in result.markdown.lower()
    measured = result.tables.dropna(subset="mean")
    assert set(datasets) <= set(measured["column"])
    assert measured[measured["item"] != "cost"]["mean"].between(0, 100).all()


def test_a_second_call_runs_only_what_is_missing_or_from_other_data(
    reproduce, tiny_data, tiny_tier, tmp_path, monkeypatch
):
    data = Path(shutil.copytree(tiny_data / "visda", tmp_path / "data/visda")).parent
    runs, run = [], esbn.Transfer.run
    monkeypatch.setattr(esbn.Transfer, "run", lambda *a: runs.append(a[2]) or run(*a))
    first = reproduce("esbn", "2-visda", data=data)
    assert reproduce("esbn", "2-visda", data=data).markdown == first.markdown
    assert runs == [0, 0]
    assert set(reproduce("esbn", "2-visda", data=data, seeds=2).tables["seeds"]) == {2}
    assert runs == [0, 0, 1, 1]
    Image.new("RGB", (8, 8)).save(data / "visda/validation/a/0.png")
    reproduce("esbn", "2-visda", data=data)
    assert runs == [0, 0, 1, 1, 0, 0]


def test_a_failed_run_is_reported_and_the_rest_are_kept(reproduce, tiny_tier):
    tiny_tier["lead"]["visda"]["tuning"]["chosen"] = {
        "esbn-offline/open-partial": {"source_lr": 1e30}
    }
    result = reproduce("esbn", "2-visda", workers=1)
    assert len(result.failures) == 1
    assert "diverged" in result.failures[0]
    assert [run.experiment["agent"] for run in read_runs(result.folder).values()] == [
        "lead-offline"
    ]
    assert "not run" in result.markdown


def test_bad_input_is_named_and_nothing_is_overwritten(reproduce, tmp_path):
    with pytest.raises(sb.InputError, match="Did you mean 'esbn'"):
        reproduce("ebsn")
    with pytest.raises(sb.InputError, match="Unknown table '9'"):
        reproduce("esbn", 9)
    with pytest.raises(sb.InputError, match=r"holds no runs\.jsonl"):
        reproduce("esbn", stored=True)
    with pytest.raises(sb.InputError, match="Fetch domain_adaptation_images"):
        reproduce("esbn", "2-office31", data=tmp_path / "empty")
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(sb.InputError, match="would overwrite"):
        reproduce("esbn", 6, out=tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    (tmp_path / "out/runs.jsonl").write_text("{")
    with pytest.raises(sb.InputError, match="damaged"):
        reproduce("esbn", 6)


def test_a_tier_is_a_name_or_a_file(tmp_path):
    shipped = Path(esbn.__file__).with_name("cpu.toml").read_text(encoding="utf-8")
    (tmp_path / "mine.toml").write_text(shipped.replace("seeds = 3", "seeds = 4"), encoding="utf-8")
    tier = read_tier(tmp_path / "mine.toml", "bfloat16")
    assert (tier.seeds, tier.lead["office31"].backbone.precision) == (4, "bfloat16")
    for name, precision, message in (("gpu", "float32", "tier"), ("cpu", "half", "'half'")):
        with pytest.raises(sb.InputError, match=message):
            read_tier(name, precision)


def test_a_mean_is_taken_within_each_seed_and_only_over_complete_ones():
    a, b = (Drifting(agent="bn", stream=name) for name in "ab")
    scores = [(a, 0, 0.1), (b, 0, 0.3), (a, 1, 0.5), (b, 1, 0.9), (a, 2, 1.0)]
    runs = {(e.key, seed): Run.model_construct(measures={"score": s}) for e, seed, s in scores}
    cells = with_mean({"a": Cell([a], 3), "b": Cell([b], 3)})
    assert cells["a"].values(runs).tolist() == pytest.approx([10, 50, 100])
    assert cells["mean"].values(runs).tolist() == pytest.approx([20, 70])
    assert not len(with_mean({"a": Cell([a], 3), "absent": Cell()})["mean"].values(runs))


def test_the_published_rows_average_to_their_published_means():
    for table in ("TABLE_1", "TABLE_2", "TABLE_3", "TABLE_4"):
        for *values, mean in getattr(lstm_affine, table).values():
            assert np.mean(values) == pytest.approx(mean, abs=0.051)


def test_office31_open_set_has_pen_but_no_bottle(tiny_data):
    ground = Photos(dataset="office31", source="amazon", target="dslr", backbone=TINY, split="open")
    lab = Lab(tiny_data, CPU)
    images, dataset = ground.images(lab), ground._dataset(lab)
    whole = dataset.part("dslr", "scored")
    label_of = {image.tobytes(): int(label) for image, label in images.scored}
    found = {dataset.classes[label]: label_of.get(image.tobytes()) for image, label in whole}
    assert [found[n] for n in ("bike", "calculator", "pen", "bottle")] == [1, 2, 10, None]
    assert (images.classes, len(images.source), len(images.scored)) == (10, 20, 42)
    assert len(ground.model_copy(update={"unknown_classes": 3}).images(lab).scored) == 26
    assert len(set(OFFICE31_ORDER)) == 31
    assert published_order("visda", ["Table", "TV", *"abcdefghij"])[:2] == ("TV", "Table")


def test_a_held_out_target_shares_no_image_with_its_source(tiny_data):
    ground = Photos(
        dataset="office31", source="amazon", target="held-out", backbone=TINY, split="closed"
    )
    source, _, target, _ = ground.images(Lab(tiny_data, CPU))
    assert len({image.tobytes() for part in (source, target) for image in part.images}) == 62
    assert len(target) == 13


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.01), ("bfloat16", 0.03)])
def test_cached_frozen_blocks_give_the_whole_networks_answers(digits, precision, tolerance):
    photos = sb.ImageSet(np.tile(digits[:8], (1, 1, 2, 2))[..., :40, :40], np.zeros(8))
    split = TINY.model_copy(update={"frozen_blocks": 2, "precision": precision})
    with torch.no_grad():
        whole, _ = sb.features_and_logits(TINY.model(3), sb.as_input(photos.images, CPU))
        cached = sb.as_input(split.inputs(photos, CPU).images, CPU)
        parts, _ = sb.features_and_logits(split.model(3), cached)
    assert 0 < (parts - whole).norm() / whole.norm() < tolerance


def test_photographs_are_cropped_at_random_only_in_training():
    images, crop = torch.arange(4.0).expand(100, 1, 4, 4), RandomCrop(2)
    with sb.seeded(0):
        rows = {tuple(row) for row in crop(images)[:, 0, 0].tolist()}
    assert rows == {(0, 1), (1, 2), (2, 3), (1, 0), (2, 1), (3, 2)}
    assert crop.eval()(images)[:, 0, 0].unique(dim=0).tolist() == [[1, 2]]


def test_a_cap_on_images_only_ever_shortens_training():
    assert [capped(30, 60_000, cap) for cap in (None, 240_000, 10**9, 1)] == [30, 4, 30, 1]
