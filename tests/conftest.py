import os
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import shiftbench as sb
from shiftbench.agents.registry import AGENTS
from shiftbench.agents.spec import parse_agents
from shiftbench.compute import seeded
from shiftbench.models.resnets import resnet10

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def shared():
    """The folder of outside reference outputs and datasets, which cannot be committed."""
    folder = os.environ.get("SHIFTBENCH_REFERENCE")
    if not folder:
        pytest.skip("set SHIFTBENCH_REFERENCE to the folder that holds reference/ and data/")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def data_folder(tmp_path_factory):
    """A data folder of the tests' own, so that they never touch the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("data")
        patch.setenv("SHIFTBENCH_DATA", str(folder))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield folder


@pytest.fixture(scope="session")
def starter(data_folder):
    return sb.load_benchmark("starter")


@pytest.fixture(autouse=True)
def _forget_registered_agents():
    before = dict(AGENTS.loaded())
    yield
    AGENTS.loaded().clear()
    AGENTS.loaded().update(before)


@pytest.fixture
def small_suite(tmp_path):
    """A quick suite file over the starter's data and shipped source models."""
    path = tmp_path / "small.toml"
    path.write_text((Path(__file__).parent / "small_suite.toml").read_text())
    return path


@pytest.fixture
def agent_file(tmp_path):
    """Writes a user's file, with the usual imports above the given code."""

    def write(code, name="my_agents.py"):
        path = tmp_path / name
        imports = (
            "import numpy as np\nimport torch\nfrom torch import nn\nimport shiftbench as sb\n"
        )
        path.write_text(imports + textwrap.dedent(code))
        return path

    return write


@pytest.fixture
def network():
    """A small residual network with non-trivial statistics and affines."""
    with seeded(0):
        model = resnet10()
        for module in model.modules():
            if isinstance(module, sb.BatchNorm):
                module.running_mean.normal_(0, 0.3)
                module.running_var.uniform_(0.5, 2)
                module.weight.data.uniform_(0.5, 1.5)
                module.bias.data.normal_(0, 0.2)
    return model.eval()


@pytest.fixture(scope="session")
def digits(starter):
    """1,200 shuffled real images from three domains, as uint8."""
    parts = [starter.dataset.part(domain, "tuning") for domain in ("mnist", "uci", "fonts")]
    return np.random.RandomState(0).permutation(np.concatenate([p.images for p in parts]))[:1200]


BRIEF = {
    **dict.fromkeys(["epochs", "target_epochs", "chunks", "episodes", "shots", "queries"], 1),
    "ways": 2,
    "hidden": 4,
    "views": 2,
}


@pytest.fixture(scope="session")
def brief():
    """Adds to an agent's name the settings that cut its training, or its views, to the least."""

    def shorten(name):
        (spec,) = parse_agents(name)
        return f"{name}:" + ",".join(f"{k}={v}" for k, v in BRIEF.items() if k in spec.values)

    return shorten
