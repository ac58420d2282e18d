"""Writing a report: which files each format stands for."""

from collections.abc import Iterable
from pathlib import Path

from shiftbench.errors import unknown_name
from shiftbench.files import StrPath, file_stem, write_text
from shiftbench.report.figures import save_figure, stream_figures, summary_figures
from shiftbench.report.markup import (
    csv_text,
    latex_table,
    markdown_list,
    markdown_page,
    markdown_table,
    markdown_text,
)
from shiftbench.report.page import html_page
from shiftbench.report.results import Results
from shiftbench.report.table import Table
from shiftbench.report.tables import (
    notes,
    paired_tables,
    ranking_tables,
    stream_tables,
    tables,
    title,
)

TEXT_FORMATS = ("csv", "md", "tex", "html")
FIGURE_FORMATS = ("png", "pdf", "svg")
DEFAULT_FORMATS = (*TEXT_FORMATS, "png", "pdf")


def parse_formats(formats: Iterable[str] | str) -> set[str]:
    """From names, each of which may be a list with commas."""
    known = (*TEXT_FORMATS, *FIGURE_FORMATS)
    text = formats if isinstance(formats, str) else ",".join(formats)
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in known:
            raise unknown_name("format", name, known)
    return set(names)


def write_report(
    results: Results, folder: StrPath, formats: Iterable[str] | str | None = None
) -> None:
    """Write every table and figure in the given formats.

    Without formats, write the quick report of a run: the tables, and each stream's plot as PNG.
    Other figures that the folder already holds are redrawn, so that none is left out of date.
    """
    folder = Path(folder).expanduser()
    chosen = {*TEXT_FORMATS, "png"} if formats is None else parse_formats(formats)
    by_stream, summaries = stream_figures(results), summary_figures(results)
    pictures, due = {}, []
    for name, (description, draw) in (by_stream | summaries).items():
        wanted = chosen if formats is not None or name in by_stream else set()
        paths = [folder / f"{name}.{suffix}" for suffix in FIGURE_FORMATS]
        paths = [p for p in paths if p.suffix[1:] in wanted or (formats is None and p.exists())]
        due.append((draw, paths))
        for path in (folder / f"{name}.svg", folder / f"{name}.png"):
            if path in paths or path.exists():
                pictures[name] = (description, name + path.suffix)
    for stream in {trace.cell[0] for trace in results.traces} - set(results.streams):
        for suffix in FIGURE_FORMATS:  # all its runs are superseded, so it cannot be redrawn
            (folder / "plots" / f"{file_stem(stream)}.{suffix}").unlink(missing_ok=True)
    # The tables come first, so that a stopped report leaves them behind.
    for name, text in _texts(results, chosen, pictures.values()).items():
        write_text(folder / name, text)
    for draw, paths in due:
        if paths:
            figure = draw()
            for path in paths:
                save_figure(figure, path)


def _texts(
    results: Results, formats: set[str], pictures: Iterable[tuple[str, str]]
) -> dict[str, str]:
    texts: dict[str, str] = {}
    if "csv" in formats:
        frames = {
            "scores": results.scores,
            "windows": results.windows,
            "leaderboard": results.leaderboard,
            "streams": results.stream_scores.reset_index(),
            "pairs": results.pairs,
        } | ({} if results.laps.empty else {"laps": results.laps})
        texts |= {f"{name}.csv": csv_text(frame) for name, frame in frames.items()}
    if "md" in formats:
        texts["leaderboard.md"] = markdown(results, pictures)
    if "tex" in formats:
        texts["leaderboard.tex"] = latex(results)
    if "html" in formats:
        texts["report.html"] = html_page(results)
    return texts


def markdown(results: Results, pictures: Iterable[tuple[str, str]]) -> str:
    """`pictures` are pairs of a description and a path."""
    images = [f"![{markdown_text(description)}]({path})" for description, path in pictures]
    heading = f"# {markdown_text(title(results))}"
    body = [*markdown_sections(tables(results)), markdown_list(notes(results))]
    return markdown_page([heading, *body, "## Figures" if images else "", *images])


def markdown_sections(tables: Iterable[Table]) -> list[str]:
    return [
        part
        for table in tables
        for part in (
            f"## {markdown_text(table.title)}",
            markdown_table(table),
            markdown_text(table.caption),
        )
    ]


def latex(results: Results) -> str:
    """The ranks, scores by stream and paired comparisons, for `\\input`."""
    rankings = ranking_tables(results)
    # Floats drift apart, so each needs the whole caption.
    found = [table._replace(caption=rankings[-1].caption) for table in rankings]
    found += [*stream_tables(results), *paired_tables(results)]
    floats = [latex_table(t._replace(title=f"{title(results)}: {t.title}")) for t in found]
    comments = [r"Needs \usepackage{booktabs,graphicx}", *notes(results)]
    preface = "\n".join(f"% {' '.join(comment.split())}" for comment in comments)
    return "\n\n".join([preface, *floats]) + "\n"
