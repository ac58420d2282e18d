"""Runs and checkpoints of users' code are reused only while what it reads is unchanged."""

import sys
import time

import pytest
import torch
from safetensors.torch import save_file

import shiftbench as sb
from shiftbench import import_graph
from shiftbench.agents.spec import parse_agents
from shiftbench.harness import loop, snapshots

AGENT = """
    import os, subprocess
    from pathlib import Path
    from safetensors.torch import load_file
    {top}

    @sb.register("digit")
    class Digit(sb.Agent):
        def setup(self):
            self.batch_count = 0

        def act(self, obs):
            self.batch_count += 1
            digit = int({expression}) if self.batch_count >= {first_batch} else 0
            return torch.eye(10)[[digit] * len(obs["images"])]
"""
RECIPE = """
    import os, subprocess
    {top}

    @sb.register("digit")
    class Digit(sb.Frozen):
        adapts = False

        class Recipe(sb.Recipe):
            def train(self, model, source):
                model.linear.bias.data[int({expression})] = 1000
"""
MODEL_SUITE = """
    dataset = "starter-digits"
    models.own = { architecture = "network.py:Network", domain = "mnist", weights = "empty.pt" }
    streams.drift = { samples = 20, schedule = { kind = "sequence", domains = ["uci"] } }
"""
NETWORK = """
    import os
    from model_settings import DIGIT

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(10))

        def forward(self, x):
            return torch.eye(10)[[DIGIT] * len(x)] + self.bias
"""
RESUMING = """
    import os
    CALLS = []

    @sb.register("digit")
    class Digit(sb.Agent):
        count = 0

        def act(self, obs):
            {statement}
            if self.count == 3 and os.system("rm interrupt 2>/dev/null") == 0:
                raise KeyboardInterrupt
            return torch.eye(10)[[self.count + int(os.environ["DIGIT"])] * len(obs["images"])]
"""
UNOBSERVED = "subprocess.check_output('cat digit.*t', shell=True)"


@pytest.fixture
def set_digit(tmp_path, monkeypatch):
    """Store a digit in every place that an agent may read it from."""
    monkeypatch.chdir(tmp_path)

    def store(digit):
        (tmp_path / "digit.txt").write_text(str(digit))
        (tmp_path / f"flag-{digit}").touch()
        torch.save(torch.tensor(digit), tmp_path / "weights.pt")
        save_file({"digit": torch.tensor(digit)}, tmp_path / "weights.safetensors")
        monkeypatch.setenv("DIGIT", str(digit))

    return store


def get_last_prediction(traces, label="digit"):
    return traces[label, "drift"].samples["prediction"][-1]


@pytest.mark.parametrize(
    ("top", "expression", "first_batch"),
    [
        ("DIGIT = open('digit.txt').read()", "DIGIT", 7),
        (f"DIGIT = {UNOBSERVED}", "DIGIT", 7),
        ("", "os.getenv('DIGIT')", 7),
        ("", "torch.load('weights' + str('.pt'))", 7),
        ("", "load_file('weights.safetensors')['digit']", 7),
        ("", "1 + Path(f'flag-{len(obs) + 1}').exists()", 7),
        ("", UNOBSERVED, 1),
    ],
)
def test_a_changed_input_supersedes_every_run(
    run_jobs, agent_file, set_digit, tmp_path, capfd, top, expression, first_batch
):
    file = agent_file(AGENT.format(top=top, expression=expression, first_batch=first_batch))
    set_digit(1)
    assert get_last_prediction(run_jobs(file, seeds=2)) == 1
    set_digit(2)
    assert get_last_prediction(run_jobs(file)) == 2
    assert sb.load_results(tmp_path / "out").scores["status"].tolist() == ["ok", "superseded"]
    assert "Reusing" not in capfd.readouterr().err
    assert get_last_prediction(run_jobs(file)) == 2
    assert "Reusing 1 of 1" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("top", "expression", "force", "workers"),
    [
        ("DIGIT = os.environ['DIGIT']", "DIGIT", False, 0),
        ("", "torch.load('weights.pt')", False, 1),
        ("", UNOBSERVED, True, 0),
    ],
)
def test_a_changed_input_retrains_the_checkpoint(
    run_jobs, agent_file, set_digit, top, expression, force, workers
):
    file = agent_file(RECIPE.format(top=top, expression=expression))
    checkpoints = []
    for digit in (1, 2, 2):
        set_digit(digit)
        traces = run_jobs(file, force=force, workers=workers)
        assert get_last_prediction(traces) == digit
        checkpoints.append(traces["digit", "drift"].record.checkpoint)
    assert checkpoints[0] != checkpoints[1] == checkpoints[2]


def test_a_changed_model_factory_supersedes_every_agent(
    run_jobs, agent_file, set_digit, small_suite, tmp_path
):
    small_suite.write_text(MODEL_SUITE)
    torch.save({"bias": torch.zeros(10)}, tmp_path / "empty.pt")
    agent_file("import os\nDIGIT = int(os.environ['DIGIT'])", "model_settings.py")
    agent_file(NETWORK, "network.py")
    for digit, agents in [(1, ["bn", "bn:reset_every=9"]), (2, ["bn"])]:
        set_digit(digit)
        assert get_last_prediction(run_jobs(*agents), "bn") == digit
    assert sb.load_results(tmp_path / "out").scores["status"].tolist() == ["ok", "superseded"]


@pytest.mark.parametrize(
    ("statement", "digit", "is_resumed"),
    [
        ("self.count += 1", 1, True),
        ("self.count += 1", 2, False),
        ("Digit.count += 1", 1, False),
        ("CALLS.append(1); self.count = len(CALLS)", 1, False),
        ("self.count = nn.ReLU.count = getattr(nn.ReLU, 'count', 0) + 1", 1, False),
    ],
)
def test_a_job_resumes_only_with_its_whole_state_and_inputs(
    run_jobs, agent_file, set_digit, tmp_path, monkeypatch, capfd, statement, digit, is_resumed
):
    monkeypatch.setattr(snapshots, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_READS", 0)
    file = agent_file(RESUMING.format(statement=statement))
    set_digit(1)
    (tmp_path / "interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        run_jobs(file)
    set_digit(digit)
    predictions = run_jobs(file)["digit", "drift"].samples["prediction"]
    assert predictions[::64].tolist() == [digit + count for count in range(1, 8)]
    assert ("resuming" in capfd.readouterr().err) == is_resumed


@pytest.mark.parametrize("directory", [".", "elsewhere"])
def test_a_large_package_is_hashed_without_being_parsed(
    agent_file, tmp_path, monkeypatch, directory
):
    (package := tmp_path / directory / "large_library").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "elsewhere")])
    file_count = 5 * import_graph.MAX_PARSED_FILES
    (package / "__init__.py").write_text("def load():\n    from . import part0")
    for index in range(file_count):
        (package / f"part{index}.py").write_text(f"from . import part{(index + 1) % file_count}")
    file = agent_file(AGENT.format(top="import large_library", expression="1", first_batch=1))
    start = time.process_time()
    (before,) = parse_agents(file)
    assert time.process_time() - start < 5
    assert list(dict(before.file.sources)) == [file]
    assert parse_agents(file)[0].version == before.version
    (package / "part7.py").write_text("DIGIT = 2")
    assert parse_agents(file)[0].version != before.version
