"""What the harness adds to each step, and its memory on a stream of a million samples.

python benchmarks/scaling.py
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import torch

import shiftbench as sb
from shiftbench.envs import StreamEnv
from shiftbench.harness.loop import play
from shiftbench.harness.runner import Runner
from shiftbench.harness.selection import select_agents

SUITE = """
dataset = "starter-digits"

[models.source]
architecture = "model.py:make"
domain = "mnist"
weights = "weights.pt"

[streams.long]
samples = {samples}
batch_size = {batch_size}
episode_length = 500
reuse_images = true
labels.mix = "dirichlet"
schedule = {{ kind = "sequence", domains = ["mnist", "uci", "fonts", "contrast"], laps = 5 }}
"""
MODEL = """
from torch import nn

def make(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))
"""


class Trivial(sb.Agent):
    """Takes no time to speak of, so that all the time is the harness's."""

    def setup(self) -> None:
        self.scores = torch.rand(64, 10)

    def act(self, obs: sb.Observation) -> torch.Tensor:
        return self.scores[: len(obs["images"])]


class Watchful(Trivial):
    def probes(self) -> dict[str, float]:
        return {"peak_mib": _peak_mib()}


def overhead() -> dict[str, float]:
    """Microseconds of CPU time that a step takes with `Trivial`, the best of three streams.

    This covers reading stored frames, timing, and checking and recording answers. Frames are
    rendered beforehand, as they are once for all the agents of a run.
    """
    figures = {}
    for batch_size, samples in ((1, 10_000), (64, 32_000)):
        with TemporaryDirectory() as folder:
            env = StreamEnv("long", _suite(folder, samples, batch_size), frame_store=Path(folder))
            agent, times = sb.make_agent(Trivial, env.source_model()), []
            for _ in range(4):
                started = process_time()
                play(env, agent, 0)
                times.append(process_time() - started)
        figures[f"batch_{batch_size}_us"] = 1e6 * min(times[1:]) / (samples / batch_size)
    return figures


def long_stream(samples: int = 1_000_000) -> dict[str, float]:
    """A whole run in a fresh process, from its plan to its stored trace. Memory is in MiB.

    `growth_mib` is how far the peak rose between the first tenth of the stream and its end.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(_long_stream, samples).result()


def _long_stream(samples: int) -> dict[str, float]:
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        benchmark = sb.load_benchmark(_suite(folder, samples, 64))
        specs = select_agents(benchmark.suite, [Watchful])
        benchmark.source_model("source")
        before, started = _peak_mib(), perf_counter()
        runner = Runner(benchmark, [("long", 0)], Path(folder, "out"), torch.device("cpu"))
        (trace,) = runner.run(specs, workers=0)
    peaks = trace.probes["peak_mib"][:, 1]
    return {
        "samples": len(trace.samples["prediction"]),
        "seconds": perf_counter() - started,
        "before_mib": before,
        "peak_mib": _peak_mib(),
        "growth_mib": float(peaks[-1] - peaks[len(peaks) // 10]),
    }


def _suite(folder: str, samples: int, batch_size: int) -> Path:
    Path(folder, "model.py").write_text(MODEL)
    torch.save({"2.weight": torch.ones(10, 3), "2.bias": torch.zeros(10)}, f"{folder}/weights.pt")
    suite = Path(folder, "long.toml")
    suite.write_text(SUITE.format(samples=samples, batch_size=batch_size))
    return suite


def _peak_mib() -> float:
    if sys.platform == "linux":  # where getrusage would include the peak of the parent process
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    for name, figure in (overhead() | long_stream()).items():
        print(f"{name}: {figure:,.1f}")
