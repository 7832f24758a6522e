"""The notices for structures that are unlike any that a model was trained on."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.components import label_components
from molbatch.geometry.structures import structure_error
from molbatch.nn.charges import charges_of
from molbatch.nn.domain import LONGEST_USUAL, Domain, Surroundings, domain_of
from molbatch.nn.elements import symbol_of
from molbatch.nn.inputs import Structures
from molbatch.ragged import Batch, segment_sum

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

_ON_WATCH: ContextVar[Lookout | None] = ContextVar("lookout", default=None)
_STRAY_CHARGE = 0.05  # In e.
# An atom has this little company at about twice a bond's length from its one neighbour.
_LEAST_COMPANY = 0.1
_WAY_OUT = "Check the structure, or train on some like it."


class _Seen(NamedTuple):
    """What each search for an unfamiliar structure gets. It returns that one's place and fault."""

    model: Potential
    domain: Domain
    batch: Batch
    structures: Structures
    around: Surroundings

    def first_atom(self, flags: Tensor) -> tuple[int, int, int] | None:
        """Return the first real atom of [n] flags, its structure, and its place within that."""
        real, owners = self.structures.real, self.structures.inputs.batch
        if (atom := _first(flags, None if real is None else real[owners])) is None:
            return None
        molecule = int(owners[atom])
        return atom, molecule, atom - int(self.batch.level_offsets("atoms")[molecule])


