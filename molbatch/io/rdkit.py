"""Between records and RDKit molecules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from rdkit import Chem

from molbatch.io import extras
from molbatch.io.molecules import encode_rest
from molbatch.io.names import USUAL
from molbatch.io.records import BadRecord, Record
from molbatch.io.values import JSON_PREFIX, Spelled, parse_cell, to_json
from molbatch.keys import NUMBERS, POSITIONS, Key

HYDROGENS = ("atoms", "implicit_hydrogens")
_ATOM_FIELDS = ("formal_charges", "radical_electrons", "isotopes", "map_numbers", "chirality")
_BOND_FIELDS = ("i", "j", "order", "aromatic", "dative", "stereo")
GRAPH_KEYS = (
    NUMBERS,
    HYDROGENS,
    *(("atoms", name) for name in (*_ATOM_FIELDS, "aromatic")),
    *(("bonds", name) for name in _BOND_FIELDS),
)
_TYPES = {
    0.0: Chem.BondType.ZERO, 1.0: Chem.BondType.SINGLE, 1.5: Chem.BondType.AROMATIC,
    2.0: Chem.BondType.DOUBLE, 3.0: Chem.BondType.TRIPLE, 4.0: Chem.BondType.QUADRUPLE,
}  # fmt: skip
_CIS = (Chem.BondStereo.STEREOZ, Chem.BondStereo.STEREOCIS)
_TRANS = (Chem.BondStereo.STEREOE, Chem.BondStereo.STEREOTRANS)
_TETRAHEDRAL = {Chem.ChiralType.CHI_TETRAHEDRAL_CW: 1, Chem.ChiralType.CHI_TETRAHEDRAL_CCW: -1}


def from_mol(mol: Any, properties: Mapping[str, Any] | None = None, conformer: int = -1) -> Record:
    """A molecule's graph, one conformer, and its own properties or else those given."""
    if mol.NeedsUpdatePropertyCache():
        mol = Chem.Mol(mol)
        mol.UpdatePropertyCache(strict=False)
    record = Record(graph_of(mol), {"atoms": mol.GetNumAtoms(), "bonds": mol.GetNumBonds()})
    fields = record.fields
    fields["lacks_hydrogens",] = bool(fields[HYDROGENS].any())
    fields["is_2d",] = False
    if mol.GetNumConformers():
        fields[POSITIONS] = mol.GetConformer(conformer).GetPositions().reshape(-1, 3)
        fields["is_2d",] = _is_drawing(mol.GetConformer(conformer).Is3D(), fields)
    if properties is None:
        properties = mol.GetPropsAsDict(autoConvertStrings=False)
        fields |= _atom_properties(mol)
        if mol.HasProp("_Name") and mol.GetProp("_Name"):
            fields["name",] = mol.GetProp("_Name")
    if USUAL["charge"].isdisjoint(name.lower() for name in properties):
        fields["charge",] = int(fields["atoms", "formal_charges"].sum())
    for name, value in properties.items():
        if name == extras.KEY:
            extras.restore(value, record)
        else:
            fields[name,] = parse_cell(value) if isinstance(value, str) else value
    return record


def graph_of(mol: Any) -> dict[Key, Any]:
    atoms = [
        (
            atom.GetAtomicNum(),
            atom.GetTotalNumHs(),
            atom.GetFormalCharge(),
            atom.GetNumRadicalElectrons(),
            atom.GetIsotope(),
            atom.GetAtomMapNum(),
            _TETRAHEDRAL.get(atom.GetChiralTag(), 0),
            atom.GetIsAromatic(),
        )
        for atom in map(mol.GetAtomWithIdx, range(mol.GetNumAtoms()))
    ]
    bonds = [
        (
            bond.GetBeginAtomIdx(),
            bond.GetEndAtomIdx(),
            bond.GetBondTypeAsDouble(),
            bond.GetIsAromatic(),
            bond.GetBondType() == Chem.BondType.DATIVE,
            _stereo(bond),
        )
        for bond in map(mol.GetBondWithIdx, range(mol.GetNumBonds()))
    ]
    columns = [*np.reshape(atoms, (-1, 8)).T, *np.reshape(bonds, (-1, 6)).T]
    types = {"order": np.float64, "aromatic": np.bool_, "dative": np.bool_}
    return {
        key: column.astype(types.get(key[1], np.int64))
        for key, column in zip(GRAPH_KEYS, columns, strict=True)
    }


