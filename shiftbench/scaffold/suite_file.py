"""From images and a model's name to a commented suite that is known to plan."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from shiftbench.corruptions import STANDARD
from shiftbench.data import Dataset, describe_path, open_dataset
from shiftbench.data.names import clean_name
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath, data_root, write_text
from shiftbench.models import SourceModel, describe_model
from shiftbench.models.architecture import Preprocessing
from shiftbench.models.catalogue import user_file
from shiftbench.models.standard import STANDARD_CHECKPOINTS
from shiftbench.scaffold.toml_text import toml_value
from shiftbench.suites import Suite
from shiftbench.suites.benchmark import open_benchmark

DEFAULT_MODEL = "timm:resnet18.tv_in1k"
SIDE_FROM_SCRATCH, SIDE_PRETRAINED = 64, 224
STEPS_FROM_SCRATCH, STEPS_PRETRAINED = 2000, 150
BATCH = 64
LONGEST_VISIT, SHORTEST_VISIT, EPISODE = 1000, 100, 200
FEWEST_PER_CLASS_TO_SKEW = 5


def init_suite(
    images: StrPath,
    out: StrPath = "suite.toml",
    *,
    source: str | None = None,
    model: str | None = None,
    weights: str | None = None,
    size: int | None = None,
    data: StrPath | None = None,
) -> Path:
    """Read every image, and write a suite for them to `out`, which must not exist.

    Args:
        images: A folder, a manifest, NumPy arrays or `file.py:factory`.
        source: The domain that the model is trained on. Needed if there are several.
        model: A built-in architecture, `timm:NAME`, `torchvision:NAME` or `file.py:factory`.
        weights: A file of weights for it, whose logits are in the order of the sorted classes.
            Integer class names sort by value.
        size: The side of the images. By default, the one that the model was trained on.
    """
    file, root = Path(out).expanduser().absolute(), data_root(data)
    if file.suffix.lower() != ".toml":
        raise InputError(f"The suite file's name must end in .toml, unlike {out}.")
    if file.exists():
        raise InputError(f"{out} exists already. Delete it, or choose another --out.")
    table = describe_path(images)
    dataset = open_dataset(table, root, file.parent)
    network, preprocessing = _model_table(model or DEFAULT_MODEL, weights, dataset)
    parsed = SourceModel.parse(network | {"domain": ""}, "The model")
    domain = network["domain"] = _source_domain(dataset, source, parsed.needs_training)
    table |= _framing(table["name"], preprocessing, size, parsed)
    table["tuning_share"] = 0
    if parsed.needs_training:
        table["source"] = domain
    dataset = open_dataset(table, root, file.parent)
    untrained: list[str] = []
    if parsed.needs_training:
        labels = dataset.part(domain, "source").labels
        steps = STEPS_FROM_SCRATCH if parsed.from_scratch else STEPS_PRETRAINED
        epochs = int(np.clip(round(steps / max(len(labels) // BATCH, 1)), 1, 50))
        network["training"] = {"epochs": epochs, "source_lr": 0.05 if parsed.from_scratch else 0.03}
        untrained = np.delete(dataset.classes, np.unique(labels)).tolist()
    text = _render(
        name=file.stem,
        dataset=table,
        model=network,
        classes=dataset.classes,
        untrained=untrained,
        trains=parsed.needs_training,
        streams=_streams(dataset, domain),
    )
    benchmark = open_benchmark(Suite.parse(tomllib.loads(text), str(out)), file, root)
    for stream in benchmark.suite.streams:
        benchmark.plan(stream, 0)
    if parsed.files:
        # The user's own code or weights: find out now whether they fit.
        if parsed.needs_training:
            benchmark.source_checkpoint("source").build()
        else:
            benchmark.source_model("source")
    write_text(file, text)
    return file


def _model_table(
    architecture: str, weights: str | None, dataset: Dataset
) -> tuple[dict[str, Any], Preprocessing | None]:
    """Paths become absolute, since a suite reads relative ones from its own folder."""
    if (code := user_file(architecture)) and ":" in architecture:
        architecture = f"{code.absolute()}:{architecture.rpartition(':')[2]}"
    found = describe_model(architecture, dataset.classes, Path())
    table: dict[str, Any] = {"architecture": architecture}
    if weights in STANDARD_CHECKPOINTS:
        return table | {"weights": weights}, STANDARD_CHECKPOINTS[weights].preprocessing
    if weights:
        if not Path(weights).expanduser().is_file():
            raise unknown_name("weights file or checkpoint", weights, STANDARD_CHECKPOINTS)
        table["weights"] = str(Path(weights).expanduser().absolute())
    elif found.pretrained and not found.covers_classes:
        table["fine_tune"] = "all"
    return table, found.preprocessing


def _source_domain(dataset: Dataset, source: str | None, needs_training: bool) -> str:
    if source is None:
        if needs_training and len(dataset.domains) > 1:
            raise InputError(
                "The model has to be trained on these classes. Name the domain to train on with "
                f"--source: {', '.join(dataset.domains[:30])}."
            )
        return dataset.domains[0]
    if clean_name(source) not in dataset.domains:
        raise unknown_name("domain", source, dataset.domains)
    return clean_name(source)


def _framing(
    kind: str, wanted: Preprocessing | None, size: int | None, model: SourceModel
) -> dict[str, Any]:
    if wanted is None:
        # Arrays have a size of their own; image files need one.
        if size is None and kind in ("folder", "manifest"):
            size = SIDE_FROM_SCRATCH if model.from_scratch else SIDE_PRETRAINED
        return {} if size is None else {"size": size}
    size = wanted.size if size is None else size
    if wanted.fixed_size and size != wanted.size:
        raise InputError(f"{model.architecture} takes only images of size {wanted.size}.")
    return {
        "size": size,
        "resize": max(size, round(size * wanted.resize / wanted.size)),
        "interpolation": wanted.interpolation,
        "channels": wanted.channels,
    }


def _streams(dataset: Dataset, source: str) -> dict[str, dict[str, Any]]:
    """The streams that these images can fill."""
    pools = {d: dataset.part(d, split).labels for d, split in dataset.loaders if split == "scored"}
    if not pools:
        raise InputError("Training takes every image, and leaves none to score. Add images.")
    targets = [domain for domain in pools if domain != source]
    streams: dict[str, dict[str, Any]] = {}
    if dataset.recording:
        description = "Your images in their recorded order"
        streams["recorded"] = {"description": description, "schedule": {"kind": "recorded"}}
    shifted = targets or list(STANDARD)
    labels = [pools[domain] for domain in targets or [source]]
    smallest = min(map(len, labels))
    visit = min(max(smallest, SHORTEST_VISIT), LONGEST_VISIT) if targets else BATCH
    streams["domains" if targets else "continual"] = {
        "description": "Each other domain in turn" if targets else "15 corruptions at severity 5",
        "samples": visit * len(shifted),
        "schedule": {"kind": "sequence", "domains": shifted},
        **_reuse(visit, smallest),
    }
    if source in pools:
        corruptions = ["gaussian_noise", "defocus_blur", "fog", "contrast"]
        streams["gradual"] = {
            "description": "Corruptions of the source domain, rising to severity 5 and falling",
            "samples": EPISODE * len(corruptions),
            "schedule": {"kind": "gradual", "domains": corruptions},
            **_reuse(EPISODE, len(pools[source])),
        }
    if sum(map(len, labels)) >= FEWEST_PER_CLASS_TO_SKEW * len(labels) * len(dataset.classes):
        streams["imbalanced"] = {
            "description": "Episodes with their own domain and class proportions, in bursts",
            "samples": 4 * EPISODE,
            "episode_length": EPISODE,
            "schedule": {"kind": "random", "domains": shifted, "seed": 0},
            "labels": {"mix": "dirichlet", "order": "bursts", "burst_length": 20},
            **_reuse(EPISODE, smallest),
        }
    return streams


def _reuse(visit: int, images: int) -> dict[str, bool]:
    return {"reuse_images": True} if visit > images else {}


def _render(**values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("shiftbench.scaffold", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["toml"] = toml_value
    return templates.get_template("suite.toml.jinja").render(**values)