class Lookout:
    """Gives each kind of notice once, for one prediction, calculator or simulation.

    Training, and a model that is called directly, have no lookout and spare its work.
    """

    def __init__(self) -> None:
        self._said: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Have all structures that are prepared in this block checked."""
        token = _ON_WATCH.set(self)
        try:
            yield
        finally:
            _ON_WATCH.reset(token)

    @torch.no_grad()
    def check(self, model: Potential, batch: Batch, structures: Structures) -> None:
        """Name the first structure that lies outside a model's domain. This reads values."""
        if (domain := domain_of(model)) is None:
            return
        seen = _Seen(model, domain, batch, structures, domain.surroundings(structures.inputs))
        for kind, find in _FINDERS.items():
            if kind not in self._said and (found := find(seen)):
                self._say(kind, str(structure_error(batch, *found)))

    def limits(self, model: Potential) -> Tensor | None:
        """Return the [E, E] distances in Å below which a pair would still draw a notice, if any."""
        domain = domain_of(model)
        return None if domain is None or "geometry" in self._said else domain.starts

    def check_moving_cell(self, model: Potential) -> None:
        """Say so if the model that moves a cell was trained without stress."""
        if getattr(model, "lacks_stress", False):
            raise MolbatchError(
                "The calculator has no stress to move a cell by. Keep the cell fixed."
            )
        if (domain := domain_of(model)) is not None and not domain.saw_stress:
            self._say(
                "cell",
                "A cell moves under a model that was trained without stress, so its volume and "
                "shape may go far wrong. Keep the cell fixed, or train on frames with stress.",
            )

    def _say(self, kind: str, notice: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warnings.warn(notice, MolbatchWarning, stacklevel=2)


def notify_lookout(model: Potential, batch: Batch, structures: Structures) -> None:
    """Show prepared structures to the lookout that is watching, if one is."""
    if (lookout := _ON_WATCH.get()) is not None:
        lookout.check(model, batch, structures)


def _find_crowding(seen: _Seen) -> tuple[int, str] | None:
    model, domain, _, structures, (repulsion, packing, _) = seen
    if (found := seen.first_atom((repulsion > 0) | (packing > domain.packing_start))) is None:
        return None
    inputs, (atom, molecule, place) = structures.inputs, found
    effect = "a repulsive wall stands in for it" if domain.has_wall else "it may be far off"
    effect = f"The model extrapolates there, and {effect}. {_WAY_OUT}"
    if not repulsion[atom] > 0:
        return molecule, f"is packed more densely than any training frame. {effect}"
    others, distances = inputs.j[inputs.i == atom], inputs.vectors[inputs.i == atom].norm(dim=1)
    pair = (distances / domain.starts[inputs.species[atom], inputs.species[others]]).argmin()
    species = inputs.species[[atom, int(others[pair])]].tolist()
    first, second = (symbol_of(model.elements[place]) for place in species)
    other, shortest = int(others[pair]) - atom + place, domain.shortest[*species]
    known = f"no closer than {shortest:.2f} Å" if domain.has_met()[*species] else "far apart"
    return molecule, (
        f"has atoms {place} and {other} at {distances[pair]:.2f} Å, and "
        f"in training {first} and {second} were {known}. {effect}"
    )


def _find_loose_atom(seen: _Seen) -> tuple[int, str] | None:
    domain, species = seen.domain, seen.structures.inputs.species
    if domain.has_lone_atoms:
        return None
    furthest = domain.loneliest[species]
    is_loose = (seen.around.company < _LEAST_COMPANY) & (furthest < LONGEST_USUAL * domain.cutoff)
    if (found := seen.first_atom(is_loose & (furthest > 0))) is None:
        return None
    atom, molecule, place = found
    return molecule, (
        f"has atom {place} far from all others, and in training each "
        f"{symbol_of(seen.model.elements[species[atom]])} had a neighbour within "
        f"{furthest[atom]:.2f} Å. The model does not know what that costs, so molecules may fall "
        "apart too easily. Train with isolated atoms or reference_energies, and on stretched bonds."
    )


def _find_new_formula(seen: _Seen) -> tuple[int, str] | None:
    domain, structures = seen.domain, seen.structures
    undetermined = structures.sum(domain.open_compositions[structures.inputs.species])
    is_new = undetermined.norm(dim=1) > 1e-2 + 1e-5 * structures.counts()
    if (molecule := _first(is_new, structures.real)) is None:
        return None
    return molecule, (
        "has a formula that is no combination of those in training, so its energy is off by an "
        "unknown constant. Forces, and differences within one formula, are not affected. To fix "
        "the constant, train with isolated atoms or reference_energies."
    )


def _find_new_state(seen: _Seen) -> tuple[int, str] | None:
    model, domain, _, structures, _ = seen
    if not (model.uses_charge or model.uses_multiplicity):
        return None  # It refuses all but neutral singlets.
    inputs, ranges = structures.inputs, domain.states.T.tolist()
    states = {"total charge": inputs.charge, "multiplicity": inputs.multiplicity}
    for (name, values), (lowest, highest) in zip(states.items(), ranges, strict=True):
        is_new = (values < lowest - 0.1) | (values > highest + 0.1)
        if (molecule := _first(is_new, structures.real)) is not None:
            known = f"{lowest:g}" + f" to {highest:g}" * (highest > lowest)
            return molecule, (
                f"has a {name} of {values[molecule]:g}, and training saw only {known}. Its energy "
                f"and forces may be far off. {_WAY_OUT}"
            )
    return None


def _find_stray_charge(seen: _Seen) -> tuple[int, str] | None:
    model, _, batch, structures, _ = seen
    placer = charges_of(model)
    if placer is None or not (placer.formal.readout.any() or structures.inputs.charge.any()):
        return None
    inputs = structures.architecture_inputs()
    ends = torch.stack([inputs.i, inputs.j]).cpu().numpy()
    _, count, labels = label_components(ends, len(inputs.species))
    if count <= batch.size:
        return None
    parts = torch.from_numpy(labels).to(inputs.batch)
    protons = inputs.batch.new_tensor(model.elements)[inputs.species]
    rows = torch.stack([placer(inputs).shares[:, 0], protons, torch.ones_like(protons)], 1)
    charges, protons, sizes = segment_sum(rows.double(), parts, count)[parts].unbind(1)
    # A lone atom may well be a radical, whatever the multiplicity says.
    is_paired = (inputs.multiplicity[inputs.batch] == 1) & (sizes > 1)
    is_odd = is_paired & ((protons - charges.round()) % 2 == 1)
    is_stray = is_odd | ((charges - charges.round()).abs() > _STRAY_CHARGE)
    is_apart = sizes < structures.counts()[inputs.batch]
    if (found := seen.first_atom(is_stray & is_apart)) is None:
        return None
    atom, molecule, place = found
    return molecule, (
        f"has parts that are out of each other's reach, and the one with atom {place} gets "
        f"a charge of {charges[atom]:.2f} e{', which leaves it a radical' * bool(is_odd[atom])}. "
        "The model may have mistaken a molecule for an ion, or an ion for a molecule. Train on "
        "frames with each of these parts."
    )


_FINDERS = {
    "geometry": _find_crowding,
    "loose": _find_loose_atom,
    "formula": _find_new_formula,
    "state": _find_new_state,
    "parts": _find_stray_charge,
}


def _first(flags: Tensor, real: Tensor | None = None) -> int | None:
    places = (flags if real is None else flags & real).nonzero()
    return int(places[0, 0]) if len(places) else None
