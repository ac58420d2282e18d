"""A hidden Markov model over labels, for streams whose classes are skewed or come in runs.

It only reads a model's answers, so it cannot damage the model.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import shiftbench as sb

from .adabn import PredictionTimeBN
from .bn import Source
from .roid import ROID

STAYS = (0.0, 0.5, 0.8, 0.9, 0.97, 0.99)
"""The chance that an image continues the run of the one before."""
HALF_LIFE = 200
"""In images, of the evidence for each hypothesis."""
HEAD_START = 2.0
"""In nats, for the hypothesis under which the filter changes no answer."""
OUTLIERS = 0.01
RARE = 0.7
"""Of an even share. Only rarer classes are marked down: unknown images inflate the others."""
CONFIDENCE = 0.65
"""Logits are scaled to this mean top probability. Models differ in scale, and along a run their
mistakes are not independent."""
TEMPERATURES = 2.0 ** np.arange(-4, 5)
MOST_SOFTENED = 2.0
"""The highest temperature of the answers themselves."""


class RunDetector:
    """Whether neighbouring answers agree more often than the recent answers at large do.

    A shifted model that favours one class would otherwise look like one long run of it.
    """

    NEAR, FAR = 0.5 ** (1 / 50), 0.5 ** (1 / 400)
    LEAST_SHARE, LEAST_COUNT = 0.08, 3

    def __init__(self, classes: int) -> None:
        self._recent, self._total = np.full(classes, 5 / classes), 5.0
        self._previous, self._excess, self._room = 0, 0.0, 0.0

    def sees_runs(self, labels: list[int]) -> bool:
        for label in labels:
            chance = self._recent[self._previous] / self._total
            self._excess = self.FAR * self._excess + (label == self._previous) - chance
            self._room = self.FAR * self._room + 1 - chance
            self._recent *= self.NEAR
            self._recent[label] += 1
            self._total, self._previous = self.NEAR * self._total + 1, label
        return self._excess > self.LEAST_SHARE * self._room + self.LEAST_COUNT


class LabelFilter:
    """Tries each stay probability with even and with learnt class shares, and follows the best."""

    def __init__(self, classes: int) -> None:
        self._stays = np.array(2 * STAYS)[:, None]
        self._learnt = np.repeat([False, True], len(STAYS))[:, None]
        self._beliefs = np.full((len(self._stays), classes), 1 / classes)
        self._evidence = np.zeros(len(self._stays))
        self._counts = np.zeros(classes)
        self._confidences, self._images = np.zeros(len(TEMPERATURES)), 0.0
        self._detector = RunDetector(classes)
        self._run = np.zeros(classes)
        """The sum of the answers in the current run."""
        self._best = 0

    @property
    def stay(self) -> float:
        return float(self._stays[self._best, 0])

    def __call__(self, logits: Tensor) -> Tensor:
        """Probabilities for images in arrival order."""
        scores = logits.cpu().double().numpy()
        scores = scores - scores.max(1, keepdims=True)
        (count, classes), own_labels = scores.shape, scores.argmax(1)
        temperature = self._temperature(scores)
        emissions = _normalised(np.exp(scores / temperature)) + OUTLIERS / classes
        shares = np.where(self._learnt, _normalised(self._counts + 2), 1 / classes)
        jumps, before = (1 - self._stays) * shares, self._beliefs
        beliefs = self._forward(emissions, jumps)
        self._best = best = self._choose(self._detector.sees_runs(own_labels.tolist()))
        self._counts *= 0.5 ** (count / max(HALF_LIFE, 20 * classes))
        self._counts += np.bincount(own_labels, minlength=classes)

        presence = np.minimum(shares[best] * classes / RARE, 1) ** 1.5
        softening = min(max(temperature, 1), MOST_SOFTENED)
        answers = _normalised(np.exp(scores / softening) * presence)
        if self.stay:
            posterior, stayed = _smoothed(before[best], beliefs[:, best], self.stay, jumps[best])
            answers = self._along_runs(answers, stayed)
        else:
            posterior, self._run = emissions * presence, answers[-1].copy()
        return torch.from_numpy(_favouring(answers, posterior.argmax(1))).float().to(logits.device)

    def _temperature(self, scores: np.ndarray) -> float:
        kept = 0.5 ** (len(scores) / (5 * HALF_LIFE))
        tops = 1 / np.exp(scores / TEMPERATURES[:, None, None]).sum(2)
        self._confidences = kept * self._confidences + tops.sum(1)
        self._images = kept * self._images + len(scores)
        rising = self._confidences[::-1] / self._images
        return float(2 ** np.interp(CONFIDENCE, rising, np.log2(TEMPERATURES[::-1])))

    def _forward(self, emissions: np.ndarray, jumps: np.ndarray) -> np.ndarray:
        """[images, hypotheses, classes] beliefs, each from the images up to its own."""
        beliefs = np.empty((len(emissions), *jumps.shape))
        likelihoods = np.empty((len(emissions), len(jumps)))
        for index, emission in enumerate(emissions):
            joint = (self._stays * self._beliefs + jumps) * emission
            likelihoods[index] = total = joint.sum(1)
            beliefs[index] = self._beliefs = joint / total[:, None]
        fading = 0.5 ** (np.arange(len(emissions), -1, -1) / HALF_LIFE)
        self._evidence = fading[0] * self._evidence + fading[1:] @ np.log(likelihoods)
        return beliefs

    def _choose(self, has_runs: bool) -> int:
        evidence = np.where(has_runs | (self._stays[:, 0] == 0), self._evidence, -np.inf)
        return int(evidence.argmax()) if evidence.max() > evidence[0] + HEAD_START else 0

    def _along_runs(self, answers: np.ndarray, stayed: np.ndarray) -> np.ndarray:
        """Each answer averaged with its run's. A long run of an unknown class stays in doubt."""
        sums, later = answers.copy(), np.zeros_like(self._run)
        for index, share in enumerate(stayed):
            sums[index] += share * (sums[index - 1] if index else self._run)
        for index in range(len(sums) - 1, 0, -1):
            later = stayed[index] * (later + answers[index])
            sums[index - 1] += later
        self._run = sums[-1].copy()
        return _normalised(sums)


