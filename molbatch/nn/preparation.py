"""From a user's batch to an architecture's inputs. Every check that reads a value is here."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from molbatch.checks import check_choice
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import neighbors
from molbatch.geometry.structures import find_real, is_periodic, structure_error
from molbatch.geometry.triplets import TRIPLETS
from molbatch.io.records import HYDROGENS, IS_2D, LACKS_HYDROGENS
from molbatch.keys import (
    BOND_I,
    BOND_J,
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
from molbatch.nn.electrostatics.planning import plan_sums
from molbatch.nn.elements import list_symbols, symbol_of
from molbatch.nn.fields import add_triplets, pack_fields, pad_fields, select_fields
from molbatch.nn.inputs import PackedInputs, Structures, plan_padding, select_pairs
from molbatch.nn.lookout import notify_lookout
from molbatch.nn.targets import has_element_references, targets_of
from molbatch.nn.terms import has_electrostatics, reach_of
from molbatch.ragged import (
    Batch,
    Molecules,
    as_keys,
    layout_of,
    missing_field,
    pack,
    show_key,
    unbind,
)
from molbatch.ragged.meta import INDEX_NAMES, RESERVED_KEY

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential


# These are the fields that a model reads, apart from pairs. The name is only for messages.
STRUCTURE_KEYS = (NUMBERS, POSITIONS, CELL, PBC, CHARGE, MULTIPLICITY, NAME)
# With more, a CPU's temporary tensors would be fresh pages of memory at every call.
_PAIRS_AT_ONCE = 2**17
INPUT_KEYS = (*STRUCTURE_KEYS, FILLER, DATASET_INDEX)
# Partial charges that were summed to a total leave some rounding.
STATE_TOLERANCE = 1e-3


class UnseenElementWarning(MolbatchWarning):
    """A model that takes any element meets one that it was not trained on."""


class Prepared(Batch):
    """A batch for one call of one model, with what `prepare` has already made of it."""

    __slots__ = ("structures",)
    structures: Structures

    @classmethod
    def of(cls, batch: Batch, structures: Structures) -> Prepared:
        prepared = cls(batch.size, batch.fields, batch.offsets, batch.presence, batch.meta)
        prepared.structures = structures
        return prepared


def pack_inputs(model: Potential, x: Molecules | Sequence[object]) -> Batch:
    """Pack any layout, leaving out further fields of lazy molecules that cannot be packed."""
    try:
        return pack(x)
    except MolbatchError:
        if layout_of(x) != "lazy":
            raise
        keys = [*input_keys(model, ()), (RESERVED_KEY,)]
        return pack([molecule.select(*keys, strict=False) for molecule in unbind(x)])


def input_keys(model: Potential, available: Collection[Key]) -> list[Key]:
    """Return the fields and levels that a model reads, of data with these fields, besides pairs."""
    further = model._further_keys(available)
    if levels := {key[0] for key in further if len(key) > 1} - {"atoms"}:
        further += [(level, name) for level in sorted(levels) for name in INDEX_NAMES]
    source = [(model.fidelity_key,)] if model.fidelity_key else []
    return [*INPUT_KEYS, *further, *source]


def ignored_marks(model: Potential) -> list[Key]:
    """Return the marks of an incomplete structure that do not matter to a model."""
    if model._needs_positions:
        return []
    counts_hydrogens = HYDROGENS in as_keys(model.requires) and not any(
        target.extensive for target in targets_of(model)
    )
    return [IS_2D, LACKS_HYDROGENS] if counts_hydrogens else [IS_2D]


def require_atoms(keys: Collection[Key], positions: bool = True) -> None:
    """Refuse data without numbers or positions, while the message can still list its own fields."""
    for key in (NUMBERS, POSITIONS) if positions else (NUMBERS,):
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


def prepare(
    model: Potential,
    batch: Batch,
    trust_pairs: bool,
    spare: int = 0,
    with_sources: bool = True,
    checks: bool = True,
) -> Structures:
    """Check a batch against a model, and return all that its architecture and its terms need.

    Args:
        trust_pairs: Whether to use the batch's pairs, if they reach far enough.
        spare: How much wider than needed the padded form of required fields is.
        with_sources: Whether to find each structure's source of labels, which only heads need.
        checks: False for structures that have passed before, whose values need not be read again.
    """
    if isinstance(batch, Prepared):
        return batch.structures
    check_choice(f"{type(model).__name__}.form", model.form, ("packed", "padded"))
    if batch.size == 0:
        batch = _empty_batch(model, batch)
    structures = prepare_atoms(model, batch, with_sources, checks)
    if model.cutoff is not None:
        structures = _add_pairs(model, batch, structures, trust_pairs, checks)
        notify_lookout(model, batch, structures)
    if has_electrostatics(model):
        plan = plan_sums(batch, structures.positions, structures.cell, structures.real)
        structures = structures._replace(coulomb=plan)
    return _add_fields(model, batch, structures, spare) if model.requires else structures


def prepare_atoms(
    model: Potential, batch: Batch, with_sources: bool = True, checks: bool = True
) -> Structures:
    """Check a batch against a model, and return its structures with no pairs."""
    if isinstance(batch, Prepared):
        return batch.structures
    numbers, real, ids = read_numbers(batch), find_real(batch), batch.batch_ids()
    if checks:
        _require_geometry(model, batch)
    table = model.species_of_number
    species = table.index_select(0, numbers.clamp(0, table.shape[0] - 1))
    charge = _read_state(model, batch, CHARGE, real)
    multiplicity = _read_state(model, batch, MULTIPLICITY, real)
    if checks:
        _require_known(model, batch, species < 0 if real is None else (species < 0) & real[ids])
        _require_accepted(model, batch, CHARGE, charge)
        _require_accepted(model, batch, MULTIPLICITY, multiplicity)
    species = species.clamp(min=0)  # Filler, and some models, may have any element.
    cell = periodic = None
    if model._needs_positions:
        positions = batch.column(POSITIONS)
        cell, periodic = _read_cell(model, batch)
    else:
        positions = charge.new_full((len(numbers), 3), torch.nan)
    # Always a copy: the gradient with respect to it must not include that of the vectors.
    own = positions.to(model.dtype, copy=True)
    none, vectors = ids[:0], charge.new_empty(0, 3)
    inputs = PackedInputs(species, own, none, none, vectors, ids, charge, multiplicity)
    sources = (
        find_sources(model, batch)[ids] if with_sources and len(model.fidelities) > 1 else None
    )
    if (
        checks
        and sources is not None
        and (unfitted := ~model.scaling.fitted[sources, species]).any()
    ):
        _require_references(
            model, batch, sources, unfitted if real is None else unfitted & real[ids]
        )
    return Structures(inputs, positions, cell, periodic, real, sources=sources)


def _require_references(model: Potential, batch: Batch, sources: Tensor, unfitted: Tensor) -> None:
    """Refuse the [n] atoms whose source has no reference for them, if the model relies on one."""
    relies = any(has_element_references(model, target) for target in targets_of(model))
    if relies and model.scaling.fitted.any() and unfitted.any():
        atom = _first(unfitted)
        raise structure_error(
            batch,
            int(batch.batch_ids()[atom]),
            f"has {symbol_of(int(batch.column(NUMBERS)[atom]))}, which no training frame of the "
            f"source {model.fidelities[int(sources[atom])]!r} had. Pick another fidelity, or "
            "fine-tune on such frames of that source.",
        )


def find_sources(model: Potential, batch: Batch) -> Tensor:
    """Return the [B] place of each structure's source of labels in `model.fidelities`."""
    if model.fidelity is not None or len(model.fidelities) < 2:
        return torch.full((batch.size,), model._source_index(None), device=batch.device)
    key, real = (str(model.fidelity_key),), find_real(batch)
    names = batch.fields[key].tolist() if key in batch.fields else [None] * batch.size
    held, known = batch.present(key), {name: k for k, name in enumerate(model.fidelities)}
    places = torch.tensor([known.get(str(name), -1) for name in names], dtype=torch.long)
    places = torch.where(held, places.to(batch.device), -1)
    if (wrong := (places < 0) & (True if real is None else real)).any():
        first = _first(wrong)
        fault = f"has {key[0]} {names[first]!r}" if held[first] else f"has no field {key[0]!r}"
        raise structure_error(
            batch,
            first,
            f"{fault}, and the model has a head for each of {list(model.fidelities)}. Pick one "
            "with fidelity= (--fidelity) or model.at_fidelity, or set that field.",
        )
    return places.clamp(min=0)


