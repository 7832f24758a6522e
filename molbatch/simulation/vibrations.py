"""Hessians, frequencies and normal modes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from ase import units
from torch import Tensor

from molbatch.errors import StructureError
from molbatch.keys import FORCES, PBC, POSITIONS, Key
from molbatch.nn.committee import Models, evaluating
from molbatch.nn.prediction import within_budget
from molbatch.ragged import Batch, Column, offsets_of
from molbatch.simulation.progress import showing
from molbatch.simulation.results import (
    MAX_FORCE,
    free_atoms,
    making_room,
    masses_of,
    structures_in,
)
from molbatch.simulation.surface import INDEX, Surface, chosen, longest, sums

FREQUENCIES, HESSIAN = ("modes", "frequencies"), ("hessian", "values")
DISPLACEMENTS, _FREE = ("displacements", "vectors"), ("atoms", "free")
_UNITS = {FREQUENCIES: "1/cm", HESSIAN: "eV/Å²", DISPLACEMENTS: "1/√u", MAX_FORCE: "eV/Å"}
# The wavenumber of an angular frequency of 1 in ASE's units.
_WAVENUMBER = units._hbar * units.J * units.second / units.invcm
# In Å. A molecule whose atoms are this close to a line has no rotation about it.
_THINNEST = 0.02


def vibrations(
    model: Models,
    x: Any,
    *,
    remove_rigid: bool = False,
    max_atoms: int | None = None,
    progress: bool = False,
) -> Any:
    """`x` with its harmonic vibrations, in its own order and layout.

    For a structure of n atoms, of which f are free, with m modes (3f unless some are removed):

    - ("modes", "frequencies") [m] in 1/cm, ascending. An imaginary one is negative.
    - ("displacements", "vectors") [m × n, 3], to view as [m, n, 3]. Times the root of each atom's
      mass, they are orthonormal.
    - ("hessian", "values") [9f²] in eV/Å², to view as [3f, 3f].
    - "max_force" in eV/Å. Frequencies mean little unless it is small.

    ("atoms", "masses") and ("atoms", "fixed") are used where `x` has them. A crystal gives its
    phonons at Γ.

    Args:
        model: A model or the path of one. Several give their mean.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged.
        remove_rigid: Whether to project out the translations and rotations of each structure
            that has no fixed atom.
        max_atoms: The most atoms to compute at once. A larger structure goes alone.
        progress: Whether to show progress.
    """
    surface = Surface(model, max_atoms)
    source, give_back = structures_in(x)
    inputs = surface.inputs(source).with_fields({_FREE: free_atoms(source).to(surface.device)})
    masses = masses_of(source).cpu().split(source.counts().tolist())
    results: dict[int, tuple[Tensor, ...]] = {}
    max_force = torch.zeros(source.size, dtype=torch.float64)
    # A group needs as many passes as its largest member has coordinates, so like goes with like.
    by_size = inputs.take(inputs.counts().argsort(stable=True))
    with showing("Structures", source.size, progress) as show:
        for group in within_budget(by_size, surface.max_atoms):
            hessians, forces = _hessians(surface, group)
            group = group.to("cpu")
            max_force[group.column(INDEX)] = forces.cpu()
            for place, index in enumerate(group.column(INDEX).tolist()):
                if not hessians[place].isfinite().all():
                    fault = "has a Hessian that is not finite. Correct it, or leave it out."
                    raise StructureError(index, index, None, fault)
                modes = _modes(group, place, hessians[place], masses[index], remove_rigid)
                results[index] = (*modes, hessians[place].flatten())
            show(len(results))

    fields: dict[Key, Column] = {MAX_FORCE: max_force.to(source.device)}
    offsets = {}
    for which, key in enumerate((FREQUENCIES, DISPLACEMENTS, HESSIAN)):
        parts = [results[index][which] for index in range(source.size)]
        none = max_force.new_zeros((0, 3) if key == DISPLACEMENTS else 0)
        fields[key] = torch.cat([none, *parts]).to(source.device)
        counts = torch.tensor([len(part) for part in parts], dtype=torch.long)
        offsets[key[0]] = offsets_of(counts).to(source.device)
    again = all(key in source for key in fields)
    kept = source.without(offsets) if again else making_room(source, [(k,) for k in offsets])
    meta = replace(
        kept.meta, levels=kept.meta.levels | set(offsets), units={**kept.meta.units, **_UNITS}
    )
    return give_back(kept.with_fields(fields, offsets=offsets, meta=meta))


@torch.inference_mode(False)
@torch.enable_grad()
def _hessians(surface: Surface, group: Batch) -> tuple[list[Tensor], Tensor]:
    """Each molecule's [3f, 3f] Hessian on the CPU, and the [B] largest force on a free atom.

    Molecules do not feel each other, so one backward pass gives a row of every Hessian. Where the
    budget has room, copies of the group give further rows in the same pass. Unlike `torch.vmap`,
    this works for every architecture that can be trained on forces.
    """
    widths = 3 * sums(group, group.column(_FREE).long())
    most = max(int(widths.max()), 1)
    passes = math.ceil(most / max(surface.max_atoms // max(group.rows(), 1), 1))
    copies = math.ceil(most / passes)
    batch = group.take(torch.arange(group.size, device=group.device).repeat(copies)).clone()
    positions, free = batch.column(POSITIONS).requires_grad_(), batch.column(_FREE)
    forces = _differentiable_forces(surface, batch)[free]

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
    return [(square + square.T) / 2 for square in squares], longest(batch, on_atoms)[: group.size]


def _differentiable_forces(surface: Surface, batch: Batch) -> Tensor:
    forces = []
    for member in surface.committee.members:
        try:
            with evaluating(member):
                out = member(batch.to(member.device), forces=True, stress=False)
        except StructureError as error:
            raise error.at(int(batch.column(INDEX)[error.position])) from None
        forces.append(out.column(FORCES).to(batch.device))
    return torch.stack(forces).mean(0)


def _modes(
    group: Batch, place: int, hessian: Tensor, masses: Tensor, remove_rigid: bool
) -> tuple[Tensor, Tensor]:
    """[m] frequencies and [m × n, 3] displacements of one molecule of a group."""
    atoms = slice(*group.offsets["atoms"][place : place + 2].tolist())
    free = group.column(_FREE)[atoms]
    weights = masses[free].rsqrt().repeat_interleave(3)
    weighted = hessian * weights * weights.unsqueeze(1)
    if remove_rigid and len(free) and free.all():
        periodic = PBC in group.fields and bool(group.column(PBC)[place].any())
        basis = _internal_motions(group.column(POSITIONS)[atoms], masses, periodic)
        squares, vectors = torch.linalg.eigh(basis.T @ weighted @ basis)
        vectors = basis @ vectors
    else:
        squares, vectors = torch.linalg.eigh(weighted)
    displacements = hessian.new_zeros(len(squares), len(free), 3)
    displacements[:, chosen(free)] = (vectors.T * weights).reshape(
        len(squares), len(weights) // 3, 3
    )
    return squares.sign() * squares.abs().sqrt() * _WAVENUMBER, displacements.flatten(0, 1)


def _internal_motions(positions: Tensor, masses: Tensor, periodic: bool) -> Tensor:
    """[3n, m] orthonormal mass-weighted motions that neither shift nor turn the structure."""
    roots = (masses / masses.sum()).sqrt().view(-1, 1, 1)
    axes = torch.eye(3, dtype=positions.dtype).expand(len(masses), 3, 3)
    rigid = [axes]
    if not periodic:
        centred = positions - masses @ positions / masses.sum()
        rigid.append(torch.linalg.cross(axes, centred.unsqueeze(2).expand_as(axes), dim=1))
    # A rotation's singular value is the radius of gyration about its axis.
    basis, sizes, _ = torch.linalg.svd((torch.cat(rigid, 2) * roots).flatten(0, 1))
    return basis[:, int((sizes > _THINNEST).sum()) :]
