"""Short content hashes that are the same on every machine."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class StreamedArray(NamedTuple):
    """Has the fingerprint of the array whose bytes `chunks` yields, without holding them all."""

    dtype: np.dtype
    shape: tuple[int, ...]
    chunks: Iterable[bytes | memoryview]


def fingerprint(*parts: Any) -> str:
    """Sixteen hex digits that identify a sequence of arrays, bytes and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            content = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
            part = StreamedArray(part.dtype, part.shape, [content])
        if isinstance(part, StreamedArray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            for chunk in part.chunks:
                digest.update(chunk)
        elif isinstance(part, bytes):
            digest.update(part)
        else:
            digest.update(json.dumps(part, sort_keys=True).encode())
        digest.update(b"\0")
    return digest.hexdigest()[:16]