def _read_cell(model: Potential, batch: Batch) -> tuple[Tensor | None, Tensor | None]:
    """Return the [B, 3, 3] cell and [B] whether each structure is periodic, or None if none is."""
    if CELL not in batch.fields or PBC not in batch.fields:
        return None, None
    cell, periodic = batch.column(CELL).to(batch.column(POSITIONS).dtype), is_periodic(batch)
    if not model.supports_periodic and periodic.any():
        fault = f"is periodic, which {type(model).__name__} does not support. Use another model."
        raise structure_error(batch, _first(periodic), fault)
    if cell.is_cpu and not periodic.any():
        return None, None
    # A molecule's cell means nothing, and may hold anything.
    return torch.where(periodic[:, None, None], cell, 0.0), periodic


def _add_pairs(
    model: Potential, batch: Batch, structures: Structures, trust_pairs: bool, checks: bool
) -> Structures:
    """Find a batch's pairs unless it holds them, and take their vectors."""
    inputs, positions, cell, _, real, *_ = structures
    reach = reach_of(model)
    known = batch.meta.cutoff if trust_pairs and PAIR_I in batch.fields else None
    paired = batch
    if known is None or known < reach:
        paired, known = _find_pairs(batch, reach, real), reach
    i, j, ids = paired.column(PAIR_I).long(), paired.column(PAIR_J).long(), inputs.batch

    def measure(span: slice) -> Tensor:
        # Differences are taken in the input's precision, which may be finer than the model's.
        vectors = positions.index_select(0, j[span]) - positions.index_select(0, i[span])
        if cell is not None:
            cells = cell if len(cell) == 1 else cell.index_select(0, ids.index_select(0, i[span]))
            # A CPU takes several times as long to sum over so short an axis.
            a, b, c = (paired.column(PAIR_SHIFT)[span, k, None] * cells[:, k] for k in range(3))
            vectors = vectors + a.add_(b).add_(c)
        return vectors.to(model.dtype)

    if i.is_cpu and len(i) > _PAIRS_AT_ONCE and not positions.requires_grad:
        starts = range(0, len(i), _PAIRS_AT_ONCE)
        vectors = torch.cat([measure(slice(at, at + _PAIRS_AT_ONCE)) for at in starts])
    else:
        vectors = measure(slice(None))
    if real is not None:
        out_of_reach = vectors.new_tensor([reach, 0.0, 0.0])
        vectors = torch.where(real[ids[i]].unsqueeze(1), vectors, out_of_reach)

    distances = vectors.detach().norm(dim=1)
    if checks:
        _require_apart(batch, distances, i, j)
    inputs = inputs._replace(i=i, j=j, vectors=vectors)
    if known > reach:
        inputs = select_pairs(inputs, (distances < reach).nonzero().squeeze(1))
    near = None
    if reach > model.cutoff:
        near = (inputs.vectors.detach().norm(dim=1) < model.cutoff).nonzero().squeeze(1)
    return structures._replace(inputs=inputs, near=near)


