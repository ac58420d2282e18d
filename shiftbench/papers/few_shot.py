"""5-way 5-shot episodes with a Conv-4 ProtoNet, and the two diagnostics of label leakage."""

from functools import lru_cache
from typing import Literal

import numpy as np
import torch

from shiftbench.compute import seeded
from shiftbench.data import ImageSet
from shiftbench.envs import StreamEnv
from shiftbench.fingerprint import fingerprint
from shiftbench.models.conv4 import conv4
from shiftbench.papers.experiment import Experiment, Lab, Measures, joined
from shiftbench.suites import Benchmark, load_benchmark


@lru_cache(maxsize=3)
def _benchmark(suite: str, lab: Lab) -> Benchmark:
    return load_benchmark(suite, lab.root)


class Episodes(Experiment):
    dataset: str
    episodes: int
    validated: bool
    """Whether training selects its iterate on the validation classes."""
    tuning: bool = False
    """Score on the validation classes."""
    trial: Literal["shuffled", "class-sorted", "noise"] = "shuffled"

    @property
    def training(self) -> str:
        recipe = self.spec().recipe
        return fingerprint(self.dataset, recipe and recipe.model_dump_json())

    def data(self, lab: Lab) -> str:
        dataset = _benchmark(self.dataset, lab).dataset
        return fingerprint([dataset.part(*key).fingerprint for key in dataset.loaders])

    def run(self, lab: Lab, seed: int) -> Measures:
        benchmark = _benchmark(self.dataset, lab)
        source, held_out = self._source(benchmark)
        channels, side = source.images.shape[1:3]
        with seeded(0):
            model = conv4(int(source.labels.max()) + 1, channels, side)
        model.to(memory_format=torch.channels_last)
        spec = self.spec(training_seed=seed, validation_classes=held_out)
        agent = lab.deploy(spec, model, source, seed)
        stream = "tune-few-shot" if self.tuning else "few-shot"
        samples = self.episodes * benchmark.suite.stream(stream).samples_per_episode
        env = StreamEnv(stream, benchmark, samples=samples)
        (obs, info), done = env.reset(seed=seed), False
        rng, accuracies = np.random.RandomState(seed), []
        while not done:
            agent.reset()
            order = self._rearrange(obs, info["labels"], rng)
            obs, accuracy, _, done, info = env.step(agent.act(obs)[order.argsort()])
            accuracies.append(accuracy)
        interval = 1.96 * np.std(accuracies) / np.sqrt(len(accuracies))
        return {"accuracy": float(np.mean(accuracies)), "interval": float(interval)}

    def _source(self, benchmark: Benchmark) -> tuple[ImageSet, int]:
        """The images to train on, and how many of their last classes are for validation."""
        source = benchmark.dataset.part(self.dataset, "source")
        if not self.validated:
            return source, 0
        tuning = benchmark.dataset.part(self.dataset, "tuning")
        return joined(source, tuning), len(np.unique(tuning.labels))

    def _rearrange(
        self, obs: dict[str, np.ndarray], labels: np.ndarray, rng: np.random.RandomState
    ) -> np.ndarray:
        """Change the episode as the trial asks, and return the order of its queries."""
        if self.trial == "noise":
            obs["images"] = rng.randint(256, size=obs["images"].shape, dtype=np.uint8)
        if self.trial != "class-sorted":
            return np.arange(len(labels))
        support, queries = (
            obs["support_labels"].argsort(kind="stable"),
            labels.argsort(kind="stable"),
        )
        for name in ("support_images", "support_labels"):
            obs[name] = obs[name][support]
        obs["images"] = obs["images"][queries]
        return queries
