"""The distances, angles and dihedrals that a relaxation holds: reading them and meeting them.

They are few, and those that share atoms make a sparse system. So they are solved on the CPU.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from ase.geometry import find_mic
from numpy.typing import ArrayLike
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.cells import read_lattices
from molbatch.geometry.internal_coordinates import measure_chains
from molbatch.geometry.structures import is_periodic, periodic_axes, structure_error
from molbatch.keys import CELL, DATASET_INDEX, HELD_LEVELS, POSITIONS, Key
from molbatch.ragged import Batch, offsets_of
from molbatch.ragged.columns import is_integer
from molbatch.ragged.meta import INDEX_NAMES
from molbatch.simulation.constraints import has_held_coordinates

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Hold: TypeAlias = Mapping[tuple[int, ...], ArrayLike | None] | Iterable[Sequence[int]]
"""Chains of 2, 3 or 4 atoms, perhaps each with its value, or with a value for each structure."""

# The level of a running batch that has all three kinds, with angles in radians.
HELD = "held"
TARGET: Key = (HELD, "target")
_ATOMS = [(HELD, name) for name in INDEX_NAMES]
_SIZE, _SHIFTS, _MIC = (HELD, "size"), (HELD, "shifts"), (HELD, "mic")

# These are in Å or radians. A longer step of Newton's method might turn an angle inside out.
TOLERANCE, _LONGEST_STEP = 1e-9, 0.2
_MOST_ITERATIONS = 100
# Added to the equations' diagonal, since held coordinates may follow from each other.
_DAMPING = 1e-10
# In 1/Å. An angle changes this fast only if three atoms are within 0.001 Å of a line.
_STEEPEST = 1e3


class Chains(NamedTuple):
    """These are the R held coordinates of a batch.

    Attributes:
        atoms: [R, 4] counted within the batch. A shorter chain repeats its last atom.
        sizes: [R] atoms in each chain.
        targets: [R] in Å or radians.
        images: [R, 3, 3] what periodicity adds to the vector from each atom to the next, in Å.
        structures: [R] the structure of each.
    """

    atoms: np.ndarray
    sizes: np.ndarray
    targets: np.ndarray
    images: np.ndarray
    structures: np.ndarray

    @classmethod
    def of(cls, batch: Batch) -> Chains:
        """Return what `add_held` put in a batch, for its present cells."""
        ids, images = batch.batch_ids(HELD), batch.column(_SHIFTS)
        if CELL in batch.fields:
            images = images @ batch.column(CELL)[ids].nan_to_num()
        atoms = torch.stack([batch.column(key) for key in _ATOMS], 1)
        return cls(*map(as_array, (atoms, batch.column(_SIZE), batch.column(TARGET), images, ids)))

    def links(self, positions: np.ndarray) -> np.ndarray:
        """Return the [R, 3, 3] vectors from each atom of a chain to the next."""
        return np.diff(positions[self.atoms], axis=1) + self.images

    def errors(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the [R] values less their targets, and the [R, 3, 3] gradients in the links.

        A dihedral's error goes the shorter way round. An undefined one is NaN, with no gradient.
        """
        values, gradients = measure_chains(self.links(positions), self.sizes)
        errors = values - self.targets
        errors = np.where(self.sizes == 4, (errors + math.pi) % math.tau - math.pi, errors)
        undefined = ~(abs(gradients).max((1, 2), initial=0) < _STEEPEST)
        errors[undefined], gradients[undefined] = np.nan, 0
        return errors, gradients

    def any_in_structure(self, mask: np.ndarray, size: int) -> np.ndarray:
        """Return [B] whether an [R] mask is true for some chain of each structure."""
        return np.bincount(self.structures[mask], minlength=size) > 0

    def solve(
        self, gradients: np.ndarray, freedom: np.ndarray, changes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the [R] multipliers and the shortest [n, 3] step that give [R] `changes`.

        Args:
            gradients: From `errors`.
            freedom: [n, 3, 3] matrices. An atom whose variables take a step moves by step @ these.
        """
        from scipy.sparse import eye_array, linalg  # It is slow to import.

        by_variable = (freedom[self.atoms] @ on_atoms(gradients)[..., None])[..., 0]
        jacobian = sparse_jacobian(by_variable, self.atoms, len(freedom))
        if (np.diff(self.structures) > 0).all():  # No two chains share an atom.
            multipliers = changes / ((by_variable**2).sum((1, 2)) + _DAMPING)
        else:
            overlaps = jacobian @ jacobian.T + _DAMPING * eye_array(len(changes))
            multipliers = linalg.spsolve(overlaps, changes)
        return multipliers, (multipliers @ jacobian).reshape(-1, 3)

    def meet(self, positions: np.ndarray, freedom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the [n, 3] step to the targets by Newton's method, and the [R] chains unmet."""
        step = np.zeros_like(positions)
        for _ in range(_MOST_ITERATIONS):
            errors, gradients = self.errors(positions + (step[:, None] @ freedom)[:, 0])
            if not (abs(errors) > TOLERANCE / 10).any():
                break
            changes = -np.nan_to_num(errors).clip(-_LONGEST_STEP, _LONGEST_STEP)
            step += self.solve(gradients, freedom, changes)[1].clip(-1, 1)
        return step, ~(abs(errors) < TOLERANCE)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def on_atoms(by_link: np.ndarray) -> np.ndarray:
    """Return [R, 3, 3] gradients in the links as [R, 4, 3] gradients in the atoms' positions."""
    by_atom = np.zeros((len(by_link), 4, 3))
    by_atom[:, 1:] = by_link
    by_atom[:, :3] -= by_link
    return by_atom


def sparse_jacobian(gradients: np.ndarray, atoms: np.ndarray, count: int) -> csr_array:
    """Return [R, 4, 3] gradients in [R, 4] of `count` atoms as an [R, 3 × count] matrix."""
    from scipy.sparse import csr_array  # It is slow to import.

    columns, starts = 3 * atoms[..., None] + np.arange(3), 12 * np.arange(len(atoms) + 1)
    return csr_array((gradients.flatten(), columns.ravel(), starts), (len(atoms), 3 * count))


def check_chain(atoms: Sequence[int]) -> tuple[int, ...]:
    """Return the atoms of a distance, an angle or a dihedral as a tuple of ints."""
    try:
        chain = tuple(map(operator.index, atoms))
    except TypeError:
        chain = ()
    if len(chain) not in HELD_LEVELS or len(set(chain)) < len(chain):
        raise MolbatchError(
            "A distance, an angle or a dihedral needs the indices of 2, 3 or 4 different atoms, "
            f"such as (0, 1), and not {atoms!r}."
        )
    return chain


def as_mapping(hold: Hold | None, size: int) -> dict[tuple[int, ...], Tensor | None]:
    """Return the [B] values of each chain in `hold`, or None for those that they have now."""
    if not isinstance(hold, Iterable | None):
        raise MolbatchError(f"hold must be like [(0, 1)] or {{(0, 1): 1.5}}, not {hold!r}.")
    mapping: dict[tuple[int, ...], Tensor | None] = {}
    hold = () if hold is None else hold
    entries = hold.items() if isinstance(hold, Mapping) else ((atoms, None) for atoms in hold)
    for atoms, value in entries:
        mapping[chain := check_chain(atoms)] = None
        if value is not None:
            try:
                values = torch.as_tensor(value, dtype=torch.float64).cpu().expand(size)
            except (TypeError, ValueError, RuntimeError):
                values = torch.tensor(math.nan)
            if not values.isfinite().all():
                raise MolbatchError(
                    f"The atoms {list(chain)} cannot be held at {value!r}. Give a number, one for "
                    f"each of the {size} structures, or None for the present value."
                )
            mapping[chain] = values
    return mapping


def add_held(inputs: Batch, source: Batch, hold: Hold | None) -> Batch:
    """Return `inputs` with the level "held", if `source` or `hold` holds anything.

    A chain in `hold` takes the place of the same one in `source`.
    A value that is absent is the present one.
    """
    given = as_mapping(hold, source.size).items()
    if not source.size or not (has_held_coordinates(source).any() or given):
        return inputs
    read_lattices(inputs, inputs.column(POSITIONS), 1.0)  # It refuses cells that have no images.
    parts = [_read_keyword(source, *entry) for entry in given]
    named = {tuple(atoms) for part in parts for atoms in part[0].tolist()}
    for size, level in HELD_LEVELS.items():
        if level in source.offsets:
            part = _read_level(source, size, level)
            own = [{tuple(a), tuple(a[::-1])}.isdisjoint(named) for a in part[0].tolist()]
            parts.append(tuple(column[own] for column in part))
    sizes = torch.cat([torch.full((len(atoms),), atoms.shape[1]) for atoms, *_ in parts])
    parts = [(a[:, torch.arange(4).clamp(max=a.shape[1] - 1)], *rest) for a, *rest in parts]
    atoms, values, mic = map(torch.cat, zip(*parts, strict=True))
    ids, order = source.batch_ids().cpu()[atoms[:, 0]].sort(stable=True)
    fields: dict[Key, Tensor] = dict(zip(_ATOMS, atoms.T, strict=True))
    fields[_SIZE], fields[_MIC] = sizes, mic
    fields[TARGET] = torch.where(sizes == 2, values, values.deg2rad())
    batch = inputs.with_fields(
        {key: column[order].to(inputs.device) for key, column in fields.items()},
        offsets={HELD: offsets_of(ids.bincount(minlength=source.size)).to(inputs.device)},
    )
    return _complete_targets(_link_nearest_images(batch))


def check_reachable(batch: Batch, freedom: np.ndarray) -> None:
    """Refuse targets that contradict each other, the fixed atoms or the size of the cell."""
    chains, positions = Chains.of(batch), as_array(batch.column(POSITIONS))
    step, unmet = chains.meet(positions, freedom)
    _refuse(
        batch,
        unmet,
        "cannot have {} at {}, along with its other constraints. Free an atom, or hold less.",
    )
    moved = batch.with_fields({POSITIONS: torch.from_numpy(positions + step).to(batch.device)})
    links, nearest = (
        np.linalg.norm(Chains.of(one).links(positions + step), axis=2)
        for one in (moved, _link_nearest_images(moved))
    )
    _refuse(
        batch,
        (nearest < links - 1e-6).any(1),
        "cannot have {} at {}, since another periodic image would be nearer. Use a larger cell.",
    )


def _read_keyword(
    source: Batch, chain: tuple[int, ...], values: Tensor | None
) -> tuple[Tensor, ...]:
    """Return the [B, size] atoms of a chain that all structures hold, its [B] values and "mic"."""
    atoms, counts = torch.tensor(chain), source.counts().cpu().unsqueeze(1)
    if (lacking := ((atoms >= counts) | (atoms < -counts)).any(1)).any():
        place = int(lacking.nonzero()[0])
        fault = (
            f"has {int(counts[place])} atoms, counted from 0, and so lacks one of {list(chain)}."
        )
        raise structure_error(source.without([DATASET_INDEX]), place, fault)
    if values is None:
        values = torch.full((source.size,), math.nan, dtype=torch.float64)
    first = source.offsets["atoms"][:-1, None].cpu()
    return first + atoms % counts, values, torch.ones(source.size, dtype=torch.bool)


def _read_level(source: Batch, size: int, level: str) -> tuple[Tensor, ...]:
    """Return a level's [R, size] atoms, [R] values and [R] "mic"."""
    columns = [source.column((level, name)) for name in INDEX_NAMES[:size]]
    blank = torch.full((source.rows(level),), math.nan, dtype=torch.float64, device=source.device)
    rest = [source.fields.get((level, name), blank) for name in ("value", "mic")]
    if any(column.ndim != 1 for column in (*columns, *rest)) or not all(map(is_integer, columns)):
        raise MolbatchError(f"Each field of {level!r} needs one number a row, whole for an atom.")
    values, mic = source.column_or((level, "value"), blank), blank.isnan()
    mic = source.column_or((level, "mic"), mic)
    return torch.stack(columns, 1).long().cpu(), values.cpu(), mic.cpu()


def _link_nearest_images(batch: Batch) -> Batch:
    """Add the whole numbers of cell vectors that take each atom of a chain nearest to the last."""
    atoms = torch.stack([batch.column(key) for key in _ATOMS], 1)
    links = as_array(batch.column(POSITIONS)[atoms].diff(dim=1))
    shifts, pbc = np.zeros_like(links), as_array(periodic_axes(batch))
    ids = as_array(batch.batch_ids(HELD))
    wrapped = as_array(batch.column(_MIC) & is_periodic(batch)[batch.batch_ids(HELD)])
    wrapped = wrapped & np.isfinite(links).all((1, 2))
    for place in np.unique(ids[wrapped]):
        rows, cell = wrapped & (ids == place), as_array(batch.column(CELL)[place])
        cell, vectors = cell * pbc[place, :, None], links[rows].reshape(-1, 3)
        steps = (find_mic(vectors, cell, pbc[place])[0] - vectors) @ np.linalg.pinv(cell)
        shifts[rows] = steps.round().reshape(-1, 3, 3)
    return batch.with_fields({_SHIFTS: torch.from_numpy(shifts).to(batch.device)})


def _complete_targets(batch: Batch) -> Batch:
    """Give a chain without a target its present value, and refuse values that cannot be held."""
    chains = Chains.of(batch)
    values = measure_chains(chains.links(as_array(batch.column(POSITIONS))), chains.sizes)[0]
    targets = np.where(np.isnan(chains.targets), values, chains.targets)
    batch = batch.with_fields({TARGET: torch.from_numpy(targets).to(batch.device)})
    is_straight = (chains.sizes == 3) & ~(abs(np.degrees(targets) - 90) < 89.9 + TOLERANCE)
    _refuse(batch, is_straight, "cannot have {} at {}. An angle must be from 0.1° to 179.9°.")
    impossible = ~np.isfinite(targets) | ((chains.sizes == 2) & (targets <= 0))
    _refuse(batch, impossible, "cannot have {} at {}. Give a finite value, above 0 for a distance.")
    errors = Chains.of(batch).errors(as_array(batch.column(POSITIONS)))[0]
    undefined = (chains.sizes != 3) & np.isnan(errors)
    _refuse(batch, undefined, "has atoms in a line or on one spot, so {} is undefined. Move one.")
    return batch


def _refuse(batch: Batch, mask: np.ndarray, fault: str) -> None:
    """Raise an error for the first chain in an [R] mask. `fault` takes its name and its target."""
    if mask.any():
        chains, row = Chains.of(batch), mask.argmax()
        size, target, place = chains.sizes[row], chains.targets[row], int(chains.structures[row])
        atoms = chains.atoms[row, :size] - int(batch.offsets["atoms"][place])
        name = f"the {('distance', 'angle', 'dihedral')[size - 2]} of the atoms {atoms.tolist()}"
        value = f"{target:g} Å" if size == 2 else f"{math.degrees(target):g}°"
        raise structure_error(batch, place, fault.format(name, value))
