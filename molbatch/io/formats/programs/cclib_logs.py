"""The logs that cclib reads and ASE does not: Q-Chem, Psi4, Molpro, ADF and others."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.formats.programs.output import Frame, Output, import_extra
from molbatch.io.records import BadRecord, Dialect, Record
from molbatch.keys import CHARGE, ENERGY, FORCES, MULTIPLICITY, NUMBERS, POSITIONS

_UNITS = Dialect(stated=(("energy", "hartree"), ("length", "Å"), ("forces", "hartree/bohr")))
# cclib passes on gradients with each program's own sign and axes. These are known to be gradients,
# in the axes of the positions.
_GRADIENTS = ("QChem", "Psi4")
_ENERGIES = {"ccenergies": "coupled-cluster", "mpenergies": "Møller-Plesset", "scfenergies": "SCF"}
# These start parts of Psi4's log that are not kept, and at which cclib may fail.
_UNUSED = re.compile(r"Git: Rev .*|==> Harmonic Vibrational Analysis <==|==> Thermochemistry .*")


def find_parser(text: str, name: str) -> type | None:
    """Return cclib's parser for a log, if it has one."""
    cclib = import_extra("cclib", f"{name}, if it is a quantum-chemistry log,")
    # cclib is given streams, since it would fetch a name that looks like a URL.
    kind = cclib.io.ccio.guess_filetype(io.StringIO(text))
    # Any line that counts atoms passes for the start of a checkpoint file.
    return None if kind and kind.__name__ == "FChk" and "\nAtomic numbers " not in text else kind


def _without_repeats(values: list[np.ndarray]) -> list[np.ndarray]:
    """Return the values that differ from the one before them."""
    pairs = pairwise(values)
    return values[:1] + [b for a, b in pairs if a.shape != b.shape or abs(a - b).max() > 1e-8]


def read_with_cclib(output: Output) -> Iterator[Frame]:
    """Yield each geometry. It has an energy only if cclib finds one for every geometry."""
    name = output.entry.name
    text = _UNUSED.sub("", "".join(output.log_lines()))
    if (kind := find_parser(text, name)) is None:
        raise MolbatchError(
            f"{name} is not the output of a program that ASE or cclib recognises. If it is in one "
            "of ASE's formats, give that with format= (--format)."
        )
    output.format = f"{kind.__name__} output"
    data = kind(io.StringIO(text), loglevel=logging.CRITICAL).parse()
    if not hasattr(data, "atomcoords"):
        output.leave_out("all", f"cclib finds no geometry in this {output.format}")
        return
    if not data.metadata.get("success"):
        output.caution(f"{name} may be cut off, or its job may have failed.")
    positions = list(data.atomcoords)
    source = next((source for source in _ENERGIES if len(getattr(data, source, ()))), "")
    energies = [np.ravel(value)[-1] for value in getattr(data, source, ())]
    if len(positions) > len(energies):
        # Several modules may print one geometry, and an optimisation its last twice.
        positions = _without_repeats(positions)
    if len(energies) > len(positions):  # A Hessian starts with the same SCF again.
        energies = _without_repeats(energies)
    if len(positions) == len(energies) + 1 > 1 and (
        not data.metadata.get("success") or np.allclose(positions[-2], positions[-1], 0, 1e-5)
    ):
        positions.pop()  # A job that stopped lacks its last energy.
    labels = {}
    if len(energies) == len(positions):
        from cclib.parser.utils import convertor

        # cclib's hartree is an older one than ASE's.
        labels[ENERGY] = np.divide(energies, convertor(1.0, "hartree", "eV"))
        if source != "scfenergies":
            output.caution(f"The energy of {name} is its {_ENERGIES[source]} energy.")
    else:
        reason = f"cclib finds {len(energies)} energies for {len(positions)} geometries"
        output.leave_out("the energies", reason)
    if len(gradients := getattr(data, "grads", ())):
        is_ground_state = not hasattr(data, "etenergies")
        if kind.__name__ in _GRADIENTS and is_ground_state and len(gradients) == len(positions):
            labels[FORCES] = -np.asarray(gradients)
        else:
            output.leave_out("the forces", "cclib does not settle their sign, axes or step")

    state: tuple[int | None, ...] = getattr(data, "charge", None), getattr(data, "mult", None)
    # cclib counts the electrons of Q-Chem's core potentials as charge, and keeps one job's state.
    if stated := set(re.findall(r"(?i)\$molecule\s+([-+]?\d+)[ ,]+(\d+) *\n", text)):
        state = tuple(map(int, stated.pop()))
        if stated:
            raise MolbatchError(
                f"{name} holds jobs of different charge or multiplicity. Save each in its own file."
            )

    def build(step: int) -> Record:
        fields = {NUMBERS: data.atomnos.astype(np.int64), POSITIONS: positions[step]}
        fields |= {key: values[step] for key, values in labels.items()}
        fields |= dict(zip((CHARGE, MULTIPLICITY), state, strict=True))
        if positions[step].shape != (len(data.atomnos), 3):
            raise BadRecord("its jobs are of different molecules; save each in its own file")
        return Record(fields, {"atoms": len(data.atomnos)}, _UNITS)

    for step in range(len(positions)):
        yield partial(build, step)
