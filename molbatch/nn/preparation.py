"""From a user's batch to an architecture's inputs. Every check that reads a value is here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from ase.data import atomic_numbers, chemical_symbols
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.neighbors import neighbors
from molbatch.geometry.structures import structure_error
from molbatch.keys import NUMBERS, PAIR_KEYS, POSITIONS
from molbatch.nn.inputs import PackedInputs, Padding
from molbatch.ragged import Batch, layout_of, pack, unbind

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

DEFAULT_STATE = {"charge": 0, "multiplicity": 1}
# Every field that a model reads, apart from pairs; the last two only name a structure in errors.
INPUT_KEYS = (
    NUMBERS, POSITIONS, ("cell",), ("pbc",), ("charge",), ("multiplicity",), ("filler",),
    ("name",), ("dataset_index",),
)  # fmt: skip


class Structures(NamedTuple):
    """The inputs of an architecture, and what the wrapper needs besides.

    Attributes:
        inputs: In the model's dtype.
        positions: [n, 3] as they were given.
        cell: [B, 3, 3], or None if no molecule has one.
        periodic: [B] whether any axis is periodic, or None if no molecule has a cell.
        real: [B] false for filler molecules, or None if there are none.
        padding: For the padded form, if it has been planned already.
    """

    inputs: PackedInputs
    positions: Tensor
    cell: Tensor | None
    periodic: Tensor | None
    real: Tensor | None
    padding: Padding | None = None


def as_elements(elements: Iterable[int | str]) -> tuple[int, ...]:
    """Atomic numbers from numbers or symbols, in the order given and without repeats."""
    numbers = []
    given = elements.tolist() if hasattr(elements, "tolist") else elements
    # Letter by letter, "CO" would pass for two elements.
    for element in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        number = atomic_numbers.get(element, 0) if isinstance(element, str) else element
        if number not in range(1, len(chemical_symbols)):
            raise MolbatchError(
                f"{element!r} is not an element. Give atomic numbers or symbols, as in [1, 'C']."
            )
        numbers.append(int(number))
    return tuple(dict.fromkeys(numbers))


def symbol_of(number: int) -> str:
    return chemical_symbols[number] if 0 < number < len(chemical_symbols) else f"number {number}"


def pack_inputs(x: Any) -> Batch:
    """Any layout packed. Lazy molecules may hold further fields that could not be."""
    try:
        return pack(x)
    except MolbatchError:
        if layout_of(x) != "lazy":
            raise
        return pack([molecule.select(*INPUT_KEYS, strict=False) for molecule in unbind(x)])


def prepare(model: Potential, batch: Batch, trust_pairs: bool) -> Structures:
    """Check a batch against a model, find its pairs unless it holds them, and take the vectors."""
    if batch.size == 0:
        batch = _no_molecules(model)
    _require_geometry(model, batch)
    species = _species(model, batch)
    charge, multiplicity = (_state(model, batch, name) for name in DEFAULT_STATE)
    real = ~batch.column("filler") if ("filler",) in batch.fields else None
    known = batch.meta.cutoff if trust_pairs and PAIR_KEYS[0] in batch.fields else None
    paired = batch
    if known is None or known < model.cutoff:
        paired, known = _with_pairs(batch, model.cutoff, real), model.cutoff
    positions, ids = batch.column(POSITIONS), batch.batch_ids()
    i, j = paired.column(PAIR_KEYS[0]).long(), paired.column(PAIR_KEYS[1]).long()

    # Differences are taken in the input's precision, which may be finer than the model's.
    vectors = positions.index_select(0, j) - positions.index_select(0, i)
    cell = periodic = None
    if ("cell",) in batch.fields and ("pbc",) in batch.fields:
        cell = batch.column("cell").to(positions.dtype)
        periodic = batch.column("pbc").reshape(batch.size, -1).bool().any(1)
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
            vectors = vectors + (paired.column(PAIR_KEYS[2]).unsqueeze(2) * cells).sum(1)
    vectors = vectors.to(model.dtype)
    if real is not None:
        at_cutoff = vectors.new_tensor([model.cutoff, 0.0, 0.0])
        vectors = torch.where(real[ids[i]].unsqueeze(1), vectors, at_cutoff)
    distances = vectors.detach().norm(dim=1)
    _require_apart(batch, distances, i, j)
    if known > model.cutoff:
        near = (distances < model.cutoff).nonzero().squeeze(1)
        i, j, vectors = i[near], j[near], vectors[near]
    # Always a copy: the gradient with respect to it must not include that of the vectors.
    own_positions = positions.to(model.dtype, copy=True)
    inputs = PackedInputs(species, own_positions, i, j, vectors, ids, charge, multiplicity)
    return Structures(inputs, positions, cell, periodic, real)


def _no_molecules(model: Potential) -> Batch:
    rows = torch.zeros(0, dtype=torch.long, device=model.device)
    vectors = torch.zeros(0, 3, dtype=model.dtype, device=model.device)
    return Batch(0, {NUMBERS: rows, POSITIONS: vectors}, {"atoms": rows.new_zeros(1)})


def _with_pairs(batch: Batch, cutoff: float, real: Tensor | None) -> Batch:
    bare = batch.only(INPUT_KEYS).detach()
    if batch.size == 0:
        rows = bare.column(NUMBERS)
        return bare.with_fields(dict.fromkeys(PAIR_KEYS[:2], rows))
    if real is None:
        return neighbors(bare, cutoff)
    # Filler atoms may all sit on one spot, where the search would find every pair of them.
    paired = neighbors(bare.take(real.nonzero().squeeze(1)), cutoff)
    rows = real[batch.batch_ids()].nonzero().squeeze(1)
    return paired.with_fields({key: rows[paired.column(key)] for key in PAIR_KEYS[:2]})


def _require_geometry(model: Potential, batch: Batch) -> None:
    numbers, positions = batch.column(NUMBERS), batch.column(POSITIONS)
    if numbers.is_floating_point() or numbers.ndim != 1:
        raise MolbatchError(
            f"{NUMBERS} must be one whole number an atom, not {numbers.dtype} of shape "
            f"{list(numbers.shape)}. Cast molecules with mb.to, which leaves integers alone."
        )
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


def _species(model: Potential, batch: Batch) -> Tensor:
    numbers = batch.column(NUMBERS).long()
    table = model.species_of_number
    species = table.index_select(0, numbers.clamp(0, table.shape[0] - 1))
    unknown = species < 0
    if ("filler",) in batch.fields:
        unknown = unknown & ~batch.column("filler")[batch.batch_ids()]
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


def _state(model: Potential, batch: Batch, name: str) -> Tensor:
    """[B] charge or multiplicity, which is the default for molecules that have none."""
    default = DEFAULT_STATE[name]
    if (name,) not in batch.fields:
        return torch.full((batch.size,), default, dtype=model.dtype, device=model.device)
    values = batch.column(name)
    if values.numel() != batch.size:
        raise MolbatchError(
            f"The field {name!r} must be one number a molecule, not {list(values.shape[1:])}."
        )
    values = values.reshape(batch.size).to(model.dtype)
    if (name,) in batch.presence:
        values = torch.where(batch.presence[name,], values, default)
    if ("filler",) in batch.fields:
        values = torch.where(batch.column("filler"), default, values)
    if getattr(model, f"uses_{name}"):
        wrong = ~values.isfinite() | (values < 1 if name == "multiplicity" else False)
        advice = "which is impossible. Correct it."
    else:
        # Partial charges that were summed to a total leave some rounding.
        wrong = ~((values - default).abs() < 1e-3)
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
