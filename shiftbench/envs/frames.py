"""A plan's pixels."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions import corrupt
from shiftbench.data import Dataset
from shiftbench.errors import InputError
from shiftbench.files import replacing
from shiftbench.streams import Plan
from shiftbench.streams.draws import groups

MAX_BLOCK_IMAGES = 256
MAX_BLOCK_BYTES = 2**22
GPU_BLOCK_SCALE = 16
"""A GPU renders larger blocks, because each costs as many kernel launches whatever its size."""
MAX_STORED_BYTES = 2**31
"""Longer plans are rendered again for each agent, rather than fill the disk."""
KEPT_FREE_BYTES = 2**28
"""Frames can be rendered again, so they leave this much of a disk to results."""


class Frames:
    """Renders a plan in fixed blocks, so that no pixel depends on how the rows are batched.

    Processes that name the same `store` folder render each block once between them.
    """

    def __init__(
        self, plan: Plan, dataset: Dataset, device: torch.device, store: Path | None = None
    ) -> None:
        self._plan, self._device = plan, device
        self._images = {base: dataset.part(base, plan.split).images for base in plan.bases}
        self.image_shape: tuple[int, ...] = self._images[plan.bases[0]].shape[1:]
        image_bytes = math.prod(self.image_shape)
        self._block_size = max(1, min(MAX_BLOCK_IMAGES, MAX_BLOCK_BYTES // image_bytes))
        self._block_size *= GPU_BLOCK_SCALE if device.type == "cuda" else 1
        self.byte_count = len(plan) * image_bytes
        corrupted = any(domain.corruption for domain in plan.domains)
        worth_storing = corrupted and self.byte_count <= MAX_STORED_BYTES
        self._store = store / plan.fingerprint if store and worth_storing else None
        self._current: tuple[int, Tensor] | None = None

    def render_all(self) -> Tensor:
        """Return every image of the plan, on the device."""
        shape, size = (len(self._plan), *self.image_shape), self._block_size
        images = torch.empty(shape, dtype=torch.uint8, device=self._device)
        for index, block in enumerate(images.split(size)):
            block.copy_(self._render(index))
        return images

    def use_rendered(self, images: Tensor) -> None:
        """Serve every row from `images`, which `render_all` returned for the same plan."""
        self._block_size, self._current = len(images), (0, images)

    def take(self, start: int, stop: int) -> Tensor:
        """The uint8 images of rows `start` up to `stop`, in memory of their own."""
        size = self._block_size
        index, offset = divmod(start, size)
        if stop - start <= size - offset:
            return self._block(index)[offset : offset + stop - start].clone()
        pieces = [
            self._block(index)[max(start - index * size, 0) : stop - index * size]
            for index in range(start // size, (stop - 1) // size + 1)
        ]
        return torch.cat(pieces)

    def _block(self, index: int) -> Tensor:
        if self._current is None or self._current[0] != index:
            self._current = index, self._load_or_render(index)
        return self._current[1]

    def _load_or_render(self, index: int) -> Tensor:
        if self._store is None:
            return self._render(index)
        path = self._store / f"{index}.bytes"
        with suppress(OSError, ValueError):
            rows = min(self._block_size, len(self._plan) - index * self._block_size)
            stored = np.fromfile(path, np.uint8).reshape(rows, *self.image_shape)
            return torch.from_numpy(stored).to(self._device, non_blocking=True)
        block = self._render(index)
        with suppress(OSError, InputError):
            if shutil.disk_usage(self._store.parent).free > KEPT_FREE_BYTES:
                with replacing(path) as scratch:
                    scratch.write_bytes(block.cpu().numpy().data)
        return block

    def _render(self, index: int) -> Tensor:
        if torch.amp.is_autocast_available(kind := self._device.type):
            with torch.autocast(kind, enabled=False):  # an agent's precision changes no pixel
                return self._corrupted(index)
        return self._corrupted(index)

    def _corrupted(self, index: int) -> Tensor:
        span = slice(index * self._block_size, (index + 1) * self._block_size)
        rows, second_severity = self._plan.rows[span], self._plan.second_severity
        block = torch.empty((len(rows), *self.image_shape), dtype=torch.uint8, device=self._device)
        for domain_index, positions in groups(rows["domain"]):
            domain, chosen = self._plan.domains[domain_index], rows[positions]
            images = torch.from_numpy(self._images[domain.base][chosen["image"]]).to(self._device)
            if domain.corruption:
                severity, keys = chosen["severity"].copy(), chosen["key"].copy()
                images = corrupt(images, domain.corruption, severity, keys=keys)
            if domain.second_corruption and second_severity is not None:
                severity = second_severity[span][positions]
                images = corrupt(images, domain.second_corruption, severity, keys=keys)
            block[positions] = images
        return block
