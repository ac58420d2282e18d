"""The leaderboard in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shiftbench.report.results import Results
from shiftbench.report.table import TEXT_COLUMNS
from shiftbench.report.tables import notes, tables, title

PIPED_WIDTH = 1000


def print_leaderboard(results: Results) -> None:
    width = None if Console().is_terminal else PIPED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(title(results), style="bold")
    for table in tables(results, details=False):
        columns = (
            Column(name, justify="left" if name in TEXT_COLUMNS else "right", overflow="fold")
            for name in table.header
        )
        grid = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
        for row in table.cells():
            grid.add_row(*(Text(text, style="bold" if bold else "") for text, bold in row))
        console.print(f"\n{table.title}", style="bold")
        console.print(grid)
        console.print(table.caption, style="dim", width=min(console.width, 100))
    for note in notes(results):
        console.print(note, soft_wrap=True)
