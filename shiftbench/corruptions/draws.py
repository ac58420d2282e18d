"""Random numbers that are a pure function of an image's noise key.

The generator is SplitMix64, whose n-th word needs no earlier one, so a whole batch is a few
integer tensor operations that give the same bits on every device. Stored results depend on
every detail here, the purposes that callers name included.
"""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

# Torch has no uint64 arithmetic. int64 wraps to the same bits.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_FRACTION_BITS = 23  # The most that leave (n + ½) / 2**bits exact in float32.
_HOST = torch.device("cpu")


def splitmix64(states: Tensor, count: int) -> Tensor:
    """The first `count` words of the generator from each state: int64 [B] → [B, count]."""
    words = states[:, None] + torch.arange(1, count + 1, device=states.device) * _INCREMENT
    _xor_shift(words, 30).mul_(_MULTIPLIERS[0])
    _xor_shift(words, 27).mul_(_MULTIPLIERS[1])
    return _xor_shift(words, 31)


def _xor_shift(words: Tensor, bits: int) -> Tensor:
    # The mask clears the copies of the sign that a signed shift brings in.
    return words.bitwise_xor_((words >> bits).bitwise_and_(2 ** (64 - bits) - 1))


def keys_from_seed(seed: int, count: int) -> np.ndarray:
    """The noise keys of positions 0…count−1."""
    return splitmix64(torch.tensor([seed], device=_HOST), count)[0].numpy() & (2**63 - 1)


def normal_quantile(uniform: Tensor) -> Tensor:
    """The standard normal value below which this share of draws fall."""
    return uniform.mul(2).sub_(1).erfinv_().mul_(math.sqrt(2))  # Five times faster than ndtri.


@dataclass(frozen=True)
class Draws:
    """The draws of some images. Each corruption and purpose has a stream of its own."""

    keys: np.ndarray
    corruption: str
    device: torch.device

    def __getitem__(self, rows: np.ndarray) -> "Draws":
        return replace(self, keys=self.keys[rows])

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """float32 [B, *shape], strictly between 0 and 1."""
        count = math.prod(shape)
        stream = zlib.crc32(f"{self.corruption}/{purpose}".encode())
        hashed_keys = splitmix64(torch.from_numpy(self.keys), 1)[:, 0]
        states = splitmix64(hashed_keys ^ stream, 1)[:, 0].to(self.device)
        halves = splitmix64(states, (count + 1) // 2).view(torch.int32)[:, :count]
        fractions = halves.bitwise_and_(2**_FRACTION_BITS - 1).float()
        return fractions.add_(0.5).mul_(2.0**-_FRACTION_BITS).reshape(len(self.keys), *shape)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """float32 [B, *shape], standard normal."""
        return normal_quantile(self.uniform(purpose, *shape))

    def host_uniform(self, purpose: str, *shape: int) -> np.ndarray:
        """As `uniform`, for the few numbers that steer the work, so a GPU is never waited for."""
        return replace(self, device=_HOST).uniform(purpose, *shape).double().numpy()
