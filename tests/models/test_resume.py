import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench import resume
from shiftbench.compute import seeded
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.models.checkpoints import read_header
from shiftbench.models.digit_nets import lenet

RECIPES = {
    "lead": {"epochs": 4, "validation_share": 0.2, "batch_size": 16},
    "lstm-affine": {"chunks": 8, "hidden": 4},
    "protonet": {"episodes": 8, "norm": "metabn", "shots": 1, "queries": 1, "halve_every": 3},
}


@pytest.fixture
def steps(monkeypatch):
    """Counts backward passes, and stops the one numbered `steps.fatal` as a kill would."""
    backward = torch.Tensor.backward

    def counted(loss):
        counted.taken += 1
        if counted.taken == counted.fatal:
            raise KeyboardInterrupt
        backward(loss)

    counted.taken, counted.fatal = 0, None
    monkeypatch.setattr(torch.Tensor, "backward", counted)
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    return counted


@pytest.fixture
def model():
    with seeded(0):
        return lenet(channels=3)


@pytest.mark.parametrize("name", RECIPES)
def test_interrupted_training_resumes_to_the_same_checkpoint(
    name, model, digits, steps, tmp_path, monkeypatch
):
    source = sb.ImageSet(digits[:40], np.arange(40) % 10)

    def train(folder):
        monkeypatch.setenv("SHIFTBENCH_DATA", str(tmp_path / folder))
        with torch.inference_mode():  # a caller's mode must not stop training
            agent = sb.make_agent(name, model, source=source, training_seed=7, **RECIPES[name])
        return model_fingerprint(agent.model)

    unbroken = train("unbroken")
    assert steps.taken == 8
    steps.taken, steps.fatal = 0, 5
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    steps.taken, steps.fatal = 0, None
    assert train("broken") == unbroken
    assert steps.taken == 4
    (file,) = (p for p in (tmp_path / "broken/checkpoints").iterdir() if p.suffix != ".lock")
    header = read_header(file)
    assert (header.seed, header.data) == (7, source.fingerprint)
    assert all(f'"{key}"' in header.settings for key in RECIPES[name])


@pytest.mark.parametrize("name", ["shot", "shot+metabn", "lead-offline"])
def test_interrupted_adaptation_resumes_to_the_same_weights(name, model, digits, steps, tmp_path):
    source = sb.ImageSet(digits[:40], np.arange(40) % 10)
    own = {"epochs": 1} if name == "lead-offline" else {}
    agent = sb.make_agent(name, model, source=source, target_epochs=4, target_batch=16, **own)

    def fit(fatal):
        steps.taken, steps.fatal = 0, fatal
        agent.reset()
        with resume.resuming(tmp_path / "progress"):
            agent.fit(torch.from_numpy(digits[:32]))
        return model_fingerprint(agent.model)

    unbroken = fit(None)
    with pytest.raises(KeyboardInterrupt):
        fit(6)
    assert fit(None) == unbroken
    assert steps.taken == 4
