"""From an architecture's per-atom outputs to predictions: targets, forces and stress."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import DIPOLE, ENERGIES, FORCES, PARTIAL_CHARGES, POSITIONS, STRESS, Key
from molbatch.nn.charges import CHARGES, LocalCharges, charges_of
from molbatch.nn.domain import domain_of
from molbatch.nn.fields import Fields
from molbatch.nn.force_tape import ForceTape, Geometry
from molbatch.nn.inputs import PackedInputs, PaddedInputs, Structures, pad_inputs
from molbatch.nn.operations import SharedInputs
from molbatch.nn.targets import KINDS, Dipole, PerAtom, Target
from molbatch.nn.terms import ELECTRONEGATIVITY, Term, has_electrostatics
from molbatch.ragged import segment_sum
from molbatch.ragged.columns import along_rows

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

Outputs = dict[Key, Tensor]
Compute = Callable[["Potential", Structures, bool, bool, bool], tuple[Outputs, Outputs]]
# What a model with electrostatics predicts besides its targets.
OF_CHARGES = PerAtom(PARTIAL_CHARGES[1]), Dipole(DIPOLE[0])


class _Gradients(NamedTuple):
    """The energy's gradient in the pair vectors, and in the positions and cell if it reads them."""

    by_vector: Tensor
    by_position: Tensor | None = None
    by_cell: Tensor | None = None


def compute(
    model: Potential, structures: Structures, forces: bool, stress: bool, differentiable: bool
) -> tuple[Outputs, Outputs]:
    """Return the predictions, and a [B] presence mask for each that some molecules may lack."""
    inputs = structures.inputs
    if forces and not differentiable and (tape := ForceTape.of(model)) is not None:
        return compute_on_tape(model, tape, structures, stress)
    variables = [inputs.vectors, inputs.positions]
    if stress and structures.cell is not None and len(model.terms):
        # Terms may read the cell. Its copy has no part in the vectors, so no gradient counts twice.
        variables.append(structures.cell.clone())
        structures = structures._replace(cell=variables[-1])
    for variable in variables if forces or stress else ():
        variable.requires_grad_()
    own = SharedInputs(*structures.architecture_inputs())
    placer = charges_of(model)
    charges = None if placer is None else placer(own)
    raw = _select_outputs(model, run_architecture(model, structures, own, charges=charges))

    fields: Outputs = {}
    presence: Outputs = {}
    if charges is not None and has_electrostatics(model):
        raw[CHARGES] = charges.polarize(raw[ELECTRONEGATIVITY])
        for target in OF_CHARGES:  # A target of the same name takes its place below.
            _pool(target, raw[CHARGES].double(), None, structures, fields, presence)
    for index, (name, kind) in enumerate(model.targets.items()):
        scale = model.scaling.scale[index]
        values = _add_corrections(model, name, raw, structures.sources) * scale
        if name == "energy":
            if (domain := domain_of(model)) is not None:
                shifts = model.scaling.shifts(index, structures.sources)
                held = own.charge[own.batch] if charges is None else charges.shares[:, 0]
                values = domain.confine(values, shifts, own, held)
            for term in model.terms:
                # Users may append any module of the architecture's inputs.
                values = values + (
                    term.energies(structures, raw) if isinstance(term, Term) else term(own)
                )
            if forces or stress:
                gradients = _differentiate(values, variables, differentiable)
        if kind == "dipole" and charges is not None:
            values = raw.get(CHARGES, charges.shares[:, 0]) + charges.flow(values)
        vectors = raw.get(f"{name}_vectors") if kind == "dipole" else None
        vectors = None if vectors is None else vectors * scale
        pool_target(model, name, values, vectors, structures, fields, presence)

    if forces:
        fields[FORCES] = _forces(inputs, gradients).to(structures.positions.dtype)
    if stress:
        fields[STRESS], presence[STRESS] = _stress(structures, gradients)
    return blank_absent(fields, presence, structures)


