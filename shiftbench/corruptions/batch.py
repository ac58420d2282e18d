"""What a corruption works on, and the ways in which it follows a continuous severity."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.draws import Draws


@dataclass(frozen=True)
class Batch:
    """Images with their severities, their draws and one corruption's constants.

    Whatever is one number per image stays in NumPy, so that branching on it is free.
    """

    pixels: Tensor  # float32 [B,C,H,W] on the 0…255 scale. Corruptions must not write to it.
    severity: np.ndarray
    draws: Draws
    constants: Mapping[str, np.ndarray]  # Each parameter at the levels 0…5.

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[2], self.pixels.shape[3]

    def __getitem__(self, rows: np.ndarray) -> "Batch":
        pixels = self.pixels.index_select(0, self.tensor(rows, torch.int64))
        return Batch(pixels, self.severity[rows], self.draws[rows], self.constants)

    def clip_severity(self, low: float, high: float) -> "Batch":
        return replace(self, severity=self.severity.clip(low, high))

    def interpolate(self, by_level: np.ndarray) -> np.ndarray:
        """Each image's value, on the straight line between its two neighbouring levels."""
        return np.interp(self.severity, np.arange(len(by_level)), by_level)

    def parameter(self, name: str) -> np.ndarray:
        return self.interpolate(self.constants[name])

    def factor(self, name: str) -> Tensor:
        """A parameter, shaped to combine with the pixels."""
        return self.per_image(self.parameter(name))

    def per_image(self, values: np.ndarray) -> Tensor:
        """[B] or [B,C] → [B,1,1,1] or [B,C,1,1] beside the pixels."""
        return self.tensor(values).reshape(len(values), -1, 1, 1)

    def tensor(self, values: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.pixels.device)


def level_weights(positions: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """[B, levels]: the share of each whole level in a fade to each position."""
    return np.maximum(0, 1 - np.abs(positions[:, None] - levels))


def neighbouring_levels(positions: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each whole level that some position is next to, with its share for every image."""
    levels = np.union1d(np.floor(positions), np.ceil(positions)).astype(int)
    return zip(levels.tolist(), level_weights(positions, levels).T, strict=True)


def mix(batch: Batch, *parts: tuple[np.ndarray, Callable[[Batch], Tensor]]) -> Tensor:
    """Fade between clipped results, given as (share per image, function).

    The input makes up whatever share is left. A function sees only the images that need it.
    """
    for share, render in parts:
        if (share == 1).all():
            return render(batch)
    mixed = batch.pixels * batch.per_image(1 - np.sum([share for share, _ in parts], axis=0))
    for share, render in parts:
        if len(rows := np.flatnonzero(share)):
            result = render(batch[rows]).clamp(0, 255).mul_(batch.per_image(share[rows]))
            mixed = mixed.expand(-1, result.shape[1], -1, -1)  # Grey may come back in colour.
            mixed = mixed.index_add(0, batch.tensor(rows, torch.int64), result)
    return mixed


def fade_in(batch: Batch, render: Callable[[Batch], Tensor]) -> Tensor:
    """For corruptions with no gentle setting: below severity 1, fade from the input to level 1."""
    return mix(batch.clip_severity(1, np.inf), (batch.severity.clip(max=1), render))
