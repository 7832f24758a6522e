"""The systems to simulate: opening what a user passes, and reading masses and charges from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from ase.data import atomic_masses
from rdkit import Chem
from torch import Tensor

from molbatch.data.opening import Data, open_molecules
from molbatch.errors import MolbatchError
from molbatch.keys import DEFAULT_STATE, MASSES, NUMBERS, POSITIONS
from molbatch.ragged import Batch

_ISOTOPES = ("atoms", "isotopes")


def open_systems(x: Data) -> tuple[Batch, Callable[[Batch], Any]]:
    """Open `x` as `open_molecules` does, but detached, and with positions even if it is empty."""
    batch, give_back = open_molecules(x)
    if batch.size == 0 and POSITIONS not in batch.fields:
        none = torch.zeros(0, dtype=torch.long, device=batch.device)
        fields = {NUMBERS: none, POSITIONS: none.new_zeros(0, 3, dtype=torch.float64)}
        batch = batch.with_fields(fields, offsets={"atoms": none.new_zeros(1)})
    return batch.detach(), give_back


def masses_of(batch: Batch) -> Tensor:
    """Return the [n] masses in u: the field "masses", or else the isotope's or the element's."""
    numbers = batch.column(NUMBERS)
    masses = torch.as_tensor(atomic_masses, device=batch.device)[numbers.long()]
    if _ISOTOPES in batch.fields:
        isotopes, table = batch.column(_ISOTOPES), Chem.GetPeriodicTable()
        for atom in (isotopes > 0).nonzero().squeeze(1).tolist():
            masses[atom] = table.GetMassForIsotope(int(numbers[atom]), int(isotopes[atom]))
    is_scalar = MASSES not in batch.fields or batch.column(MASSES).ndim == 1
    if is_scalar:
        masses = batch.column_or(MASSES, masses)
    if not is_scalar or not ((masses > 0) & masses.isfinite()).all():
        raise MolbatchError(
            f"{MASSES} must be one positive number an atom, in u. Without it, {_ISOTOPES} must "
            "hold mass numbers that exist."
        )
    return masses


def electronic_states(batch: Batch) -> Tensor:
    """Return the [B, 2] float64 charge and multiplicity, of a neutral singlet where absent."""
    states = torch.tensor([*DEFAULT_STATE.values()], dtype=torch.float64, device=batch.device)
    states = states.repeat(batch.size, 1)
    for column, key in enumerate(DEFAULT_STATE):
        if key in batch.fields:
            given = batch.column(key).flatten()
            states[:, column] = torch.where(batch.present(key), given, states[:, column])
    return states
