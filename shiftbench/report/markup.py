"""Tables as Markdown, LaTeX and CSV. Users' names stay text in each."""

import re
from collections.abc import Iterable

import pandas as pd
from tabulate import tabulate

from shiftbench.report.table import TEXT_COLUMNS, Table

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Braces keep these from joining a line break above, a neighbour, or a babel shorthand.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "†": r"$\dagger$",
    }
)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~!])", r"\\\1", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    return tabulate(
        [
            [f"**{markdown_text(text)}**" if bold else markdown_text(text) for text, bold in row]
            for row in table.cells()
        ],
        headers=[markdown_text(name) for name in table.header],
        tablefmt="pipe",
        colalign=["left" if name in TEXT_COLUMNS else "right" for name in table.header],
        disable_numparse=True,
    )


def markdown_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def markdown_page(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(LATEX_ESCAPES))


def latex_table(table: Table) -> str:
    """A booktabs float, shrunk if it is wider than the line."""
    rows = [
        [rf"\textbf{{{latex_text(text)}}}" if bold else latex_text(text) for text, bold in row]
        for row in table.cells()
    ]
    head, *body = (" & ".join(row) + r" \\" for row in [map(latex_text, table.header), *rows])
    alignment = "".join("l" if name in TEXT_COLUMNS else "r" for name in table.header)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{latex_text(f'{table.title}. {table.caption}')}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def csv_text(table: pd.DataFrame) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    guarded = {
        name: table[name].map(lambda cell: f"'{cell}" if _is_formula(cell) else cell)
        for name in table.select_dtypes(exclude=["number", "bool"])
    }
    return table.assign(**guarded).to_csv(index=False, float_format="%.10g", lineterminator="\n")


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
