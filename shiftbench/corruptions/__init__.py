"""The 19 corruptions of Hendrycks & Dietterich (2019), batched, with continuous severity."""

from shiftbench.corruptions.api import corrupt
from shiftbench.corruptions.catalogue import HELD_OUT, NAMES, STANDARD, check_corruption

__all__ = ["HELD_OUT", "NAMES", "STANDARD", "check_corruption", "corrupt"]
