"""The other formats that ASE reads, with what each needs beyond ASE's reader."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols
from ase.io.formats import ioformats

from molbatch.io.ase import from_atoms
from molbatch.io.atom_names import choose_elements, elements_of_name
from molbatch.io.formats.programs.cclib_logs import read_with_cclib
from molbatch.io.formats.programs.output import (
    Frame,
    Output,
    bad_frame,
    converted_from,
    find_last,
    parse_with_ase,
)
from molbatch.io.records import ASE_UNITS, BadRecord, Dialect, Record
from molbatch.keys import CELL, CHARGE, ENERGY, FORCES, MULTIPLICITY, PBC, STRESS

_MOMENTA = ("atoms", "momenta")
_OPENED_AS_TEXT = ("aims", "aims-output", "res")
_EV, _HARTREE = converted_from("eV"), converted_from("hartree")
_ATOMIC = converted_from("hartree", "bohr")


class Code(NamedTuple):
    """How to read one of ASE's formats. Patterns match in the file's text, line by line.

    Attributes:
        units: What the numbers are in when they leave `mend`.
        rewrite: Changes the text, so that ASE takes the right lines of it.
        mend: Corrects a record in place. It is given the text too.
        charge, multiplicity: Patterns whose one group is that number.
        failure: A pattern that shows an SCF which did not converge.
    """

    units: Dialect
    rewrite: Callable[[str], str] | None = None
    mend: Callable[[Record, str], None] | None = None
    charge: str = ""
    multiplicity: str = ""
    failure: str = ""


def _take_hybrid_energy(text: str) -> str:
    """Keep only the energy marked "!!", which ends the outer loop of a hybrid functional."""
    if "!!   total energy" not in text:
        return text
    return text.replace("!    total energy", "").replace("!!   total energy", "!    total energy")


def _add_espresso_charge(record: Record, text: str) -> None:
    """Add the charge, which pw.x gives only as the valences and the number of electrons."""
    valence = dict(re.findall(r"^ +(\S+) +(\d+\.\d+) +\d+\.\d+ +\w+ *\( *1\.00\)", text, re.M))
    start = text.rpartition("Program PWSCF")[2].partition("number of k points")[0]
    species = re.findall(r"^ +\d+ +(\S+) +tau\(", start.partition("Crystallographic")[0], re.M)
    electrons = find_last(r"number of electrons += +([\d.]+)", text)
    if electrons and len(species) == record.counts["atoms"] and valence.keys() >= set(species):
        charge = round(sum(float(valence[name]) for name in species) - float(electrons), 2)
        record.fields[CHARGE] = charge or None


def _take_dispersion(text: str) -> str:
    """Let CASTEP's energies with dispersion, which its forces belong to, replace those without."""
    text = text.replace("Dispersion corrected final", "Final")
    return text.replace("NB dispersion corrected est.", "NB est.")


def _use_free_energy(record: Record, text: str) -> None:
    record.fields.setdefault(ENERGY, record.fields.get(("free_energy",)))


def _scale_abinit_cell(record: Record, text: str) -> None:
    """Build the final cell. ASE gives the first `rprim`, without `acell` and in bohr."""
    lengths = find_last(r"^ +acell +(\S+ +\S+ +\S+) +Bohr", text)
    vectors = find_last(r"^ +rprim((?:\s+\S+){9})", text)
    if not lengths or not vectors:
        raise BadRecord("its datasets have different cells, and ASE reads only one")
    scale, rows = (np.array(words.split(), dtype=float) for words in (lengths, vectors))
    record.fields[CELL] = scale[:, None] * rows.reshape(3, 3) * units.Bohr


def _name_gamess_atoms(text: str) -> str:
    """Name each atom by its nuclear charge, as a label is free text that ASE takes for a symbol."""
    row = re.compile(r"^ \S+(?= +([1-9]\d?)\.0(?: +-?\d+\.\d{10}){3} *$)", re.MULTILINE)
    text = row.sub(lambda match: f" {chemical_symbols[int(match[1])]}", text)
    return text.replace("FINAL ENERGY IS", "FINAL SCF ENERGY IS")


