"""Tasks on a Ray cluster."""

import logging
import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from pydantic import Field

from shiftbench.errors import InputError
from shiftbench.executors.executor import WORKER_ENVIRONMENT, Cluster, R, T

NEWEST_SUPPORTED_PYTHON = (3, 14)
"""The newest version for which Ray has a build. The `ray` extra is empty on later ones."""
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The second keeps Ray on the loopback address, on every system."""


class Ray(Cluster):
    library = "ray"
    extra = "ray"

    address: str | None = None
    """By default $RAY_ADDRESS. With neither, a cluster is started here for this run."""
    memory_gb: float | None = Field(default=None, gt=0)
    """Reserved for each job."""

    def check(self) -> None:
        try:
            super().check()
        except InputError:
            if sys.version_info[:2] <= NEWEST_SUPPORTED_PYTHON:
                raise
            supported = ".".join(map(str, NEWEST_SUPPORTED_PYTHON))
            raise InputError(
                f"The executor 'ray' is unavailable: Ray has no build for Python "
                f"{sys.version_info[0]}.{sys.version_info[1]}. Use --executor local or slurm, or "
                f'switch to Python {supported} and there run: pip install "shiftbench[ray]"'
            ) from None

    def map(
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        workers: int | None,
        device: torch.device,
        abandoned: Callable[[], None] | None = None,
    ) -> Generator[tuple[T, R | str], None, None]:
        import ray

        waiting = list(reversed(items))
        running: dict[Any, T] = {}
        with self._connected(workers):
            # Ray accepts `max_calls` only here, not in `.options()`. With 1, each task gets a new
            # process, so no job inherits another's patches or GPU memory.
            decorate: Any = ray.remote(
                max_calls=1,
                num_cpus=1,
                num_gpus=self.gpus,
                memory=int((self.memory_gb or 0) * 2**30),
                max_retries=self.retries,
                runtime_env={"env_vars": WORKER_ENVIRONMENT},
            )
            task, shared = decorate(_call), ray.put(function)
            try:
                while waiting or running:
                    while waiting and len(running) < (workers or len(items)):
                        item = waiting.pop()
                        running[task.remote(shared, item)] = item
                    for done in ray.wait(list(running))[0]:
                        try:
                            result = ray.get(done)
                        except ray.exceptions.RayError as error:
                            result = str(error)
                        yield running.pop(done), result
            finally:
                for unfinished in running:
                    ray.cancel(unfinished, force=True)

    @contextmanager
    def _connected(self, workers: int | None) -> Iterator[None]:
        import ray

        if ray.is_initialized():
            yield
            return
        try:
            if address := self.address or os.environ.get("RAY_ADDRESS"):
                try:
                    ray.init(address, logging_level=logging.WARNING)
                except (ConnectionError, ValueError) as error:
                    raise InputError(f"Cannot reach Ray at {address!r}: {error}") from None
            else:
                start_private_cluster(workers)
                if self.gpus and not ray.cluster_resources().get("GPU"):
                    raise InputError(
                        "Ray finds no GPU here. Give a cluster: ray:address=HOST:PORT."
                    )
            yield
        finally:
            ray.shutdown()


def start_private_cluster(cpus: int | None) -> None:
    """A cluster of this machine alone, which talks to no other."""
    import ray

    # Even with usage statistics off, the API server asks cloud metadata addresses where it runs.
    # Tasks do not need that server, and Ray has no option to leave it out.
    with (
        patch.dict(os.environ, PRIVATE),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=2**29,
            logging_level=logging.WARNING,
        )


def _call(function: Callable[[T], R], item: T) -> R:
    return function(item)
