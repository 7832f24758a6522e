"""The audit gathers evidence in one pass over the molecules, and then judges it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from molbatch.data.audit.contacts import (
    Contacts,
    bohr_evidence,
    find_contacts,
    has_bad_cell,
    has_numeric_field,
    has_overlap,
    has_unknown_element,
)
from molbatch.data.audit.duplicates import first_equal, signatures, species_ids
from molbatch.data.audit.energies import all_electron_estimate, find_other_units
from molbatch.data.audit.finding import Finding, report_frames
from molbatch.data.audit.forces import find_contradictions, work_ratios
from molbatch.geometry.structures import is_periodic
from molbatch.io.doubts import HUGE_STRESS_ADVICE, has_huge_stress
from molbatch.keys import CELL, ENERGY, FORCES, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, max_by_molecule, show_key, sum_by_molecule

HUGE_FORCE = 50.0  # eV/Å
_INCOMPLETE = {"is_2d": "are 2D drawings", "lacks_hydrogens": "lack hydrogens"}
_GEOMETRY_FAULTS = {
    "element": "Some atomic numbers are not those of elements (1 to 118).",
    "cell": "The cell is periodic, but flat or far too small for its atoms. Check pbc and units.",
    "overlap": "Atoms are nearer than half a bond, or than 0.5 Å, counting across cell walls.",
}


class Evidence:
    """Named arrays that grow chunk by chunk, with a few numbers for each frame.

    Attributes:
        float_keys: The keys of the float fields, under which the frames with NaN are marked.
        size: The number of frames before the current chunk.
    """

    def __init__(self) -> None:
        self._pieces: defaultdict[str | Key, list[np.ndarray]] = defaultdict(list)
        self.float_keys: dict[Key, None] = {}
        self.size = 0

    def __getitem__(self, name: str | Key) -> np.ndarray:
        return np.concatenate(self._pieces.get(name) or [np.arange(0)])

    def add(self, **arrays: Tensor | np.ndarray) -> None:
        """Extend the arrays of these names."""
        for name, array in arrays.items():
            self._pieces[name].append(np.asarray(array))

    def mark(self, name: str | Key, faulty: Tensor, within: Tensor | None = None) -> None:
        """Note the frames that a mask picks from the current chunk, or from those `within` it."""
        frames = faulty.nonzero().squeeze(1) if within is None else within[faulty]
        self._pieces[name].append(self.size + frames.numpy())


def find_faults(chunks: Iterable[Batch], against: Iterable[Batch] | None = None) -> list[Finding]:
    """Return what is wrong with the molecules of `chunks`, and which `against` has as well."""
    seen = _gather_evidence(chunks, labels=True)
    findings = []
    for key in seen.float_keys:
        findings += report_frames(
            "nan", seen[key], f"The field {show_key(key)} holds NaN or infinity."
        )
    for name, what in _INCOMPLETE.items():
        advice = f"The structures {what}. To train on them, read with repair=True (--repair)."
        findings += report_frames("incomplete", seen[name], advice)
    for name, message in _GEOMETRY_FAULTS.items():
        findings += report_frames(name, seen[name], message)
    mostly = len(seen["bohr"]) > 0.6 * len(seen["has_bonds"])
    findings += report_frames(
        "length_unit",
        seen["bohr" if mostly else "surely_bohr"],
        "The shortest distances are about 1.9 times a bond's length, so the lengths look like "
        'bohr. If so, read with length_unit="bohr" (--length-unit).',
    )
    findings += find_other_units(
        seen["with_energy"], seen["energy"], seen["estimate"], seen["energy_species"]
    )
    findings += _force_findings(seen)
    findings += report_frames("huge_stress", seen["huge_stress"], HUGE_STRESS_ADVICE)
    findings += find_contradictions(seen["first"], seen["second"], seen["ratio"])
    other = None if against is None else _gather_evidence(against, labels=False)
    return findings + _duplicate_findings(seen, other)


def _gather_evidence(chunks: Iterable[Batch], labels: bool) -> Evidence:
    seen = Evidence()
    for chunk in chunks:
        finite = _look_for_nan(chunk, seen)
        for name in _INCOMPLETE:
            if has_numeric_field(chunk, (name,)):
                seen.mark(name, chunk.column(name).bool())
        if has_numeric_field(chunk, FORCES, (3,)):
            _look_at_forces(chunk, finite[FORCES], seen)
        if (huge := has_huge_stress(chunk)) is not None:
            seen.mark("huge_stress", huge)
        if has_numeric_field(chunk, NUMBERS) and has_numeric_field(chunk, POSITIONS, (3,)):
            contacts = _look_at_geometry(chunk, finite, seen)
            if labels and contacts.batch.size and has_numeric_field(chunk, ENERGY):
                _look_at_energies(contacts, finite, seen)
        seen.size += chunk.size
    return seen


def _look_for_nan(chunk: Batch, seen: Evidence) -> dict[Key, Tensor]:
    """Mark NaN and infinity, and return for each field [B] whether it is there and finite."""
    finite = {}
    for key, column in chunk.fields.items():
        finite[key] = chunk.present(key)
        if isinstance(column, Tensor) and column.is_floating_point():
            bad = ~column.isfinite().reshape(len(column), column.shape[1:].numel()).all(1)
            if level := chunk.level_of(key):
                bad = sum_by_molecule(chunk, bad.long(), level) > 0
            seen.float_keys[key] = None
            seen.mark(key, bad & finite[key])
            finite[key] = finite[key] & ~bad
    return finite


def _look_at_forces(chunk: Batch, finite: Tensor, seen: Evidence) -> None:
    largest = max_by_molecule(chunk, chunk.column(FORCES).double().norm(dim=1))
    several = finite & (chunk.counts() > 1)
    seen.add(largest_force=largest[several])
    seen.mark("huge_forces", finite & (largest > HUGE_FORCE))
    seen.mark("zero", several & (largest == 0))
    # Symmetry cancels the forces of a perfect crystal exactly.
    seen.mark("zero_and_open", several & (largest == 0) & ~is_periodic(chunk))


def _look_at_geometry(chunk: Batch, finite: dict[Key, Tensor], seen: Evidence) -> Contacts:
    strange = has_unknown_element(chunk)
    seen.mark("element", strange & finite[NUMBERS])
    usable = ~strange & finite[NUMBERS] & finite[POSITIONS] & (chunk.counts() > 0)
    if CELL in finite:
        usable &= finite[CELL] | ~chunk.present(CELL)
    contacts = find_contacts(chunk, usable & ~has_bad_cell(chunk))
    seen.mark("cell", usable.index_fill(0, contacts.kept, False))
    if contacts.batch.size:
        seen.mark("overlap", has_overlap(contacts), contacts.kept)
        names = "has_bonds", "bohr", "surely_bohr"
        for name, mask in zip(names, bohr_evidence(contacts), strict=True):
            seen.mark(name, mask, contacts.kept)
        seen.add(
            signed=seen.size + contacts.kept,
            species=species_ids(contacts.batch),
            signature=signatures(contacts),
        )
    return contacts


def _look_at_energies(contacts: Contacts, finite: dict[Key, Tensor], seen: Evidence) -> None:
    batch, frames = contacts.batch, seen.size + contacts.kept
    held = finite[ENERGY][contacts.kept]
    seen.add(
        with_energy=frames[held],
        energy=batch.column(ENERGY).double()[held],
        estimate=all_electron_estimate(batch)[held],
        energy_species=species_ids(batch)[held.numpy()],
    )
    if has_numeric_field(batch, FORCES, (3,)):
        both = (held & finite[FORCES][contacts.kept]).nonzero().squeeze(1)
        for first, second, ratio in work_ratios(batch.take(both)) if len(both) else ():
            seen.add(first=frames[both[first]], second=frames[both[second]], ratio=ratio)


def _force_findings(seen: Evidence) -> list[Finding]:
    largest = seen["largest_force"]
    message = f"A force is above {HUGE_FORCE:g} eV/Å."
    if len(seen["huge_forces"]):
        message += f" The largest is {largest.max(initial=HUGE_FORCE):.4g}."
    if len(largest) and np.median(largest) > HUGE_FORCE / 2:
        message += " Most frames have such forces, as if in kcal/mol or kJ/mol: check energy_unit."
    all_zero = len(seen["zero"]) == len(largest) > 1
    return report_frames("huge_forces", seen["huge_forces"], message) + report_frames(
        "zero_forces",
        seen["zero" if all_zero else "zero_and_open"],
        "Every force is exactly zero, as if it had never been computed. Check forces_key.",
    )


def _duplicate_findings(seen: Evidence, other: Evidence | None) -> list[Finding]:
    frames = seen["signed"]
    if not len(frames):
        return []
    firsts = first_equal(seen["species"], seen["signature"])
    repeated = firsts != np.arange(len(frames))
    message = "Each repeats an earlier frame, to about 0.001 Å."
    findings = report_frames("duplicate", frames[repeated], message, frames[firsts[repeated]])
    if other is None or not len(others := other["signed"]):
        return findings
    both = (np.concatenate([other[name], seen[name]]) for name in ("species", "signature"))
    firsts = first_equal(*both)[len(others) :]
    shared = firsts < len(others)
    message = "Each is also in the other set, at the position after the = sign."
    return findings + report_frames("shared", frames[shared], message, others[firsts[shared]])