def _drop_zero_energy(record: Record, text: str) -> None:
    """Drop the 0 that GAMESS prints for an SCF that failed."""
    if record.fields.get(ENERGY) == 0:
        del record.fields[ENERGY]


def _has_several_geometries(text: str) -> bool:
    """Return whether a run of GAMESS moves the atoms, as in a search, a scan or dynamics."""
    is_repeated = len(re.findall(r"FINAL .*ENERGY IS", text)) > 1
    is_fixed = re.search(r"RUNTYP=(ENERGY|GRADIENT)", text)
    return "BEGINNING GEOMETRY SEARCH" in text or (is_repeated and not is_fixed)


def _make_nwchem_periodic(record: Record, text: str) -> None:
    if re.search(r"boundary conditions += +periodic", text) and np.any(record.fields.get(CELL, 0)):
        record.fields[PBC] = np.ones(3, dtype=bool)


def _take_electronic_stress(text: str) -> str:
    """Leave out the kinetic and external parts of Qbox's stress."""
    if "<sigma_eks_xx>" not in text:
        return text
    return re.sub(r"<sigma_[xyz]{2}>.*", "", text).replace("sigma_eks_", "sigma_")


def _turn_qbox_stress(record: Record, text: str) -> None:
    if STRESS in record.fields:
        record.fields[STRESS] = -np.asarray(record.fields[STRESS])
    record.fields[_MOMENTA] = record.fields[_MOMENTA] * units.Bohr / units.AUT


def _convert_dl_poly(record: Record, text: str) -> None:
    """Bring forces and velocities from Da, Å and ps to ASE's units, which its reader misses."""
    from ase.io.dlp4 import DLP_F_ASE, DLP_V_ASE

    ps = 1000 * units.fs
    for key, factor in ((FORCES, 1 / ps**2 / DLP_F_ASE), (_MOMENTA, 1 / ps / DLP_V_ASE)):
        if key in record.fields:
            record.fields[key] = record.fields[key] * factor


def _restore_xsf_forces(record: Record, text: str) -> None:
    """Undo ASE's conversion from hartree/Å, as ænet writes eV/Å, with the energy in a comment."""
    if FORCES in record.fields:
        record.fields[FORCES] = record.fields[FORCES] / units.Hartree
    if "ANIMSTEPS" not in text and (energy := find_last(r"^# *total energy *= *(\S+) *eV", text)):
        record.fields[ENERGY] = float(energy)
        record.dialect = _EV


