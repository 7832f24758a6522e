"""Which of the input's fields a simulation's result carries over, and the notices about them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from molbatch.data.prefixes import add_prefix
from molbatch.errors import MolbatchWarning
from molbatch.geometry.neighbors import find_attached
from molbatch.geometry.structures import is_periodic
from molbatch.geometry.triplets import TRIPLETS
from molbatch.keys import (
    CELL,
    DATASET_INDEX,
    ENERGY,
    FORCES,
    GEOMETRY_KEYS,
    HELD_LEVELS,
    PAIR_KEYS,
    POSITIONS,
    STRESS,
    UNITS,
    Key,
)
from molbatch.nn.uncertainty import UNCERTAINTIES, UNCERTAINTY
from molbatch.options import PredictOptions
from molbatch.ragged import Batch, KeyLike, show_key
from molbatch.ragged.meta import MATRICES, keys_under
from molbatch.simulation.integrators import SEED, TIMESTEP, Integrator, all_state_fields
from molbatch.simulation.observables import CELL_UNITS, FRAME_PREFIX
from molbatch.simulation.surface import FAILED, MAX_FORCE, Surface
from molbatch.simulation.watch import MAX_UNCERTAINTY, UNCERTAIN

HESSIAN_MATRIX: Key = (MATRICES, "hessian")
# The volume, density and pressure, as a result names them if it can.
CELL_KEYS: list[Key] = [(name.removeprefix(FRAME_PREFIX),) for (name,) in CELL_UNITS]

_DEPENDS_ON_GEOMETRY = re.compile(
    r"energ|force|stress|virial|gradient|hessian|dipole|quadrupole|polari[sz]ab|enthalp|momenta"
    r"|veloci|^predicted_|^(?!initial_|formal_).*(charges|magmoms)",
    re.IGNORECASE,
)
# Floats that say what a structure is, wherever its atoms are.
_INDEPENDENT_OF_GEOMETRY = re.compile(
    r"charge|multiplicity|spin|masses|fixed|order|isotopes|isImplicit|(initial|formal)_.*"
)


def drop_stale_fields(
    source: Batch, surface: Surface, added: Iterable[Key], settings: Iterable[Key] = ()
) -> Batch:
    """Return the fields of `source` that a result keeps once the atoms have moved.

    Labels, plain pairs and the results of earlier runs go in silence. Other fields of the old
    geometry go with a notice, as does all that points into the pairs. Fields that may or may not
    be stale stay, with a notice.

    Args:
        source: The input.
        surface: What its model predicts counts as stale, and what it requires does not.
        added: The fields that the result will gain.
        settings: The fields that set up the run, which need no notice.
    """
    kept = make_room(source.without([ENERGY, FORCES, STRESS, *_earlier_results(source)]), added)
    stale = find_attached(kept, "pairs", PAIR_KEYS)
    kept = kept.without(["pairs"])
    targets, required = surface.targets, keys_under(kept.fields, surface.required)
    floats = [
        key
        for key, column in kept.fields.items()
        if isinstance(column, Tensor) and column.is_floating_point() and key not in required
    ]
    replaced = {key for key in surface.further_keys if key in floats}
    replaced |= {add_prefix(k) for k in surface.further_keys if k in kept and k not in replaced}
    kept, floats = kept.without(replaced), [key for key in floats if key not in replaced]
    stale += [k for k in floats if k[-1] in targets or any(map(_DEPENDS_ON_GEOMETRY.search, k))]
    _warn_of_fields(
        stale, "The result leaves out {}, which described the structures before they moved."
    )
    doubtful = {key for key in floats if not _INDEPENDENT_OF_GEOMETRY.fullmatch(key[-1])}
    # Here integers and flags may follow from the geometry too, as in a contact map.
    doubtful |= {key for key in kept.fields if key[0] == TRIPLETS or kept.meta.is_square(key[0])}
    doubtful -= {key for key in doubtful if key[0] in HELD_LEVELS.values()}
    doubtful -= {*stale, *settings, *required, POSITIONS, CELL}
    _warn_of_fields(
        [key for key in kept.fields if key in doubtful],
        "The result keeps {} from the input, unchanged. Drop any that depend on the geometry: "
        "they describe the structures before they moved.",
    )
    kept = kept.without(stale)
    return kept.without([MATRICES]) if kept.meta.square and MATRICES not in kept else kept


def make_room(source: Batch, added: Iterable[Key]) -> Batch:
    """Drop the user's fields that have the names of those to be `added`, with a notice."""
    taken = [key for key in added if key in source]
    _warn_of_fields(taken, "The result has its own {} in place of the input's.")
    return source.without(taken)


