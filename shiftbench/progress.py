"""Progress bars and notices, on standard error."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing import parent_process
from operator import length_hint
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shiftbench.errors import escape_non_utf8

MIN_LINE_INTERVAL_SECONDS, MAX_LINE_INTERVAL_SECONDS = 2.0, 60.0
"""Between these bounds, the interval between progress lines is a tenth of the elapsed time."""

_is_parent_waiting = False


def show_progress_in_worker() -> None:
    """Let this worker report progress, because its parent reports none until it ends."""
    global _is_parent_waiting
    _is_parent_waiting = True


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` and report how many have been processed."""
    with report_progress(description, total or length_hint(items) or None) as set_completed:
        for count, item in enumerate(items, 1):
            yield item
            set_completed(count)


@contextmanager
def report_progress(
    description: str, total: int | None, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets the completed count.

    A terminal or notebook shows a bar, and redirected output gets lines. Worker processes report
    nothing, because their output would interleave with their parent's.
    """
    console = Console(stderr=True)
    if parent_process() and not _is_parent_waiting:
        yield lambda count: None
    elif console.is_interactive or console.is_jupyter:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        bar = Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False)
        with bar:
            task = bar.add_task(escape_non_utf8(description), total=total, completed=completed)
            yield lambda count: bar.update(task, completed=count)
    else:
        log = _ProgressLog(description, total, completed)
        yield log.set_completed
        log.flush()


def notify(message: str) -> None:
    text = escape_non_utf8(message)
    Console(stderr=True).print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ProgressLog:
    """Prints a line at the start, throttled lines as the count rises, and a line at the end."""

    def __init__(self, description: str, total: int | None, completed: int) -> None:
        self._description, self._total, self._completed = description, total, completed
        self._start_time = self._next_line_time = monotonic()
        self._printed_count: int | None = None
        self.flush()

    def set_completed(self, count: int) -> None:
        self._completed = count
        if count == self._total or monotonic() >= self._next_line_time:
            self.flush()

    def flush(self) -> None:
        """Print the current count, unless the last line has it."""
        if self._completed == self._printed_count:
            return
        now = monotonic()
        elapsed = now - self._start_time
        interval = min(max(elapsed / 10, MIN_LINE_INTERVAL_SECONDS), MAX_LINE_INTERVAL_SECONDS)
        self._printed_count, self._next_line_time = self._completed, now + interval
        count = f"{self._completed}/{self._total or '?'}"
        notify(f"{self._description} {count} {timedelta(seconds=round(elapsed))}")
