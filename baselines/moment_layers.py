"""Parts for norm layers that form their own moments, with gradients flowing through them."""

from torch import Tensor

import shiftbench as sb

from .adabn import Moments


def moments_per_image(x: Tensor) -> Moments:
    """[B,C] means and biased variances, over each image's positions."""
    return Moments(*sb.per_image_moments(x))


def blend(stored: Moments, new: Moments, weight: float) -> Moments:
    """A moving average of each moment, with no term for the distance between the means."""
    return Moments(stored.mean.lerp(new.mean, weight), stored.variance.lerp(new.variance, weight))


def detached(moments: Moments) -> Moments:
    return Moments(moments.mean.detach(), moments.variance.detach())
