"""The key of a job: a fingerprint of everything that is known to affect it before it runs."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from importlib import metadata
from importlib.resources import files
from pathlib import Path

from torch import nn

import shiftbench
from shiftbench.agents.spec import AgentSpec
from shiftbench.code_state import CodeState
from shiftbench.edits import edited_files
from shiftbench.errors import NotApplicable
from shiftbench.fingerprint import fingerprint
from shiftbench.harness.jobs import Job
from shiftbench.import_graph import LIBRARIES, import_graph, is_installed
from shiftbench.inputs import Inputs
from shiftbench.models.catalogue import user_file
from shiftbench.progress import notify
from shiftbench.source_code import find_class_file, fingerprint_packages, list_user_classes
from shiftbench.store import Cell
from shiftbench.suites import Benchmark
from shiftbench.traces import MODEL_INPUT_PREFIX, AgentFacts

LEAVE_ANSWERS_ALONE = {
    *("api", "boards", "cli", "papers", "preview", "progress", "report", "scaffold", "store"),
    *("tuning", "verification", "agreement", "audit", "packs", "table_check", "verdict"),
    *("baselines", "leaderboards"),
}
"""Parts of the package. Any other, and any new one, is taken to affect answers."""


def _package_fingerprint(root: Path, without: Iterable[str] = ()) -> str:
    parts = (part for part in sorted(root.iterdir()) if part.stem not in without)
    paths = (path for part in parts for path in [part, *sorted(part.rglob("*"))])
    return fingerprint(*(path.read_bytes() for path in paths if path.suffix == ".py"))


# Taken at import, so that it describes the code that this process runs.
LIBRARY = fingerprint(
    _package_fingerprint(Path(shiftbench.__file__).parent, LEAVE_ANSWERS_ALONE),
    _package_fingerprint(Path(str(files("shiftbench.baselines")))),
    [metadata.version(name) for name in LIBRARIES.values()],
    sys.version_info[:3],
)


class Keys:
    """`cells` holds a fingerprint of all that the jobs of each stream and seed have in common."""

    def __init__(
        self, benchmark: Benchmark, models: Mapping[str, nn.Module], cells: Mapping[Cell, str]
    ) -> None:
        self._benchmark, self._cells = benchmark, cells
        self._model_inputs = {name: self._describe_model(name, models[name]) for name in models}
        self._is_reusable: dict[int, bool] = {}
        self._hash_file = cache(lambda file: fingerprint(file.read_bytes()))

    def get_model_inputs(self, stream: str) -> Inputs:
        """Return the fingerprint of the stream's source model in memory, if it is a user's."""
        return self._model_inputs[self._benchmark.suite.model_of(stream)]

    def add_key(self, job: Job, agent: AgentFacts) -> Job:
        """Return `job` with its key, or unchanged if no key could cover its agent."""
        spec = job.spec
        if id(spec) not in self._is_reusable:
            if reason := _find_reuse_obstacle(spec):
                notify(f"Runs of {spec.label} are not reused: {reason}.")
            self._is_reusable[id(spec)] = reason is None
        if not self._is_reusable[id(spec)]:
            return job
        key = fingerprint(
            LIBRARY,
            self._cells[job.cell],
            self.get_model_inputs(job.stream),
            [agent.code, agent.state, agent.revision, agent.label, agent.settings],
            [spec.agent.__qualname__, spec.frozen],
            job.weights and self._hash_file(job.weights),
            self._fingerprint_source_data(spec, job.stream),
        )
        return replace(job, key=key)

    def _describe_model(self, name: str, model: nn.Module) -> Inputs:
        classes = list_user_classes(type(layer) for layer in model.modules())
        if not classes and not user_file(self._benchmark.suite.models[name].architecture):
            return {}
        packages: dict[str, list[Path]] = {}
        for file in sorted(set(filter(None, map(find_class_file, classes)))):
            packages |= {file.name: [file]} if is_installed(file) else import_graph(file).packages
        state = CodeState([model]).fingerprint
        return {MODEL_INPUT_PREFIX + name: fingerprint(state, fingerprint_packages(packages))}

    def _fingerprint_source_data(self, spec: AgentSpec, stream: str) -> str | None:
        model = self._benchmark.suite.model_of(stream)
        try:
            return self._benchmark.source_data(model).fingerprint if spec.prepares else None
        except NotApplicable:  # the job will say so
            return None


def _find_reuse_obstacle(spec: AgentSpec) -> str | None:
    """Return why the agent's file does not describe the class in memory, if it does not."""
    for cls in () if spec.file else spec.user_classes:
        if not (file := find_class_file(cls)):
            return f"{cls.__name__} is not defined in a file"
        for edited in sorted(edited_files(import_graph(file))):
            return f"{edited.name}, or what it imports, changed after Python started"
    return None
