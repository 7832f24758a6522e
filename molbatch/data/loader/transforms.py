"""Transforms move the structures of a batch rigidly. Each returns the layout that it is given."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import CHARGE, DIPOLE, PAIR_SHIFT, POSITIONS, Key
from molbatch.ragged import KeyLike, SameLayout, as_keys, like, pack, reduce, show_key
from molbatch.ragged.packed import cast_field

VECTORS = ("positions", "forces", "velocities", "momenta", "dipole", "cell")
TENSORS = ("stress", "virial", "polarizability", "quadrupole")
BLOCKS = ("hessian", "hessians", "force_constants")


class Center:
    """This transform moves each structure's centroid to the origin.

    The dipole of an ion depends on the origin, so it moves by the charge times the step.
    """

    def __call__(self, x: SameLayout) -> SameLayout:
        batch = pack(x)
        positions = batch.column(POSITIONS)
        centroids = reduce(batch, positions.double(), "mean")
        # A broken position stays one atom's, so that the error can name that atom.
        centroids = centroids.nan_to_num(0.0, 0.0, 0.0)
        moved = positions - centroids.index_select(0, batch.batch_ids())
        fields: dict[Key, Tensor] = {POSITIONS: moved.to(positions.dtype)}
        for key in (DIPOLE, ("predicted_dipole",)):
            if key in batch.fields and CHARGE in batch.fields:
                dipole = batch.column(key)
                if dipole.shape[1:] == (3,):
                    charge = batch.column(CHARGE).double().nan_to_num().reshape(-1, 1)
                    fields[key] = (dipole - charge * centroids).to(dipole.dtype)
        return like(batch.with_fields(fields, presence=batch.presence), x)


class RandomRotation:
    """This transform turns each structure about the origin by its own uniformly random rotation.

    Positions, forces, velocities, momenta, dipole and cell turn as vectors; stress, virial,
    polarizability and quadrupole as 3×3 tensors, and so do the blocks of ("matrices", "hessian").
    Their "predicted_" forms turn likewise.

    Args:
        vectors: Further fields whose last dimension is a Cartesian vector.
        tensors: Further fields whose last two dimensions are a Cartesian 3×3 tensor.
        invariant: Fields to leave as they are. An undeclared float field whose last dimension is
            3 is left too, with a warning; among the matrices it is an error.
    """

    def __init__(
        self,
        vectors: Iterable[KeyLike] = (),
        tensors: Iterable[KeyLike] = (),
        invariant: Iterable[KeyLike] = (),
    ) -> None:
        groups = enumerate([[PAIR_SHIFT, *as_keys(invariant)], vectors, tensors])
        self._ranks = {key: rank for rank, keys in groups for key in as_keys(keys)}

    def __call__(self, x: SameLayout, generator: torch.Generator | None = None) -> SameLayout:
        batch = pack(x)
        rotations = _random_rotations(batch.size, generator).to(batch.device)
        fields = {}
        for key, column in batch.fields.items():
            level = batch.level_of(key)
            square = batch.meta.is_square(level)
            if isinstance(column, Tensor) and (rank := self._rank_of(key, column, square)):
                dtype = column.dtype if column.is_floating_point() else torch.float64
                own = rotations.index_select(0, batch.batch_ids(level)) if level else rotations
                fields[key] = _rotate(torch.as_tensor(cast_field(batch, key, dtype)), own, rank)
        return like(batch.with_fields(fields, presence=batch.presence), x)

    def _rank_of(self, key: Key, column: Tensor, square: bool) -> int:
        """Return 1 for a field of vectors, 2 for one of 3×3 tensors, and 0 for one that stays."""
        name = key[-1].removeprefix("predicted_")
        tensor = name in TENSORS or (square and name.lower() in BLOCKS)
        rank = self._ranks.get(key, 1 if name in VECTORS else 2 if tensor else None)
        # A Hessian in another form, such as the flat one of mb.vibrations, must not pass unnoticed.
        hessian = any("hessian" in part.lower() for part in key)
        if column.ndim == 1 and key not in self._ranks and not (hessian and key[-1] == "values"):
            return 0  # A magnitude, such as QM9's dipole and polarizability.
        if rank is None and column.is_floating_point() and (hessian or column.shape[-1] == 3):
            advice = (
                "Name it in vectors=, tensors= or invariant=, or leave it out with the loader's "
                "fields=."
            )
            if square:
                raise MolbatchError(
                    f"RandomRotation cannot tell how {show_key(key)} turns. {advice}"
                )
            advice += ' A Hessian turns as ("matrices", "hessian").' * hessian
            message = f"RandomRotation leaves {show_key(key)} as it is. {advice}"
            warnings.warn(message, MolbatchWarning, stacklevel=2)
        if rank and column.shape[1:][-rank:] != (3,) * rank:
            raise MolbatchError(
                f"Cannot rotate {show_key(key)}: its entries have shape {list(column.shape[1:])}, "
                f"which does not end in {[3] * rank}. Reshape it, or name it in invariant=."
            )
        return rank or 0


def _random_rotations(count: int, generator: torch.Generator | None) -> Tensor:
    """Return [count, 3, 3] uniformly random rotations, from normalised Gaussian quaternions."""
    quaternions = torch.randn(count, 4, dtype=torch.float64, generator=generator)
    w, x, y, z = (quaternions / quaternions.norm(dim=1, keepdim=True)).unbind(1)
    zero = torch.zeros_like(w)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).view(count, 3, 3)
    return torch.eye(3, dtype=torch.float64) + 2 * w.view(-1, 1, 1) * cross + 2 * cross @ cross


def _rotate(column: Tensor, rotations: Tensor, rank: int) -> Tensor:
    values = column.double()
    if rank == 1:
        values = torch.einsum("nab,n...b->n...a", rotations, values)
    else:
        values = torch.einsum("nab,n...bc,ndc->n...ad", rotations, values, rotations)
    return values.to(column.dtype).contiguous()
