"""Reading an agent's class scores."""

from typing import Any, NamedTuple

import numpy as np
import torch

from shiftbench.errors import ActionError

DEFAULT_THRESHOLD = 0.55


class Answer(NamedTuple):
    """What an action says about each image."""

    prediction: np.ndarray
    """A known class, or K for *unknown*."""
    confidence: np.ndarray
    """The largest probability."""
    unknown_score: np.ndarray
    """The probability of *unknown* if it has a column, else the normalised entropy."""


def read_scores(action: Any, images: int, classes: int) -> np.ndarray:
    """The action as probabilities [images, K or K+1], or an error that says what to return."""
    scores = own_scores(action, images, classes).cpu().double().numpy()
    if not np.isfinite(scores).all():
        raise _refusal("The action holds NaN or infinity.", images, classes)
    if scores.min() < 0:
        raise _refusal("The action has negative values, as logits do.", images, classes)
    totals = scores.sum(1, keepdims=True)
    if not totals.all():
        raise _refusal("A row of the action is all zeros.", images, classes)
    return scores / totals


def own_scores(action: Any, images: int, classes: int) -> torch.Tensor:
    """A copy of the action, on its own device. Checking only the shape never waits for a GPU."""
    if isinstance(action, torch.Tensor):
        scores = action.detach().clone(memory_format=torch.contiguous_format)
    else:
        try:
            scores = torch.from_numpy(np.asarray(action, dtype=np.float64).copy())
        except (TypeError, ValueError, RuntimeError):
            scores = None
    if scores is None or action is None:
        raise _refusal(f"The action is a {type(action).__name__}, not an array.", images, classes)
    if scores.shape not in ((images, classes), (images, classes + 1)):
        raise _refusal(f"The action has shape {list(scores.shape)}.", images, classes)
    return scores


def _refusal(fault: str, images: int, classes: int) -> ActionError:
    return ActionError(
        f"{fault} Return non-negative class scores of shape [{images}, {classes}], such as "
        f"logits.softmax(1), or [{images}, {classes + 1}] with unknown last."
    )


def decide(probabilities: np.ndarray, classes: int, threshold: float | None) -> Answer:
    """With K columns, an image whose normalised entropy is above `threshold` is unknown."""
    prediction = probabilities.argmax(1)
    if probabilities.shape[1] > classes:
        unknown_score = probabilities[:, classes]
    else:
        logs = np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
        unknown_score = np.clip(-(probabilities * logs).sum(1) / np.log(classes), 0, 1)
        if threshold is not None:
            prediction[unknown_score > threshold] = classes
    return Answer(prediction, probabilities.max(1), unknown_score)
