"""Whether a suite evaluates the same source model on the same images as a shipped one."""

from contextlib import suppress
from functools import cache, partial

from shiftbench.errors import InputError
from shiftbench.files import shipped_boards
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.store import stored_traces
from shiftbench.suites.benchmark import Benchmark
from shiftbench.suites.suite import Suite, read_suite


def declares_same_inputs(first: Suite, second: Suite) -> bool:
    return (first.dataset, first.models) == (second.dataset, second.models)


def has_shipped_inputs(benchmark: Benchmark, shipped: Suite) -> bool:
    """Check whether any stream has the image and model fingerprints of `shipped`'s results.

    Shipped results are shown beside a run only if both fingerprints match, so this is true
    whenever they are.
    """
    expected, suite = _read_fingerprints(shipped), benchmark.suite
    fingerprint_model = cache(partial(_get_model_fingerprint, benchmark))
    for stream in suite.streams:
        # A stream that cannot be loaded has no run. Running it reports the error.
        with suppress(InputError):
            data = benchmark.data_fingerprint(benchmark.plan(stream, 0))
            if data in expected and fingerprint_model(suite.model_of(stream)) in expected[data]:
                return True
    return False


def _get_model_fingerprint(benchmark: Benchmark, name: str) -> str | None:
    """Return None for a model that is not trained yet: a shipped model's checkpoint exists."""
    if benchmark.suite.models[name].needs_training:
        checkpoint = benchmark.source_checkpoint(name)
        if not checkpoint.find(benchmark.checkpoint_cache, benchmark.checkpoint_folders):
            return None
    return model_fingerprint(benchmark.source_model(name))


def _read_fingerprints(shipped: Suite) -> dict[str, set[str]]:
    """Return, by data fingerprint, the source models of results measured on `shipped`'s inputs."""
    fingerprints: dict[str, set[str]] = {}
    for directory in shipped_boards().values():
        suite = read_suite(directory / "suite.toml")
        for stream in suite.streams if declares_same_inputs(suite, shipped) else ():
            for trace in stored_traces(directory, (stream, 0)):
                conditions = trace.record.conditions
                fingerprints.setdefault(conditions.data, set()).add(conditions.source_model)
    return fingerprints