_QBOX = (("energy", "hartree"), ("length", "bohr"), ("stress", "GPa"))
_CODES = {
    "abinit-gsr": Code(_ATOMIC),
    "abinit-out": Code(
        _ATOMIC, mend=_scale_abinit_cell, charge=r"^ +(?:cell)?charge +(-?\d\.\d+E\S+)$"
    ),
    "acemolecule-out": Code(_HARTREE),
    "aims-output": Code(_EV, charge=r"Charged system requested: Charge = *(\S+\d)"),
    "castep-castep": Code(_EV, _take_dispersion, charge=r"net charge of system *: *(\S+)"),
    "castep-geom": Code(_ATOMIC, mend=_use_free_energy),
    "castep-md": Code(_ATOMIC, mend=_use_free_energy),
    "dacapo-text": Code(_EV),
    "dlp4": Code(converted_from(None), mend=_convert_dl_poly),
    "dlp-history": Code(converted_from(None), mend=_convert_dl_poly),
    "espresso-out": Code(
        converted_from("rydberg", "bohr"),
        _take_hybrid_energy,
        _add_espresso_charge,
        failure="convergence NOT achieved",
    ),
    "gamess-us-out": Code(
        _HARTREE,
        _name_gamess_atoms,
        _drop_zero_energy,
        charge=r"^ CHARGE OF MOLECULE += +(-?\d+)",
        multiplicity=r"^ (?:SPIN|STATE) MULTIPLICITY += +(\d+)",
        failure="SCF IS UNCONVERGED",
    ),
    "gamess-us-punch": Code(_HARTREE),
    "gpaw-out": Code(_EV, charge=r"^Total [Cc]harge: *(\S+)"),
    "gpw": Code(_EV),
    "gromacs": Code(converted_from(None, "nm")),
    "gromos": Code(converted_from(None, "nm")),
    "nwchem-out": Code(
        _HARTREE,
        # ASE fails at some tables of orbitals, which are not kept.
        lambda text: text.replace("Molecular Orbital Analysis", ""),
        _make_nwchem_periodic,
        charge=r"^ +(?:Charge +:|charge +=) +(-?[\d.]+)$",
        multiplicity=r"^ +(?:Spin multiplicity:|open shells +=) +(\d+)$",
        failure="Calculation failed to converge",
    ),
    "onetep-out": Code(_ATOMIC),
    "qbox": Code(
        Dialect(stated=_QBOX, knows_stress_sign=True), _take_electronic_stress, _turn_qbox_stress
    ),
    "res": Code(_EV),
    "turbomole-gradient": Code(_ATOMIC),
    "xsf": Code(Dialect("hartree"), mend=_restore_xsf_forces),
    # These hold only a structure, whose lengths ASE converts.
    **dict.fromkeys(
        (
            "abinit-in", "castep-cell", "cube", "elk", "espresso-in", "octopus-in", "onetep-in",
            "siesta-xv", "struct", "sys", "turbomole",
        ),
        Code(converted_from(None, "bohr")),
    ),
}  # fmt: skip


def read_with_ase(output: Output) -> Iterator[Frame]:
    """Yield the frames of a file in any of ASE's formats."""
    code = _CODES.get(output.format, Code(ASE_UNITS))
    text = output.text() if any(code[1:]) else ""
    if output.format == "gamess-us-out" and _has_several_geometries(text):
        # ASE would pair the first geometry with the last energy.
        yield from read_with_cclib(output)
        return
    if code.failure and code.failure in text:
        output.caution(f"{output.entry.name} has an SCF that is unconverged ({code.failure!r}).")
    if code.rewrite:
        found = parse_with_ase(code.rewrite(text), output.format)
    else:
        found = _read_file(output)
    # In the SCF module of NWChem, the count of open shells stands for the multiplicity.
    states = {
        key: [(m.start(), float(m[1]) + ("shells" in m[0])) for m in re.finditer(x, text, re.M)]
        for key, x in ((CHARGE, code.charge), (MULTIPLICITY, code.multiplicity))
        if x
    }

    def build(atoms: Atoms) -> Record:
        if output.format in ("gromacs", "dlp4", "dlp-history"):
            _find_elements(atoms, output)
        record = from_atoms(atoms, code.units)
        if code.mend:
            code.mend(record, text)
        for key, stated in states.items():
            value = _find_state(stated, record, text)
            if value is None and stated:
                output.leave_out(f"the {key[0]}", "it changes, and its steps cannot be told apart")
            elif value is not None and (value or not atoms.pbc.any()):
                record.fields[key] = int(value) if value.is_integer() else value
        return record

    for atoms in found:
        if atoms is not None:  # NWChem's reader gives None for a module without a geometry.
            yield partial(build, atoms)


