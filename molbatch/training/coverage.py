"""Measures which geometries the training frames cover, and so where a model's wall starts."""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.structures import is_periodic
from molbatch.keys import CHARGE, ENERGY, FORCES, STRESS
from molbatch.nn import Potential
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.domain import FUSED, UNSEEN_START, Domain, domain_of, set_domain
from molbatch.nn.inputs import PackedInputs, select_pairs
from molbatch.nn.preparation import prepare
from molbatch.nn.targets import ENERGY_TARGET, FORCES_TARGET
from molbatch.ragged import Batch
from molbatch.training.frames import FRAME_KEYS, frame_keys, name_frames
from molbatch.training.references import reference_rows
from molbatch.training.settings import TrainSettings
from molbatch.training.survey import Survey, has_state

# Larger sets are sampled evenly, to keep this pass to a few seconds.
_MOST_PAIRS, _PAIRS_A_CHUNK = 30_000_000, 200_000
# The frames are cut into runs, and the shortest distances of the closest runs are compared.
_RUNS, _CLOSEST_RUNS, _MOST_RUNS = 32, 8, 24
# A wall starts below the shortest distance by at least the first share of it, and for elements
# that meet in most runs by at most the second.
_LEAST_MARGIN, _WIDEST_MARGIN = 0.1, 0.15
# Any two atoms repel at this many Å beyond their covalent radii, so no wall starts further out.
_CONTACT = 0.9
# Any two atoms within this many Å repel with over that many eV/Å, so a frame that says otherwise
# is faulty. A wall that gave way to it would be too low to keep atoms from fusing.
_OVERLAP, _OVERLAP_FORCE = 0.5, 10.0
_PACKING_MARGIN = 1.15
# Metals, whose covalent radii exceed this many Å, pack nearly this densely in ordinary crystals.
_METAL_RADIUS, _METAL_PACKING = 1.2, 0.85
# The wall suits energies up to this many eV an atom, and forces up to this many eV/Å.
_USUAL_SIZES = {ENERGY_TARGET: 3.0, FORCES_TARGET: 30.0}


def record_domain(
    model: Potential, part: Survey, settings: TrainSettings, origins: set[str], trained: bool
) -> None:
    """Let a model that has its references keep what it is about to be trained on.

    Args:
        origins: Where the reference energies of its sources of labels are from.
        trained: Whether it was trained before. If it has no record of that, it starts none
            unless a wall is asked for, since the new frames may cover far less than the old. If it
            has one, `widen_domain` comes before the fit of its references.
    """
    if "energy" not in model.targets or model.cutoff is None or model._holds_module:
        if settings.wall:
            raise MolbatchError(
                "A wall needs a model with an energy and a cutoff, which derives from "
                "mb.nn.Potential. Leave that setting out."
            )
        return
    is_new = domain_of(model) is None
    set_domain(model, not (is_new and trained) or bool(settings.wall))
    if (domain := domain_of(model)) is None:
        return
    # A user's architecture may have physics of its own at short range and for lone atoms.
    is_built_in = isinstance(model, tuple(ARCHITECTURES.values()))
    if settings.wall is not None:
        domain.has_wall.fill_(settings.wall)
    elif is_new:
        domain.has_wall.fill_(is_built_in and not model.settings.get("zbl"))
    domain.has_lone_atoms |= is_built_in and bool(origins & {"isolated", "given"})
    if model.uses_multiplicity and _holds_neutral_atoms(part):  # They may be in several states.
        domain.has_lone_atoms.fill_(False)
    domain.saw_stress |= part.totals.get(STRESS, 0) > 0
    if is_new or not trained:
        widen_domain(model, part)
    _stiffen_wall(model, domain, part)
    _record_open_fit(model, domain, part, origins, trained)


def _holds_neutral_atoms(part: Survey) -> bool:
    lone = numbered_view(part.frames, (part.frames.counts() == 1).nonzero().flatten())
    return any(not has_state(batch, CHARGE).all() for batch in numbered_chunks(lone, FRAME_KEYS))


def _stiffen_wall(model: Potential, domain: Domain, part: Survey) -> None:
    """Scale the wall to the largest labels, or the energy would drop where the network fades."""
    targets = [target for target in _USUAL_SIZES if part.holds(target.key)]
    keys = [*frame_keys(model, part.frames), *(k for t in targets for k in part.label_keys(t))]
    for batch in numbered_chunks(_sample(model, part), list(dict.fromkeys(keys))):
        for target in targets:
            left = target.intensive(
                target.rows(batch) - reference_rows(model, target, batch), batch
            )
            largest = left.amax(1).where(part.is_counted(target, batch), 0).max()
            domain.stiffness.clamp_(min=float(largest) / _USUAL_SIZES[target])


def _sample(model: Potential, part: Survey) -> Dataset:
    stride = math.ceil(part.atoms * float(model.average_neighbors) / _MOST_PAIRS)
    return numbered_view(part.frames, torch.arange(0, len(part), max(stride, 1)))


