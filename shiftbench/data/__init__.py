"""Datasets as arrays, and their cache."""

from shiftbench.data.catalogue import DATASETS, open_dataset
from shiftbench.data.dataset import Dataset, ImageSet, Split
from shiftbench.data.download import fetch_file
from shiftbench.data.own.describe import describe_path
from shiftbench.data.pairs import as_image_set

__all__ = [
    "DATASETS",
    "Dataset",
    "ImageSet",
    "Split",
    "as_image_set",
    "describe_path",
    "fetch_file",
    "open_dataset",
]
