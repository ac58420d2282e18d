"""A published board: a generated README, scores.csv and small plots, from its own traces."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from shiftbench.files import StrPath, replacing, shipped_boards, write_text
from shiftbench.report.figures import Figures, stream_figures, summary_figures
from shiftbench.report.files import markdown_sections
from shiftbench.report.markup import (
    csv_text,
    markdown_list,
    markdown_page,
    markdown_text,
)
from shiftbench.report.published import published_in
from shiftbench.report.results import Results
from shiftbench.report.table import Table
from shiftbench.report.tables import notes, tables, title

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from shiftbench.suites.suite import Suite

DPI, COLOURS = 100, 256
GENERATED = "<!-- Generated. To change the text, edit notes.md and write the board again. -->"


def write_board(results: Results, folder: StrPath) -> None:
    """Write README.md, scores.csv and the plots. The same traces give the same files."""
    folder, own = Path(folder), _alone(results)
    for name, text in _texts(own, folder).items():
        write_text(folder / name, text)
    for name, (_, draw) in _figures(own).items():
        _save_small(draw(), folder / f"{name}.png")


def board_texts(results: Results, folder: StrPath) -> dict[str, str]:
    """The text files that `write_board` writes, by name.

    The folder supplies notes.md and suite.toml, if it has them.
    """
    return _texts(_alone(results), Path(folder))


def write_unrun_board(suite_file: StrPath, folder: StrPath) -> None:
    """Write the README of a suite that has no results."""
    write_text(Path(folder, "README.md"), unrun_board_text(suite_file, folder))


def unrun_board_text(suite_file: StrPath, folder: StrPath) -> str:
    file = Path(suite_file)
    suite = _read_suite(file)
    streams = {name: (own.description, own.samples) for name, own in suite.streams.items()}
    return markdown_page(
        [
            GENERATED,
            f"# {markdown_text(suite.name)} (version {suite.version})",
            markdown_text(suite.description),
            "**This suite has not been run.** It has no measured results, and no leaderboard.",
            _own_notes(Path(folder)),
            *markdown_sections([_stream_table(streams, suite), *_published_tables(file.parent)]),
            "## Run it",
            f"```sh\nshiftbench run {_suite_argument(suite.name)}\n```",
        ]
    )


def _alone(results: Results) -> Results:
    """What happens to be installed must not change a board."""
    return Results(results.traces, results.folder, shipped=False)


def _figures(results: Results) -> Figures:
    return summary_figures(results) | stream_figures(results)


def _texts(results: Results, folder: Path) -> dict[str, str]:
    suite = _suite_of(results, folder)
    lengths = {t.cell[0]: len(t.samples["target"]) for t in results.compared if t.samples}
    streams = {n: (facts.description, lengths.get(n)) for n, facts in results.stream_facts.items()}
    readme = [
        GENERATED,
        f"# {markdown_text(title(results))}",
        markdown_text(suite.description) if suite else "",
        _own_notes(folder),
        *markdown_sections(tables(results, details=False)),
        markdown_list(notes(results)),
        *markdown_sections([_stream_table(streams, suite)]),
        *_commands(results),
        "## Figures",
        *(f"![{markdown_text(text)}]({n}.png)" for n, (text, _) in _figures(results).items()),
    ]
    return {"README.md": markdown_page(readme), "scores.csv": csv_text(results.scores)}


def _own_notes(folder: Path) -> str:
    file = folder / "notes.md"
    return file.read_text("utf-8").strip() if file.exists() else ""


def _read_suite(file: Path) -> "Suite":
    from shiftbench.suites.suite import read_suite  # loads PyTorch

    return read_suite(file)


def _suite_of(results: Results, folder: Path) -> "Suite | None":
    """Traces do not record batch sizes, so those come from the suite at the same version."""
    version = results.traces[0].record.conditions.suite_version
    for place in (folder, shipped_boards().get(results.suite)):
        if place and (file := place / "suite.toml").exists():
            suite = _read_suite(file)
            if (suite.name, suite.version) == (results.suite, version):
                return suite
    return None


def _stream_table(streams: dict[str, tuple[str, int | None]], suite: "Suite | None") -> Table:
    """From each stream's description and length."""
    defined = suite.streams | suite.tuning if suite else {}
    rows = [
        [
            name,
            f"{length:,}" if length else "",
            f"{defined[name].samples_per_batch:,}" if name in defined else "",
            description,
        ]
        for name, (description, length) in streams.items()
    ]
    return Table("Streams", ["Stream", "Samples", "Batch size", "Description"], rows, "")


def _published_tables(folder: Path) -> list[Table]:
    published = published_in(folder)
    return [
        Table(
            f"Published errors on {', '.join(figures.protocols)} [{number}]",
            ["Agent", "Error"],
            [[agent, f"{error:.1f}"] for agent, error in figures.mean.items()],
            f"Percent, with {figures.images:,} images per corruption. Quoted as published, and "
            f"not measured here. [{number}] {figures.credit}.",
        )
        for number, figures in enumerate(published.figures if published else (), 1)
    ]


def _suite_argument(name: str) -> str:
    return shlex.quote(name) if name in shipped_boards() else "suite.toml"


def _commands(results: Results) -> list[str]:
    shipped, suite = results.suite in shipped_boards(), _suite_argument(results.suite)
    seeds = max(trace.record.seed for trace in results.traces) + 1
    commands = {
        f"shiftbench verify {suite if shipped else f'. --suite {suite}'}": "rerun a sample",
        f"shiftbench run {suite} --seeds {seeds}": "rerun the suite's default agents",
        f"shiftbench run {suite} --seeds {seeds} --agent my_agent.py": "run yours",
    }
    width = max(map(len, commands))
    lines = "\n".join(f"{command:<{width}}  # {purpose}" for command, purpose in commands.items())
    return [
        "## Rerun and verify",
        "[scores.csv](scores.csv) has a row for each run. It and this page follow from the traces.",
        f"```sh\n{lines}\n```",
    ]


def _save_small(figure: "Figure", path: Path) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    figure.set_dpi(DPI)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    picture = Image.frombytes("RGBA", size, pixels).convert("RGB")
    small = picture.quantize(COLOURS, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    with replacing(path) as scratch:
        small.save(scratch, optimize=True)
