"""The loader cuts a dataset into batches for training and evaluation."""

from molbatch.data.loader.loader import Loader
from molbatch.data.loader.transforms import Center, RandomRotation

__all__ = ["Center", "Loader", "RandomRotation"]
