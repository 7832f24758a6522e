"""The architectures that molbatch knows by name. A model file can name no other code."""

from collections.abc import Mapping
from types import MappingProxyType

from molbatch.nn.architectures.moments import Moments
from molbatch.nn.architectures.painn import PaiNN
from molbatch.nn.architectures.schnet import SchNet
from molbatch.nn.potential import Potential

ARCHITECTURES: Mapping[str, type[Potential]] = MappingProxyType(
    {"painn": PaiNN, "schnet": SchNet, "moments": Moments}
)
