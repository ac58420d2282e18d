"""The command that reports stored results."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import shiftbench as sb


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders of results.")],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="By default DIR itself, or results/report for several."),
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="F",
            help="csv, md, tex, html, png, pdf or svg. Repeat it or use commas. By default, "
            "all but svg.",
        ),
    ] = None,
) -> None:
    """Make the tables, figures and HTML page from stored results."""
    from shiftbench.report.files import DEFAULT_FORMATS, parse_formats, write_report
    from shiftbench.report.terminal import print_leaderboard
    from shiftbench.store import holds_traces

    chosen = parse_formats(formats or DEFAULT_FORMATS)
    results = sb.load_results(*folders)
    out = out or (folders[0] if len(folders) == 1 else Path("results", "report"))
    if holds_traces(out) and not any(out.samefile(folder) for folder in folders):
        raise sb.InputError(f"{out} holds other results. Name it too, or choose another --out.")
    write_report(results, out, chosen)
    print_leaderboard(results)
    print(f"The report is in {out}")
