"""Format 2: the traces of one stream and seed in one small file, for publishing.

It is an xz stream: a line of JSON, then the arrays that it lists, each stored once however many
runs share it. Records and predictions are exact. Confidences, unknown scores and probes are
rounded, such that packing them again changes nothing.
"""

import json
import lzma
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shiftbench.errors import InputError
from shiftbench.files import replacing
from shiftbench.traces import Trace, parse_record, reading, require_format

FORMAT = 2
SUFFIX = ".xz"
MAX_BYTES = 2**31
"""Once unpacked."""
LEVELS = 255
"""A multiple of the 15 calibration bins, so that rounding moves no confidence out of its bin."""
CONFIDENCES = np.append((np.arange(LEVELS) + 0.5) / LEVELS, 1).astype(np.float32)
"""What each code stands for. Certainty has a code of its own, because it is so common."""


def write_pack(path: Path, traces: Sequence[Trace]) -> None:
    traces = sorted(traces, key=lambda trace: trace.label)
    parts = [_encoded(trace) for trace in traces]
    runs = [{"record": t.record.model_dump(mode="json"), "parts": {}} for t in traces]
    places: dict[tuple[str, bytes], int] = {}
    # Like beside like, which compresses best.
    for name in dict.fromkeys(name for part in parts for name in part):
        for run, part in zip(runs, parts, strict=True):
            if name in part:
                content = part[name].dtype.str, part[name].tobytes()
                run["parts"][name] = places.setdefault(content, len(places))
    index = {"format": FORMAT, "arrays": [(kind, len(data)) for kind, data in places], "runs": runs}
    content_bytes = b"".join([json.dumps(index).encode(), b"\n", *(data for _, data in places)])
    if len(content_bytes) > MAX_BYTES:
        raise InputError(f"The runs for {path} exceed {MAX_BYTES:,} bytes. Publish fewer together.")
    with replacing(path) as scratch:
        scratch.write_bytes(lzma.compress(content_bytes))


def read_pack(path: Path) -> list[Trace]:
    with reading(path, "Restore it, or publish its runs again."):
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ)
        line, _, body = unpacker.decompress(path.read_bytes(), MAX_BYTES + 1).partition(b"\n")
        if not unpacker.eof:
            raise EOFError
        index = json.loads(line)
        require_format(index["format"], FORMAT, path)
        arrays, start = [], 0
        for kind, size in index["arrays"]:
            if np.dtype(kind).kind not in "biuf":
                raise TypeError
            arrays.append(np.frombuffer(body[start : start + size], kind))
            start += size
        if start != len(body):
            raise EOFError
        return [
            _decoded(run["record"], {name: arrays[at] for name, at in run["parts"].items()}, path)
            for run in index["runs"]
        ]


def _encoded(trace: Trace) -> dict[str, np.ndarray]:
    parts = {f"samples/{name}": column for name, column in trace.samples.items()}
    if (confidence := parts.pop("samples/confidence", None)) is not None:
        exact = confidence.astype(np.float64)
        codes = np.clip(np.ceil(exact * LEVELS) - 1, 0, LEVELS - 1)
        parts["coded/confidence"] = np.where(exact > 0.999, LEVELS, codes).astype(np.uint8)
    if (scores := parts.pop("samples/unknown_score", None)) is not None:
        # No score reads them on a closed stream.
        kept = scores if trace.record.stream.unknown_from is not None else scores[:0]
        parts["levels/unknown_score"], parts["coded/unknown_score"] = _ranked(kept)
    for name, rows in trace.probes.items():
        seen, values = rows.reshape(-1, 2).T
        parts[f"steps/{name}"] = np.diff(seen, prepend=0).astype("<i4")
        parts[f"values/{name}"] = values.astype("<f4")
    return parts


def _ranked(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Up to 256 levels that are equally common, and each score's level. AUROC needs only order."""
    levels = np.unique(scores)
    if len(levels) > 256:
        levels = np.unique(np.quantile(scores, np.arange(1, 257) / 256, method="inverted_cdf"))
    codes = np.searchsorted(levels, scores).astype(np.uint8)
    return levels.astype(scores.dtype), codes


def _decoded(record: Any, parts: dict[str, np.ndarray], path: Path) -> Trace:
    samples, probes = {}, {}
    for key, array in parts.items():
        kind, _, name = key.partition("/")
        if kind == "samples":
            samples[name] = array
        elif kind == "steps":
            probes[name] = np.column_stack([array.cumsum(), parts[f"values/{name}"]])
    if "coded/confidence" in parts:
        samples["confidence"] = CONFIDENCES[parts["coded/confidence"]]
    if "coded/unknown_score" in parts:
        scores = parts["levels/unknown_score"][parts["coded/unknown_score"]]
        left_out = np.broadcast_to(np.float16("nan"), len(samples["target"]))
        samples["unknown_score"] = scores if len(scores) else left_out
    return Trace(parse_record(record, path), samples, probes).whole()
