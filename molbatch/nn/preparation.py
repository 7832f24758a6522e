"""From a user's batch to an architecture's inputs. Every check that reads a value is here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.neighbors import neighbors
from molbatch.geometry.structures import find_real, is_periodic, structure_error
from molbatch.keys import (
    CELL,
    CHARGE,
    DATASET_INDEX,
    DEFAULT_STATE,
    FILLER,
    MULTIPLICITY,
    NAME,
    NUMBERS,
    PAIR_I,
    PAIR_J,
    PAIR_SHIFT,
    PBC,
    POSITIONS,
    Key,
)
from molbatch.nn.elements import symbol_of
from molbatch.nn.inputs import PackedInputs, Structures, select_pairs
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch, Molecules, layout_of, missing_field, pack, unbind

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential


# These are the fields that a model reads, apart from pairs. The name is only for messages.
STRUCTURE_KEYS = (NUMBERS, POSITIONS, CELL, PBC, CHARGE, MULTIPLICITY, NAME)
INPUT_KEYS = (*STRUCTURE_KEYS, FILLER, DATASET_INDEX)
# Partial charges that were summed to a total leave some rounding.
STATE_TOLERANCE = 1e-3


def pack_inputs(x: Molecules | Sequence[object]) -> Batch:
    """Pack any layout, leaving out further fields of lazy molecules that cannot be packed."""
    try:
        return pack(x)
    except MolbatchError:
        if layout_of(x) != "lazy":
            raise
        return pack([molecule.select(*INPUT_KEYS, strict=False) for molecule in unbind(x)])


def require_atoms(keys: Collection[Key]) -> None:
    """Refuse data without numbers or positions, while the message can still list its own fields."""
    for key in (NUMBERS, POSITIONS):
        if key not in keys:
            raise missing_field(key, keys)


def read_numbers(batch: Batch) -> Tensor:
    """Return the [n] atomic numbers, if they are one whole number an atom."""
    numbers = batch.column(NUMBERS)
    if numbers.is_floating_point() or numbers.ndim != 1:
        raise MolbatchError(
            f"{NUMBERS} must be one whole number an atom, not {numbers.dtype} of shape "
            f"{list(numbers.shape)}. Cast molecules with mb.to, which leaves integers alone."
        )
    return numbers.long()


def prepare(model: Potential, batch: Batch, trust_pairs: bool) -> Structures:
    """Check a batch against a model, find its pairs unless it holds them, and take the vectors."""
    if batch.size == 0:
        batch = _empty_batch(model)
    numbers, real = read_numbers(batch), find_real(batch)
    _require_geometry(model, batch)
    species = _find_species(model, batch, numbers, real)
    charge = _read_state(model, batch, CHARGE, model.uses_charge, real)
    multiplicity = _read_state(model, batch, MULTIPLICITY, model.uses_multiplicity, real)

    reach = reach_of(model)
    known = batch.meta.cutoff if trust_pairs and PAIR_I in batch.fields else None
    paired = batch
    if known is None or known < reach:
        paired, known = _find_pairs(batch, reach, real), reach
    positions, ids = batch.column(POSITIONS), batch.batch_ids()
    i, j = paired.column(PAIR_I).long(), paired.column(PAIR_J).long()

    # Differences are taken in the input's precision, which may be finer than the model's.
    vectors = positions.index_select(0, j) - positions.index_select(0, i)
    cell = periodic = None
    if CELL in batch.fields and PBC in batch.fields:
        cell, periodic = batch.column(CELL).to(positions.dtype), is_periodic(batch)
        if not model.supports_periodic and periodic.any():
            fault = (
                f"is periodic, which {type(model).__name__} does not support. Use another model."
            )
            raise structure_error(batch, _first(periodic), fault)
        if cell.is_cpu and not periodic.any():
            cell = periodic = None
        else:
            # A molecule's cell means nothing, and may hold anything.
            cell = torch.where(periodic[:, None, None], cell, 0.0)
            cells = cell.index_select(0, ids.index_select(0, i))
            vectors = vectors + (paired.column(PAIR_SHIFT).unsqueeze(2) * cells).sum(1)
    vectors = vectors.to(model.dtype)
    if real is not None:
        out_of_reach = vectors.new_tensor([reach, 0.0, 0.0])
        vectors = torch.where(real[ids[i]].unsqueeze(1), vectors, out_of_reach)

    distances = vectors.detach().norm(dim=1)
    _require_apart(batch, distances, i, j)
    # Always a copy: the gradient with respect to it must not include that of the vectors.
    own_positions = positions.to(model.dtype, copy=True)
    inputs = PackedInputs(species, own_positions, i, j, vectors, ids, charge, multiplicity)
    if known > reach:
        inputs = select_pairs(inputs, (distances < reach).nonzero().squeeze(1))
    near = None
    if reach > model.cutoff:
        near = (inputs.vectors.detach().norm(dim=1) < model.cutoff).nonzero().squeeze(1)
    return Structures(inputs, positions, cell, periodic, real, near)


def _empty_batch(model: Potential) -> Batch:
    rows = torch.zeros(0, dtype=torch.long, device=model.device)
    vectors = torch.zeros(0, 3, dtype=model.dtype, device=model.device)
    return Batch(0, {NUMBERS: rows, POSITIONS: vectors}, {"atoms": rows.new_zeros(1)})


def _find_pairs(batch: Batch, cutoff: float, real: Tensor | None) -> Batch:
    bare = batch.only(INPUT_KEYS).detach()
    if batch.size == 0:
        rows = bare.column(NUMBERS)
        return bare.with_fields(dict.fromkeys((PAIR_I, PAIR_J), rows))
    if real is None:
        return neighbors(bare, cutoff)
    # Filler atoms may all sit on one spot, where the search would find every pair of them.
    paired = neighbors(bare.take(real.nonzero().squeeze(1)), cutoff)
    rows = real[batch.batch_ids()].nonzero().squeeze(1)
    return paired.with_fields({key: rows[paired.column(key)] for key in (PAIR_I, PAIR_J)})


def _require_geometry(model: Potential, batch: Batch) -> None:
    positions = batch.column(POSITIONS)
    if not positions.is_floating_point() or positions.shape[1:] != (3,):
        raise MolbatchError(
            f"{POSITIONS} must be three floats an atom, not {positions.dtype} of shape "
            f"{list(positions.shape)}."
        )
    if positions.device != model.device:
        raise MolbatchError(
            f"The molecules are on {positions.device} and the model is on {model.device}. "
            "Move them with mb.to(x, model.device)."
        )
    for key in (NUMBERS, POSITIONS):
        if key in batch.presence:
            lacking = ~batch.presence[key] & (batch.counts() > 0)
            if lacking.any():
                fault = f"has no {key}, which a model needs. Leave it out."
                raise structure_error(batch, _first(lacking), fault)


def _find_species(model: Potential, batch: Batch, numbers: Tensor, real: Tensor | None) -> Tensor:
    table = model.species_of_number
    species = table.index_select(0, numbers.clamp(0, table.shape[0] - 1))
    unknown = species < 0
    if real is not None:
        unknown = unknown & real[batch.batch_ids()]
        species = species.clamp(min=0)
    if unknown.any():
        atom = _first(unknown)
        raise structure_error(
            batch,
            int(batch.batch_ids()[atom]),
            "has the element "
            f"{symbol_of(int(numbers[atom]))}, which the model was not trained on. It knows "
            f"{', '.join(map(symbol_of, model.elements))}. Leave the structure out, or fine-tune "
            "the model on data with that element.",
        )
    return species


def _read_state(
    model: Potential, batch: Batch, key: Key, used: bool, real: Tensor | None
) -> Tensor:
    """Return the [B] charge or multiplicity, which is the default for molecules that have none."""
    (name,), default = key, DEFAULT_STATE[key]
    if key not in batch.fields:
        return torch.full((batch.size,), default, dtype=model.dtype, device=model.device)
    values = batch.column(key)
    if values.numel() != batch.size:
        raise MolbatchError(
            f"The field {name!r} must be one number a molecule, not {list(values.shape[1:])}."
        )
    values = batch.column_or(key, values.new_full((), default, dtype=model.dtype)).flatten()
    if real is not None:
        values = torch.where(real, values, default)
    if used:
        wrong = ~values.isfinite() | (values < 1 if key == MULTIPLICITY else False)
        advice = "which is impossible. Correct it."
    else:
        wrong = ~((values - default).abs() < STATE_TOLERANCE)
        advice = (
            f"but the model takes no {name}, and knows only structures with {name} {default}. "
            f"Use a model that was built with {name}=True and trained on such structures."
        )
    if wrong.any():
        first = _first(wrong)
        raise structure_error(batch, first, f"has {name} {values[first]:g}, {advice}")
    return values


def _require_apart(batch: Batch, distances: Tensor, i: Tensor, j: Tensor) -> None:
    if distances.numel() == 0 or distances.min() > 0:
        return
    pair = _first(~(distances > 0))
    molecule = int(batch.batch_ids()[i[pair]])
    first, second = (int(atom[pair] - batch.offsets["atoms"][molecule]) for atom in (i, j))
    fault = "at the same place" if distances[pair] == 0 else "at a distance that is not a number"
    raise structure_error(
        batch,
        molecule,
        f"has atoms {first} and {second} {fault}, where a force has "
        "no direction. Correct the positions, or leave the structure out.",
    )


def _first(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])
