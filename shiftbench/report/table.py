"""A table as text, the same for the terminal, Markdown, LaTeX and HTML."""

from collections.abc import Collection
from typing import Any, NamedTuple

import pandas as pd

TEXT_COLUMNS = ("Agent", "Access", "Corruption", "Published", "Verdict", "Stream", "Description")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str
    bold: Collection[tuple[int, int]] = ()
    """The row and column of each cell that stands out."""

    def cells(self) -> list[list[tuple[str, bool]]]:
        """Each cell's text, and whether it is bold."""
        return [
            [(text, (row, column) in self.bold) for column, text in enumerate(texts)]
            for row, texts in enumerate(self.rows)
        ]


def percent(value: float) -> str:
    return "" if pd.isna(value) else f"{100 * value:z.1f}"


def with_margin(mean: float, margin: float) -> str:
    return percent(mean) + ("" if pd.isna(margin) else f" ± {percent(margin)}")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def with_mode(name: str, mode: str) -> str:
    return name if mode == "online" else f"{name} ({mode})"


def agent_name(row: Any) -> str:
    """From a row of the leaderboard."""
    return f"{row.agent} †" if row.shipped else row.agent
