"""Published errors, which a suite keeps in `published.toml`. They are shown, and never ranked."""

import tomllib
from pathlib import Path

from pydantic import Field

from shiftbench.files import shipped_boards
from shiftbench.settings import Settings
from shiftbench.traces import Trace


class Figures(Settings):
    """Errors in percent from one publication, by the name that each agent has here."""

    credit: str
    protocols: tuple[str, ...]
    images: int
    """Per corruption."""
    mean: dict[str, float]
    by_corruption: dict[str, tuple[float, ...]] = Field(default_factory=dict)


class Published(Settings):
    corruptions: tuple[str, ...]
    needs: str
    """What it takes for a stream to be comparable."""
    figures: tuple[Figures, ...]

    def comparable_with(self, run: Trace) -> list[Figures]:
        images = len(run.samples["target"]) / len(self.corruptions)
        return [figures for figures in self._on_protocol(run) if figures.images == images]

    def why_left_out(self, run: Trace) -> str | None:
        """Why some or all figures cannot stand beside this run."""
        if run.record.stream.published is None:
            return f"no published protocol is followed exactly. That takes {self.needs}"
        if not (on_protocol := self._on_protocol(run)):
            return "none are on file for this protocol and source model"
        sizes = {f.images for f in on_protocol} - {f.images for f in self.comparable_with(run)}
        counts = " or ".join(f"{size:,}" for size in sorted(sizes))
        return f"those for {counts} images per corruption are not comparable" if sizes else None

    def _on_protocol(self, run: Trace) -> list[Figures]:
        return [f for f in self.figures if run.record.stream.published in f.protocols]


def read_published(suite: str) -> Published | None:
    board = shipped_boards().get(suite)
    return published_in(board) if board else None


def published_in(folder: Path) -> Published | None:
    if not (file := folder / "published.toml").exists():
        return None
    return Published.model_validate(tomllib.loads(file.read_text("utf-8")))
