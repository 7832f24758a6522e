"""Hessians, frequencies, normal modes and infrared intensities."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import torch
from ase import Atoms, units
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.errors import MolbatchWarning
from molbatch.geometry.structures import is_periodic, structure_error
from molbatch.io.units import POWERS, parse_unit
from molbatch.keys import DATASET_INDEX, DIPOLE, FIXED_AXES, FORCES, POSITIONS, UNITS, Key
from molbatch.nn.committee import Committee, Models, eval_mode
from molbatch.nn.terms import has_electrostatics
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
from molbatch.ragged.meta import MATRICES, keys_under
from molbatch.simulation.carry_over import HESSIAN_MATRIX, make_room, warn_of_structures
from molbatch.simulation.constraints import fixed_coordinates, has_held_coordinates
from molbatch.simulation.surface import MAX_FORCE, Surface, max_norm, true_indices
from molbatch.simulation.systems import masses_of, open_systems

FREQUENCIES, HESSIAN = ("modes", "frequencies"), ("hessian", "values")
DISPLACEMENTS, INTENSITIES = ("displacements", "vectors"), ("modes", "intensities")
_UNITS = {FREQUENCIES: "1/cm", HESSIAN: "eV/Å²", DISPLACEMENTS: "1/√u", MAX_FORCE: "eV/Å"}
# The wavenumber of an angular frequency of 1 in ASE's units.
_WAVENUMBER = units._hbar * units.J * units.second / units.invcm
# In km/mol, of a dipole that changes by 1 e/√u along a mode: N e² / (12 ε₀ c² u).
_INTENSITY = units._Nav * units._e**2 / (12 * units._eps0 * units._c**2 * units._amu) / 1000
# In Å. A molecule whose atoms are this close to a line has no rotation about it.
_THINNEST = 0.02


class _Dipole(NamedTuple):
    """This is the field in which a model gives its dipole, and the factor from that to e·Å."""

    key: Key
    factor: float


class _Derivatives(NamedTuple):
    """These are one structure's derivatives by its c free coordinates, on the CPU.

    Attributes:
        hessian: [c, c] in eV/Å².
        of_dipole: [c, 3] in e, and NaN if the structure has no dipole.
        max_force: In eV/Å.
    """

    hessian: Tensor
    of_dipole: Tensor
    max_force: Tensor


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

    For a structure of n atoms, with c free coordinates and m modes (c unless some are removed):

    - ("modes", "frequencies") [m] in 1/cm, ascending. An imaginary one is negative.
    - ("modes", "intensities") [m] of infrared absorption in km/mol, if the model gives a dipole
      and the structure is not periodic.
    - ("displacements", "vectors") [m × n, 3], to view as [m, n, 3]. Times the root of each atom's
      mass, they are orthonormal.
    - ("hessian", "values") [c²] in eV/Å², to view as [c, c].
    - ("matrices", "hessian") [n, n, 3, 3] in eV/Å², with a block for every two atoms. The entries
      of a fixed coordinate are not computed, and are NaN.
    - "max_force" in eV/Å. Frequencies mean little unless it is small.

    The atoms' "masses", "isotopes", "fixed" and "fixed_axes" are used where `x` has them. A crystal
    gives its phonons at Γ.

    Args:
        model: A model or the path of one. Several give their mean.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged.
        remove_rigid: Whether to project out the translations and rotations of each structure
            that has no fixed coordinate.
        max_atoms: The most atoms to compute at once; by default, what suits their pairs and the
            free memory. A larger structure goes alone.
        progress: Whether to show progress.
    """
    surface = Surface(model, max_atoms)
    source, give_back = open_systems(x)
    inputs = surface.select_inputs(source)
    fixed, dipole = fixed_coordinates(source), _find_dipole(surface.committee)
    warn_of_structures(
        has_held_coordinates(source),
        "hold a distance, an angle or a dihedral. Their vibrations are computed without that.",
    )
    inputs = inputs.with_fields({FIXED_AXES: fixed.to(surface.device)})
    masses = masses_of(source).cpu().split(source.counts().tolist())
    results: dict[int, tuple[Tensor, ...]] = {}
    max_force = torch.zeros(source.size, dtype=torch.float64)
    # A group needs as many passes as its largest member has coordinates, so like goes with like.
    by_size = inputs.take(inputs.counts().argsort(stable=True))
    with Progress(progress, logged=True, counted=True) as bar:
        bar.start("Structures", source.size)
        for group, derivatives in _derivatives_by_group(surface, dipole, by_size):
            group = group.to("cpu")
            for place, index in enumerate(group.column(DATASET_INDEX).tolist()):
                hessian, of_dipole, max_force[index] = derivatives[place]
                if not hessian.isfinite().all():
                    fault = "has a Hessian that is not finite. Correct it, or leave it out."
                    raise structure_error(group, place, fault)
                modes = _normal_modes(group, place, hessian, of_dipole, masses[index], remove_rigid)
                results[index] = (hessian.flatten(), *modes)
            bar.advance(group.size)

    fields: dict[Key, Column] = {MAX_FORCE: max_force.to(source.device)}
    offsets = {}
    for which, key in enumerate((HESSIAN, FREQUENCIES, DISPLACEMENTS, INTENSITIES)):
        parts = [results[index][which] for index in range(source.size)]
        none = max_force.new_zeros((0, 3) if key == DISPLACEMENTS else 0)
        fields[key] = torch.cat([none, *parts]).to(source.device)
        counts = torch.tensor([len(part) for part in parts], dtype=torch.long)
        offsets[key[0]] = offsets_of(counts).to(source.device)
    intensities = fields.pop(INTENSITIES)
    is_repeat = all(key in source for key in fields)
    added = [*((level,) for level in offsets), *([HESSIAN_MATRIX] if source.meta.square else [])]
    kept = source.without(added) if is_repeat else make_room(source, added)
    meta = replace(
        kept.meta, levels=kept.meta.levels | set(offsets), units={**kept.meta.units, **_UNITS}
    )
    result = kept.with_fields(fields, offsets=offsets, meta=meta)
    if dipole is not None and (absorbs := ~is_periodic(source)).any():
        result = result.with_fields(
            {INTENSITIES: intensities},
            presence={} if absorbs.all() else {INTENSITIES: absorbs},
            meta=replace(meta, units={**meta.units, INTENSITIES: "km/mol"}),
        )
    return give_back(_add_matrix(result, fixed))


