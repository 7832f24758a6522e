"""Models: the contract, the architectures, model files and prediction."""

import sys

from molbatch.nn.architectures.moments import Moments
from molbatch.nn.architectures.mpnn import MPNN
from molbatch.nn.architectures.painn import PaiNN
from molbatch.nn.architectures.schnet import SchNet
from molbatch.nn.check import check_model
from molbatch.nn.embedding import embed
from molbatch.nn.fusion import backend
from molbatch.nn.inputs import PackedInputs, PaddedInputs
from molbatch.nn.layers import AtomEmbedding, Readout, cosine_cutoff
from molbatch.nn.loading import load_model
from molbatch.nn.potential import Potential
from molbatch.nn.prediction import predict
from molbatch.nn.terms import ZBL as _ZBL

__all__ = [
    "MPNN", "AtomEmbedding", "Moments", "PackedInputs", "PaddedInputs", "PaiNN", "Potential",
    "Readout", "SchNet", "backend", "check_model", "cosine_cutoff", "embed", "load_model",
    "predict",
]  # fmt: skip

# Models that users saved with torch.save under the first release name their classes by these paths.
for _old, _class in {"moments": Moments, "painn": PaiNN, "schnet": SchNet, "zbl": _ZBL}.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[_class.__module__]
