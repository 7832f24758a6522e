"""Models: the contract, the architectures, model files and prediction."""

from molbatch.nn.architectures.moments import Moments
from molbatch.nn.architectures.painn import PaiNN
from molbatch.nn.architectures.schnet import SchNet
from molbatch.nn.check import check_model
from molbatch.nn.inputs import PackedInputs, PaddedInputs
from molbatch.nn.layers import AtomEmbedding, Readout, cosine_cutoff
from molbatch.nn.loading import load_model
from molbatch.nn.potential import Potential
from molbatch.nn.prediction import predict

__all__ = [
    "AtomEmbedding", "Moments", "PackedInputs", "PaddedInputs", "PaiNN", "Potential", "Readout",
    "SchNet", "check_model", "cosine_cutoff", "load_model", "predict",
]  # fmt: skip
