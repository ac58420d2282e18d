from pathlib import Path

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.data import DATASETS
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import select_agents


def tiny_dataset(root):
    """Six classes of 16×16 images: each is a pattern of its own under noise."""
    rng = np.random.RandomState(0)
    patterns = rng.randint(200, size=(6, 3, 4, 4)).repeat(4, 2).repeat(4, 3)
    labels = np.arange(6).repeat(16)
    loaders = {}
    for key in [
        *(("shapes", split) for split in ("source", "tuning", "scored")),
        *((domain, "scored") for domain in ("fog-5", "snow-5")),
    ]:
        images = (patterns[labels] + rng.randint(56, size=(96, 3, 16, 16))).astype(np.uint8)
        loaders[key] = lambda images=images: sb.ImageSet(images, labels)
    return sb.Dataset(tuple("012345"), loaders)


@pytest.fixture(scope="module")
def tiny_suite():
    """A suite file with a stream for every protocol. It runs in this process alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DATASETS.loaded(), "tiny", tiny_dataset)
        yield Path(__file__).parent / "tiny_suite.toml"


@pytest.fixture
def run_jobs(small_suite, tmp_path):
    """`sb.run` without the report, which takes longer than these jobs. Returns traces by job."""

    def call(*agents, streams=("drift",), out="out", workers=0, force=False, seeds=1, **options):
        benchmark = sb.load_benchmark(small_suite)
        specs = select_agents(benchmark.suite, agents)
        cells = [(name, seed) for name in streams for seed in range(seeds)]
        runner = Runner(benchmark, cells, tmp_path / out, torch.device("cpu"), **options)
        return {(t.label, t.cell[0]): t for t in runner.run(specs, workers, force)}

    return call


@pytest.fixture(scope="session")
def answers_of():
    """All that must not depend on how runs were carried out, in a form that `==` compares."""

    def describe(traces):
        return {
            (trace.label, trace.cell): (
                trace.record.status,
                trace.record.error,
                trace.record.threshold,
                {name: part.tobytes() for name, part in (trace.samples | trace.probes).items()},
            )
            for trace in traces
        }

    return describe
