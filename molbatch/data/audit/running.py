"""One pass over a dataset that gathers the evidence, and the verdicts on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.data.audit import duplicates, energies, forces
from molbatch.data.audit.contacts import (
    Contacts,
    bad_cells,
    bohr_evidence,
    contacts_of,
    overlapping,
)
from molbatch.data.audit.findings import (
    Finding,
    found,
    holds,
    per_frame,
    periodic_axes,
    species_ids,
)
from molbatch.keys import ENERGY, FORCES, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, show_key

HUGE_FORCE = 50.0  # eV/Å
_INCOMPLETE = {"is_2d": "are 2D drawings", "lacks_hydrogens": "lack hydrogens"}
_GEOMETRY_FAULTS = {
    "element": "Some atomic numbers are not those of elements (1 to 118).",
    "cell": "The cell is periodic, but flat or far too small for its atoms. Check pbc and units.",
    "overlap": "Atoms are nearer than half a bond, or than 0.5 Å, counting across cell walls.",
}


class Evidence:
    """A few numbers for each frame, gathered chunk by chunk."""

    def __init__(self) -> None:
        self._pieces: defaultdict[Any, list[np.ndarray]] = defaultdict(list)
        self.float_keys: dict[Key, None] = {}
        self.size = 0

    def __getitem__(self, name: Any) -> np.ndarray:
        return np.concatenate(self._pieces.get(name) or [np.arange(0)])

    def add(self, **arrays: Any) -> None:
        for name, array in arrays.items():
            self._pieces[name].append(np.asarray(array))

    def mark(self, name: Any, faulty: Tensor, within: Tensor | None = None) -> None:
        frames = faulty.nonzero().squeeze(1) if within is None else within[faulty]
        self._pieces[name].append(self.size + frames.numpy())


def audit(chunks: Iterable[Batch], against: Iterable[Batch] | None = None) -> list[Finding]:
    """Findings for the molecules of `chunks`, among them those that `against` has as well."""
    seen = _gather(chunks, labels=True)
    findings = []
    for key in seen.float_keys:
        findings += found("nan", seen[key], f"The field {show_key(key)} holds NaN or infinity.")
    for name, what in _INCOMPLETE.items():
        advice = f"The structures {what}. To train on them, read with repair=True (--repair)."
        findings += found("incomplete", seen[name], advice)
    for name, message in _GEOMETRY_FAULTS.items():
        findings += found(name, seen[name], message)
    mostly = len(seen["bohr"]) > 0.6 * len(seen["has_bonds"])
    findings += found(
        "length_unit",
        seen["bohr" if mostly else "surely_bohr"],
        "The shortest distances are about 1.9 times a bond's length, so the lengths look like "
        'bohr. If so, read with length_unit="bohr" (--length-unit).',
    )
    findings += energies.other_units(
        seen["with_energy"], seen["energy"], seen["estimate"], seen["energy_species"]
    )
    findings += _force_findings(seen)
    findings += forces.contradictions(seen["first"], seen["second"], seen["ratio"])
    return findings + _duplicates(seen, None if against is None else _gather(against, labels=False))


def _gather(chunks: Iterable[Batch], labels: bool) -> Evidence:
    seen = Evidence()
    for chunk in chunks:
        finite = _look_for_nan(chunk, seen)
        for name in _INCOMPLETE:
            if holds(chunk, (name,), ()):
                seen.mark(name, chunk.column(name).bool())
        if holds(chunk, FORCES, (3,)):
            _look_at_forces(chunk, finite[FORCES], seen)
        if holds(chunk, NUMBERS, ()) and holds(chunk, POSITIONS, (3,)):
            contacts = _look_at_geometry(chunk, finite, seen)
            if labels and contacts.batch.size and holds(chunk, ENERGY, ()):
                _look_at_energies(contacts, finite, seen)
        seen.size += chunk.size
    return seen


def _look_for_nan(chunk: Batch, seen: Evidence) -> dict[Key, Tensor]:
    """For each numeric field, [B] whether it is there and finite."""
    finite = {}
    for key, column in chunk.fields.items():
        finite[key] = chunk.present(key)
        if isinstance(column, Tensor) and column.is_floating_point():
            bad = ~column.isfinite().reshape(len(column), column.shape[1:].numel()).all(1)
            if key[0] in chunk.offsets:
                bad = torch.bincount(chunk.batch_ids(key[0])[bad], minlength=chunk.size) > 0
            seen.float_keys[key] = None
            seen.mark(key, bad & finite[key])
            finite[key] = finite[key] & ~bad
    return finite


def _look_at_forces(chunk: Batch, finite: Tensor, seen: Evidence) -> None:
    largest = per_frame(chunk, chunk.column(FORCES).double().norm(dim=1), "amax")
    several = finite & (chunk.counts() > 1)
    seen.add(largest_force=largest[several])
    seen.mark("huge_forces", finite & (largest > HUGE_FORCE))
    seen.mark("zero", several & (largest == 0))
    # Symmetry cancels the forces of a perfect crystal exactly.
    seen.mark("zero_and_open", several & (largest == 0) & ~periodic_axes(chunk).any(1))


def _look_at_geometry(chunk: Batch, finite: dict[Key, Tensor], seen: Evidence) -> Contacts:
    numbers = chunk.column(NUMBERS).long()
    strange = per_frame(chunk, ((numbers < 1) | (numbers > 118)).long(), "sum") > 0
    seen.mark("element", strange & finite[NUMBERS])
    usable = ~strange & finite[NUMBERS] & finite[POSITIONS] & (chunk.counts() > 0)
    if ("cell",) in finite:
        usable &= finite["cell",] | ~chunk.present("cell")
    contacts = contacts_of(chunk, usable & ~bad_cells(chunk))
    seen.mark("cell", usable.index_fill(0, contacts.kept, False))
    if contacts.batch.size:
        seen.mark("overlap", overlapping(contacts), contacts.kept)
        names = "has_bonds", "bohr", "surely_bohr"
        for name, mask in zip(names, bohr_evidence(contacts), strict=True):
            seen.mark(name, mask, contacts.kept)
        seen.add(
            signed=seen.size + contacts.kept,
            species=species_ids(contacts.batch),
            signature=duplicates.signatures(contacts),
        )
    return contacts


def _look_at_energies(contacts: Contacts, finite: dict[Key, Tensor], seen: Evidence) -> None:
    batch, frames = contacts.batch, seen.size + contacts.kept
    held = finite[ENERGY][contacts.kept]
    seen.add(
        with_energy=frames[held],
        energy=batch.column(ENERGY).double()[held],
        estimate=energies.all_electron_estimate(batch)[held],
        energy_species=species_ids(batch)[held.numpy()],
    )
    if holds(batch, FORCES, (3,)):
        both = (held & finite[FORCES][contacts.kept]).nonzero().squeeze(1)
        for first, second, ratio in forces.work_ratios(batch.take(both)) if len(both) else ():
            seen.add(first=frames[both[first]], second=frames[both[second]], ratio=ratio)


def _force_findings(seen: Evidence) -> list[Finding]:
    largest = seen["largest_force"]
    message = f"A force is above {HUGE_FORCE:g} eV/Å."
    if len(seen["huge_forces"]):
        message += f" The largest is {largest.max(initial=HUGE_FORCE):.4g}."
    if len(largest) and np.median(largest) > HUGE_FORCE / 2:
        message += " Most frames have such forces, as if in kcal/mol or kJ/mol: check energy_unit."
    all_zero = len(seen["zero"]) == len(largest) > 1
    return found("huge_forces", seen["huge_forces"], message) + found(
        "zero_forces",
        seen["zero" if all_zero else "zero_and_open"],
        "Every force is exactly zero, as if it had never been computed. Check forces_key.",
    )


def _duplicates(seen: Evidence, other: Evidence | None) -> list[Finding]:
    frames = seen["signed"]
    if not len(frames):
        return []
    firsts = duplicates.first_equal(seen["species"], seen["signature"])
    repeated = firsts != np.arange(len(frames))
    findings = duplicates.repeats(
        "duplicate",
        frames[repeated],
        frames[firsts[repeated]],
        "Each repeats an earlier frame, to about 0.001 Å.",
    )
    if other is None or not len(others := other["signed"]):
        return findings
    both = (np.concatenate([other[name], seen[name]]) for name in ("species", "signature"))
    firsts = duplicates.first_equal(*both)[len(others) :]
    shared = firsts < len(others)
    message = "Each is also in the other set, at the position after the = sign."
    return findings + duplicates.repeats("shared", frames[shared], others[firsts[shared]], message)