def _find_dipole(committee: Committee) -> _Dipole | None:
    """Return the dipole that all members give. One that was trained goes before the charges'."""
    names = [name for name, kind in committee.targets.items() if kind == "dipole"]
    # A user's module gives its dipole as a plain vector.
    if committee.targets.get(DIPOLE[0]) in ("dipole", "vector"):
        names = [DIPOLE[0]]
    if not names:
        has_charges = all(map(has_electrostatics, committee.members))
        return _Dipole(DIPOLE, 1.0) if has_charges and DIPOLE[0] not in committee.targets else None
    stated = committee.members[0].units.get(names[0]) or UNITS[DIPOLE]
    if len(names) > 1:
        reason = f"has several dipoles, {names}. Name the one to use 'dipole'."
    elif (unit := parse_unit(stated)) is None or unit.powers != POWERS["dipole"]:
        reason = f"gives {names[0]!r} in {stated!r}, which is no known unit of a dipole."
    else:
        return _Dipole((names[0],), unit.factor)
    message = f"There are no infrared intensities, since the model {reason}"
    warnings.warn(message, MolbatchWarning, stacklevel=3)
    return None


def _add_matrix(result: Batch, fixed: Tensor) -> Batch:
    """Add the Hessian as atom-by-atom blocks, which are NaN for the [n, 3] `fixed` coordinates."""
    if not result.meta.square and (MATRICES in result or MATRICES in result.offsets):
        warnings.warn(
            f"The input's {MATRICES!r} are not atom by atom, so the Hessian is only in {HESSIAN}. "
            f"Rename them to get {HESSIAN_MATRIX} too.",
            MolbatchWarning,
            stacklevel=3,
        )
        return result
    result = _complete_matrices(result)
    values = result.column(HESSIAN).split(result.counts(HESSIAN[0]).tolist())
    by_atom = [result.column(HESSIAN).new_zeros(0, 3, 3)]
    for part, free in zip(values, (~fixed).split(result.counts().tolist()), strict=True):
        atoms, computed = len(free), free.view(-1, 1) & free.view(1, -1)
        whole = part.new_full(computed.shape, torch.nan).index_put((computed,), part)
        by_atom.append(whole.view(atoms, 3, atoms, 3).transpose(1, 2).flatten(0, 1))
    blocks = torch.cat(by_atom)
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


