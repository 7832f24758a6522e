from . import engines as engines, nn as nn, viz as viz
from .data.bridges import collate as collate, from_pyg as from_pyg, to_pyg as to_pyg
from .data.convert import convert as convert
from .data.dataset import Dataset as Dataset
from .data.inspection import inspect as inspect
from .data.loader import Center as Center, Loader as Loader, RandomRotation as RandomRotation
from .errors import MolbatchError as MolbatchError, MolbatchWarning as MolbatchWarning
from .geometry.neighbors import neighbors as neighbors, pair_vectors as pair_vectors
from .geometry.triplets import triplets as triplets
from .io.objects import stack as stack, to_ase as to_ase, to_rdkit as to_rdkit
from .io.read import read as read
from .io.write import write as write
from .learning.learn import learn as learn
from .nn import embed as embed, load_model as load_model, predict as predict
from .ragged import (
    Batch as Batch,
    History as History,
    batch_ids as batch_ids,
    broadcast as broadcast,
    cat as cat,
    counts as counts,
    densify as densify,
    equal as equal,
    mask as mask,
    pack as pack,
    pad as pad,
    present as present,
    reduce as reduce,
    select as select,
    softmax as softmax,
    to as to,
    unbind as unbind,
    vmap as vmap,
)
from .simulation.calculator import Calculator as Calculator
from .simulation.dynamics import dynamics as dynamics
from .simulation.relax import relax as relax
from .simulation.scan import scan as scan
from .simulation.vibrations import vibrations as vibrations
from .training.evaluate import evaluate as evaluate
from .training.train import train as train
from .viz.gallery import show as show

__version__: str
