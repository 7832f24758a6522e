"""Batches for training and evaluation, and bridges to torch's DataLoader and to PyG."""

from molbatch.data.bridges import from_pyg, to_pyg
from molbatch.data.loader.collating import collate
from molbatch.data.loader.loader import Loader
from molbatch.data.loader.transforms import Center, RandomRotation

__all__ = ["Center", "Loader", "RandomRotation", "collate", "from_pyg", "to_pyg"]
