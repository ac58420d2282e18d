"""Training loops that carry on after a kill, and end as if there had been none."""

import shutil
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count, islice
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from shiftbench.files import replacing
from shiftbench.inputs import adopt_inputs, get_recording
from shiftbench.progress import notify, track

SECONDS_BETWEEN_SAVES = 30.0

_files: ContextVar[Iterator[Path] | None] = ContextVar("files", default=None)


@contextmanager
def resuming(folder: Path) -> Iterator[None]:
    """Let the loops inside keep their progress in `folder`, which is removed once all succeed.

    The folder's name must cover everything that the loops depend on.
    """
    token = _files.set(folder / f"loop-{index}.pt" for index in count())
    try:
        yield
    finally:
        _files.reset(token)
    shutil.rmtree(folder, ignore_errors=True)


def resumable[T](
    items: Iterable[T], description: str, *state: Any, total: int | None = None
) -> Iterator[T]:
    """`track` for a training loop. After a kill, it skips the items that were finished.

    Args:
        items: They must be the same in every run.
        state: All that the loop changes: modules, optimisers, schedulers, and dicts of tensors
            and numbers. PyTorch's global generators are included, but no others.
    """
    files = _files.get()
    file = next(files) if files else None
    total = len(items) if isinstance(items, Sized) else total
    items, done = iter(items), 0
    saved = torch.load(file, weights_only=True) if file and file.exists() else None
    if saved and adopt_inputs(saved.get("inputs", {})):
        done = saved["done"]
        notify(f"{description}: resuming after {done:,}.")
        next(islice(items, done, done), None)
        _restore(state, saved)
    saved_at = monotonic()
    for item in track(items, description, None if total is None else total - done):
        yield item
        done += 1
        if file and monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
            recording = get_recording()
            if recording and recording.has_global_changes():
                notify(
                    f"{description} cannot resume: it changes module-level or class-level state."
                )
                file = None
                continue
            progress = {"done": done, "inputs": recording.inputs if recording else {}}
            with replacing(file) as scratch:
                torch.save(_snapshot(state) | progress, scratch)
            saved_at = monotonic()


def _snapshot(state: Iterable[Any]) -> dict[str, Any]:
    return {
        "parts": [part if isinstance(part, dict) else part.state_dict() for part in state],
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def _restore(state: Iterable[Any], saved: dict[str, Any]) -> None:
    for part, values in zip(state, saved["parts"], strict=True):
        (part.update if isinstance(part, dict) else part.load_state_dict)(values)
    torch.set_rng_state(saved["cpu"])
    torch.cuda.set_rng_state_all(saved["cuda"])
