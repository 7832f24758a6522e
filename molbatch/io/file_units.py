"""Which units a record's numbers are in: as the file states, else by option, else by custom."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io import units
from molbatch.io.records import Dialect
from molbatch.io.report import Place, ReadReport
from molbatch.keys import Key
from molbatch.options import ReadOptions, spelled

POWERS = {
    "energy": units.ENERGY, "forces": units.FORCE, "gradient": units.FORCE,
    "stress": units.STRESS, "virial": units.ENERGY, "dipole": units.DIPOLE,
}  # fmt: skip
UNIT_KEY = re.compile(r"(?:(.+)_)?units?", re.IGNORECASE)
_STATED_AS = {
    "length": ("length", "positions", "position", "pos", "distance", "coordinates"),
    "forces": ("forces", "force"),
    "gradient": ("gradient", "gradients", "forces", "force"),
}


@dataclass
class FileUnits:
    """Of records that share a dialect and their statements of units.

    Attributes:
        place: The first of them, for messages.
        names: The source's field names, in lower case.
        stated: Units by field name, in lower case.
    """

    dialect: Dialect
    place: Place
    names: set[str]
    options: ReadOptions
    report: ReadReport
    stated: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        self.stated = {name.lower(): unit for name, unit in self.dialect.stated}

    def statement(self, name: str, text: str) -> dict[str, str]:
        """The units that a key such as energy_unit or units states, by field name."""
        subject = name.lower().rpartition("_")[0].lstrip("_")
        if subject:
            subject = "cell" if subject == "lattice" else subject
            standard = {*POWERS, "force", "cell", *_STATED_AS["length"]}
            known = standard | self.names
            return {subject: text} if subject in known else {}
        try:
            table = json.loads(text)
        except (ValueError, RecursionError):
            table = None
        if isinstance(table, dict):
            return {key.lower(): unit for key, unit in table.items() if isinstance(unit, str)}
        if text.strip().lower() in ("au", "a.u.", "atomic"):
            return {"energy": "hartree", "length": "bohr"}
        subjects = {units.ENERGY: "energy", units.LENGTH: "length", units.FORCE: "forces"}
        found = [(word, units.parse_unit(word)) for word in re.split(r"[\s,;]+", text.strip())]
        if all(unit and unit.powers in subjects for _, unit in found):
            return {subjects[unit.powers]: word for word, unit in found if unit}
        self.report.caution(f"The key {name}={text!r} names no known units, so it was not used.")
        return {}

    def of(self, quantity: str, key: Key | None = None) -> str:
        """The file's unit for a quantity: as stated, else by option, else by custom."""
        powers = units.LENGTH if quantity == "length" else POWERS[quantity]
        names = [*([key[-1].lower()] if key else []), *_STATED_AS.get(quantity, [quantity])]
        stated = next((self.stated[n] for n in names if "{" not in self.stated.get(n, "{")), None)
        option = getattr(self.options, f"{quantity}_unit", None)
        option = option and units.checked_unit(option, powers, f"{quantity}_unit")
        if stated:
            what = f"{self.place}: the unit of the {quantity}"
            stated = units.checked_unit(stated, powers, what)
            if option and not np.isclose(units.factor_of(stated), units.factor_of(option)):
                self.report.caution(
                    f"The file gives its {quantity} in {stated}, so {quantity}_unit={option!r} "
                    "was not used there."
                )
        if stated or option:
            return str(stated or option)
        if quantity == "length":
            return self.dialect.length_unit
        if quantity == "dipole":
            return f"e*{self.of('length')}"
        if quantity != "energy":
            energy = self.of("energy", self._energy_key())
            power = {-1: "/{}", -3: "/{}^3", 0: ""}[powers[1]]
            return energy + power.format(self.of("length"))
        if self.dialect.energy_unit is None:
            raise MolbatchError(
                f"{self.place}: nothing says which unit the energies or forces "
                f"are in. Give {spelled('energy_unit')}, such as hartree, kcal/mol or eV; or "
                'energy_key="none" to take no energy.'
            )
        if self.dialect.caution:
            self.report.caution(self.dialect.caution)
        return self.dialect.energy_unit

    def _energy_key(self) -> Key:
        return (self.options.energy_key or dict(self.dialect.labels).get("energy", "energy"),)