def build_result(kept: Batch, states: Batch, units: dict[Key, str]) -> Batch:
    """Return `states` with the `kept` fields of the structures they came from, in those dtypes.

    A failed structure has no energy, forces or stress, so that it can never pass for a result.
    Further fields lose the prefix "predicted_" or "frame_" unless their name is taken then, so
    that none of them replaces a field of the user's. Those that no structure has are left out.
    """
    states, units = _name_further_fields(states.to(kept.device), units, kept)
    result = kept.take(states.column(DATASET_INDEX))
    fields = {key: states.column(key) for key in states.fields if key != DATASET_INDEX}
    valid = ~fields[FAILED]
    presence = {ENERGY: valid, FORCES: valid, STRESS: valid & fields[STRESS][:, 0, 0].isfinite()}
    if MAX_FORCE in fields:
        presence[MAX_FORCE] = valid
    for key, present in presence.items():
        rows = present[states.batch_ids()] if key == FORCES else present
        fields[key] = fields[key].index_put((~rows,), fields[key].new_tensor(torch.nan))
    presence = {key: held for key, held in states.presence.items() if key in fields} | presence
    if not presence[STRESS].any():
        del fields[STRESS], presence[STRESS]
    presence = {key: present for key, present in presence.items() if not present.all()}
    for key in fields:
        if key[0] == "atoms" or key == CELL:
            # A cell of whole numbers could not hold a strain.
            is_own = key == CELL and kept.column(CELL).is_floating_point()
            fields[key] = fields[key].to(kept.column(CELL if is_own else POSITIONS).dtype)
        if key in result.presence and key in (POSITIONS, CELL):
            presence[key] = result.presence[key]
    known = {key: unit for key, unit in {**UNITS, **units}.items() if key in fields}
    meta = replace(result.meta, units={**result.meta.units, **known})
    return result.with_fields(fields, presence=presence, meta=meta)


def warn_of_structures(mask: Tensor, what: str, stacklevel: int = 3) -> None:
    """Tell the caller of a public function which structures a [B] mask marks."""
    if places := mask.nonzero().squeeze(1).tolist():
        listed = ", ".join(map(str, places[:8])) + (", ..." if len(places) > 8 else "")
        message = f"{len(places)} of {len(mask)} structures (at {listed}) {what}"
        warnings.warn(message, MolbatchWarning, stacklevel=stacklevel)


def warn_of_taken_names(kept: Batch) -> None:
    """Say so if the user's own fields have the names of the volume, density or pressure."""
    if is_periodic(kept).any():
        _warn_of_fields(
            [key for key in CELL_KEYS if key in kept],
            "The input has its own {}. The run's values have the prefix 'frame_' in place of that.",
        )


def _name_further_fields(
    states: Batch, units: dict[Key, str], kept: Batch
) -> tuple[Batch, dict[Key, str]]:
    """Return the states and all their units, under the plain names that nothing else has."""
    names: dict[Key, Key] = {}
    for prefix in PredictOptions.prefix, FRAME_PREFIX:
        further = [key for key in states.fields if key[-1].startswith(prefix)]
        states = states.without([key for key in further if not states.present(key).any()])
        for key in filter(states.fields.__contains__, further):
            plain = (*key[:-1], key[-1].removeprefix(prefix))
            if plain not in states and plain not in kept and plain not in names.values():
                names[key] = plain
    fields = {names.get(key, key): column for key, column in states.fields.items()}
    presence = {names.get(key, key): held for key, held in states.presence.items()}
    units = {names.get(key, key): unit for key, unit in {**states.meta.units, **units}.items()}
    return Batch(states.size, fields, states.offsets, presence), units


def _warn_of_fields(keys: list[Key], message: str) -> None:
    if keys:
        warnings.warn(message.format(", ".join(map(show_key, keys))), MolbatchWarning, stacklevel=4)


def _earlier_results(source: Batch) -> list[KeyLike]:
    """Return the keys that earlier runs added to `source`."""
    matrix = [HESSIAN_MATRIX] if source.meta.square else []
    of_dynamics = [*all_state_fields().difference(GEOMETRY_KEYS), *Integrator.field_units]
    of_cells = _find_added(source, CELL_KEYS, FRAME_PREFIX)
    if not of_cells and STRESS not in source:  # A calculator without stress gives no pressure.
        of_cells = _find_added(source, CELL_KEYS[:2], FRAME_PREFIX)
    # A run gives a molecule no volume, so that is the user's.
    if of_cells and not (source.present(of_cells[0]) & ~is_periodic(source)).any():
        of_dynamics += of_cells
    # The first two fields of each kind of run show that the rest are its own, and not the user's.
    kinds: list[tuple[KeyLike, ...]] = [
        ("converged", FAILED, "steps", MAX_FORCE, "intact"),
        ("rank", "relative_energy"),
        ("scan_value", "scan_structure", "relative_energy"),
        (SEED, TIMESTEP, *of_dynamics, "intact"),
        (MAX_UNCERTAINTY, UNCERTAIN),
        ("modes", "displacements", "hessian", MAX_FORCE, *matrix),
    ]
    found = [key for keys in kinds if keys[0] in source and keys[1] in source for key in keys]
    if found:
        found += _find_added(source, [UNCERTAINTY, UNCERTAINTIES], PredictOptions.prefix)
    return found


def _find_added(source: Batch, keys: Iterable[Key], prefix: str) -> list[Key]:
    """Return the names under which a run added these fields, or none unless all are there."""
    names = [add_prefix(k, prefix) if add_prefix(k, prefix) in source else k for k in keys]
    return names if all(name in source.fields for name in names) else []
