"""Loading a user's agent afresh, in this process or in another."""

import pickle
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from shiftbench.agents.agent import Frozen
from shiftbench.agents.registry import AGENTS, FROZEN_SUFFIX, IMPORT_SEED, AgentFile
from shiftbench.agents.spec import AgentSpec, named_agent
from shiftbench.code_state import CodeState
from shiftbench.compute import seeded
from shiftbench.errors import InputError
from shiftbench.import_graph import is_in_large_package
from shiftbench.inputs import Recording, record_inputs
from shiftbench.patches import LibrarySnapshot
from shiftbench.settings import Settings
from shiftbench.user_code import find_new_user_modules, run_sources


class PackedSpec(NamedTuple):
    """An `AgentSpec` that can be sent to a process without running its code there."""

    file: AgentFile | None
    content: bytes


def pack_spec(spec: AgentSpec) -> PackedSpec:
    if spec.file:
        reference = replace(spec, agent=Frozen, settings=Settings(), recipe=None)
        return PackedSpec(spec.file, cloudpickle.dumps(replace(reference, file=None)))
    with ExitStack() as stack:
        # A worker cannot import a module that was loaded by path, as test runners load theirs.
        for name in {cls.__module__ for cls in spec.user_classes} & sys.modules.keys():
            if name != "__main__" and not _is_importable(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return PackedSpec(None, cloudpickle.dumps(spec))


@contextmanager
def open_spec(source: AgentSpec | PackedSpec) -> Iterator[AgentSpec]:
    """Yield the agent, after running its file again as it was when it was first read."""
    with ExitStack() as stack:
        with seeded(IMPORT_SEED):
            spec = source if isinstance(source, AgentSpec) else pickle.loads(source.content)
            if file := source.file:
                if not file.path.parent.is_dir():
                    raise InputError(f"A worker cannot see {file.path}. Put it on a shared disk.")
                registered = dict(AGENTS.loaded())
                try:
                    stack.enter_context(run_sources(file.path, file.module, dict(file.sources)))
                    names = [spec.name, spec.name.removesuffix(FROZEN_SUFFIX)]
                    loaded = named_agent(spec.name, dict.fromkeys(names, spec.arguments), {})
                finally:
                    AGENTS.loaded().update(registered)
                classes = {name: getattr(loaded, name) for name in ("agent", "settings", "recipe")}
                spec = replace(spec, file=file, **classes)
        yield spec


@contextmanager
def observe_spec(source: AgentSpec | PackedSpec) -> Iterator[tuple[AgentSpec, Recording]]:
    """`open_spec`, with a recording of what the agent reads and of changes to global state."""
    modules_before = dict(sys.modules)
    with record_inputs() as recording, open_spec(source) as spec:
        recording.packages = spec.packages
        known_files = dict(spec.file.sources) if spec.file else {}

        def read_state(packages: Collection[str]) -> CodeState:
            modules = find_new_user_modules(modules_before)
            roots = [*spec.user_classes, spec.settings, spec.recipe, *modules.values()]
            return CodeState(roots, packages)

        # A large package outside site-packages may be the user's own, and hold its state.
        imported = {name.partition(".")[0] for name in find_new_user_modules(modules_before)}
        watched = spec.packages | imported
        libraries, state = LibrarySnapshot(), read_state(watched)
        recording.has_global_changes = lambda: (
            libraries.has_changed() or read_state(watched).fingerprint != state.fingerprint
        )
        directories = [Path.cwd(), *(file.parent for file in known_files)]
        recording.add_named_files(read_state(spec.packages).texts, directories)
        yield spec, recording
        for module in find_new_user_modules(modules_before).values():
            if file_name := vars(module).get("__file__"):
                path = Path(file_name).absolute()
                if path not in known_files and not is_in_large_package(path):
                    recording.add_input("file", str(path))


def _is_importable(name: str) -> bool:
    return any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