def _derivatives_by_group(
    surface: Surface, dipole: _Dipole | None, batch: Batch
) -> Iterator[tuple[Batch, list[_Derivatives]]]:
    """Yield consecutive groups that fit in the budget, each with its structures' derivatives.

    Where there is room, copies of a group give further rows of its Hessians in the same pass.
    """
    budget = surface.budget
    for group in budget.split(batch):
        most = max(int(_free_coordinates(group).max()), 1)
        passes = math.ceil(most / max(budget.room // max(int(budget.loads(group).sum()), 1), 1))
        copies = math.ceil(most / passes)
        repeated = group.take(torch.arange(group.size, device=group.device).repeat(copies))
        compute = functools.partial(_differentiate, surface.committee, dipole, group, passes)
        if results := budget.attempt(compute, repeated):
            yield group, results.pop()
        else:
            yield from _derivatives_by_group(surface, dipole, group)


def _free_coordinates(group: Batch) -> Tensor:
    return sum_by_molecule(group, (~group.column(FIXED_AXES)).sum(1))


@torch.inference_mode(False)
@torch.enable_grad()
def _differentiate(
    committee: Committee, dipole: _Dipole | None, group: Batch, passes: int, repeated: Batch
) -> list[_Derivatives]:
    """Return the derivatives of each structure in a group.

    Molecules do not feel each other, so one backward pass gives a row of the Hessian of each copy
    in `repeated`. Unlike `torch.vmap`, this works for every architecture that can be trained on
    forces.
    """
    widths, copies, batch = _free_coordinates(group), repeated.size // group.size, repeated.clone()
    positions = batch.column(POSITIONS).requires_grad_()
    free = true_indices(~batch.column(FIXED_AXES).flatten())
    outputs = []
    for member in committee.members:
        with eval_mode(member), committee.lookout.watching():
            outputs.append(member(batch.to(member.device), forces=True, stress=False))

    def mean(key: Key) -> Tensor:
        return torch.stack([out.column(key).to(batch.device) for out in outputs]).mean(0)

    def pull_back(values: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient of a weighted sum in each copy's free coordinates."""
        gradient = torch.zeros_like(positions)
        if values.requires_grad:
            [gradient] = torch.autograd.grad(
                values, positions, weights.to(values), retain_graph=True, materialize_grads=True
            )
        return gradient.flatten()[free].view(copies, size)

    # The free coordinates of one copy, each with its place within its molecule.
    size = int(widths.sum())
    place = torch.arange(size, device=group.device) - torch.repeat_interleave(
        offsets_of(widths)[:-1], widths
    )
    first_rows = passes * torch.arange(copies, device=group.device).unsqueeze(1)
    forces = mean(FORCES).flatten()[free]
    rows = forces.new_zeros(copies, passes, size)
    for turn in range(passes):
        rows[:, turn] = -pull_back(forces, (place == first_rows + turn).flatten())
    blocks = rows.flatten(0, 1).cpu().split(widths.tolist(), dim=1)
    squares = [block[: block.shape[1]] for block in blocks]

    of_dipoles = forces.new_full((size, 3), torch.nan)
    if dipole is not None and not (periodic := is_periodic(group)).all():
        dipoles = mean(dipole.key) * dipole.factor
        for axis, along in enumerate(torch.eye(3, device=group.device)):
            of_dipoles[:, axis] = pull_back(dipoles, along.expand_as(dipoles))[0]
        of_dipoles[periodic.repeat_interleave(widths)] = torch.nan
    on_atoms = positions.new_zeros(positions.numel()).index_put((free,), forces.detach())
    max_force = max_norm(batch, on_atoms.view(-1, 3))[: group.size].cpu()
    parts = zip(squares, of_dipoles.cpu().split(widths.tolist()), max_force, strict=True)
    return [_Derivatives((square + square.T) / 2, *rest) for square, *rest in parts]


def _normal_modes(
    group: Batch, place: int, hessian: Tensor, of_dipole: Tensor, masses: Tensor, remove_rigid: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return one molecule's [m] frequencies, [m × n, 3] displacements and [m] intensities."""
    atoms = slice(*group.offsets["atoms"][place : place + 2].tolist())
    free = ~group.column(FIXED_AXES)[atoms].flatten()
    weights = masses.rsqrt().repeat_interleave(3)[free]
    weighted = hessian * weights * weights.unsqueeze(1)
    if remove_rigid and len(free) and free.all():
        periodic = bool(is_periodic(group)[place])
        basis = _internal_motions(group.column(POSITIONS)[atoms], masses, periodic)
        squares, vectors = torch.linalg.eigh(basis.T @ weighted @ basis)
        vectors = basis @ vectors
    else:
        squares, vectors = torch.linalg.eigh(weighted)
    modes = vectors.T * weights
    displacements = hessian.new_zeros(len(squares), len(free)).index_copy(
        1, true_indices(free), modes
    )
    intensities = (modes @ of_dipole).square().sum(1) * _INTENSITY
    frequencies = squares.sign() * squares.abs().sqrt() * _WAVENUMBER
    return frequencies, displacements.view(-1, 3), intensities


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