def _find_elements(atoms: Atoms, output: Output) -> None:
    """Set the elements of atoms that have only names. ASE takes CL for carbon, MW for tungsten."""
    if atoms.has("atomtypes"):
        names, residues = atoms.arrays["atomtypes"].tolist(), atoms.arrays["residuenames"].tolist()
        # GROMACS's force fields write capitals, where most names start with a one-letter symbol.
        names = [f" {name}" if name.isupper() else name for name in names]
    else:
        names = [a + b for a, b in zip(atoms.symbols, atoms.arrays["dlp4_labels"], strict=True)]
        residues = [""] * len(atoms)
    # A numbered name such as Ca13 may be a type of carbon, so the distances must decide.
    names = [name.upper() if name[-1:].isdigit() else name for name in names]
    kinds = list(zip(names, residues, strict=True))
    choices = {kind: elements_of_name(*kind) for kind in dict.fromkeys(kinds)}
    if unknown := [name.strip() for (name, _), elements in choices.items() if not elements]:
        raise BadRecord(f"the name {unknown[0]!r} shows no element, and may be a virtual site's")
    # Atoms of one name vote, since some have their bonds across the cell's faces.
    found = choose_elements([choices[kind] for kind in kinds], atoms.positions)
    votes = Counter(zip(kinds, found, strict=True))
    elected = dict(vote for vote, _ in reversed(votes.most_common()))
    velocities = atoms.get_velocities()
    atoms.numbers = [elected[kind] for kind in kinds]
    if atoms.has("momenta"):
        atoms.set_velocities(velocities)
    if atoms.calc:
        atoms.calc.atoms = atoms
    if any(name.strip() != chemical_symbols[z] for (name, _), z in elected.items()):
        output.caution(
            f"Files in the format {output.format} state no elements, so they were taken from the "
            "atoms' names. That is wrong for united atoms and coarse-grained beads."
        )


def _read_file(output: Output) -> Iterator[Atoms]:
    """Yield the structures that ASE finds in the file. It is given text as UTF-8."""
    format = ioformats[output.format]
    # A reader that opens the file itself may want bytes.
    is_text = (format.acceptsfd and not format.isbinary) or output.format in _OPENED_AS_TEXT
    deque(output.entry.blocks(1 << 20) if is_text else (), maxlen=0)  # This finds its encodings.
    # Other files stay where they are, as some readers look at the files beside them.
    needs_copy = is_text and output.entry.encodings != {"utf-8"}
    with output.entry.text_on_disk() if needs_copy else nullcontext(output.path) as path:
        yield from ase.io.iread(
            path, ":", format.name, parallel=False, do_not_split_by_at_sign=True
        )


def _find_state(stated: list[tuple[int, float]], record: Record, text: str) -> float | None:
    """Return the last of the (place in the text, value) that comes before a record's energy."""
    if len({value for _, value in stated}) == 1:
        return stated[0][1]
    if ENERGY not in record.fields:
        return None
    place = text.find(f"{record.fields[ENERGY] / units.Hartree:.10f}"[:-3])
    return next((value for start, value in reversed(stated) if start < place), None)


def read_runner(output: Output) -> Iterator[Frame]:
    """Yield the structures of an input.data of n2p2 or RuNNer, which may be in any units."""
    from ase.io.runner.runneratoms import Units

    if not (output.options.energy_unit and output.options.length_unit):
        output.caution(
            "An input.data of n2p2 or RuNNer states no units, so it was read as "
            f"{output.options.energy_unit or 'hartree'} and {output.options.length_unit or 'bohr'}"
            ". If it has others, give both energy_unit and length_unit."
        )
    dialect = Dialect("hartree", "bohr")

    def build(lines: list[str]) -> Record:
        text = re.sub(r"(?<=\d)[dD](?=[-+]?\d)", "e", "\n".join([*lines, "end\n"]))
        (atoms,) = parse_with_ase(text, "runnerdata", input_units=Units.ASE)
        return from_atoms(atoms, dialect)

    lines: list[str] = []
    for line in output.entry.lines():
        keyword = (line.split() or [""])[0]
        if keyword == "begin":
            if lines:
                yield bad_frame("it has no line 'end'")
            lines = [re.sub(r"\s+set=\S+", "", line.strip())]
        elif keyword == "end" and lines:
            yield partial(build, lines)
            lines = []
        elif lines and keyword in ("atom", "lattice", "energy", "charge"):
            lines.append(line)
    if lines:
        yield bad_frame("the file is cut off before its line 'end'")
