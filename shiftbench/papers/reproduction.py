"""Reproducing a paper from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from shiftbench.compute import Device, resolve_device
from shiftbench.errors import InputError, unknown_name
from shiftbench.executors import default_workers
from shiftbench.files import StrPath, data_root, file_stem
from shiftbench.harness.selection import check_counts
from shiftbench.papers import esbn, lstm_affine
from shiftbench.papers.experiment import Lab
from shiftbench.papers.items import Item
from shiftbench.papers.page import section, table_of, write_page
from shiftbench.papers.runs import FILE, read_runs, run_missing
from shiftbench.papers.tiers import read_tier
from shiftbench.progress import notify

PAPERS = {"lstm-affine": lstm_affine, "esbn": esbn}


@dataclass(frozen=True)
class Reproduction:
    tables: pd.DataFrame
    """A row for each cell of the chosen items: its mean, sd, seeds and published value."""
    markdown: str
    failures: list[str]
    folder: Path


def reproduce(
    paper: str,
    tables: Sequence[str | int] | str | int | None = None,
    *,
    tier: StrPath = "cpu",
    seeds: int | None = None,
    precision: str = "float32",
    stored: bool = False,
    out: StrPath | None = None,
    data: StrPath | None = None,
    device: Device = "auto",
    workers: int | None = None,
) -> Reproduction:
    """Run a paper's experiments, and write its tables and figures beside the published values.

    Runs that `out` already holds are kept, so a call that was stopped carries on.

    Args:
        paper: `lstm-affine` or `esbn`.
        tables: Numbers of published tables, or names of other items. By default, all.
        tier: `cpu`, `paper` or a `.toml` file like theirs.
        seeds: How many. By default, the tier's number.
        precision: `float32`, or `bfloat16` for the ResNets' blocks.
        stored: Run nothing, and report what `out` holds.
        out: By default `results/<paper>-<tier>`.
    """
    if paper not in PAPERS:
        raise unknown_name("paper", paper, PAPERS)
    check_counts(seeds, workers)
    module, plan = PAPERS[paper], read_tier(tier, precision)
    plan = plan.model_copy(update={"seeds": seeds or plan.seeds})
    items = module.items(plan)
    chosen = _choose(items, [tables] if isinstance(tables, str | int) else tables)
    folder = Path(out or Path("results", f"{paper}-{file_stem(plan.name)}")).expanduser()
    _check_folder(folder, module.TITLE, stored)
    heading = (
        f"# {module.TITLE}, reproduced\n\nThe experiments of {module.CITATION}, made by "
        f"`shiftbench reproduce {paper}` at the `{plan.name}` tier, with ResNets in {precision}."
    )
    failures = []
    try:
        if not stored:
            lab = Lab(data_root(data), resolve_device(device))
            wanted = [run for item in chosen for run in item.wanted()]
            count = default_workers(lab.device) if workers is None else workers
            failures = run_missing(wanted, lab, folder, count)
    except KeyboardInterrupt:
        notify(f"Stopped. The finished runs are in {folder}, and the same command carries on.")
        raise
    runs = read_runs(folder)
    write_page(heading, items, runs, folder)
    markdown = "\n".join(section(item, runs) for item in chosen)
    return Reproduction(table_of(chosen, runs), markdown, failures, folder)


def _choose(items: list[Item], names: Sequence[str | int] | None) -> list[Item]:
    """`2` means `2` and every `2-...`."""
    names = [str(name).lower() for name in names or ()]
    spellings = [{item.name, item.name.partition("-")[0]} for item in items]
    for name in names:
        if name not in (known := set().union(*spellings)):
            raise unknown_name("table", name, known)
    return [i for i, own in zip(items, spellings, strict=True) if not names or own & set(names)]


def _check_folder(folder: Path, title: str, stored: bool) -> None:
    if stored and not (folder / FILE).exists():
        raise InputError(f"{folder} holds no {FILE}.")
    page = folder / "README.md"
    if page.exists() and not page.read_bytes().startswith(f"# {title}, reproduced".encode()):
        raise InputError(f"This would overwrite {page}. Choose another folder with --out.")