def _references(bond: Any) -> list[int]:
    """The first other neighbour of each end of a bond."""
    ends = (bond.GetBeginAtom(), bond.GetEndAtom())
    inside = {end.GetIdx() for end in ends}
    return [min({n.GetIdx() for n in end.GetNeighbors()} - inside, default=-1) for end in ends]


def _stereo(bond: Any) -> int:
    """1 if the ends' first other neighbours are cis, -1 if they are trans, else 0."""
    stereo = bond.GetStereo()
    if (stereo not in _CIS and stereo not in _TRANS) or len(bond.GetStereoAtoms()) != 2:
        return 0
    swaps = sum(a != b for a, b in zip(bond.GetStereoAtoms(), _references(bond), strict=True))
    return (1 if stereo in _CIS else -1) * (-1) ** swaps


def _is_drawing(called_3d: bool, fields: dict[Key, Any]) -> bool:
    """Flat, and either declared 2D or impossible as a real geometry."""
    positions, numbers = fields[POSITIONS], fields[NUMBERS]
    if len(numbers) < 2 or np.abs(positions[:, 2]).max() > 1e-4:
        return False
    i, j = fields["bonds", "i"], fields["bonds", "j"]
    lengths = np.linalg.norm(positions[i] - positions[j], axis=1)
    to_hydrogen = (np.minimum(numbers[i], numbers[j]) == 1) & (numbers[i] + numbers[j] <= 9)
    neighbours = np.bincount(np.append(i, j), minlength=len(numbers))
    flat_carbon = ((numbers == 6) & (neighbours == 4)).any()
    stretched = to_hydrogen.any() and np.median(lengths[to_hydrogen]) > 1.35
    return bool(not called_3d or flat_carbon or stretched or (lengths < 0.5).any())


def _atom_properties(mol: Any) -> dict[Key, Any]:
    found: dict[str, dict[int, Any]] = {}
    for atom in mol.GetAtoms():
        for name, value in atom.GetPropsAsDict(False, False, autoConvertStrings=False).items():
            if name != "molAtomMapNumber":
                found.setdefault(name, {})[atom.GetIdx()] = value
    columns: dict[Key, Any] = {}
    for name, values in found.items():
        text = any(not isinstance(value, int | float) for value in values.values())
        column = [values.get(n, None if text else np.nan) for n in range(mol.GetNumAtoms())]
        columns["atoms", name] = np.array(column, dtype=object if text else None)
    return columns


def graph_to_mol(fields: Mapping[Key, Any]) -> Any:
    """The atoms, bonds and conformer. Atoms get no hydrogens beyond those recorded."""
    size = len(fields[NUMBERS])
    mol = Chem.RWMol()
    names = ("numbers", *_ATOM_FIELDS, "aromatic")
    columns = [
        np.asarray(fields.get(("atoms", name), [0] * size), np.int64).tolist() for name in names
    ]
    tags = {sign: tag for tag, sign in _TETRAHEDRAL.items()}
    for number, charge, radicals, isotope, mapped, chirality, aromatic in zip(
        *columns, strict=True
    ):
        atom = Chem.Atom(number)
        atom.SetFormalCharge(charge)
        atom.SetNumRadicalElectrons(radicals)
        atom.SetIsotope(isotope)
        atom.SetAtomMapNum(mapped)
        atom.SetChiralTag(tags.get(chirality, Chem.ChiralType.CHI_UNSPECIFIED))
        atom.SetIsAromatic(bool(aromatic))
        mol.AddAtom(atom)
    stereo = _add_bonds(mol, fields)
    mol.UpdatePropertyCache(strict=False)
    for n, hydrogens in enumerate(np.asarray(fields.get(HYDROGENS, [0] * size)).tolist()):
        atom = mol.GetAtomWithIdx(n)
        if atom.GetTotalNumHs() != hydrogens:
            atom.SetNoImplicit(True)
            atom.SetNumExplicitHs(int(hydrogens))
    mol.UpdatePropertyCache(strict=False)
    steps = Chem.SanitizeFlags
    Chem.SanitizeMol(
        mol,
        steps.SANITIZE_SYMMRINGS | steps.SANITIZE_SETCONJUGATION | steps.SANITIZE_SETHYBRIDIZATION,
        catchErrors=True,
    )
    for index, sign in stereo.items():
        bond = mol.GetBondWithIdx(index)
        if min(references := _references(bond)) >= 0:
            bond.SetStereoAtoms(*references)
            bond.SetStereo(_CIS[1] if sign > 0 else _TRANS[1])
    if stereo:
        Chem.SetDoubleBondNeighborDirections(mol)
    if POSITIONS in fields:
        conformer = Chem.Conformer(size)
        if size:
            conformer.SetPositions(np.ascontiguousarray(fields[POSITIONS], dtype=np.float64))
        conformer.Set3D(not fields.get(("is_2d",), False))
        mol.AddConformer(conformer)
    return mol.GetMol()


