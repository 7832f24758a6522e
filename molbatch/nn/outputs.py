"""From an architecture's per-atom outputs to predictions: sums, dipoles, forces and stress."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import ENERGIES, FORCES, STRESS, Key
from molbatch.nn.inputs import PackedInputs, Padding, pad_inputs
from molbatch.nn.preparation import Structures

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

Fields = dict[Key, Tensor]
Compute = Callable[["Potential", Structures, bool, bool, bool], tuple[Fields, Fields]]


def compute(
    model: Potential, structures: Structures, forces: bool, stress: bool, differentiable: bool
) -> tuple[Fields, Fields]:
    """The predictions, and a [B] presence mask for each that some molecules may lack."""
    inputs = structures.inputs
    if forces or stress:
        inputs.vectors.requires_grad_()
        inputs.positions.requires_grad_()
    raw = run_architecture(model, inputs, structures.padding)
    fields: Fields = {}
    presence: Fields = {}
    for index, (name, kind) in enumerate(model.targets.items()):
        scale = model.scaling.scale[index]
        learnt = raw[name] * scale
        if kind == "dipole":
            vectors = raw.get(f"{name}_vectors")
            fields[name,] = _dipole(
                structures, learnt, None if vectors is None else vectors * scale
            )
            if structures.periodic is not None:
                presence[name,] = ~structures.periodic
            continue
        if name == "energy":
            for term in model.terms:
                learnt = learnt + term(inputs)
            if forces or stress:
                gradients = _gradients(learnt, inputs, differentiable)
        values = learnt.double() + model.scaling.offsets(index, inputs.species)
        if kind == "atom":
            fields["atoms", name] = values.to(structures.positions.dtype)
            continue
        total = _by_molecule(values, inputs)
        fields[name,] = total if kind == "sum" else total / _counts(inputs)
        if name == "energy":
            fields[ENERGIES] = values
    if forces:
        fields[FORCES] = _forces(inputs, *gradients).to(structures.positions.dtype)
    if stress:
        fields[STRESS], presence[STRESS] = _stress(structures, *gradients)
    if structures.real is not None:
        presence = {key: presence.get(key, True) & structures.real for key in fields}
    for key, held in presence.items():
        rows = held[inputs.batch] if key[0] == "atoms" else held
        fields[key] = torch.where(
            rows.view(-1, *[1] * (fields[key].ndim - 1)), fields[key], torch.nan
        )
    return fields, presence


def run_architecture(
    model: Potential, inputs: PackedInputs, padding: Padding | None = None
) -> dict[str, Tensor]:
    """The architecture's outputs as [n, ...] rows, whichever form it takes."""
    if model.form == "packed":
        return _checked(model, model.per_atom(inputs), inputs.species.shape)
    padded, slots = pad_inputs(inputs, model.cutoff, padding=padding)
    raw = _checked(model, model.per_atom(padded), padded.species.shape)
    return {name: grid.flatten(0, 1).index_select(0, slots) for name, grid in raw.items()}


def _checked(model: Potential, raw: object, atoms: torch.Size) -> dict[str, Tensor]:
    method = f"{type(model).__name__}.per_atom"
    if not isinstance(raw, dict):
        raise MolbatchError(f"{method} must return a dict, such as {{'energy': energies}}.")
    shapes = dict.fromkeys(model.targets, tuple(atoms))
    for name, kind in model.targets.items():
        if kind == "dipole" and f"{name}_vectors" in raw:
            shapes[f"{name}_vectors"] = (*atoms, 3)
    for name, shape in shapes.items():
        if name not in raw:
            raise MolbatchError(f"{method} returned {list(raw)}, without the target {name!r}.")
        if raw[name].shape != shape:
            raise MolbatchError(
                f"{method} returned {name!r} with shape {list(raw[name].shape)}. It needs one "
                f"value for each atom, which is {list(shape)}."
            )
    return {name: raw[name] for name in shapes}


def _by_molecule(values: Tensor, inputs: PackedInputs) -> Tensor:
    sums = values.new_zeros(inputs.charge.shape[0], *values.shape[1:])
    return sums.index_add(0, inputs.batch, values)


def _counts(inputs: PackedInputs) -> Tensor:
    return _by_molecule(torch.ones_like(inputs.batch), inputs).clamp(min=1)


def _dipole(structures: Structures, charges: Tensor, vectors: Tensor | None) -> Tensor:
    """[B, 3] about the origin, from point charges that are made to sum to the total charge."""
    inputs, charges = structures.inputs, charges.double()
    excess = (_by_molecule(charges, inputs) - inputs.charge) / _counts(inputs)
    moments = (charges - excess[inputs.batch]).unsqueeze(1) * structures.positions
    return _by_molecule(moments if vectors is None else moments + vectors, inputs)


def _gradients(
    energies: Tensor, inputs: PackedInputs, differentiable: bool
) -> tuple[Tensor, Tensor | None]:
    """The energy's gradient in the pair vectors, and in the positions if it reads them too."""
    by_vector = by_position = None
    if energies.requires_grad:
        by_vector, by_position = torch.autograd.grad(
            energies,
            (inputs.vectors, inputs.positions),
            torch.ones_like(energies),
            create_graph=differentiable,
            allow_unused=True,
        )
    return torch.zeros_like(inputs.vectors) if by_vector is None else by_vector, by_position


def _forces(inputs: PackedInputs, by_vector: Tensor, by_position: Tensor | None) -> Tensor:
    start = torch.zeros_like(inputs.positions) if by_position is None else -by_position
    # One flat scatter is several times faster on a CPU than one of rows of three.
    axes = torch.arange(3, device=start.device)
    i, j = ((atom.unsqueeze(1) * 3 + axes).flatten() for atom in (inputs.i, inputs.j))
    pulls = by_vector.flatten()
    return start.flatten().scatter_add(0, i, pulls).scatter_add(0, j, -pulls).view_as(start)


def _stress(
    structures: Structures, by_vector: Tensor, by_position: Tensor | None
) -> tuple[Tensor, Tensor]:
    """[B, 3, 3] derivative of the energy by the strain, over the volume; [B] where it exists."""
    inputs, size = structures.inputs, structures.inputs.charge.shape[0]
    moments = (inputs.vectors.unsqueeze(2) * by_vector.unsqueeze(1)).double()
    virial = moments.new_zeros(size, 3, 3).index_add(0, inputs.batch[inputs.i], moments)
    if by_position is not None:
        moments = (inputs.positions.unsqueeze(2) * by_position.unsqueeze(1)).double()
        virial = virial + _by_molecule(moments, inputs)
    if structures.cell is None:
        return virial, torch.zeros(size, dtype=torch.bool, device=virial.device)
    a, b, c = structures.cell.double().unbind(1)
    volume = (torch.linalg.cross(a, b) * c).sum(1).abs()
    exists = volume > 1e-9
    # Dividing by a zero volume would make every gradient NaN, even though the result is masked.
    volume = torch.where(exists, volume, 1.0)
    return (virial + virial.mT) / (2 * volume[:, None, None]), exists