def compute_on_tape(
    model: Potential, tape: ForceTape, structures: Structures, stress: bool
) -> tuple[Outputs, Outputs]:
    """Return what `compute` does with forces and no gradients, from the model's force tape."""
    found = tape.evaluate(Geometry.of(structures.inputs, model.cutoff))
    fields: Outputs = {}
    presence: Outputs = {}
    energies = torch.from_numpy(found.energies[:, 0])
    pool_target(model, "energy", energies, None, structures, fields, presence)
    fields[FORCES] = torch.from_numpy(found.forces).to(structures.positions.dtype)
    if stress:
        virials = structures.sum(torch.from_numpy(found.virials).double()).view(-1, 3, 3)
        fields[STRESS], presence[STRESS] = stress_of(virials, structures.cell)
    return blank_absent(fields, presence, structures)


def pool_target(
    model: Potential,
    name: str,
    values: Tensor,
    vectors: Tensor | None,
    structures: Structures,
    fields: Outputs,
    presence: Outputs,
) -> None:
    """Add a target to `fields` and `presence`, from its scaled [n, ...] values less references."""
    target, values = KINDS[model.targets[name]](name), values.double()
    if target.has_references:
        index, species = list(model.targets).index(name), structures.inputs.species
        offsets = model.scaling.offsets(index, species, structures.sources)
        values = values + target.from_scalars(offsets)
    _pool(target, values, vectors, structures, fields, presence)
    if name == "energy":
        fields[ENERGIES] = values


def _pool(
    target: Target,
    values: Tensor,
    vectors: Tensor | None,
    structures: Structures,
    fields: Outputs,
    presence: Outputs,
) -> None:
    fields |= target.fields(target.pool(values, vectors, structures))
    if target.periodic is not None and structures.periodic is not None:
        presence[target.key] = structures.periodic == target.periodic


def blank_absent(
    fields: Outputs, presence: Outputs, structures: Structures
) -> tuple[Outputs, Outputs]:
    """Return predictions with NaN where they are absent, as all are for filler, and their masks."""
    if structures.real is not None:
        presence = {key: presence.get(key, True) & structures.real for key in fields}
    for key, held in presence.items():
        rows = held[structures.inputs.batch] if key[0] == "atoms" else held
        fields[key] = torch.where(along_rows(rows, fields[key]), fields[key], torch.nan)
    return fields, presence


def correction_name(target: str, source: int) -> str:
    """Return the name of the output by which a further source's values differ from the first's."""
    return f"{target}@{source}"


def _add_corrections(
    model: Potential, name: str, raw: Mapping[str, Tensor], sources: Tensor | None
) -> Tensor:
    """Return a target's [n, ...] outputs, as the head of each atom's source gives them."""
    if sources is None:
        return raw[name]
    further = [raw[correction_name(name, k)] for k in range(1, len(model.fidelities))]
    heads = torch.stack([torch.zeros_like(further[0]), *further], 1)
    own = heads.gather(1, sources.unsqueeze(1)).squeeze(1)
    # A scalar cannot be added to a vector, but it can stretch one.
    return raw[name] + own if raw[name].ndim == 1 else raw[name] * (1 + along_rows(own, raw[name]))


