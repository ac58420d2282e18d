from pathlib import Path

import pytest
import torch

import shiftbench as sb
from shiftbench import files
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import select_agents
from shiftbench.report import board
from shiftbench.report.markup import csv_text

SUITE = """
name = "little"
dataset = "starter-digits"
agents = ["bn"]

[models.ten-digits]
architecture = "resnet10"
domain = "mnist"
training = { epochs = 50, source_lr = 0.05 }

[streams.drift]
samples = 256
schedule = { kind = "sequence", domains = ["gaussian_noise", "uci"] }

[tuning.tune]
samples = 64
schedule = { kind = "sequence", domains = ["mnist"] }
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """A suite with one short scored stream and one tuning stream, in the working folder."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "little.toml"
    path.write_text(SUITE)
    return path


@pytest.fixture
def shipped(suite, tmp_path, monkeypatch):
    """The folder of the same suite, which now ships beside the starter."""
    root = tmp_path / "shipped"
    (root / "little").mkdir(parents=True)
    (root / "little/suite.toml").write_text(SUITE)
    (root / "starter").symlink_to(files.shipped_boards()["starter"])
    monkeypatch.setattr(files, "files", lambda package: root)
    return root / "little"


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes seconds, and the tests of reports cover it."""
    monkeypatch.setattr(board, "_figures", lambda results: {})


@pytest.fixture
def run_into():
    """Runs agents on `drift`, and stores their traces and scores.csv."""

    def run(folder, suite, *agents, streams=("drift",), seeds=1):
        benchmark = sb.load_benchmark(suite)
        cells = [(stream, seed) for stream in streams for seed in range(seeds)]
        runner = Runner(benchmark, cells, Path(folder), torch.device("cpu"))
        runner.run(select_agents(benchmark.suite, agents), 0)
        Path(folder, "scores.csv").write_text(csv_text(sb.load_results(folder).scores))
        return Path(folder)

    return run
