import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import shiftbench as sb
from shiftbench.agents.registry import AGENTS
from shiftbench.agreement import disagreements
from shiftbench.files import shipped_boards
from shiftbench.report.board import unrun_board_text, write_board
from shiftbench.store import holds_traces, pack_traces, stored_traces
from shiftbench.table_check import check_tables

pytestmark = pytest.mark.usefixtures("no_plots")

OUTSIDER = """
from pathlib import Path
from neighbour import SCALE

Path("was-run").touch()

@sb.register("outsider")
class Outsider(sb.Frozen):
    adapts = False

    class Recipe(sb.Recipe):
        def train(self, model, source):
            sb.classifier_of(model).bias.data *= SCALE
"""


@pytest.fixture
def board(shipped, run_into):
    sb.publish(run_into("run", "little", "bn", "tent"), out=shipped)
    return shipped


def failures(*folders, **options):
    found = sb.verify(*folders, device="cpu", **options).failures
    return "\n".join(f"{finding.subject}: {finding.detail}" for finding in found)


def change_a_weight(path, target):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    next(t for t in tensors.values() if t.is_floating_point()).view(-1)[0] += 0.01
    target.parent.mkdir(exist_ok=True)
    save_file(tensors, target, metadata)


def rewrite(board, label, change):
    """Edit a trace, and make the tables follow."""
    pack_traces(board, [change(t) if t.label == label else t for t in stored_traces(board)])
    write_board(sb.load_results(board), board)


def with_columns(trace, **columns):
    return replace(trace, samples=trace.samples | columns)


def test_honest_results_pass_and_say_what_was_redone(board):
    for folder in ("little", "run"):
        verification = sb.verify(folder, sample=1)
        assert verification, str(verification)
        assert "1 of 2 runs were redone" in str(verification)


def test_an_edited_table_is_caught(board):
    for folder in (board, Path("run")):
        scores = pd.read_csv(folder / "scores.csv")
        scores.loc[scores["agent"] == "tent", "accuracy"] += 0.001
        scores.to_csv(folder / "scores.csv", index=False)
        assert "scores.csv: accuracy is" in (found := failures(folder, sample=0))
        assert "agent tent, stream drift, seed 0" in found
    readme, score = board / "README.md", f"{100 * scores['score'][0]:.1f}"
    readme.write_text(readme.read_text("utf-8").replace(score, "99.9"), "utf-8")
    assert "README.md: line" in failures(board, sample=0)


def test_edited_answers_are_caught_by_the_rerun(board):
    def improve(trace):
        prediction, target = trace.samples["prediction"].copy(), trace.samples["target"]
        last_wrong = np.flatnonzero(prediction != target)[-4:]
        prediction[last_wrong] = target[last_wrong]
        return with_columns(trace, prediction=prediction)

    rewrite(board, "tent", improve)
    assert not failures(board, sample=0)
    assert failures(board).startswith("tent on drift, seed 0: accuracy:")


def test_edited_labels_and_access_are_caught_without_a_rerun(board):
    def offline(trace):
        agent = trace.record.agent.model_copy(update={"mode": "offline"})
        return replace(trace, record=trace.record.model_copy(update={"agent": agent}))

    rewrite(board, "tent", lambda t: with_columns(t, target=t.samples["prediction"]))
    rewrite(board, "bn", offline)
    found = failures(board, sample=0)
    assert "tent on drift, seed 0: target:" in found
    assert "bn: mode:" in found


def test_a_changed_weight_is_caught(board):
    for path in shipped_boards()["starter"].glob("checkpoints/source-*"):
        change_a_weight(path, board / "checkpoints" / path.name)
    assert "source_model:" in failures(board)


def test_results_cannot_bring_their_own_source_model(shipped, suite, run_into):
    for path in shipped_boards()["starter"].glob("checkpoints/source-*"):
        change_a_weight(path, Path("checkpoints", path.name))
    run_into("run", suite, "bn")
    shutil.move("checkpoints", "run")
    assert "source_model:" in failures("run")


def test_a_changed_stream_is_caught(board):
    copy = shutil.copytree(board, Path("copy"))
    text = (board / "suite.toml").read_text().replace('"gaussian_noise"', '"fog"')
    (copy / "suite.toml").write_text(text)
    assert "streams.drift.schedule.domains differs" in failures(copy, sample=0)
    (board / "suite.toml").write_text(text)
    assert "plan:" in failures(board)


def test_what_is_missing_is_not_a_pass(suite, run_into):
    folder = run_into("run", suite, "bn")
    assert "--suite" in sb.verify(folder).unchecked[0].detail
    assert sb.verify(folder, suite=suite, sample=0)
    suite.write_text(suite.read_text().replace("epochs = 50", "epochs = 51"))
    verification = sb.verify(folder, suite=suite)
    assert not verification
    assert not verification.failures
    assert "source model 'ten-digits' is not on this machine" in str(verification)