def run_architecture(
    model: Potential,
    structures: Structures,
    inputs: PackedInputs,
    defaults: Mapping[str, Tensor] | None = None,
    charges: LocalCharges | None = None,
) -> Callable[[str, tuple[int, ...] | None], Tensor | None]:
    """Run the architecture on its own inputs, in whichever form it takes.

    Args:
        defaults: Outputs that count where it returns none of their name. A hook may fill them.
        charges: Where the model has placed the charges, if that is at hand.

    Returns:
        A function from an output's name and the shape of an atom's entry (None for any) to its
        [n, ...] rows, or to None if there is no such output.
    """
    given: PackedInputs | PaddedInputs = inputs
    slots, method = None, f"{type(model).__name__}.per_atom"
    if model.form == "padded":
        given, slots = pad_inputs(inputs, model.cutoff or 0.0, padding=structures.padding)
    # A user's architecture may count on getting each molecule's totals.
    if (placer := charges_of(model)) is not None and "built_in_name" in vars(type(model)):
        placed = (charges or placer(inputs)).shares
        if slots is not None:
            grid = placed.new_zeros(given.species.numel(), 2).index_copy(0, slots, placed)
            placed = grid.view(*given.species.shape, 2)
        given = given._replace(charge=placed[..., :1], multiplicity=placed[..., 1:] + 1)
    raw = call_per_atom(model, given, structures.fields)
    if not isinstance(raw, dict):
        raise MolbatchError(f"{method} must return a dict, such as {{'energy': energies}}.")
    raw = {**defaults, **raw} if defaults else raw

    def read(name: str, entry: tuple[int, ...] | None) -> Tensor | None:
        if name not in raw:
            return None
        atoms, found = given.species.shape, raw[name].shape
        shape = (*atoms, *(found[len(atoms) :] if entry is None else entry))
        if found != shape:
            hint = " Of the built-in models, only Moments gives vectors and tensors." * bool(entry)
            raise MolbatchError(
                f"{method} returned {name!r} with shape {list(found)}. It needs one "
                f"value for each atom, which is {list(shape)}.{hint}"
            )
        return raw[name] if slots is None else raw[name].flatten(0, 1).index_select(0, slots)

    return read


def call_per_atom(
    model: Potential, inputs: PackedInputs | PaddedInputs, fields: Fields | None
) -> dict[str, Tensor]:
    """Return what the architecture gives. It gets `fields` only if it requires some."""
    if fields is None:
        return model.per_atom(inputs)
    if POSITIONS in fields:
        # Forces follow only these positions.
        tensors = (inputs.positions if key == POSITIONS else t for key, t in fields.items())
        fields = fields.with_tensors(tensors)
    return model.per_atom(inputs, fields)


def _select_outputs(
    model: Potential, read: Callable[[str, tuple[int, ...]], Tensor | None]
) -> dict[str, Tensor]:
    """Return the [n, ...] rows of each output that the targets and the terms need."""
    shapes = {name: KINDS[kind].output_shape for name, kind in model.targets.items()}
    shapes |= {name: () for term in model.terms if isinstance(term, Term) for name in term.reads}
    further = range(1, len(model.fidelities))
    heads = [correction_name(name, source) for name in model.targets for source in further]
    raw = {}
    for name, shape in (shapes | dict.fromkeys(heads, ())).items():
        if (rows := read(name, shape)) is None:
            hint = " Each source of labels has a head, which mb.nn.Readout makes." * (name in heads)
            hint += " Electrostatics needs it; mb.nn.Readout makes it." * (
                name == ELECTRONEGATIVITY
            )
            raise MolbatchError(
                f"{type(model).__name__}.per_atom returned its outputs without the target "
                f"{name!r}.{hint}"
            )
        raw[name] = rows
    for name, kind in model.targets.items():
        if kind == "dipole" and (rows := read(f"{name}_vectors", (3,))) is not None:
            raw[f"{name}_vectors"] = rows
    return raw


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
    if structures.cell is not None and by_cell is not None:
        virial = virial + structures.cell.double().mT @ by_cell.double()
    return stress_of(virial, structures.cell)


def stress_of(by_strain: Tensor, cell: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the stress for a [B, 3, 3] gradient in the strain, and [B] whether it exists."""
    if cell is None:
        return by_strain, torch.zeros(by_strain.shape[0], dtype=torch.bool, device=by_strain.device)
    a, b, c = cell.double().unbind(1)
    volume = (torch.linalg.cross(a, b) * c).sum(1).abs()
    exists = volume > 1e-9
    # Dividing by a zero volume would make every gradient NaN, even though the result is masked.
    volume = torch.where(exists, volume, 1.0)
    return (by_strain + by_strain.mT) / (2 * volume[:, None, None]), exists
