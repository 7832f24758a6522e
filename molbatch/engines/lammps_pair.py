"""What runs inside LAMMPS: a model behind `pair_style mliap unified`."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import unquote_to_bytes

import numpy as np
import torch
from ase import units
from ase.data import atomic_masses

from molbatch.checks import check_version
from molbatch.devices import check_device
from molbatch.engines.lammps_file import VERSION, hash_file
from molbatch.engines.pair_gradients import count_hops, differentiate_pairs, prepare_elements
from molbatch.engines.ranks import Pairs, Ranks
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn.elements import symbol_of
from molbatch.nn.loading import load_model
from molbatch.nn.lookout import Lookout
from molbatch.nn.potential import Potential
from molbatch.nn.terms import reach_of
from molbatch.threads import borrow_threads

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# The unit of energy in eV, for each unit style with lengths in Å.
_ENERGY_UNITS = {"metal": 1.0, "real": units.kcal / units.mol}
# Versions of LAMMPS. The first writes past an array if a rank gains atoms and no pairs.
_OLDEST, _SAFE_ON_RANKS = 20240829, 20250722


class PairData(Protocol):
    """What LAMMPS hands to a pair style. An array with no rows cannot be read."""

    ntotal: int
    nlistatoms: int
    npairs: int
    iatoms: np.ndarray
    ielems: np.ndarray
    numneighs: np.ndarray
    jatoms: np.ndarray
    rij: np.ndarray
    eatoms: np.ndarray
    energy: float

    def update_pair_forces(self, gradients: np.ndarray) -> None: ...


def connect(pointer: object, *, version: int, **settings: object) -> None:
    """Load the model that a file from `mb.engines.lammps` names, for its `pair_style` line."""
    check_version("This file for LAMMPS", version, VERSION)
    try:
        from lammps import mliap
    except ImportError as error:
        raise MolbatchError(
            "LAMMPS cannot import its own Python module. It follows the first python3 on PATH, so "
            "put the folder of lmp first there, or add the module's folder to PYTHONPATH."
        ) from error

    style = PairStyle(pointer, **settings)  # type: ignore[arg-type]
    if "mliap_unified_couple" not in {*sys.builtin_module_names, *sys.modules}:
        mliap.activate_mliappy(style.lammps)  # Python has started LAMMPS, and not the reverse.
    mliap.load_unified(style)


class PairStyle:
    """This has the attributes and methods that LAMMPS asks of a unified model."""

    ndescriptors = nparams = 1

    def __init__(
        self,
        pointer: object,
        model: str,
        sha256: str,
        architecture: type[Potential] | None,
        charge: float | None,
        multiplicity: float,
        device: str,
    ) -> None:
        from lammps import lammps

        self.lammps = lammps(ptr=pointer)
        if self.lammps.version() < _OLDEST:
            raise MolbatchError("molbatch needs LAMMPS of 29 August 2024 or later. Upgrade it.")
        self._model = load_model(_find_model(model, sha256), architecture).to(check_device(device))
        self._charge, self._multiplicity = charge, multiplicity
        self._hops, self._lookout = count_hops(self._model), Lookout()
        self._box: object = None
        self.element_types = [symbol_of(number) for number in self._model.elements]
        self.rcutfac = reach_of(self._model) / 2  # LAMMPS doubles it.
        self._comm = self._join_ranks() if self.lammps.extract_setting("world_size") > 1 else None

    def compute_descriptors(self, data: PairData) -> None:
        """Do nothing, since `compute_forces` does it all."""

    compute_gradients = compute_descriptors

    def compute_forces(self, data: PairData) -> None:
        try:
            with borrow_threads(self._model._has_tape):
                self._compute(data)
        except Exception:
            if self._comm is not None:  # The other ranks would wait for this one for ever.
                print(traceback.format_exc(), file=sys.stderr, flush=True)
                self._comm.Abort(1)
            raise

    def _join_ranks(self) -> Intracomm:
        if (comm := self.lammps.get_mpi_comm()) is None:
            raise MolbatchError(
                "On several ranks molbatch needs mpi4py, built with the MPI of this LAMMPS. "
                "Install it, or run on one rank."
            )
        if comm.rank == 0 and self.lammps.version() < _SAFE_ON_RANKS:
            warnings.warn(
                "In this LAMMPS, pair_style mliap can corrupt memory and crash as atoms move "
                "between ranks. Use the version of 22 July 2025 or later, or one rank.",
                MolbatchWarning,
                stacklevel=2,
            )
        if comm.rank == 0 and self._hops is None:
            warnings.warn(
                "Any atom may matter to any other in this model, so each rank computes the whole "
                "system. One rank with several threads is faster.",
                MolbatchWarning,
                stacklevel=2,
            )
        return comm

    def _compute(self, data: PairData) -> None:
        unit, count = self._read_energy_unit(), data.nlistatoms
        self._check_settings()
        listed = (data.iatoms, data.ielems, data.numneighs) if count else [np.zeros(0, int)] * 3
        places, species, sizes = (values[:count] for values in listed)
        self._check_masses(self._read_column("type", data)[places], species)
        ranks, all_ids = Ranks(self._comm, count), self._read_column("id", data)
        ids, species = ranks.gather(all_ids[places]), ranks.gather(species.astype(int))
        charge = self._charge
        if charge is None:
            has_charges = self.lammps.extract_setting("q_flag")
            charges = self._read_column("q", data)[places] if has_charges else np.zeros(count)
            charge = round(ranks.gather(charges).sum())

        number_of_id = np.zeros(ids.max(initial=0) + 1, int)
        number_of_id[ids] = np.arange(len(ids))
        i = np.arange(len(ids))[ranks.own].repeat(sizes)
        own = Pairs(i, i, np.zeros((0, 3)))
        if len(i):
            own = Pairs(i, number_of_id[all_ids[data.jatoms[: len(i)]]], data.rij[: len(i)])
        self._check_distances(own, species, ids)

        pairs, held = ranks.borrow(own, self._hops)
        energies, gradients = np.zeros(0), np.zeros_like(pairs.vectors)
        if count:
            energies, gradients = self._differentiate(pairs, held, ranks.own, species, charge)
        gradients = ranks.hand_back(gradients)
        if not (np.isfinite(energies).all() and np.isfinite(gradients).all()):
            raise MolbatchError(
                "The model's energy or a force is not finite. Check that no two atoms are at the "
                "same place, and that the model reads inputs.vectors and not inputs.positions."
            )
        data.energy = energies.sum() / unit
        if count:
            data.eatoms = energies / unit
        if len(i):
            # Ghosts have pairs too if the script asks for them, and LAMMPS then skips those.
            data.update_pair_forces(np.pad(gradients / unit, ((0, data.npairs - len(i)), (0, 0))))

    def _differentiate(
        self, pairs: Pairs, held: np.ndarray, own: slice, species: np.ndarray, charge: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies of the `own` atoms, and their sum's [P, 3] gradient in the pairs."""
        # A model needs both directions, also of pairs that lead out of the atoms that are `held`.
        outward, used = np.flatnonzero(~held[pairs.j]), held.copy()
        used[pairs.j] = True
        place = used.cumsum() - 1
        i = place[np.concatenate([pairs.i, pairs.j[outward]])]
        j = place[np.concatenate([pairs.j, pairs.i[outward]])]
        vectors = np.concatenate([pairs.vectors, -pairs.vectors[outward]])
        # Opposite images of one atom are told apart by signs, so rounding must not supply any.
        images = np.flatnonzero(i == j)
        vectors[images] *= np.abs(vectors[images]) > 1e-9
        order, weights = i.argsort(kind="stable"), np.zeros(place[-1] + 1)
        weights[place[own]] = 1

        model = self._model
        numbers = torch.tensor(model.elements)[species[used]]
        atoms = prepare_elements(model, numbers, charge, self._multiplicity)
        arrays = i[order], j[order], vectors.take(order, 0), weights
        given = (torch.from_numpy(array).to(model.device) for array in arrays)
        energies, found = (x.cpu().numpy() for x in differentiate_pairs(model, atoms, *given))
        gradients = np.empty_like(vectors)
        gradients[order] = found
        gradients[outward] -= gradients[len(pairs.i) :]
        return energies[place[own]], gradients[: len(pairs.i)]

    def _read_column(self, name: str, data: PairData) -> np.ndarray:
        """Return one of LAMMPS's arrays, with a value for each own atom and each ghost."""
        if not data.ntotal:
            return np.zeros(0, float if name == "q" else int)
        values = np.ctypeslib.as_array(self.lammps.extract_atom(name), (data.ntotal,))
        if name == "id" and not values[0]:
            raise MolbatchError("molbatch needs the atoms' IDs. Remove 'atom_modify id no'.")
        return values.astype(float if name == "q" else int)

    def _read_energy_unit(self) -> float:
        if (style := self.lammps.extract_global("units")) not in _ENERGY_UNITS:
            raise MolbatchError(f"The script has 'units {style}'. Use 'units metal' or 'real'.")
        return _ENERGY_UNITS[style]

    def _check_settings(self) -> None:
        """Refuse a list that lacks bonded pairs, and notice a box that moves."""
        read = self.lammps.extract_global
        if read("nbonds"):
            weights = zip(read("special_lj")[1:], read("special_coul")[1:], strict=True)
            if (0, 0) in weights:
                raise MolbatchError(
                    "The system has bonds, and LAMMPS hides bonded neighbours from the model. Set "
                    "'special_bonds lj/coul 1 1 1' before the bonds are read, or leave them out."
                )
        before, self._box = self._box, self.lammps.extract_box()[:5]
        if before not in (None, self._box) and all(read("periodicity")):
            self._lookout.check_moving_cell(self._model)

    def _check_masses(self, types: np.ndarray, species: np.ndarray) -> None:
        """Refuse a type that has the mass of another of the model's elements."""
        if not len(types) or self.lammps.extract_setting("rmass_flag"):
            return
        masses, standard = self.lammps.extract_atom("mass"), atomic_masses[[*self._model.elements]]
        for kind, first in zip(*np.unique(types, return_index=True), strict=True):
            fits = np.isclose(masses[kind], standard, rtol=0.01)
            if fits.any() and not fits[species[first]]:
                raise MolbatchError(
                    f"pair_coeff makes the atom type {kind} {self.element_types[species[first]]}, "
                    f"but its mass of {masses[kind]:g} is that of "
                    f"{self.element_types[fits.argmax()]}. List the elements in the order of the "
                    "types, or correct the mass."
                )

    def _check_distances(self, pairs: Pairs, species: np.ndarray, ids: np.ndarray) -> None:
        """Warn once of a pair that is closer than any in training."""
        if (limits := self._lookout.limits(self._model)) is None:
            return
        squares = np.einsum("pk,pk->p", pairs.vectors, pairs.vectors)
        close = squares < limits.cpu().numpy()[species[pairs.i], species[pairs.j]] ** 2
        if close.any():
            pair = close.argmax()
            self._lookout._say(
                "geometry",
                f"The atoms with the IDs {ids[pairs.i[pair]]} and {ids[pairs.j[pair]]} are "
                f"{squares[pair] ** 0.5:.2f} Å apart, which is closer than such atoms were in "
                "training, so the model extrapolates. Check the order of the elements in "
                "pair_coeff, or train on structures like this one.",
            )


def _find_model(encoded: str, sha256: str) -> Path:
    """Return the model file, from the working directory or else from where it was written."""
    written = Path(os.fsdecode(unquote_to_bytes(encoded)))
    for path in Path(written.name), written:
        if path.is_file() and hash_file(path) == sha256:
            return path
    raise MolbatchError(
        f"The model {written} is missing or has changed. Copy it to the folder that LAMMPS runs "
        "in, or call mb.engines.lammps again."
    )
