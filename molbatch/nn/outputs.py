"""From an architecture's per-atom outputs to predictions: targets, forces and stress."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import ENERGIES, FORCES, STRESS, Key
from molbatch.nn.inputs import PackedInputs, Padding, Structures, pad_inputs
from molbatch.nn.targets import KINDS
from molbatch.nn.terms import Term
from molbatch.ragged import segment_sum
from molbatch.ragged.columns import along_rows

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

Fields = dict[Key, Tensor]
Compute = Callable[["Potential", Structures, bool, bool, bool], tuple[Fields, Fields]]


class _Gradients(NamedTuple):
    """The energy's gradient in the pair vectors, and in the positions and cell if it reads them."""

    by_vector: Tensor
    by_position: Tensor | None = None
    by_cell: Tensor | None = None


def compute(
    model: Potential, structures: Structures, forces: bool, stress: bool, differentiable: bool
) -> tuple[Fields, Fields]:
    """Return the predictions, and a [B] presence mask for each that some molecules may lack."""
    inputs = structures.inputs
    variables = [inputs.vectors, inputs.positions]
    if stress and structures.cell is not None and len(model.terms):
        # Terms may read the cell. Its copy has no part in the vectors, so no gradient counts twice.
        variables.append(structures.cell.clone())
        structures = structures._replace(cell=variables[-1])
    for variable in variables if forces or stress else ():
        variable.requires_grad_()
    own = structures.architecture_inputs()
    raw = _run_architecture(model, own, structures.padding)

    fields: Fields = {}
    presence: Fields = {}
    for index, (name, kind) in enumerate(model.targets.items()):
        target, scale = KINDS[kind](name), model.scaling.scale[index]
        values, vectors = raw[name] * scale, raw.get(f"{name}_vectors") if target.shape else None
        if name == "energy":
            for term in model.terms:
                # Users may append any module of the architecture's inputs.
                values = values + (
                    term.energies(structures, raw) if isinstance(term, Term) else term(own)
                )
            if forces or stress:
                gradients = _differentiate(values, variables, differentiable)
        values = values.double()
        if target.has_references:
            values = values + model.scaling.offsets(index, inputs.species)
        fields[target.key] = target.pool(
            values, None if vectors is None else vectors * scale, structures
        )
        if target.periodic is not None and structures.periodic is not None:
            presence[target.key] = structures.periodic == target.periodic
        if name == "energy":
            fields[ENERGIES] = values

    if forces:
        fields[FORCES] = _forces(inputs, gradients).to(structures.positions.dtype)
    if stress:
        fields[STRESS], presence[STRESS] = _stress(structures, gradients)
    if structures.real is not None:
        presence = {key: presence.get(key, True) & structures.real for key in fields}
    for key, held in presence.items():
        rows = held[inputs.batch] if key[0] == "atoms" else held
        fields[key] = torch.where(along_rows(rows, fields[key]), fields[key], torch.nan)
    return fields, presence


def _run_architecture(
    model: Potential, inputs: PackedInputs, padding: Padding | None
) -> dict[str, Tensor]:
    """Return the architecture's outputs as [n, ...] rows, whichever form it takes."""
    if model.form == "packed":
        return _check_outputs(model, model.per_atom(inputs), inputs.species.shape)
    padded, slots = pad_inputs(inputs, model.cutoff, padding=padding)
    raw = _check_outputs(model, model.per_atom(padded), padded.species.shape)
    return {name: grid.flatten(0, 1).index_select(0, slots) for name, grid in raw.items()}


def _check_outputs(model: Potential, raw: object, atoms: torch.Size) -> dict[str, Tensor]:
    method = f"{type(model).__name__}.per_atom"
    if not isinstance(raw, dict):
        raise MolbatchError(f"{method} must return a dict, such as {{'energy': energies}}.")
    read = [name for term in model.terms if isinstance(term, Term) for name in term.reads]
    shapes = dict.fromkeys([*model.targets, *read], tuple(atoms))
    for name, kind in model.targets.items():
        if KINDS[kind].shape and f"{name}_vectors" in raw:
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


def _differentiate(energies: Tensor, variables: list[Tensor], differentiable: bool) -> _Gradients:
    by_vector, *rest = (
        torch.autograd.grad(
            energies,
            variables,
            torch.ones_like(energies),
            create_graph=differentiable,
            allow_unused=True,
        )
        if energies.requires_grad
        else [None]
    )
    return _Gradients(torch.zeros_like(variables[0]) if by_vector is None else by_vector, *rest)


def _forces(inputs: PackedInputs, gradients: _Gradients) -> Tensor:
    by_vector, by_position, _ = gradients
    start = torch.zeros_like(inputs.positions) if by_position is None else -by_position
    # One flat scatter is several times faster on a CPU than one of rows of three.
    axes = torch.arange(3, device=start.device)
    i, j = ((atom.unsqueeze(1) * 3 + axes).flatten() for atom in (inputs.i, inputs.j))
    pulls = by_vector.flatten()
    return start.flatten().scatter_add(0, i, pulls).scatter_add(0, j, -pulls).view_as(start)


def _stress(structures: Structures, gradients: _Gradients) -> tuple[Tensor, Tensor]:
    """Return the [B, 3, 3] stress, and [B] whether each structure has a volume and so a stress."""
    inputs, size = structures.inputs, structures.inputs.charge.shape[0]
    by_vector, by_position, by_cell = gradients
    moments = (inputs.vectors.unsqueeze(2) * by_vector.unsqueeze(1)).double()
    virial = segment_sum(moments, inputs.batch[inputs.i], size)
    if by_position is not None:
        moments = (inputs.positions.unsqueeze(2) * by_position.unsqueeze(1)).double()
        virial = virial + structures.sum(moments)
    if structures.cell is None:
        return virial, torch.zeros(size, dtype=torch.bool, device=virial.device)
    if by_cell is not None:
        virial = virial + structures.cell.double().mT @ by_cell.double()
    a, b, c = structures.cell.double().unbind(1)
    volume = (torch.linalg.cross(a, b) * c).sum(1).abs()
    exists = volume > 1e-9
    # Dividing by a zero volume would make every gradient NaN, even though the result is masked.
    volume = torch.where(exists, volume, 1.0)
    return (virial + virial.mT) / (2 * volume[:, None, None]), exists
