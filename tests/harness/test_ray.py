import os
import sys
from importlib.util import find_spec

import pytest
import torch

from shiftbench.errors import InputError
from shiftbench.executors import executor, parse_executor, ray


@pytest.mark.parametrize(("offset", "message"), [(0, "needs ray"), (-1, "no build for Python")])
def test_missing_ray_names_cause(monkeypatch, offset, message):
    monkeypatch.setattr(executor, "find_spec", lambda _: None)
    monkeypatch.setattr(ray, "NEWEST_SUPPORTED_PYTHON", (3, sys.version_info.minor + offset))
    with pytest.raises(InputError, match=message):
        parse_executor("ray")


@pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")
def test_each_task_gets_new_process(monkeypatch):
    def patch_process(item):
        previous = os.environ.get("PATCHED_BY")
        os.environ["PATCHED_BY"] = item
        return previous

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    results = parse_executor("ray").map(patch_process, ["a", "b"], 1, torch.device("cpu"))
    assert dict(results) == {"a": None, "b": None}