def _add_bonds(mol: Any, fields: Mapping[Key, Any]) -> dict[int, int]:
    """Returns the stereo of the bonds that have one, by their index in `mol`."""
    size = len(fields.get(("bonds", "i"), ()))
    columns = [
        np.asarray(fields.get(("bonds", name), [int(name == "order")] * size)).tolist()
        for name in _BOND_FIELDS
    ]
    found = {}
    for i, j, order, aromatic, dative, stereo in zip(*columns, strict=True):
        if i == j or order not in _TYPES:
            raise BadRecord(f"RDKit has no bond of order {order} from atom {i} to atom {j}")
        if mol.GetBondBetweenAtoms(i, j) is None:  # Some lists give each bond both ways.
            index = mol.AddBond(i, j, Chem.BondType.DATIVE if dative else _TYPES[order]) - 1
            mol.GetBondWithIdx(index).SetIsAromatic(bool(aromatic) or order == 1.5)
            if stereo:
                found[index] = stereo
    return found


def to_mol(record: Record, atom_properties: bool = True) -> Any:
    """Fields become properties; those that RDKit has no place for go into one, as JSON."""
    mol, rest = graph_to_mol(record.fields), {}
    derived = {
        ("is_2d",): mol.GetNumConformers() and not mol.GetConformer().Is3D(),
        ("lacks_hydrogens",): np.any(record.fields.get(HYDROGENS, False)),
        ("charge",): Chem.GetFormalCharge(mol),
        ("cell",): 0,
    }
    # A cell that comes without pbc is read as periodic.
    if not np.any(record.fields.get(("cell",), 0)):
        derived["pbc",] = False
    for key, value in record.fields.items():
        if key in (*GRAPH_KEYS, POSITIONS) or (key in derived and np.all(value == derived[key])):
            continue
        if key == ("name",) and isinstance(value, str) and _is_title(value):
            mol.SetProp("_Name", value)
        elif (
            len(key) == 1
            and key[0].isprintable()
            and not {"<", ">"} & {*key[0]}
            and key[0][:1] not in "_"
        ):
            _set_property(mol, key[0], value)
        elif atom_properties and key[:-1] == ("atoms",) and value.ndim == 1 and key[1][:1] != "_":
            for atom, item in zip(mol.GetAtoms(), value.tolist(), strict=True):
                if item is not None:
                    _set_property(atom, key[1], item, quote=False)
        else:
            rest[key] = value
    if saved := encode_rest(record, rest, native=("bonds",)):
        mol.SetProp(extras.KEY, saved)
    return mol


def _is_title(text: str) -> bool:
    return text.isprintable() and text == text.strip() != "" and not text.startswith("$$$$")


def _set_property(owner: Any, name: str, value: Any, quote: bool = True) -> None:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, bool):
        owner.SetBoolProp(name, value)
    elif isinstance(value, int) and abs(value) < 2**31:
        owner.SetIntProp(name, value)
    elif isinstance(value, float):
        owner.SetDoubleProp(name, value)
    elif isinstance(value, str) and (
        not quote or (_is_title(value) and parse_cell(value) == Spelled(value, value))
    ):
        owner.SetProp(name, value)
    else:
        owner.SetProp(name, JSON_PREFIX + to_json(value))
