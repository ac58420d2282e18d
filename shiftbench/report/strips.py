"""The strips under a plot, which show what the stream is doing."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from shiftbench.traces import StreamFacts

INK = "0.35"
MOST_NAMED_ROWS = 4
MOST_SHADED_ROWS = 100


class Strips:
    def __init__(self, stream: StreamFacts, samples: Mapping[str, np.ndarray]) -> None:
        self._stream, self._samples = stream, samples

    def wanted(self) -> list[tuple[float, Callable[[Axes], None]]]:
        """Each strip that says something about this stream: its height in inches and painter."""
        _, name_of_domain = np.unique(self._stream.domains, return_inverse=True)
        changes = np.count_nonzero(np.diff(name_of_domain[self._samples["domain"]]))
        interleaved = changes > min(2 * len(self._stream.shifts), 100)
        strips = [
            (self._samples["severity"].any(), 0.4, self._severity),
            ("second_severity" in self._samples, 0.4, self._second_severity),
            (interleaved, 0.55, self._domain_mix),
            (True, 0.7, self._class_mix),
            (self._stream.unknown_from is not None, 0.4, self._unknown_share),
        ]
        return [(height, paint) for wanted, height, paint in strips if wanted]

    def _severity(self, ax: Axes) -> None:
        self._level(ax, "Severity", self._samples["severity"], bins=800, top=5)

    def _second_severity(self, ax: Axes) -> None:
        self._level(ax, "Second severity", self._samples["second_severity"], bins=800, top=5)

    def _unknown_share(self, ax: Axes) -> None:
        unknown = self._samples["target"] == self._stream.choices
        self._level(ax, "Unknown (%)", 100 * unknown, bins=40, top=100)

    def _class_mix(self, ax: Axes) -> None:
        self._shares(ax, "Class mix", "label", self._stream.classes, bins=80)

    def _domain_mix(self, ax: Axes) -> None:
        self._shares(ax, "Domain mix", "domain", self._stream.domains, bins=160)

    def _bins(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The edges of equal bins over the stream, and each sample's bin."""
        length = len(self._samples["target"])
        count = min(count, length)
        return np.linspace(0, length, count + 1), np.arange(length) * count // length

    def _level(self, ax: Axes, title: str, values: np.ndarray, bins: int, top: int) -> None:
        edges, bin_of = self._bins(bins)
        ax.stairs(np.bincount(bin_of, values) / np.bincount(bin_of), edges, fill=True, color=INK)
        ax.set(ylim=(0, top), yticks=[0, top])
        _title(ax, title)

    def _shares(self, ax: Axes, title: str, column: str, names: Sequence[str], bins: int) -> None:
        """A row per name, darker where it holds more of the stream. Many names share rows."""
        edges, bin_of = self._bins(bins)
        counts = np.zeros((min(len(names), MOST_SHADED_ROWS), len(edges) - 1))
        row_of = self._samples[column].astype(np.int64) * len(counts) // len(names)
        np.add.at(counts, (row_of, bin_of), 1)
        ax.imshow(
            np.sqrt(counts / counts.sum(0)),
            cmap="Greys",
            vmin=0,
            vmax=1,
            extent=(0, edges[-1], len(names) - 0.5, -0.5),
            aspect="auto",
            interpolation="none",
        )
        rows = range(0, len(names), -(-len(names) // MOST_NAMED_ROWS))
        ax.set_yticks(list(rows), [names[row][:16] for row in rows], fontsize=7)
        _title(ax, title)


def _title(ax: Axes, text: str) -> None:
    ax.text(1.02, 0.5, text, transform=ax.transAxes, va="center")