def _add_fields(model: Potential, batch: Batch, structures: Structures, spare: int) -> Structures:
    """Gather what an architecture requires, in its form."""
    required, real = as_keys(model.requires), structures.real
    own, faults = select_fields(batch, model._further_keys(()), real, model.dtype)
    for key, shape in model._field_shapes.items():
        if batch.size and own.column(key).shape[1:] != tuple(shape):
            raise MolbatchError(
                f"The model was trained on {show_key(key)} of shape {list(shape)}, and the data "
                f"has {list(own.column(key).shape[1:])}. Reshape that field."
            )
    own = model._derive_fields(own)
    inputs, padding = structures.architecture_inputs(), None
    if model.form == "padded":
        padding = plan_padding(inputs, model.cutoff or 0.0, spare)
        inputs = select_pairs(inputs, padding.near)
    wants_triplets = any(key[0] == TRIPLETS for key in required)
    if wants_triplets and model.cutoff is None:
        own = add_triplets(own, own.column(BOND_I), own.column(BOND_J), real, "bonds")
    elif wants_triplets:
        own = add_triplets(own, inputs.i, inputs.j, real, "pairs")
    fields = pack_fields(own) if padding is None else pad_fields(own, padding.mask.shape[1], spare)
    if padding is not None and wants_triplets and model.cutoff is not None:
        # The padded form's pairs are [N, K], so a triplet names places in that grid.
        places = padding.pair_slots % padding.pair_mask[0].numel()
        for key in (TRIPLETS, "ij"), (TRIPLETS, "ik"):
            fields[key][fields[TRIPLETS, "mask"]] = places[own.column(key)]
    fields.faults = faults
    return structures._replace(fields=fields, padding=padding)


