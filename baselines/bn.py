"""No adaptation: the "Source" row of test-time-adaptation tables."""

import shiftbench as sb

from .drift_training import DriftTraining


@sb.register("bn")
class Source(sb.Frozen):
    """The source model, with its stored BatchNorm statistics."""

    adapts = False


@sb.register("bn-augmented")
class Augmented(Source):
    """The source model, fine-tuned on the drift data of metaafn and lstm-affine, then frozen."""

    Recipe = DriftTraining
    adapts = False