def _normalised(values: np.ndarray) -> np.ndarray:
    return values / values.sum(-1, keepdims=True)


def _smoothed(
    before: np.ndarray, beliefs: np.ndarray, stay: float, jump: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Beliefs that use the later images too, and the chance that each image continued a run."""
    posterior, stayed = beliefs.copy(), np.zeros(len(beliefs))
    earlier = np.concatenate([before[None], beliefs[:-1]])
    continuing = stay * earlier / (stay * earlier + jump)
    for index in range(len(beliefs) - 1, -1, -1):
        kept = posterior[index] * continuing[index]
        stayed[index] = share = kept.sum()
        if index:
            posterior[index - 1] = kept + (1 - share) * earlier[index]
    return posterior, stayed


def _favouring(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """With each row's label raised, if need be, to just above the rest."""
    rows = np.arange(len(labels))
    probabilities[rows, labels] = probabilities.max(1) * 1.001
    return _normalised(probabilities)


class Filtered(sb.Frozen):
    """Put this before another agent's class, to filter that agent's answers."""

    few_shot = False
    adapts = True
    uncaptured_state: ClassVar[tuple[str, ...]] = ("filter", *ROID.uncaptured_state)

    def setup(self) -> None:
        super().setup()
        self.filter: LabelFilter | None = None
        self.predicts_per_image = False

    def act(self, obs: sb.Observation) -> Tensor:
        logits = self.logits_to_filter(super().act(obs))
        self.filter = self.filter or LabelFilter(logits.shape[1])
        return self.filter(logits)

    def logits_to_filter(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=1e-30).log()

    def predict(self, obs: sb.Observation) -> Any:
        return sb.Agent.predict(self, obs)


@sb.register("bn+filter")
class FilteredSource(Filtered, Source):
    """The source model, with the label filter of `kin`."""


@sb.register("ptbn+filter")
class FilteredPredictionTimeBN(Filtered, PredictionTimeBN):
    """`ptbn`, with the label filter of `kin`."""


@sb.register("roid+filter")
class FilteredROID(Filtered, ROID):
    """`roid`, with the label filter of `kin` in place of its own correction for class shares."""

    def logits_to_filter(self, probabilities: Tensor) -> Tensor:
        assert self.uncorrected_logits is not None
        return self.uncorrected_logits
