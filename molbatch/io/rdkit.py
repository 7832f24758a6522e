"""Converting between records and RDKit molecules, and embedding a molecule in 3D."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdDistGeom

from molbatch.io.labels import USUAL_NAMES
from molbatch.io.parsing import JSON_PREFIX, Spelled, parse_cell, to_json
from molbatch.io.records import (
    EXTRAS_KEY,
    HYDROGENS,
    IS_2D,
    LACKS_HYDROGENS,
    BadRecord,
    Record,
    encode_extras,
    restore_extras,
)
from molbatch.keys import BOND_I, BOND_J, CELL, CHARGE, NAME, NUMBERS, PBC, POSITIONS, Key

_MAX_EMBEDDED_ATOMS = 2000
_FRAGMENT_GAP = 3.0  # Å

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
_ORDERS = {kind: order for order, kind in _TYPES.items()}
_DATIVE = Chem.BondType.DATIVE
_GRAPH_TYPES = [
    {"order": np.float64, "aromatic": np.bool_, "dative": np.bool_}.get(name, np.int64)
    for _, name in GRAPH_KEYS
]
_CIS = (Chem.BondStereo.STEREOZ, Chem.BondStereo.STEREOCIS)
_TRANS = (Chem.BondStereo.STEREOE, Chem.BondStereo.STEREOTRANS)
_TETRAHEDRAL = {Chem.ChiralType.CHI_TETRAHEDRAL_CW: 1, Chem.ChiralType.CHI_TETRAHEDRAL_CCW: -1}


def from_mol(
    mol: Chem.Mol, properties: Mapping[str, Any] | None = None, add_hydrogens: bool = False
) -> Record:
    """Return a record of a molecule's graph, first conformer, and given or own properties."""
    if mol.NeedsUpdatePropertyCache():
        mol = Chem.Mol(mol)
        mol.UpdatePropertyCache(strict=False)
    fields = graph_of(mol, add_hydrogens)
    record = Record(fields, {"atoms": len(fields[NUMBERS]), "bonds": len(fields[BOND_I])})
    fields[LACKS_HYDROGENS] = bool(fields[HYDROGENS].any())
    fields[IS_2D] = False
    if mol.GetNumConformers():
        fields[POSITIONS] = mol.GetConformer().GetPositions().reshape(-1, 3)
        fields[IS_2D] = _is_drawing(mol.GetConformer().Is3D(), fields)
    if properties is None:
        properties = mol.GetPropsAsDict(autoConvertStrings=False)
        fields |= _atom_properties(mol)
        if mol.HasProp("_Name") and mol.GetProp("_Name"):
            fields[NAME] = mol.GetProp("_Name")
    if USUAL_NAMES["charge"].isdisjoint(map(str.lower, properties)):
        fields[CHARGE] = int(fields["atoms", "formal_charges"].sum())
    add_properties(record, properties)
    return record


def add_properties(record: Record, properties: Mapping[str, Any]) -> None:
    """Add values or their text as fields. A charge that is left blank is that of the atoms."""
    for name, value in properties.items():
        if name == EXTRAS_KEY:
            restore_extras(value, record)
            continue
        value = parse_cell(value) if isinstance(value, str) else value
        if name.lower() in USUAL_NAMES["charge"]:
            if isinstance(record.fields.get(CHARGE), int) and "charge" not in properties:
                del record.fields[CHARGE]
            if isinstance(value, Spelled) and value.value is None:
                value = int(record.fields["atoms", "formal_charges"].sum())
        record.fields[name,] = value


