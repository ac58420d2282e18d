import os
import subprocess
import sys

import pytest

import shiftbench as sb
from shiftbench.agents.search import search_space
from shiftbench.agents.spec import parse_agents
from shiftbench.cli.initialising import init
from shiftbench.cli.listing import list_names

PYPROJECT = """
[project]
name = "far-norm"
version = "1"

[project.entry-points."shiftbench.agents"]
far-norm = "far_norm:MyNorm"
"""


def test_the_template_conforms_and_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = 'my "new" norm/2'
    init(agent=name)
    assert sb.check_agent("my_new_norm_2.py")
    (spec,) = parse_agents("my_new_norm_2.py")
    assert (spec.name, list(search_space(spec))) == (name, ["share"])
    for taken, message in (("my new norm 2", "exists already"), ("tent", "is taken")):
        with pytest.raises(sb.InputError, match=message):
            init(agent=taken)


def test_a_package_installed_with_pip_adds_its_agent(tmp_path):
    package, target = tmp_path / "package", tmp_path / "site"
    sb.init_agent("far-norm", package / "far_norm.py")
    (package / "pyproject.toml").write_text(PYPROJECT)
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", target, package]
    subprocess.run(pip, check=True)
    command = [sys.executable, "-m", "shiftbench", "list", "agents"]
    environment = os.environ | {"PYTHONPATH": str(target)}
    listed = subprocess.check_output(command, text=True, cwd=tmp_path, env=environment)
    assert "far-norm" in listed
    assert "share=0.5" in listed


def test_the_list_says_which_suites_have_a_board(capsys):
    list_names("suites")
    second_word = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:])
    assert (second_word["starter"], second_word["imagenet-c"]) == ("measured", "no")
