"""Training a suite's checkpoints afresh."""

from collections.abc import Sequence
from pathlib import Path

from shiftbench.agents.spec import AgentName
from shiftbench.agents.tuned import apply_shipped_tuning
from shiftbench.compute import Device, resolve_device
from shiftbench.errors import InputError, NotApplicable
from shiftbench.files import StrPath, make_folder, shipped_boards
from shiftbench.harness.checkpointing import Trainer
from shiftbench.harness.selection import select_agents
from shiftbench.progress import notify
from shiftbench.suites import Benchmark, load_benchmark


def train(
    suite: StrPath = "starter",
    agents: Sequence[AgentName] | None = None,
    *,
    out: StrPath | None = None,
    data: StrPath | None = None,
    device: Device = "auto",
) -> Path:
    """Train checkpoints into `out/checkpoints`, and return the suite file that uses them.

    With no agents named, this trains the source models and then every agent of the suite that
    has a checkpoint of its own. With agents named, it trains only theirs.

    Args:
        out: By default `trained/<suite>` for a shipped suite, and a `.toml` file's own folder.
    """
    benchmark = load_benchmark(suite, data)
    target = resolve_device(device)
    suite_with_tuning = apply_shipped_tuning(benchmark)
    specs = select_agents(suite_with_tuning, agents) if agents or benchmark.suite.agents else []
    for spec in specs:
        if agents and spec.recipe is None:
            raise InputError(f"{spec.name} has no checkpoint of its own to train.")
    if out is None:
        out = Path("trained", suite) if str(suite) in shipped_boards() else benchmark.file.parent
    benchmark = _moved(benchmark, Path(out).expanduser())
    folder = benchmark.checkpoint_folders[0]
    trainer = Trainer(benchmark, target)
    trainer.note_agents(specs)
    recipes = [spec.recipe for spec in specs]
    distinct = [s for index, s in enumerate(specs) if s.recipe and s.recipe not in recipes[:index]]
    for name, source in benchmark.suite.models.items():
        if not agents and source.needs_training:
            trainer.train_source_model(name, folder)
        elif not agents:
            notify(f"The model {name} needs no training.")
        trainer.provide_source_model(name)
        for spec in distinct:
            result = trainer.train_recipe(spec, name, folder)
            if isinstance(result, Path):
                continue
            if result.status == "failed":
                raise InputError(str(result.error))
            if agents:
                raise NotApplicable(str(result.error))
            notify(f"Not trained for the model {name}: {result.error}")
    return benchmark.file


def _moved(benchmark: Benchmark, folder: Path) -> Benchmark:
    """The benchmark with a copy of its suite file in `folder`, where checkpoints are looked up."""
    if folder.resolve() != benchmark.file.parent.resolve() and (
        paths := benchmark.relative_paths()
    ):
        raise InputError(
            f"A copy of the suite in {folder} would not find {paths[0]}, which is relative to "
            f"{benchmark.file.parent}. Leave out --out, or make the suite's paths absolute."
        )
    file, text = make_folder(folder) / benchmark.file.name, benchmark.file.read_bytes()
    if not file.exists():
        file.write_bytes(text)
    elif file.read_bytes() != text:
        raise InputError(f"{file} is a different suite. Train that, or choose another --out.")
    return Benchmark(benchmark.suite, file, benchmark.root)
