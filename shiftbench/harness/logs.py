"""Collecting answers and probes. They stay where they were computed, and are read in blocks."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftbench.envs.actions import decide, read_scores
from shiftbench.errors import ActionError

BLOCK_BATCHES = 256
BLOCK_SCORES = 2**20


class AnswerLog:
    def __init__(self, samples: int, choices: int, threshold: float | None) -> None:
        self.prediction = np.zeros(samples, np.min_scalar_type(choices))
        self.confidence = np.zeros(samples, np.float32)
        self.unknown_score = np.zeros(samples, np.float32)
        self.rejects_by_itself = True
        self._choices, self._threshold = choices, threshold
        self._unread: list[Tensor] = []
        self._unread_scores = self._filled = 0

    @property
    def full(self) -> bool:
        return len(self._unread) >= BLOCK_BATCHES or self._unread_scores >= BLOCK_SCORES

    def add(self, scores: Tensor) -> None:
        self._unread.append(scores)
        self._unread_scores += scores.numel()

    def read(self) -> None:
        """Check the waiting scores and turn them into answers, as `StreamEnv.step` does."""
        unread, self._unread, self._unread_scores = self._unread, [], 0
        for _, alike in groupby(
            unread, lambda scores: (scores.shape[1], scores.dtype, scores.device)
        ):
            batches = list(alike)
            block = torch.cat(batches)
            try:
                probabilities = read_scores(block, len(block), self._choices)
            except ActionError:
                for scores in batches:  # so that the error describes the batch
                    read_scores(scores, len(scores), self._choices)
                raise
            rows = slice(self._filled, self._filled + len(block))
            answer = decide(probabilities, self._choices, self._threshold)
            self.prediction[rows], self.confidence[rows], self.unknown_score[rows] = answer
            self.rejects_by_itself &= block.shape[1] > self._choices
            self._filled = rows.stop


class ProbeLog:
    def __init__(self) -> None:
        self._rows: dict[str, array[float]] = defaultdict(_no_rows)
        self._unread: list[tuple[str, int, Tensor]] = []

    def add(self, seen: int, probes: Mapping[str, Any]) -> None:
        for name, value in probes.items():
            rows = self._rows[str(name)]
            if isinstance(value, Tensor):
                self._unread.append((str(name), len(rows) + 1, value.detach().reshape(()).clone()))
                value = np.nan
            rows.extend((seen, float(value)))

    def read(self) -> None:
        unread, self._unread = self._unread, []
        for device in {value.device for *_, value in unread}:
            there = [entry for entry in unread if entry[2].device == device]
            values = torch.stack([value.double() for *_, value in there]).cpu().tolist()
            for (name, place, _), value in zip(there, values, strict=True):
                self._rows[name][place] = value

    def tables(self) -> dict[str, np.ndarray]:
        """Per name, rows of (samples seen, value)."""
        return {name: np.array(rows).reshape(-1, 2) for name, rows in self._rows.items()}


def _no_rows() -> "array[float]":
    return array("d")
