"""Hessians, frequencies and normal modes."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import torch
from ase import Atoms, units
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.errors import MolbatchWarning
from molbatch.geometry.structures import is_periodic, structure_error
from molbatch.keys import DATASET_INDEX, FIXED, POSITIONS, Key
from molbatch.nn.committee import Models
from molbatch.paths import PathLike
from molbatch.progress import Progress
from molbatch.ragged import (
    Batch,
    Column,
    Molecules,
    SameLayout,
    blank_rows,
    offsets_of,
    sum_by_molecule,
)
from molbatch.ragged.matrices import entry_atoms
from molbatch.ragged.meta import MATRICES, keys_under
from molbatch.simulation.carry_over import HESSIAN_MATRIX, make_room
from molbatch.simulation.constraints import fixed_atoms
from molbatch.simulation.surface import MAX_FORCE, Surface, max_norm, true_indices
from molbatch.simulation.systems import masses_of, open_systems

FREQUENCIES, HESSIAN = ("modes", "frequencies"), ("hessian", "values")
DISPLACEMENTS = ("displacements", "vectors")
_UNITS = {FREQUENCIES: "1/cm", HESSIAN: "eV/Å²", DISPLACEMENTS: "1/√u", MAX_FORCE: "eV/Å"}
# The wavenumber of an angular frequency of 1 in ASE's units.
_WAVENUMBER = units._hbar * units.J * units.second / units.invcm
# In Å. A molecule whose atoms are this close to a line has no rotation about it.
_THINNEST = 0.02


class VibrationsKeywords(TypedDict, total=False):
    """These are the keywords of `vibrations`, as its overloads show them to a type checker."""

    remove_rigid: bool
    max_atoms: int | None
    progress: bool


@overload
def vibrations(model: Models, x: Dataset, **options: Unpack[VibrationsKeywords]) -> Dataset: ...
@overload
def vibrations(
    model: Models, x: PathLike | Sequence[object], **options: Unpack[VibrationsKeywords]
) -> LazyStackedTensorDict: ...
@overload
def vibrations(
    model: Models, x: Atoms | dict[str, Any], **options: Unpack[VibrationsKeywords]
) -> TensorDict: ...
@overload
def vibrations(
    model: Models, x: SameLayout, **options: Unpack[VibrationsKeywords]
) -> SameLayout: ...
def vibrations(
    model: Models,
    x: Data,
    *,
    remove_rigid: bool = False,
    max_atoms: int | None = None,
    progress: bool = False,
) -> Molecules | Dataset:
    """Return `x` with its harmonic vibrations, in its own order and layout.

    For a structure of n atoms, of which f are free, with m modes (3f unless some are removed):

    - ("modes", "frequencies") [m] in 1/cm, ascending. An imaginary one is negative.
    - ("displacements", "vectors") [m × n, 3], to view as [m, n, 3]. Times the root of each atom's
      mass, they are orthonormal.
    - ("hessian", "values") [9f²] in eV/Å², to view as [3f, 3f].
    - ("matrices", "hessian") [n, n, 3, 3] in eV/Å², with a block for every two atoms. The blocks
      of a fixed atom are not computed, and are NaN.
    - "max_force" in eV/Å. Frequencies mean little unless it is small.

    ("atoms", "masses") and ("atoms", "fixed") are used where `x` has them. A crystal gives its
    phonons at Γ.

    Args:
        model: A model or the path of one. Several give their mean.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged.
        remove_rigid: Whether to project out the translations and rotations of each structure
            that has no fixed atom.
        max_atoms: The most atoms to compute at once; by default, what suits their pairs and the
            free memory. A larger structure goes alone.
        progress: Whether to show progress.
    """
    surface = Surface(model, max_atoms)
    source, give_back = open_systems(x)
    inputs = surface.select_inputs(source)
    fixed = fixed_atoms(source)
    inputs = inputs.with_fields({FIXED: fixed.to(surface.device)})
    masses = masses_of(source).cpu().split(source.counts().tolist())
    results: dict[int, tuple[Tensor, ...]] = {}
    max_force = torch.zeros(source.size, dtype=torch.float64)
    # A group needs as many passes as its largest member has coordinates, so like goes with like.
    by_size = inputs.take(inputs.counts().argsort(stable=True))
    with Progress(progress, logged=True, counted=True) as bar:
        bar.start("Structures", source.size)
        for group, (hessians, forces) in _hessians_by_group(surface, by_size):
            group = group.to("cpu")
            max_force[group.column(DATASET_INDEX)] = forces.cpu()
            for place, index in enumerate(group.column(DATASET_INDEX).tolist()):
                if not hessians[place].isfinite().all():
                    fault = "has a Hessian that is not finite. Correct it, or leave it out."
                    raise structure_error(group, place, fault)
                modes = _normal_modes(group, place, hessians[place], masses[index], remove_rigid)
                results[index] = (*modes, hessians[place].flatten())
            bar.advance(group.size)

    fields: dict[Key, Column] = {MAX_FORCE: max_force.to(source.device)}
    offsets = {}
    for which, key in enumerate((FREQUENCIES, DISPLACEMENTS, HESSIAN)):
        parts = [results[index][which] for index in range(source.size)]
        none = max_force.new_zeros((0, 3) if key == DISPLACEMENTS else 0)
        fields[key] = torch.cat([none, *parts]).to(source.device)
        counts = torch.tensor([len(part) for part in parts], dtype=torch.long)
        offsets[key[0]] = offsets_of(counts).to(source.device)
    is_repeat = all(key in source for key in fields)
    added = [*((level,) for level in offsets), *([HESSIAN_MATRIX] if source.meta.square else [])]
    kept = source.without(added) if is_repeat else make_room(source, added)
    meta = replace(
        kept.meta, levels=kept.meta.levels | set(offsets), units={**kept.meta.units, **_UNITS}
    )
    return give_back(_add_matrix(kept.with_fields(fields, offsets=offsets, meta=meta), fixed))


def _add_matrix(result: Batch, fixed: Tensor) -> Batch:
    """Add the Hessian as atom-by-atom blocks, which are NaN for the atoms in the [n] `fixed`."""
    if not result.meta.square and (MATRICES in result or MATRICES in result.offsets):
        warnings.warn(
            f"The input's {MATRICES!r} are not atom by atom, so the Hessian is only in {HESSIAN}. "
            f"Rename them to get {HESSIAN_MATRIX} too.",
            MolbatchWarning,
            stacklevel=3,
        )
        return result
    result = _complete_matrices(result)
    first = result.offsets["atoms"][result.batch_ids(MATRICES)]
    row, column = entry_atoms(result)
    free = ~(fixed[first + row] | fixed[first + column])
    values = result.column(HESSIAN)
    blocks = values.new_full((len(free), 3, 3), torch.nan)
    counts = sum_by_molecule(result, (~fixed).long()).tolist()
    parts = zip(values.split([9 * f * f for f in counts]), counts, strict=True)
    by_atom = [part.view(f, 3, f, 3).transpose(1, 2).reshape(f * f, 3, 3) for part, f in parts]
    blocks[free] = torch.cat([blocks[:0], *by_atom])
    meta = replace(result.meta, units={**result.meta.units, HESSIAN_MATRIX: _UNITS[HESSIAN]})
    return result.with_fields({HESSIAN_MATRIX: blocks}, meta=meta)


def _complete_matrices(batch: Batch) -> Batch:
    """Give every molecule the level "matrices". A field stays absent from those that lacked it."""
    counts = batch.counts() ** 2
    held = batch.present(MATRICES).repeat_interleave(counts)
    fields: dict[Key, Column] = {}
    for key in keys_under(batch.fields, [(MATRICES,)]):
        filled = blank_rows(key, batch.column(key), len(held))
        fields[key] = torch.as_tensor(filled).index_put((held,), batch.column(key))
    return batch.with_fields(
        fields,
        offsets={MATRICES: offsets_of(counts)},
        presence={key: batch.presence[key] for key in fields if key in batch.presence},
        meta=batch.meta.declare_square(),
    )


def _hessians_by_group(
    surface: Surface, batch: Batch
) -> Iterator[tuple[Batch, tuple[list[Tensor], Tensor]]]:
    """Yield consecutive groups that fit in the budget, each with what `_hessians` gives.

    Where there is room, copies of a group give further rows of its Hessians in the same pass.
    """
    budget = surface.budget
    for group in budget.split(batch):
        most = max(int(_free_coordinates(group).max()), 1)
        passes = math.ceil(most / max(budget.room // max(int(budget.loads(group).sum()), 1), 1))
        copies = math.ceil(most / passes)
        repeated = group.take(torch.arange(group.size, device=group.device).repeat(copies))
        compute = functools.partial(_hessians, surface, group, passes)
        if results := budget.attempt(compute, repeated):
            yield group, results.pop()
        else:
            yield from _hessians_by_group(surface, group)


def _free_coordinates(group: Batch) -> Tensor:
    return 3 * sum_by_molecule(group, (~group.column(FIXED)).long())


@torch.inference_mode(False)
@torch.enable_grad()
def _hessians(
    surface: Surface, group: Batch, passes: int, repeated: Batch
) -> tuple[list[Tensor], Tensor]:
    """Return each molecule's [3f, 3f] Hessian on the CPU, and the [B] largest free atom's force.

    Molecules do not feel each other, so one backward pass gives a row of the Hessian of each copy
    in `repeated`. Unlike `torch.vmap`, this works for every architecture that can be trained on
    forces.
    """
    widths, copies, batch = _free_coordinates(group), repeated.size // group.size, repeated.clone()
    positions, free = batch.column(POSITIONS).requires_grad_(), true_indices(~batch.column(FIXED))
    forces = surface.differentiable_forces(batch)[free]

    # The free coordinates of one copy, each with its place within its molecule.
    size = int(widths.sum())
    place = torch.arange(size, device=group.device) - torch.repeat_interleave(
        offsets_of(widths)[:-1], widths
    )
    first_rows = passes * torch.arange(copies, device=group.device).unsqueeze(1)
    rows = forces.new_zeros(copies, passes, size)
    for turn in range(passes if forces.requires_grad else 0):
        pull = (place == first_rows + turn).to(forces).view_as(forces)
        [row] = torch.autograd.grad(
            forces, positions, pull, retain_graph=True, materialize_grads=True
        )
        rows[:, turn] = -row[free].view(copies, size)
    blocks = rows.flatten(0, 1).cpu().split(widths.tolist(), dim=1)
    squares = [block[: block.shape[1]] for block in blocks]
    on_atoms = torch.zeros_like(positions).index_put((free,), forces.detach())
    max_force = max_norm(batch, on_atoms)[: group.size]
    return [(square + square.T) / 2 for square in squares], max_force


def _normal_modes(
    group: Batch, place: int, hessian: Tensor, masses: Tensor, remove_rigid: bool
) -> tuple[Tensor, Tensor]:
    """Return the [m] frequencies and [m × n, 3] displacements of one molecule of a group."""
    atoms = slice(*group.offsets["atoms"][place : place + 2].tolist())
    free = ~group.column(FIXED)[atoms]
    weights = masses[free].rsqrt().repeat_interleave(3)
    weighted = hessian * weights * weights.unsqueeze(1)
    if remove_rigid and len(free) and free.all():
        periodic = bool(is_periodic(group)[place])
        basis = _internal_motions(group.column(POSITIONS)[atoms], masses, periodic)
        squares, vectors = torch.linalg.eigh(basis.T @ weighted @ basis)
        vectors = basis @ vectors
    else:
        squares, vectors = torch.linalg.eigh(weighted)
    displacements = hessian.new_zeros(len(squares), len(free), 3)
    of_free_atoms = (vectors.T * weights).reshape(len(squares), len(weights) // 3, 3)
    displacements[:, true_indices(free)] = of_free_atoms
    return squares.sign() * squares.abs().sqrt() * _WAVENUMBER, displacements.flatten(0, 1)


def _internal_motions(positions: Tensor, masses: Tensor, periodic: bool) -> Tensor:
    """Return [3n, m] orthonormal mass-weighted motions that neither shift nor turn the whole."""
    roots = (masses / masses.sum()).sqrt().view(-1, 1, 1)
    axes = torch.eye(3, dtype=positions.dtype).expand(len(masses), 3, 3)
    rigid = [axes]
    if not periodic:
        centred = positions - masses @ positions / masses.sum()
        rigid.append(torch.linalg.cross(axes, centred.unsqueeze(2).expand_as(axes), dim=1))
    # A rotation's singular value is the radius of gyration about its axis.
    basis, sizes, _ = torch.linalg.svd((torch.cat(rigid, 2) * roots).flatten(0, 1))
    return basis[:, int((sizes > _THINNEST).sum()) :]