def graph_of(mol: Chem.Mol, add_hydrogens: bool = False) -> dict[Key, Any]:
    """Return the fields of the atoms and bonds, which are those in `GRAPH_KEYS`.

    With `add_hydrogens` they are those of `Chem.AddHs(mol)`, at half the calls into RDKit.
    """
    atoms = list(map(mol.GetAtomWithIdx, range(mol.GetNumAtoms())))
    bonds = list(map(mol.GetBondWithIdx, range(mol.GetNumBonds())))
    hydrogens = list(map(Chem.Atom.GetTotalNumHs, atoms))
    parents = [n for n, count in enumerate(hydrogens) for _ in range(count * add_hydrogens)]
    types = list(map(Chem.Bond.GetBondType, bonds))
    orders = [
        _ORDERS.get(kind) or bond.GetBondTypeAsDouble()
        for kind, bond in zip(types, bonds, strict=True)
    ]
    zeros, ones = [0] * len(parents), [1] * len(parents)
    columns = (
        [*map(Chem.Atom.GetAtomicNum, atoms), *ones],
        [0] * (len(atoms) + len(parents)) if add_hydrogens else hydrogens,
        [*map(Chem.Atom.GetFormalCharge, atoms), *zeros],
        [*map(Chem.Atom.GetNumRadicalElectrons, atoms), *zeros],
        [*map(Chem.Atom.GetIsotope, atoms), *zeros],
        [*map(Chem.Atom.GetAtomMapNum, atoms), *zeros],
        [_TETRAHEDRAL.get(tag, 0) for tag in map(Chem.Atom.GetChiralTag, atoms)] + zeros,
        [*map(Chem.Atom.GetIsAromatic, atoms), *zeros],
        [*map(Chem.Bond.GetBeginAtomIdx, bonds), *parents],
        [*map(Chem.Bond.GetEndAtomIdx, bonds), *range(len(atoms), len(atoms) + len(parents))],
        orders + ones,
        [*map(Chem.Bond.GetIsAromatic, bonds), *zeros],
        [kind == _DATIVE for kind in types] + zeros,
        [_stereo_sign(b) if n > 1 else 0 for b, n in zip(bonds, orders, strict=True)] + zeros,
    )
    return dict(zip(GRAPH_KEYS, map(np.array, columns, _GRAPH_TYPES), strict=True))


def _reference_atoms(bond: Chem.Bond) -> list[int]:
    """Return the first other neighbour of each end of a bond, or -1 where there is none."""
    ends = (bond.GetBeginAtom(), bond.GetEndAtom())
    inside = {end.GetIdx() for end in ends}
    return [min({n.GetIdx() for n in end.GetNeighbors()} - inside, default=-1) for end in ends]


def _stereo_sign(bond: Chem.Bond) -> int:
    """Return 1 if the bond's reference atoms are cis, -1 if they are trans, and else 0."""
    stereo = bond.GetStereo()
    if (stereo not in _CIS and stereo not in _TRANS) or len(bond.GetStereoAtoms()) != 2:
        return 0
    swaps = sum(a != b for a, b in zip(bond.GetStereoAtoms(), _reference_atoms(bond), strict=True))
    return (1 if stereo in _CIS else -1) * (-1) ** swaps


def _is_drawing(called_3d: bool, fields: dict[Key, Any]) -> bool:
    """Return whether a structure is flat, and declared 2D or impossible as a real geometry."""
    positions, numbers = fields[POSITIONS], fields[NUMBERS]
    if len(numbers) < 2 or np.abs(positions[:, 2]).max() > 1e-4:
        return False
    i, j = fields[BOND_I], fields[BOND_J]
    lengths = np.linalg.norm(positions[i] - positions[j], axis=1)
    to_hydrogen = (np.minimum(numbers[i], numbers[j]) == 1) & (numbers[i] + numbers[j] <= 9)
    neighbours = np.bincount(np.append(i, j), minlength=len(numbers))
    flat_carbon = ((numbers == 6) & (neighbours == 4)).any()
    stretched = to_hydrogen.any() and np.median(lengths[to_hydrogen]) > 1.35
    return bool(not called_3d or flat_carbon or stretched or (lengths < 0.5).any())


def _atom_properties(mol: Chem.Mol) -> dict[Key, Any]:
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


def graph_to_mol(fields: Mapping[Key, Any]) -> Chem.Mol:
    """Build the atoms, bonds and conformer. Atoms get no hydrogens beyond those recorded."""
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
        if min(references := _reference_atoms(bond)) >= 0:
            bond.SetStereoAtoms(*references)
            bond.SetStereo(_CIS[1] if sign > 0 else _TRANS[1])
    if stereo:
        Chem.SetDoubleBondNeighborDirections(mol)
    if POSITIONS in fields:
        conformer = Chem.Conformer(size)
        if size:
            conformer.SetPositions(np.ascontiguousarray(fields[POSITIONS], dtype=np.float64))
        conformer.Set3D(not fields.get(IS_2D, False))
        mol.AddConformer(conformer)
    return mol.GetMol()


