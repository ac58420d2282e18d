"""Looking at a stream without running an agent."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from shiftbench.envs.frames import Frames
from shiftbench.harness.provenance import describe_stream, plan_columns
from shiftbench.suites import Benchmark

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS, ROWS = 20, 4


class Preview:
    """One stream of a suite, for one seed."""

    def __init__(self, benchmark: Benchmark, stream: str, seed: int = 0) -> None:
        self._benchmark, self._seed = benchmark, seed
        self.plan = benchmark.plan(stream, seed)
        self._facts = describe_stream(benchmark, stream, self.plan)

    def delivery(self) -> str:
        """How the samples reach an agent, in words."""
        stream = self._benchmark.suite.stream(self._facts.name)
        samples, size = len(self.plan.scored), stream.samples_per_batch
        words = [f"{samples:,} samples in batches of {size}"]
        if stream.cut_batches and not stream.schedule.blended:
            words.append("cut where a visit ends")
        if self.plan.resets:
            words.append("reset by an oracle at each shift")
        if stream.speed:
            words.append(f"at {stream.speed.rate:.0%} of the source model's speed")
        if self._facts.published:
            words.append("as published")
        return ", ".join(words)

    def schedule(self) -> pd.DataFrame:
        """A row for each stay in a domain."""
        rows, facts = self.plan.scored, self._facts
        spans = pairwise([*(start for start, _ in facts.shifts), len(rows)])
        stays = []
        for (start, stop), (_, name) in zip(spans, facts.shifts, strict=True):
            stay = rows[start:stop]
            counts = np.bincount(stay["label"])
            stays.append(
                {
                    "start": start,
                    "samples": stop - start,
                    "domain": name,
                    "top severity": float(stay["severity"].max()),
                    "classes": np.count_nonzero(counts),
                    "commonest": facts.classes[counts.argmax()],
                    "its share": counts.max() / len(stay),
                    "mean run": len(stay) / (1 + np.count_nonzero(np.diff(stay["label"]))),
                    "unknown share": np.mean(stay["target"] == facts.choices),
                }
            )
        return pd.DataFrame(stays)

    def plot(self) -> "Figure":
        """Sample images along the time axis, over the strips of a drift plot."""
        from shiftbench.report.timeline import PLOT_WIDTH, paper_style, timeline_figure

        sheet, samples = self._sheet(), plan_columns(self.plan)
        height = PLOT_WIDTH * sheet.shape[0] / sheet.shape[1]
        with paper_style():
            caption = f"{self.delivery()}. Seed {self._seed}"
            figure, (ax,) = timeline_figure(self._facts, samples, [height], caption)
            ax.imshow(sheet, extent=(0, len(samples["target"]), 0, 1), aspect="auto", zorder=2)
            ax.set_yticks([])
        return figure

    def _sheet(self) -> np.ndarray:
        """Each column holds consecutive images from the middle of its stretch of the stream."""
        from torchvision.utils import make_grid

        frames = Frames(self.plan, self._benchmark.dataset, torch.device("cpu"))
        scored = np.flatnonzero(~self.plan.rows["support"])
        middles = (2 * np.arange(COLUMNS) + 1) * len(scored) // (2 * COLUMNS)
        chosen = scored[np.minimum(middles[:, None] + np.arange(ROWS), len(scored) - 1)]
        images = torch.cat([frames.take(row, row + 1) for row in chosen.ravel().tolist()])
        by_row = images.unflatten(0, (COLUMNS, ROWS)).transpose(0, 1).flatten(0, 1)
        padding = max(1, images.shape[3] // 32)
        return make_grid(by_row, COLUMNS, padding, pad_value=255).permute(1, 2, 0).numpy()
