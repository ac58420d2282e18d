"""Whether a stream's scores can stand beside published figures."""

from typing import Any

from shiftbench.data.published.corrupted import holds_published_images
from shiftbench.streams import Plan
from shiftbench.suites.benchmark import Benchmark
from shiftbench.suites.suite import Suite, find_suite, read_suite

PUBLISHED_SUITES = ("cifar10-c", "cifar100-c", "imagenet-c")
"""Each is named after its dataset, and its streams after the protocols that they follow."""
LEAVE_ANSWERS_ALONE = {"protocol", "description", "model", "clean_probe", "reuse_images"}


def published_protocol(benchmark: Benchmark, stream: str, plan: Plan) -> str | None:
    """The protocol whose settings, source model and images the stream has, whatever its name."""
    suite = benchmark.suite
    options = {"name": suite.dataset} if isinstance(suite.dataset, str) else suite.dataset
    if options["name"] not in PUBLISHED_SUITES or plan.split != "scored":
        return None
    parts = [benchmark.dataset.part(base, plan.split) for base in plan.bases]
    if not holds_published_images(options, parts, benchmark.root, benchmark.file.parent):
        return None
    shipped, wanted = read_suite(find_suite(options["name"])), _essence(suite, stream)
    return next((name for name in shipped.streams if _essence(shipped, name) == wanted), None)


def _essence(suite: Suite, stream: str) -> tuple[dict[str, Any], ...]:
    return (
        suite.stream(stream).model_dump(exclude=LEAVE_ANSWERS_ALONE),
        suite.models[suite.model_of(stream)].model_dump(exclude={"domain"}),
    )
