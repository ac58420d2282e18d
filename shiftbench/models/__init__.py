"""Architectures, given weights, checkpoints and source training."""

from shiftbench.models.catalogue import MODELS, ModelDescription, describe_model
from shiftbench.models.settings import SourceModel

__all__ = ["MODELS", "ModelDescription", "SourceModel", "describe_model"]
