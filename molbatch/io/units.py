"""Units as files spell them, their factors to eV, Å and e, and which ones a record is in."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from ase import units

from molbatch import keys
from molbatch.errors import MolbatchError
from molbatch.io.records import Dialect, Record
from molbatch.io.report import Place, ReadReport
from molbatch.keys import Key
from molbatch.options import ReadOptions, spell_option

Powers = tuple[int, int, int]
"""The powers of energy, length and charge in a unit."""

ENERGY, LENGTH, FORCE, STRESS, DIPOLE = (1, 0, 0), (0, 1, 0), (1, -1, 0), (1, -3, 0), (0, 1, 1)
POWERS = {
    "energy": ENERGY, "length": LENGTH, "forces": FORCE, "gradient": FORCE, "stress": STRESS,
    "virial": ENERGY, "dipole": DIPOLE,
}  # fmt: skip

# As in energy_unit, energy-units, "Energy Unit", energyUnit and unit_of_energy.
UNIT_KEY = re.compile(
    r"_*(?:(.+?)(?:[-_ .:]+|(?-i:(?<=[a-z])(?=U))))?units?"
    r"|(?!unit.cell)units?[-_ .:]+(?:of[-_ ])?(.+)",
    re.IGNORECASE,
)
# The names under which a file may state the unit of a quantity.
_STATED_AS = {
    "energy": ("energy", "energies"),
    "length": (
        "length", "positions", "position", "pos", "distance", "coordinates", "coordinate", "coords",
        "coord", "lengths", "distances",
    ),
    "forces": ("forces", "force"),
    "gradient": ("gradient", "gradients", "forces", "force"),
}  # fmt: skip
_SUBJECTS = {*POWERS, "cell", *(name for names in _STATED_AS.values() for name in names)}
_SHORT_SUBJECTS = {"e": "energy", "r": "length", "f": "forces", "lattice": "cell", "box": "cell"}
_ATOMIC_NAMES = ("au", "a.u.", "a.u", "atomic", "atomic_unit", "atomic_units", "atomic units")
_ALWAYS_STANDARD = (keys.POSITIONS, keys.CELL, keys.ENERGY, keys.FORCES, keys.STRESS, keys.DIPOLE)

_EXAMPLES = {
    ENERGY: "an energy, such as eV, meV, hartree, rydberg, kcal/mol or kJ/mol",
    LENGTH: "a length, such as angstrom, bohr, nm or pm",
    FORCE: "a force, such as eV/angstrom or hartree/bohr",
    STRESS: "a stress, such as eV/angstrom^3, GPa or kbar",
    DIPOLE: "a dipole, such as e*angstrom or debye",
}
_ATOMIC = {
    ENERGY: "hartree", LENGTH: "bohr", FORCE: "hartree/bohr", STRESS: "hartree/bohr^3",
    DIPOLE: "e*bohr",
}  # fmt: skip
_BASES = {
    name: (factor, powers)
    for names, factor, powers in [
        ("ev electronvolt electron_volt", 1.0, ENERGY),
        ("mev", 1e-3, ENERGY),
        ("hartree ha eh e_h", units.Hartree, ENERGY),
        ("rydberg ry", units.Rydberg, ENERGY),
        ("kcalmol kcal kilocalorie", units.kcal / units.mol, ENERGY),
        ("kjmol kj kilojoule", units.kJ / units.mol, ENERGY),
        ("mol mole", 1.0, (0, 0, 0)),
        ("angstrom ang å a aa ångström angstroem", 1.0, LENGTH),
        ("bohr a0 a_0 bohr_radius", units.Bohr, LENGTH),
        ("nm nanometer nanometre", 10.0, LENGTH),
        ("pm picometer picometre", 0.01, LENGTH),
        ("gpa", units.GPa, STRESS),
        ("mpa", units.GPa / 1e3, STRESS),
        ("pa pascal", units.Pascal, STRESS),
        ("kbar kb", units.GPa / 10, STRESS),
        ("bar", units.bar, STRESS),
        ("atm atmosphere", 101325 * units.Pascal, STRESS),
        ("e elementary_charge", 1.0, (0, 0, 1)),
        ("debye d", units.Debye, DIPOLE),
    ]
    for name in names.split()
}
_MOLAR = re.compile(r"(kcal|kj|kilocalorie|kilojoule)s?[ _*]*(?:/|per)?[ _]*mole?(?:\^?-1)?")
# These may stand only as kcal/mol does, though the two can be apart, as in kcal/(Å mol).
_MOLAR_PARTS = ("kcal", "kilocalorie", "kj", "kilojoule", "mol", "mole")
_FACTOR = re.compile(r"\s*([*/·⋅.-]?)\s*(\(?)\s*(a_?0|[^\W\d]+)(?:\s*\^?\s*(-?\d))?\s*(\)?)")
_SUPERSCRIPTS = str.maketrans("⁻−¹²³", "--123")


class Unit(NamedTuple):
    """A unit, with the factor that converts its numbers to eV, Å and e."""

    factor: float
    powers: Powers


@lru_cache(maxsize=256)
def parse_unit(text: str) -> Unit | None:
    """Parse a product of powers such as "kcal/mol/Å". Give None if some part is unknown."""
    text = unicodedata.normalize("NFC", text).strip().lower().translate(_SUPERSCRIPTS)
    text = re.sub(r"^\[(.*)\]$", r"\1", text.replace("**", "^"))
    text = re.sub(r"\^[({](-?\d)[)}]", r"^\1", text)
    text = _MOLAR.sub(lambda m: "kcalmol" if "cal" in m[1] else "kjmol", text)
    text = re.sub(r"[ _]per[ _]", "/", text)
    factor, powers, moles, position, bracket = 1.0, (0, 0, 0), 0, 0, 0
    while position < len(text):
        match = _FACTOR.match(text, position)
        if not match or position > 100:
            return None
        operator, opens, name, exponent, closes = match.groups()
        name = name if name in _BASES else name.removesuffix("s")
        if name not in _BASES or (opens and bracket) or (operator and not position):
            return None
        sign = (-1 if operator == "/" else 1) * (bracket or 1)
        if closes and not (opens or bracket):
            return None
        bracket = 0 if closes else sign if opens else bracket
        power, base = int(exponent or 1) * sign, _BASES[name]
        factor *= base[0] ** power
        moles += power * (name in _MOLAR_PARTS)
        energy, length, charge = (a + power * b for a, b in zip(powers, base[1], strict=True))
        powers, position = (energy, length, charge), match.end()
    return Unit(factor, powers) if text and not (moles or bracket) else None


def check_unit(text: str, powers: Powers, what: str) -> str:
    """Return the unit of a known quantity in a spelling that `factor_of` takes, or refuse it."""
    if text.strip().lower() in _ATOMIC_NAMES:
        return _ATOMIC[powers]
    # People write kcal/mol*Å or kcal/mol-Å for a force, and only one reading is a force.
    for spelling in (text, "{}/({})".format(*text.partition("/")[::2])):
        if (unit := parse_unit(spelling)) and unit.powers == powers:
            return spelling
    raise MolbatchError(f"{what} is {text!r}, but it must be {_EXAMPLES[powers]}.")


def subject_of(name: str, fields: Container[str]) -> str | None:
    """Return the quantity or field whose unit a key such as energy_unit states, in lower case.

    That is "" for a bare key such as units, and None for any other. `fields` are in lower case.
    """
    if not (match := UNIT_KEY.fullmatch(name)):
        return None
    subject = (match[1] or match[2] or "").lower()
    if not subject or (subject in fields and subject != "lattice") or subject in _SUBJECTS:
        return subject
    return _SHORT_SUBJECTS.get(subject)


def _unit_in_name(name: str, powers: Powers) -> str | None:
    """Return the unit that ends a key such as "energy_hartree" or "E (kcal/mol)", if one does."""
    for separator in re.finditer(r"[_ (\[]+", name):
        ending = name[separator.end() :].rstrip(")]")
        if len(ending) > 1 and (unit := parse_unit(ending)) and unit.powers == powers:
            return ending
    return None


def factor_of(text: str) -> float:
    """Return the factor from a known unit to eV, Å and e."""
    unit = parse_unit(text)
    assert unit is not None
    return unit.factor


def standard_name(powers: Powers) -> str:
    """Return the name of the unit in eV, Å and e that has these powers."""
    above: list[str] = []
    below: list[str] = []
    for index, name in ((0, "eV"), (2, "e"), (1, "Å")):
        if power := powers[index]:
            (above if power > 0 else below).append(
                name + (f"^{abs(power)}" if abs(power) > 1 else "")
            )
    return "/".join(["*".join(above) or "1", *below])


def check_unit_options(options: ReadOptions) -> None:
    """Refuse an option such as energy_unit that names no unit of its quantity."""
    if options.stress_sign not in (1, -1):
        raise MolbatchError(f"stress_sign is 1 or -1, not {options.stress_sign}.")
    for quantity in ("energy", "length", "stress"):
        if (unit := getattr(options, f"{quantity}_unit")) is not None:
            check_unit(unit, POWERS[quantity], f"{quantity}_unit")


@dataclass
class FileUnits:
    """The units of some records that share a dialect and their statements of units.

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

    def parse_statement(self, name: str, text: str) -> dict[str, str]:
        """Return the units that a key such as energy_unit or units states, by field name."""
        subject = subject_of(name, self.names)
        if subject != "":
            # A key such as unit_length or box_units need not hold a unit at all.
            is_plain = re.match(rf"_*({re.escape(subject or '')}|lattice)", name, re.IGNORECASE)
            if not (is_plain or parse_unit(text) or text.strip().lower() in _ATOMIC_NAMES):
                return {}
            return {subject: text} if subject else {}
        try:
            table = json.loads(text)
        except (ValueError, RecursionError):
            table = None
        if isinstance(table, dict):
            return {key.lower(): unit for key, unit in table.items() if isinstance(unit, str)}
        if text.strip().lower() in _ATOMIC_NAMES:
            return {"energy": "hartree", "length": "bohr"}
        subjects = {ENERGY: "energy", LENGTH: "length", FORCE: "forces"}
        found = [(word, parse_unit(word)) for word in re.split(r"[\s,;]+", text.strip())]
        if all(unit and unit.powers in subjects for _, unit in found):
            return {subjects[unit.powers]: word for word, unit in found if unit}
        self.report.caution(f"The key {name}={text!r} names no known units, so it was not used.")
        return {}

    def unit_of(self, quantity: str, key: Key | None = None) -> str:
        """Return the unit that a quantity is in.

        What the file states comes first, then the user's option, then a unit that ends the key,
        and then the format's custom.
        """
        powers = POWERS[quantity]
        names = [*([key[-1].lower()] if key else []), *_STATED_AS.get(quantity, [quantity])]
        stated = next((self.stated[n] for n in names if "{" not in self.stated.get(n, "{")), None)
        option = getattr(self.options, f"{quantity}_unit", None)
        option = option and check_unit(option, powers, f"{quantity}_unit")
        if self.dialect.converted:
            own = getattr(self.dialect, f"{quantity}_unit", None)
            if option and not (own and np.isclose(factor_of(own), factor_of(option))):
                self.report.caution(
                    f"The format fixes the unit of the {quantity}, so {quantity}_unit={option!r} "
                    "was not used there."
                )
            return standard_name(powers)
        if stated:
            what = f"{self.place}: the unit of the {quantity}"
            stated = check_unit(stated, powers, what)
            if option and not np.isclose(factor_of(stated), factor_of(option)):
                self.report.caution(
                    f"The file gives its {quantity} in {stated}, so {quantity}_unit={option!r} "
                    "was not used there."
                )
        if stated or option:
            return str(stated or option)
        if key and (named := _unit_in_name(key[-1], powers)):
            return named
        if quantity == "length":
            return self.dialect.length_unit
        if quantity == "dipole":
            return f"e*{self.unit_of('length')}"
        if quantity != "energy":
            return self.energy_per_length(-powers[1])
        if self.dialect.energy_unit is None:
            raise MolbatchError(
                f"{self.place}: nothing says which unit the energies or forces "
                f"are in. Give {spell_option('energy_unit')}, such as hartree, kcal/mol or eV; or "
                'energy_key="none" to take no energy.'
            )
        if self.dialect.caution:
            self.report.caution(self.dialect.caution)
        return self.dialect.energy_unit

    def energy_per_length(self, power: int) -> str:
        """Return the unit of energy over that of length to a power from 0 to 3."""
        customary = dict(self.dialect.labels).get("energy", "energy")
        energy = self.unit_of("energy", (self.options.energy_key or customary,))
        return energy + ("", "/{}", "/{}^2", "/{}^3")[power].format(self.unit_of("length"))


def units_to_state(record: Record, known: Mapping[Key, str]) -> dict[str, str]:
    """Return the units that a writer must state, by field name. Standard fields need none."""
    return {
        key[-1]: unit
        for key, unit in known.items()
        if key in record.fields and key not in _ALWAYS_STANDARD
    }
