"""One record of an SDF file."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from rdkit import Chem, rdBase

from molbatch.io.molecules import units_to_state
from molbatch.io.names import quantity_of
from molbatch.io.rdkit import to_mol
from molbatch.io.records import BadRecord, Record
from molbatch.io.values import to_json
from molbatch.keys import POSITIONS, Key
from molbatch.options import ReadOptions


def render(record: Record, units: Mapping[Key, str]) -> str:
    if not np.isfinite(record.fields[POSITIONS]).all():
        raise BadRecord("SDF cannot hold positions that are not finite")
    mol = to_mol(record, atom_properties=False)
    with rdBase.BlockLogs():
        try:
            block = Chem.MolToMolBlock(mol)
        except (ValueError, RuntimeError) as error:
            raise BadRecord(f"RDKit refuses it ({error})") from error
    # RDKit's own writer would round floats and write booleans as numbers.
    properties = mol.GetPropsAsDict(autoConvertStrings=False)
    stated = units_to_state(record, units)
    if any(quantity_of(key, ReadOptions()) for key in record.fields):
        stated = {"energy": "eV", **stated}
    if stated:
        properties["units"] = to_json(stated)
    return block + "".join(f">  <{k}>\n{value}\n\n" for k, value in properties.items()) + "$$$$\n"
