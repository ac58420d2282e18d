import shutil
import subprocess
from dataclasses import replace

import pytest

import shiftbench as sb
from shiftbench.cli.reporting import report
from shiftbench.files import shipped_boards
from shiftbench.report.board import board_texts, write_board, write_unrun_board
from shiftbench.report.files import write_report
from shiftbench.store import store_trace


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}


def test_one_report_gives_a_latex_table_and_a_pdf_with_the_shipped_baselines(newcomer, tmp_path):
    store_trace(tmp_path, newcomer)
    report([tmp_path])
    latex = (tmp_path / "leaderboard.tex").read_text("utf-8")
    assert all(text in latex for text in (r"\toprule", r"\textbf{mine}", r"tent $\dagger$"))
    pdf = (tmp_path / "plots/open-set.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    figures = {path.stem for path in tmp_path.glob("figures/*.pdf")}
    assert figures == {"streams", "domains", "gain", "cost", "unknowns"}


def test_only_the_chosen_formats_are_written(runs_of, tmp_path):
    results = sb.Results(runs_of("a", [70]))
    with pytest.raises(sb.InputError, match="Unknown format 'docx'"):
        results.report(tmp_path, ["md", "docx"])
    results.report(tmp_path, "tex, HTML")
    assert set(contents(tmp_path)) == {"leaderboard.tex", "report.html"}


def test_a_later_run_leaves_no_figure_out_of_date(runs_of, tmp_path):
    sb.Results(runs_of("a", [70])).report(tmp_path, "svg")
    before = contents(tmp_path)
    write_report(sb.Results([*runs_of("a", [70]), *runs_of("b", [90])]), tmp_path)
    after = contents(tmp_path)
    assert "figures/streams.svg" in before
    assert all(after[name] != before[name] for name in before)


def test_results_in_which_everything_failed_still_get_a_report(runs_of, tmp_path):
    (run,) = runs_of("a", [0], status="failed", error="why", seconds=None)
    sb.Results([replace(run, samples={})]).report(tmp_path, "md,tex,html,csv,svg")
    assert "a failed on s: why" in (tmp_path / "leaderboard.md").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_whatever_the_names(runs_of, tmp_path):
    names = ["=1+1", "<script>", "a|b", "_$x^{$", "[x]", "*", "9% & #~", r"\input{x}"]
    sb.Results(run for n in names for run in runs_of(n, (60, 70), "s_%")).report(tmp_path, "tex")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{leaderboard}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_board_follows_from_its_own_traces_and_notes_alone(newcomer, tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "notes.md").write_text("It shows *little*.\n")
        write_board(sb.Results([newcomer]), folder)
    written = contents(tmp_path / "a")
    assert written == contents(tmp_path / "b")
    texts = board_texts(sb.Results([newcomer]), tmp_path / "a")
    assert {name: written[name].decode() for name in ("README.md", "scores.csv")} == texts
    readme = " ".join(texts["README.md"].split())
    assert all(text in readme for text in ("It shows *little*.", "| open-set | 2,400 | 64 |"))
    assert "adabn" not in readme
    assert all(f"({name})" in readme for name in written if name.endswith(".png"))


def test_a_suite_that_has_not_been_run_says_so_and_quotes_published_figures(tmp_path):
    write_unrun_board(shipped_boards()["cifar10-c"] / "suite.toml", tmp_path)
    readme = " ".join((tmp_path / "README.md").read_text("utf-8").split())
    expected = ("has not been run", "| continual | 150,000 | 200 |", "| roid | 16.2 |")
    assert all(text in readme for text in (*expected, "Quoted as published", "mariodoebler"))