def test_an_outside_entry_is_one_folder_whose_code_runs_only_on_request(
    shipped, run_into, agent_file, tmp_path
):
    file = agent_file(OUTSIDER, "outsider.py")
    Path("neighbour.py").write_text("SCALE = 2")
    run_into("run", "little", file)
    del AGENTS.loaded()["outsider"]
    with pytest.raises(sb.InputError, match="--agent"):
        sb.publish("run", out="entry")
    sb.publish("run", out="entry", agents=file)
    for name in ("outsider.py", "neighbour.py", "was-run"):
        Path(name).unlink()
    del AGENTS.loaded()["outsider"]

    copy, elsewhere = "entry/agents/outsider/outsider.py", tmp_path / "other data"
    assert f"--agent {copy}" in sb.verify("entry").unchecked[0].detail
    assert not Path("was-run").exists()
    verification = sb.verify("entry", agents=[copy], data=elsewhere)
    assert verification, str(verification)
    neighbour = Path("entry/agents/outsider/neighbour.py")
    neighbour.write_text("SCALE = 2.0001")
    assert "not the code" in sb.verify("entry", agents=[copy], sample=0).unchecked[0].detail
    neighbour.write_text("SCALE = 2")
    (checkpoint,) = Path("entry").glob("checkpoints/*")
    change_a_weight(checkpoint, checkpoint)
    assert "outsider: checkpoint:" in failures("entry", agents=[copy])


def test_a_label_is_never_taken_for_a_file(board, agent_file):
    def rename(trace):
        agent = trace.record.agent.model_copy(update={"label": "outsider.py"})
        return replace(trace, record=trace.record.model_copy(update={"agent": agent}))

    agent_file("open('was-run', 'w')", "outsider.py")
    rewrite(board, "tent", rename)
    assert sb.verify(board, sample=0).unchecked
    assert not Path("was-run").exists()


def test_publishing_adds_and_refuses_what_is_not_comparable(board, suite, run_into):
    results = sb.publish(run_into("more", "little", "ptbn"), out=board)
    assert [trace.label for trace in results.traces] == ["bn", "ptbn", "tent"]
    before = (board / "traces/drift.0.xz").read_bytes()
    suite.write_text(suite.read_text().replace("256", "200"))
    with pytest.raises(sb.InputError, match="plan of stream 'drift' differs"):
        sb.publish(run_into("shorter", suite, "bn"), out=board)
    assert (board / "traces/drift.0.xz").read_bytes() == before


def test_runs_that_drift_apart_pass_and_one_sided_or_early_changes_do_not():
    (stored,) = stored_traces(Path(__file__).parents[1] / "report/format-1")
    target, prediction = stored.samples["target"], stored.samples["prediction"]

    def fields(fixed, broken):
        changed = prediction.copy()
        changed[fixed], changed[broken] = target[fixed], (target[broken] + 1) % 6
        found = disagreements(with_columns(stored, prediction=changed), stored)
        return {text.partition(":")[0] for text in found}

    right, wrong = (np.flatnonzero((target < 6) & ((target == prediction) == h)) for h in (1, 0))
    assert fields(wrong[-30:], right[-25:]) == set()
    assert "accuracy" in fields(wrong[-30:], [])
    assert "prediction" in fields(wrong[-6:], right[:6])


@pytest.mark.parametrize("name", [n for n, path in shipped_boards().items() if holds_traces(path)])
def test_a_shipped_boards_tables_follow_from_its_traces(name, monkeypatch):
    monkeypatch.undo()  # the README lists the plots
    folder = shipped_boards()[name]
    findings = list(check_tables(stored_traces(folder), folder, shipped=True))
    assert ("scores.csv", "ok") in [(finding.subject, finding.status) for finding in findings]
    assert [finding for finding in findings if finding.status not in ("ok", "note")] == []


def test_the_shipped_starter_board_verifies_from_the_command_line(tmp_path):
    command = [sys.executable, "-m", "shiftbench", "verify", "--device", "cpu", "--agent", "tent"]
    command += ["--agent", "esbn", "--stream", "open-partial", "--seed", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 of " in done.stdout
    assert "the rerun agrees" in done.stdout


def test_every_suite_without_results_says_so():
    boards = [board for board in shipped_boards().values() if not holds_traces(board)]
    assert boards
    for board in boards:
        readme = Path(__file__).parents[2] / "leaderboards" / board.name / "README.md"
        assert readme.read_text("utf-8") == unrun_board_text(board / "suite.toml", readme.parent)
