"""Decoding many images in flat memory."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from shiftbench.errors import InputError

MAX_THREADS = 8
IMAGES_PER_THREAD = 16
MAX_NAMED_FAILURES = 20


def decode_in_order[T](read: Callable[[int], T], count: int, parallel: bool) -> Iterator[T]:
    """Yield `read(0)` to `read(count - 1)`.

    `parallel` is for images that are files of their own. Those fail one by one, so their failures
    are reported together, to be fixed at once.
    """
    if not parallel:
        yield from map(read, range(count))
        return

    def attempt(row: int) -> T | str:
        try:
            return read(row)
        except InputError as error:
            return str(error)

    failures: list[str] = []
    for outcome in _map(attempt, count, _thread_count()):
        if isinstance(outcome, str):
            failures.append(outcome)
            if len(failures) == MAX_NAMED_FAILURES:
                failures.append("There may be more.")
                break
        elif not failures:
            yield outcome
    if failures:
        raise InputError("\n".join(failures))


def _map[T](attempt: Callable[[int], T], count: int, threads: int) -> Iterator[T]:
    if threads == 1:
        yield from map(attempt, range(count))
        return
    # `Executor.map` submits all of its input at once, so give it a little at a time.
    step = threads * IMAGES_PER_THREAD
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, count, step):
            yield from pool.map(attempt, range(start, min(start + step, count)))


def _thread_count() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(chosen) if chosen.isdecimal() else os.cpu_count() or 1, MAX_THREADS))
