"""`shiftbench run` with ten agents, beside the plain loop on the same streams.

Ours is the whole command, from a cold start with nothing compiled to its report. The plain side is
charged only for building and running its agents: its frames are in memory, and it scores nothing.
"""

import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import plain
import torch
from agents import call_in_fresh_process
from torch import nn

import shiftbench as sb
from shiftbench.envs import StreamEnv
from shiftbench.harness.selection import select_agents

AGENTS = {
    "bn": (),
    "adabn": (),
    "adabn-ema": ("momentum",),
    "adabn-prior": ("prior",),
    "ptbn": (),
    "tent": ("lr",),
    "eta": ("lr",),
    "eata": ("lr",),
    "rdumb": ("lr", "period"),
    "roid": ("lr",),
}
"""With the settings that the plain loop takes from the suite."""


def _store_frames(suite_name: str, streams: list[str], folder: Path, device: str) -> None:
    benchmark = sb.load_benchmark(suite_name)
    fitting = [benchmark.suite.stream(name).threshold_stream for name in streams]
    for name in filter(None, [*streams, *fitting]):
        env = StreamEnv(name, benchmark, device=device)
        env.reset(seed=0)
        np.save(folder / f"{name}.npy", env.frames.take(0, len(env.plan)).cpu().numpy())


def _plain_agent(name: str, model: nn.Module, source: sb.ImageSet, values: Any) -> plain.Step:
    settings = {key: values[key] for key in AGENTS[name]}
    if name != "eata":
        return getattr(plain, name.replace("-", "_"))(model, **settings)
    rows = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))
    images = sb.as_input(source.images[rows[: values["fisher_images"]]], sb.device_of(model))
    fishers = plain.fisher_information(model, list(images.split(values["fisher_batch_size"])))
    return plain.eta(model, fishers=fishers, **settings)


def _run_plain(
    suite_name: str, name: str, streams: list[str], folder: Path, device: str
) -> tuple[float, dict[str, np.ndarray]]:
    """The same passes as ours: streams, those that fit a threshold, and the clean probes."""
    benchmark = sb.load_benchmark(suite_name)
    suite, seconds, predictions = benchmark.suite, 0.0, {}
    values = select_agents(suite, [name])[0].values
    for scored in streams:
        for stream in filter(None, [suite.stream(scored).threshold_stream, scored]):
            spec, model_name = suite.stream(stream), suite.model_of(stream)
            images = sb.as_input(np.load(folder / f"{stream}.npy"), device)
            clean = spec.clean_probe and sb.as_input(benchmark.probe_images(stream).images, device)
            model = deepcopy(benchmark.source_model(model_name)).to(device)
            source = benchmark.source_data(model_name)
            started = perf_counter()
            step = plain.autotune(_plain_agent(name, model, source, values))
            answers = [step(batch).argmax(1) for batch in images.split(spec.batch_size)]
            predictions[stream] = torch.cat(answers).cpu().numpy()
            for _ in range(0 if clean is None else 1 if name == "bn" else spec.clean_probe.times):
                with torch.no_grad():
                    torch.cat([model(batch) for batch in clean.split(spec.batch_size)]).cpu()
            seconds += perf_counter() - started
    return seconds, predictions


def measure(
    suite_name: str, streams: list[str] | None, device: str
) -> tuple[float, list[dict[str, Any]]]:
    """Our wall-clock seconds, and a row for each agent."""
    streams = streams or list(sb.load_benchmark(suite_name).suite.streams)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = [sys.executable, "-m", "shiftbench", "run", suite_name, "--seeds", "1"]
        command += [f"--agent={name}" for name in AGENTS] + [f"--stream={s}" for s in streams]
        started = perf_counter()
        subprocess.run(
            [*command, f"--out={folder / 'out'}", f"--device={device}"],
            check=True,
            env=os.environ | {"NUMBA_CACHE_DIR": str(folder / "nothing compiled")},
            stdout=subprocess.DEVNULL,
        )
        ours = perf_counter() - started
        traces = sb.load_results(folder / "out").traces
        call_in_fresh_process(_store_frames, suite_name, streams, folder, device)
        rows = []
        for name in AGENTS:
            seconds, theirs = call_in_fresh_process(
                _run_plain, suite_name, name, streams, folder, device
            )
            # Rejections are left out: the plain loop fits no threshold.
            same = [
                (trace.samples["prediction"] == theirs[trace.cell[0]])[
                    trace.samples["prediction"] < trace.record.stream.choices
                ].mean()
                for trace in traces
                if trace.label == name
            ]
            error_changes = [
                np.mean(theirs[trace.cell[0]] == trace.samples["target"])
                - np.mean(trace.samples["prediction"] == trace.samples["target"])
                for trace in traces
                if trace.label == name and trace.record.threshold is None
            ]
            rows.append(
                {
                    "agent": name,
                    "plain seconds": seconds,
                    "same predictions, median stream": float(np.median(same)),
                    "error change": 100 * float(np.mean(error_changes)),
                    "worst stream": float(np.min(same)),
                }
            )
    return ours, rows
