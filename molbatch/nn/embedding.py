"""The features that a model has learnt for each atom."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack, overload

from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.data.labelling.teachers import names_teacher
from molbatch.data.opening import Data
from molbatch.errors import MolbatchError
from molbatch.nn.calculator_model import CalculatorModel
from molbatch.nn.committee import Committee, Model
from molbatch.nn.prediction import ModuleKeywords, add_results, open_for
from molbatch.nn.uncertainty import find_features, require_features
from molbatch.nn.wrapped import EMBEDDING, Wrapped
from molbatch.options import ReadKeywords
from molbatch.paths import PathLike
from molbatch.ragged import Batch, Molecules, SameLayout


class _Keywords(ModuleKeywords, total=False):
    max_atoms: int | None


@overload
def embed(model: Model, data: Dataset, **options: Unpack[_Keywords]) -> Dataset: ...
@overload
def embed(
    model: Model, data: PathLike | list[Any] | tuple[Any, ...], **options: Unpack[_Keywords]
) -> LazyStackedTensorDict: ...
@overload
def embed(
    model: Model, data: Atoms | dict[Any, Any], **options: Unpack[_Keywords]
) -> TensorDict: ...
@overload
def embed(model: Model, data: SameLayout, **options: Unpack[_Keywords]) -> SameLayout: ...
def embed(
    model: Model,
    data: Data,
    *,
    max_atoms: int | None = None,
    layout: str | None = None,
    cutoff: float | None = None,
    **reading: Unpack[ReadKeywords],
) -> Molecules | Dataset:
    """Return `data` with ("atoms", "embedding"): the [n, F] invariant features behind predictions.

    They are what the model returns as "embedding", or else what its `Readout` receives. The
    arguments are those of `mb.predict`, but for one model.
    """
    if isinstance(model, Sequence) and not isinstance(model, str):
        raise MolbatchError("Each model has its own features, so mb.embed takes one at a time.")
    if names_teacher(model):
        CalculatorModel(model).refuse("features to embed atoms by")
    committee, batch, give_back = open_for(model, data, reading, layout, cutoff)
    if EMBEDDING in batch.fields:
        raise MolbatchError(f"The data already has {EMBEDDING}. Rename or exclude that field.")

    def compute(part: Batch) -> Batch:
        features = _find_features(committee, part).to(part.device)
        return Batch(part.size, {EMBEDDING: features}, {"atoms": part.level_offsets("atoms")})

    [result] = add_results(committee, [batch], compute, "", max_atoms)
    return give_back(result)


def _find_features(committee: Committee, batch: Batch) -> Tensor:
    if isinstance(committee.members[0], Wrapped):
        return require_features(committee(batch, False, False).fields.get(EMBEDDING))
    return find_features(committee.members[0], batch)