def _add_bonds(mol: Chem.RWMol, fields: Mapping[Key, Any]) -> dict[int, int]:
    """Add the bonds, and return the stereo signs of those that have one, by index in `mol`."""
    size = len(fields.get(BOND_I, ()))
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


def to_mol(record: Record, atom_properties: bool = True) -> Chem.Mol:
    """Build a molecule whose properties are the fields. Those that fit none share one, as JSON."""
    mol, rest = graph_to_mol(record.fields), {}
    derived = {
        IS_2D: mol.GetNumConformers() and not mol.GetConformer().Is3D(),
        LACKS_HYDROGENS: np.any(record.fields.get(HYDROGENS, False)),
        CHARGE: Chem.GetFormalCharge(mol),
        CELL: 0,
    }
    # A cell that comes without pbc is read as periodic.
    if not np.any(record.fields.get(CELL, 0)):
        derived[PBC] = False
    for key, value in record.fields.items():
        if key in (*GRAPH_KEYS, POSITIONS) or (key in derived and np.all(value == derived[key])):
            continue
        if key == NAME and isinstance(value, str) and _is_title(value):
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
            if record.is_index(key):
                rest[key] = value
        else:
            rest[key] = value
    is_merged = mol.GetNumBonds() != record.counts.get("bonds", 0)
    if is_merged and "bonds" in record.meta.targets_of(rest):
        raise BadRecord(
            "a field points into its bonds, but some are listed twice and RDKit holds each once. "
            "List each once, or drop that field"
        )
    if saved := encode_extras(record, rest, native=("bonds",)):
        mol.SetProp(EXTRAS_KEY, saved)
    return mol


def _is_title(text: str) -> bool:
    return text.isprintable() and text == text.strip() != "" and not text.startswith("$$$$")


def _set_property(
    owner: Chem.Mol | Chem.Atom, name: str, value: object, quote: bool = True
) -> None:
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


def embed(mol: Chem.Mol, conformers: int, seed: int) -> list[np.ndarray]:
    """Return the [n, 3] positions in Å of each ETKDG conformer. `mol` has all its hydrogens."""
    if mol.GetNumAtoms() > _MAX_EMBEDDED_ATOMS:
        raise BadRecord(f"it has more than the {_MAX_EMBEDDED_ATOMS} atoms that are embedded")
    if any(atom.GetAtomicNum() == 0 for atom in mol.GetAtoms()):
        raise BadRecord("it has a wildcard atom, so it cannot be embedded")
    mol = Chem.Mol(mol)
    settings = rdDistGeom.ETKDGv3()
    settings.randomSeed = seed % (2**31 - 2) + 1  # RDKit gives identical conformers for 0.
    for random_start in (False, True):
        settings.useRandomCoords = random_start
        try:
            with rdBase.BlockLogs():
                found = rdDistGeom.EmbedMultipleConfs(mol, conformers, settings)
        except (RuntimeError, ValueError) as error:
            raise BadRecord(f"RDKit cannot embed it in 3D ({error})") from error
        if len(found) == conformers:
            fragments = [list(atoms) for atoms in Chem.GetMolFrags(mol)]
            return [
                _separate_fragments(one.GetPositions(), fragments) for one in mol.GetConformers()
            ]
    raise BadRecord("RDKit cannot embed it in 3D")


def _separate_fragments(positions: np.ndarray, fragments: list[list[int]]) -> np.ndarray:
    """Line up a salt's fragments along x, since RDKit puts them on top of each other."""
    edge = positions[fragments[0], 0].max()
    for atoms in fragments[1:]:
        positions[atoms, 0] += edge + _FRAGMENT_GAP - positions[atoms, 0].min()
        edge = positions[atoms, 0].max()
    return positions
