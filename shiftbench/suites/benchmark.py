"""A suite joined to its data and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from os.path import lexists
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import nn

from shiftbench.data import Dataset, ImageSet, open_dataset
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath, data_root
from shiftbench.fingerprint import fingerprint
from shiftbench.models.catalogue import user_file
from shiftbench.models.checkpoints import Checkpoint
from shiftbench.models.source import SourceLoader
from shiftbench.streams import Plan, make_plan, stream_domains
from shiftbench.streams.domains import Domain
from shiftbench.streams.draws import draws_for
from shiftbench.streams.schedules import Drift
from shiftbench.suites.difficulty import accuracy_table
from shiftbench.suites.suite import Suite, find_suite, read_suite

CPU = torch.device("cpu")


class Benchmark:
    """Plans, source images and source models for one suite. Each is loaded on first use."""

    def __init__(self, suite: Suite, file: Path, root: Path) -> None:
        self.suite, self.file, self.root = suite, file, root
        self.checkpoint_cache = root / "checkpoints"
        self.checkpoint_folders = [file.parent / "checkpoints"]
        self._loaders: dict[str, SourceLoader] = {}
        self._plans: WeakValueDictionary[tuple[str, int], Plan] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Benchmark, (self.suite, self.file, self.root)

    @cached_property
    def dataset(self) -> Dataset:
        return open_dataset(self.suite.dataset, self.root, self.file.parent)

    def plan(self, stream: str, seed: int, device: torch.device = CPU) -> Plan:
        """A drift schedule measures the source model on `device`, unless that is cached."""
        if plan := self._plans.get((stream, seed)):
            return plan
        model = self.suite.models[self.suite.model_of(stream)]
        with _naming("Stream", stream):
            plan = self._plans[stream, seed] = make_plan(
                self.suite.stream(stream),
                self.dataset,
                seed,
                split=self.suite.split_of(stream),
                model_classes=model.classes,
                default_base=model.domain,
                difficulty=partial(self._difficulty, stream, device),
            )
        return plan

    def probe_images(self, stream: str) -> ImageSet:
        """The images of a stream's `clean_probe`, the same for every seed."""
        probe, model = self.suite.stream(stream).clean_probe, self.suite.model_of(stream)
        assert probe is not None
        with _naming("The clean_probe of stream", stream):
            domain = probe.domain or self.suite.models[model].domain
            return self.sample_images(stream, domain, probe.samples)

    def data_fingerprint(self, plan: Plan) -> str:
        return fingerprint([self.dataset.part(base, plan.split).fingerprint for base in plan.bases])

    def source_data(self, model: str) -> ImageSet:
        """The model's training images, labelled by the index of their logit."""
        return self._loader(model).images

    def source_checkpoint(self, model: str) -> Checkpoint:
        loader = self._loader(model)
        with _naming("Model", model):
            return loader.checkpoint

    def source_model(self, model: str, train_on: torch.device = CPU) -> nn.Module:
        """A fresh copy on the CPU, in eval mode. If nobody has trained it, it is trained now."""
        loader = self._loader(model)
        with _naming("Model", model):
            return loader.model(self.checkpoint_cache, self.checkpoint_folders, train_on)

    def relative_paths(self) -> list[Path]:
        """The files and folders that the suite finds from its own folder."""
        paths = [path for model in self.suite.models.values() for path in model.files]
        # A dataset's options are its own business, so take any that names something there.
        options = self.suite.dataset
        for text in _texts(options):
            path = user_file(text) or Path(text).expanduser()
            is_name = text == (options if isinstance(options, str) else options.get("name"))
            if user_file(text) or (text and not is_name and lexists(self.file.parent / path)):
                paths.append(path)
        return [path for path in paths if not path.is_absolute()]

    def check_names(self) -> None:
        """Refuse unknown names, and corruptions that tuning shares with scoring."""
        for model in self.suite.models:
            self._loader(model)
        shared = self._corruptions(list(self.suite.streams))
        shared &= self._corruptions(list(self.suite.tuning))
        if shared:
            raise InputError(f"Tuning streams may not use scored corruptions: {sorted(shared)}.")

    def sample_images(self, stream: str, domain: str, max_count: int) -> ImageSet:
        """A fixed draw of images whose classes the stream's model knows, labelled by logit."""
        part = self.dataset.part(domain, self.suite.split_of(stream))
        known = self.dataset.class_indices(self.suite.models[self.suite.model_of(stream)].classes)
        logit_of_label = np.full(len(self.dataset.classes), -1)
        logit_of_label[known] = np.arange(len(known))
        logits = logit_of_label[part.labels]
        rows = draws_for(0, "sample").permutation(np.flatnonzero(logits >= 0))[:max_count]
        if not len(rows):
            raise InputError(f"The domain {domain!r} has no image of the model's classes.")
        return ImageSet(part.images[rows], logits[rows])

    def _difficulty(
        self, stream: str, device: torch.device, domain: Domain, schedule: Drift
    ) -> np.ndarray:
        model = self.source_model(self.suite.model_of(stream), train_on=device).to(device)
        images = self.sample_images(stream, domain.base, schedule.grid_images)
        pair = str(domain.corruption), str(domain.second_corruption)
        return accuracy_table(model, images, pair, schedule.grid, self.root)

    def _loader(self, model: str) -> SourceLoader:
        if model not in self._loaders:
            if model not in self.suite.models:
                raise unknown_name("model", model, self.suite.models)
            spec, dataset = self.suite.models[model], self.dataset
            with _naming("Model", model):
                self._loaders[model] = SourceLoader(spec, dataset, self.file.parent, self.root)
        return self._loaders[model]

    def _corruptions(self, streams: list[str]) -> set[str]:
        found = set()
        for name in streams:
            base = self.suite.models[self.suite.model_of(name)].domain
            with _naming("Stream", name):
                domains = stream_domains(self.suite.stream(name), self.dataset, base)
            found |= {domain.corruption for domain in domains if domain.corruption}
        return found


def load_benchmark(suite: StrPath = "starter", data: StrPath | None = None) -> Benchmark:
    """Open a shipped suite by name, or a `.toml` file, with `data` as the data folder."""
    file = find_suite(suite)
    return open_benchmark(read_suite(file), file, data)


def open_benchmark(suite: Suite, file: Path, data: StrPath | None) -> Benchmark:
    benchmark = Benchmark(suite, file, data_root(data))
    benchmark.check_names()
    return benchmark


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


@contextmanager
def _naming(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{kind} {name!r}: {error}") from None
