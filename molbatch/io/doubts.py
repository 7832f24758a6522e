"""Doubts about what was read: fields that look as if they mattered, and impossible values."""

from __future__ import annotations

import re

from torch import Tensor

from molbatch.io import units
from molbatch.io.report import ReadReport
from molbatch.keys import CELL, CHARGE, PBC, STRESS
from molbatch.options import ReadOptions, spell_option
from molbatch.ragged import Batch

HUGE_STRESS = 10.0  # eV/Å³, or 1600 GPa
HUGE_STRESS_ADVICE = (
    f"A stress is above {HUGE_STRESS:g} eV/Å³ (1600 GPa). If it is in bar, kbar or GPa, give "
    f"{spell_option('stress_unit')}; if it is a virial, give {spell_option('virial_key')}."
)
_CELL_WORDS = re.compile(r"cell|lattice|box|^latt?$|^abc$", re.IGNORECASE)
_CHARGE_WORDS = re.compile(r"charge|(?<![a-z])(chg|chrg|q|qtot)(?![a-z])", re.IGNORECASE)
# These are worth a warning. A name such as chargeA or max_charge is probably a part's.
_TOTAL_CHARGE = re.compile(
    r"(mol|molecule|molecular|tot|total|net|sys|system|formal|ref|dft|charges?|chg|chrg|q|[\W_])+",
    re.IGNORECASE,
)


def has_huge_stress(batch: Batch) -> Tensor | None:
    """Return [B] whether each stress is beyond belief, or None if the batch has no stress."""
    stress = batch.fields.get(STRESS)
    if not isinstance(stress, Tensor) or stress.ndim < 2:
        return None
    return (stress.flatten(1).abs() > HUGE_STRESS).any(1) & batch.present(STRESS)


def report_huge_stress(batch: Batch, report: ReadReport) -> None:
    """Caution against a stress that must be in another unit."""
    if (huge := has_huge_stress(batch)) is not None and huge.any():
        report.caution(HUGE_STRESS_ADVICE)


def report_lookalikes(batch: Batch, options: ReadOptions, report: ReadReport) -> None:
    """Name the fields of a finished batch that look like an unused cell, charge or unit."""
    for key, column in batch.fields.items():
        if len(key) > 1 or key in (CELL, CHARGE):
            continue
        (name,) = key
        if not isinstance(column, Tensor):
            if units.UNIT_KEY.fullmatch(name):
                # A table of assays has units such as nM, which are no concern of the reader.
                is_physical = any(units.parse_unit(text) for text in set(column) if text)
                (report.caution if is_physical else report.note)(
                    f"{name!r} looks like a unit, but of no known field, so it was not applied."
                )
        elif _CELL_WORDS.search(name) and column.shape[1:].numel() in (3, 6, 9):
            lacks_cell = ~batch.column(CELL).flatten(1).any(1) & ~batch.column(PBC).any(1)
            # Beside a space group the atoms are an asymmetric unit, which no cell would make whole.
            lacks_cell &= ~batch.present("space_group")
            if options.cell_key is None and (batch.present(key) & lacks_cell).any():
                report.caution(
                    f"{name!r} looks like a cell, but the structures were read without one. To "
                    f"take it, give {spell_option('cell_key')}."
                )
        elif _CHARGE_WORDS.search(name) and column.ndim == 1 and options.charge_key is None:
            values = column[batch.present(key) & ~batch.present(CHARGE)].double()
            if len(values):
                is_ion = ((values != 0) & (values % 1 == 0)).any()
                (report.caution if is_ion and _TOTAL_CHARGE.fullmatch(name[:30]) else report.note)(
                    f"{name!r} looks like a charge, but the structures were read without one. To "
                    f"take it, give {spell_option('charge_key')}."
                )