def _empty_batch(model: Potential, batch: Batch) -> Batch:
    rows = torch.zeros(0, dtype=torch.long, device=model.device)
    vectors = torch.zeros(0, 3, dtype=model.dtype, device=model.device)
    kept = batch.only(model._further_keys(())).to(model.device)
    offsets = {"atoms": rows.new_zeros(1)}
    return kept.with_fields({NUMBERS: rows, POSITIONS: vectors}, offsets=offsets)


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
    if model._needs_positions:
        positions = batch.column(POSITIONS)
        if not positions.is_floating_point() or positions.shape[1:] != (3,):
            raise MolbatchError(
                f"{POSITIONS} must be three floats an atom, not {positions.dtype} of shape "
                f"{list(positions.shape)}."
            )
    if (device := batch.column(NUMBERS).device) != model.device:
        raise MolbatchError(
            f"The molecules are on {device} and the model is on {model.device}. "
            "Move them with mb.to(x, model.device)."
        )
    for key in (NUMBERS, POSITIONS) if model._needs_positions else (NUMBERS,):
        if key in batch.presence:
            lacking = ~batch.presence[key] & (batch.counts() > 0)
            if lacking.any():
                fault = f"has no {key}, which a model needs. Leave it out."
                raise structure_error(batch, _first(lacking), fault)


def _require_known(model: Potential, batch: Batch, unknown: Tensor) -> None:
    """Refuse the [n] atoms of unknown elements, or warn of them if the model takes any."""
    numbers = batch.column(NUMBERS)
    if model._takes_any_element:
        warn_of_unseen_elements(set(numbers[unknown].tolist()))
    elif unknown.any():
        atom = _first(unknown)
        raise structure_error(
            batch,
            int(batch.batch_ids()[atom]),
            "has the element "
            f"{symbol_of(int(numbers[atom]))}, which the model was not trained on. It knows "
            f"{', '.join(map(symbol_of, model.elements))}. Leave the structure out, or fine-tune "
            "the model on data with that element.",
        )


def warn_of_unseen_elements(numbers: Collection[int]) -> None:
    """Warn of these atomic numbers, if there are any, for a model that takes any element."""
    if numbers:
        warnings.warn(
            f"No training molecule had {list_symbols(numbers)}, so predictions "
            "for molecules that do are extrapolations.",
            UnseenElementWarning,
            stacklevel=2,
        )


def accepts_state(model: Potential, name: str) -> bool:
    """Return whether a model takes any "charge" or "multiplicity", which a bond graph implies."""
    is_graph = not model._needs_positions and "energy" not in model.targets
    return is_graph or getattr(model, f"uses_{name}")


def _read_state(model: Potential, batch: Batch, key: Key, real: Tensor | None) -> Tensor:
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
    return values if real is None else torch.where(real, values, default)


def _require_accepted(model: Potential, batch: Batch, key: Key, values: Tensor) -> None:
    """Refuse [B] charges or multiplicities that are impossible, or that a model cannot take."""
    (name,), default = key, DEFAULT_STATE[key]
    if key not in batch.fields:
        return
    if accepts_state(model, name):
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
