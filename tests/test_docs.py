"""The examples in the README and the manual run as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import shiftbench as sb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_python_runs_as_a_script(page, tmp_path):
    """A TOML block that starts with its file name is saved first."""
    for block in blocks(page, "toml"):
        if named := re.match(r"# (\S+\.toml)\n", block):
            (tmp_path / named[1]).write_text(block, "utf-8")
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "failed" not in done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_readme_shows_the_shipped_leaderboard():
    board = (ROOT / "leaderboards/cifar10/README.md").read_text("utf-8")
    head = re.search(r"^\| +# \|.*\n(\|.*\n){6}", board, re.M)[0]
    assert head in (ROOT / "README.md").read_text("utf-8")


def test_the_example_normalization_is_short_and_conforms():
    file = ROOT / "examples/my_norm.py"
    assert len([line for line in file.read_text().splitlines() if line]) <= 15
    assert sb.check_agent(file)


def test_python_started_in_the_checkout_finds_baselines_and_suites():
    model = "sb.load_benchmark().source_model('ten-digits')"
    code = f"import shiftbench as sb; sb.make_agent('esbn', {model})"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
