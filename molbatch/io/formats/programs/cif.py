"""CIF files of crystals, and the mmCIF files of the Protein Data Bank."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from functools import partial

from ase.data import atomic_numbers
from ase.io.cif import CIFBlock, parse_cif

from molbatch.errors import MolbatchError
from molbatch.io.ase import from_atoms
from molbatch.io.formats.pdb import COLUMNS, read_models
from molbatch.io.formats.programs.output import Frame, Output
from molbatch.io.records import ASE_UNITS, LACKS_HYDROGENS, BadRecord, Record, Records, in_chunks
from molbatch.io.streams import Entry

_SYMBOLS = "_atom_site_type_symbol"
_MMCIF_ATOMS = re.compile(r"^loop_\s+((?:_atom_site\.\S+\s+)+)((?:(?!#|_|loop_|data_).*\n)*)", re.M)
_MMCIF_VALUE = re.compile(r"""'(.*?)'(?!\S)|"(.*?)"(?!\S)|(\S+)""")
# These may be too wide for a PDB file's columns, so they follow its last.
_COLUMNS = COLUMNS | {
    "residue_names": slice(80, 90),
    "residue_numbers": slice(90, 100),
    "chains": slice(100, None),
}


def read_cif(output: Output) -> Iterator[Frame]:
    """Yield the structure of each block, with its symmetry applied."""
    # ASE takes the bytes for Latin-1.
    for block in parse_cif(io.BytesIO(output.text().encode("latin-1", "replace"))):
        if block.has_structure():
            yield partial(_to_record, block, output)
        elif any(tag.startswith(("_atom_site", "_chem_comp_atom")) for tag in block):
            output.leave_out(
                f"the block {block.name}",
                "its atoms lack elements or coordinates, or are in a dialect of mmCIF that has no "
                "_atom_site.Cartn_x",
            )


def _to_record(block: CIFBlock, output: Output) -> Record:
    # "?" and "." stand for the default of 1.
    stated = block.get("_atom_site_occupancy", [])
    numeric = [x for x in stated if x not in ("?", ".")]
    disordered = any(float(occupancy) < 0.999 for occupancy in numeric)
    if symbols := block.get(_SYMBOLS):  # ASE would read FE as F.
        symbols = [x.capitalize() if x[:2].capitalize() in atomic_numbers else x for x in symbols]
        block = CIFBlock(block.name, {**block, _SYMBOLS: symbols})
    elif any(re.match("[A-Z]{2}", label) for label in block.get("_atom_site_label")):
        output.caution(
            f"{output.entry.name} has no {_SYMBOLS}, so a site whose label starts with two "
            "capitals is the element of the first: CA1 is carbon."
        )
    if unknown := sorted(set(block.get_symbols()) - set(atomic_numbers)):
        raise BadRecord(f"a site has the symbol {unknown[0]!r}, which is not an element")
    atoms = block.get_atoms(fractional_occupancies=bool(numeric) and numeric == stated)
    record = from_atoms(atoms, ASE_UNITS)
    record.fields["disordered",] = disordered
    if any(x not in (0, "?", ".") for x in block.get("_atom_site_attached_hydrogens", [])):
        record.fields[LACKS_HYDROGENS] = True
    if disordered:
        output.caution(
            f"{output.entry.name} has sites that are partly occupied, and each is read as one "
            "whole atom. The structure is marked by the field 'disordered', and is no input for a "
            "model: build an ordered cell from it."
        )
    return record


def is_mmcif(output: Output) -> bool:
    return any(line.startswith("_atom_site.Cartn_x") for line in output.entry.lines())


def read_mmcif(output: Output) -> Iterator[Records]:
    """Read an mmCIF file as the PDB file that it stands for, so that both give the same fields."""
    name = output.entry.name
    lines: list[str] = []
    try:
        for block in re.split(r"^data_", output.text(), flags=re.MULTILINE):
            lines += _as_pdb_lines(block)
    except (KeyError, ValueError) as error:
        raise MolbatchError(
            f"{name}: the table _atom_site of this mmCIF file is cut off or damaged ({error!r}). "
            "Download it again."
        ) from error
    data = "\n".join(lines).encode()
    entry = Entry(name, len(data), partial(io.BytesIO, data), report=output.entry.report)
    for chunk in in_chunks(name, read_models(entry, output.options, _COLUMNS)):
        chunk.lines = [0] * len(chunk)  # They count the lines of another text.
        chunk.bad = {frame: (reason, None) for frame, (reason, _) in chunk.bad.items()}
        yield chunk


def _as_pdb_lines(block: str) -> Iterator[str]:
    # ASE's CIF parser splits a quoted name such as "O5'" wrongly, and is slow on a protein.
    if not (table := _MMCIF_ATOMS.search(block)):
        return
    cell = re.findall(r"^_cell\.((?:length|angle)_[a-z]+) +([\d.]+)", block, re.MULTILINE)
    if len(cell) == 6:
        size = {tag.partition("_")[2]: float(value) for tag, value in cell}
        group = re.search(r"space_group_name_H-M +['\"]?([^'\"\n]+)", block)
        yield (
            "CRYST1{a:9.3f}{b:9.3f}{c:9.3f}{alpha:7.2f}{beta:7.2f}{gamma:7.2f} ".format(**size)
            + (group[1] if group else "?")
        )
    tags = [tag.partition(".")[2].lower() for tag in table[1].split()]
    values = ["".join(groups) for groups in _MMCIF_VALUE.findall(table[2])]
    model = None
    for serial, start in enumerate(range(0, len(values), len(tags)), 1):
        row = zip(tags, values[start : start + len(tags)], strict=True)
        site = {tag: value for tag, value in row if value not in ("?", ".")}
        if model != (model := site.get("pdbx_pdb_model_num")):
            yield "ENDMDL"
        yield _as_atom_line(site, serial)
    yield "END"


def _as_atom_line(site: dict[str, str], serial: int) -> str:
    atom, residue, chain, number = (
        site.get(f"auth_{tag}_id") or site.get(f"label_{tag}_id", "")
        for tag in ("atom", "comp", "asym", "seq")
    )
    element, charge = site["type_symbol"], int(site.get("pdbx_formal_charge", 0))
    atom = f" {atom}" if len(atom) < 4 and len(element) == 1 else atom
    position = "".join(f"{float(site[f'cartn_{axis}']):8.3f}"[:8] for axis in "xyz")
    return (
        f"{site.get('group_pdb', 'HETATM'):6}{serial % 100_000:5} {atom:4.4}"
        f"{site.get('label_alt_id', ''):1.1}{residue:>3.3} {chain:1.1}{number[-4:] or 1:>4}"
        f"{site.get('pdbx_pdb_ins_code', ''):1.1}   {position}{site.get('occupancy', ''):>6.6}"
        f"{site.get('b_iso_or_equiv', ''):>6.6}{element:>12}"
        + (f"{abs(charge)}{'+' if charge > 0 else '-'}" if charge else "  ")
        + f"{residue:10.10}{number or 1:>10}{chain}"
    )
