import os
import subprocess
import sys

import pandas as pd
import pytest

from shiftbench.cli import main

CONTRACT_EXAMPLES = """
    @sb.register("my-agent")
    class MyAgent(sb.Agent):
        def act(self, obs):
            with torch.no_grad():
                return self.model(torch.from_numpy(obs["images"]) / 255).softmax(1)

        def reset(self):
            pass

    @sb.register("my-norm")
    class MyNorm(sb.NormAgent):
        def make_layer(self, bn):
            return nn.GroupNorm(4, bn.num_features)
"""


@pytest.fixture
def shiftbench(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["shiftbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code, *capfd.readouterr())

    return call


def test_a_users_file_is_ranked_against_shipped_results_without_rerunning_them(
    shiftbench, agent_file, tmp_path
):
    file = agent_file(CONTRACT_EXAMPLES)
    code, out, _ = shiftbench(
        "run", "--agent", file, "--stream", "domains", "--stream", "few-shot", "--device", "cpu"
    )
    assert code == 0
    assert "lstm-affine †" in out
    assert "my-agent does not apply to few-shot" in out
    scores = pd.read_csv(tmp_path / "results/starter/scores.csv").set_index(["agent", "stream"])
    assert set(scores.index.get_level_values("agent")) == {"my-agent", "my-norm"}
    lines = {line.split()[1]: line.split() for line in out.split("By stream")[0].splitlines()[5:-4]}
    assert lines["my-agent"][0] == lines["bn"][0], "the source model under two names is a tie"
    assert shiftbench("report", "results/starter")[1].startswith(out.split("Scores, lead")[0])
    assert shiftbench("check", file, "--device", "cpu")[0] == 0


def test_a_failed_run_or_check_exits_with_one_and_shows_the_traceback(shiftbench, agent_file):
    file = agent_file(CONTRACT_EXAMPLES.replace("/ 255", "/ oops"))
    code, out, err = shiftbench(
        "run", "--agent", file, "--stream", "domains", "--workers", 0, "--device", "cpu"
    )
    assert (code, err.count("Traceback")) == (1, 1)
    assert "my-agent failed on domains: NameError" in out
    code, out, _ = shiftbench("check", file, "--device", "cpu")
    assert code == 1
    assert "failed  my-agent: outputs" in out
    assert "ok      my-norm: reset" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --agent tnet", "Did you mean 'tent'?"),
        ("run startre", "Did you mean 'starter'?"),
        ("run smal.toml", "Did you mean 'small.toml'?"),
        ("run --stream open_set", "Did you mean 'open-set'?"),
        ("run --agent tent:lrr=1", "Did you mean 'lr'?"),
        ("run --device gpu", "Did you mean 'cpu'?"),
        ("run --seeds 0", "from 1 to 1000"),
        ("run --stream gradual --stream tune-open", "never share a run"),
        ("run --out small.toml", "Cannot use small.toml as a folder"),
        ("check lstm", "Unknown agent 'lstm'"),
        ("train --agent tent", "no checkpoint of its own"),
        ("report nowhere", "holds no results"),
        ("list agent", "Did you mean 'agents'?"),
        ("show --stream gradul", "Did you mean 'gradual'?"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(shiftbench, small_suite, arguments, message):
    code, out, err = shiftbench(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert list(small_suite.parent.iterdir()) == [small_suite]


def test_list_names_everything(shiftbench):
    code, out, _ = shiftbench("list")
    assert code == 0
    for name in ("esbn-frozen", "lr=0.001", "starter-digits", "open-partial", "resnet20"):
        assert name in out


def test_show_prints_the_schedule_and_draws_it(shiftbench, tmp_path):
    code, out, _ = shiftbench("show", "--stream", "open-set")
    assert code == 0
    assert ["800", "800", "fog@3", "3.0"] in [line.split()[:4] for line in out.splitlines()]
    assert (tmp_path / "results/starter/show/open-set.png").stat().st_size > 10_000


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "shiftbench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "matplotlib", "pydantic", "scipy"}


def test_an_installed_package_adds_an_agent(shiftbench, agent_file, tmp_path, monkeypatch):
    agent_file(CONTRACT_EXAMPLES, "plugin.py")
    metadata = tmp_path / "plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[shiftbench.agents]\nmy-norm = plugin:MyNorm\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    command = [sys.executable, "-m", "shiftbench", "list", "agents"]
    assert "my-norm" in subprocess.check_output(command, text=True, cwd=tmp_path.parent)


def test_a_report_does_not_overwrite_another_folders(shiftbench, small_suite, tmp_path):
    for agent in ("bn", "ptbn"):
        shiftbench(
            "run",
            small_suite,
            "--agent",
            agent,
            "--stream",
            "drift",
            "--workers",
            0,
            "--out",
            agent,
        )
    assert shiftbench("report", "bn", "--out", "ptbn")[0] == 2
    assert shiftbench("report", "bn", "ptbn")[0] == 0
    assert pd.read_csv(tmp_path / "ptbn/scores.csv")["agent"].tolist() == ["ptbn"]
    assert pd.read_csv(tmp_path / "results/report/scores.csv")["agent"].tolist() == ["bn", "ptbn"]
