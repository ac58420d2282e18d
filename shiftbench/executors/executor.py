"""What every executor offers."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from importlib.util import find_spec
from typing import ClassVar, TypeVar

import torch
from pydantic import Field

from shiftbench.errors import InputError
from shiftbench.settings import Settings

T = TypeVar("T")
R = TypeVar("R")

WORKER_ENVIRONMENT = {
    # One thread each makes results independent of the number of workers.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # glibc would hand each freed activation back to the kernel, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


class Executor(Settings):
    retries: int = Field(default=1, ge=0, le=100)
    """How often an item starts again after its worker has died."""

    def check(self) -> None:
        """Refuse, before any work is done, an executor that cannot run here."""

    def job_device(self, chosen: torch.device) -> torch.device:
        """Where jobs compute, given where this process does."""
        return chosen

    @abstractmethod
    def map(
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        workers: int | None,
        device: torch.device,
        abandoned: Callable[[], None] | None = None,
    ) -> Generator[tuple[T, R | str], None, None]:
        """Start the items in order, and yield each with its result, or with why its worker died.

        Closing the generator stops every worker.

        Args:
            workers: The most items that run at once. By default, what the hardware allows.
            abandoned: Cleans up, in a worker that sees that this process has been killed.
        """


class Cluster(Executor):
    """Runs jobs on other machines, which see the same files at the same paths."""

    library: ClassVar[str]
    extra: ClassVar[str]

    gpus: float = Field(default=0, ge=0, le=1)
    """Per job."""

    def check(self) -> None:
        if find_spec(self.library) is None:
            raise InputError(
                f"The executor {self.extra!r} needs {self.library}. "
                f'Install it with: pip install "shiftbench[{self.extra}]"'
            )

    def job_device(self, chosen: torch.device) -> torch.device:
        return torch.device("cuda" if self.gpus else "cpu")