def _record_open_fit(
    model: Potential, domain: Domain, part: Survey, origins: set[str], trained: bool
) -> None:
    """Keep the compositions whose reference energy no training frame has fixed, if that is sure."""
    old = domain.open_compositions
    new = part.fits[ENERGY].open_directions(model.elements).to(old)
    if not origins & {"fit", "keep"} or len(model.fidelities) > 1:
        old.zero_()
    elif not trained:
        old.copy_(new * part.holds(ENERGY))
    elif not torch.allclose(new @ old, old, atol=1e-5):  # The new frames have fixed some of them.
        old.zero_()


@torch.no_grad()
def widen_domain(model: Potential, part: Survey) -> None:
    """Make a model's domain take in the frames of a part, besides all that it held."""
    if (domain := domain_of(model)) is None:
        return
    elements, neighbors = len(model.elements), float(model.average_neighbors)
    frames, has_cells = _sample(model, part), False
    by_run = domain.shortest.new_full((_RUNS * elements**2,), torch.inf)
    keys, done = [*frame_keys(model, part.frames), *[FORCES] * part.holds(FORCES)], 0
    for batch in numbered_chunks(frames, keys, math.ceil(_PAIRS_A_CHUNK / neighbors)):
        inputs = prepare(model, batch.to(model.device), False, with_sources=False).inputs
        inputs = _without_overlaps(batch, inputs) if domain.has_wall else inputs
        has_cells |= bool(is_periodic(batch).any())
        states = torch.stack([inputs.charge, inputs.multiplicity], 1)
        domain.states[0].clamp_(max=states.amin(0))
        domain.states[1].clamp_(min=states.amax(0))
        species, distances = inputs.species, inputs.vectors.norm(dim=1)
        runs = (done + inputs.batch) * _RUNS // len(frames)
        slots = ((runs * elements + species) * elements)[inputs.i] + species[inputs.j]
        by_run.scatter_reduce_(0, slots, distances, "amin")
        # An atom without neighbours must not put off the fade to a lone atom's known energy.
        nearest = distances.new_full(species.shape, 0.0 if domain.has_lone_atoms else domain.cutoff)
        nearest.scatter_reduce_(0, inputs.i, distances, "amin", include_self=False)
        domain.loneliest.scatter_reduce_(0, species, nearest, "amax")
        packing = _PACKING_MARGIN * domain.surroundings(inputs).packing
        domain.packing_start.copy_(torch.cat([packing, domain.packing_start.view(1)]).max())
        done += batch.size
    if not has_cells and domain.radii.max() > _METAL_RADIUS:  # Clusters say nothing of crystals.
        domain.packing_start.clamp_(min=_METAL_PACKING)
    closest = by_run.view(_RUNS, elements, elements).sort(0).values
    starts = _choose_starts(domain, closest)
    starts = torch.where(domain.has_met(), starts.minimum(domain.starts), starts)
    domain.starts.copy_(torch.where(closest[0].isfinite(), starts, domain.starts))
    domain.shortest.copy_(domain.shortest.minimum(closest[0]))


def _without_overlaps(batch: Batch, inputs: PackedInputs) -> PackedInputs:
    """Drop the pairs of the frames in which atoms overlap, which would leave no wall at all."""
    owners = inputs.batch[inputs.i]
    forces = batch.column_or(FORCES, torch.zeros(batch.rows(), 3)).to(inputs.vectors)
    limits = torch.where(forces.norm(dim=1) > _OVERLAP_FORCE, FUSED, _OVERLAP)
    faulty = owners[inputs.vectors.norm(dim=1) < limits[inputs.i]]
    if not len(faulty):
        return inputs
    frames = name_frames(batch, torch.isin(torch.arange(batch.size), faulty.cpu()))
    warnings.warn(
        f"Atoms are closer than {_OVERLAP} Å in {frames}, and the wall stands regardless. Check "
        "the positions and their unit, or if they are right give wall=False (--no-wall).",
        MolbatchWarning,
        stacklevel=2,
    )
    return select_pairs(inputs, torch.isin(owners, faulty, invert=True).nonzero().flatten())


def _choose_starts(domain: Domain, closest: Tensor) -> Tensor:
    """Return the [E, E] starts of the walls, from the sorted [runs, E, E] shortest distances.

    A wall starts where more frames like these are unlikely to go. The fewer runs come near the
    shortest distance, the further below it the next frame may be.
    """
    shortest, bond = closest[0], domain.radii + domain.radii.unsqueeze(1)
    is_common = closest[_MOST_RUNS - 1].isfinite()
    lowest = torch.where(is_common, (1 - _WIDEST_MARGIN) * shortest, UNSEEN_START * bond)
    likely = (shortest - 2 * (closest[_CLOSEST_RUNS - 1] - shortest)).fmax(lowest)
    furthest = (bond + _CONTACT).clamp(max=0.9 * domain.cutoff)
    return likely.minimum((1 - _LEAST_MARGIN) * shortest).minimum(furthest)
