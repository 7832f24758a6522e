"""Finds the ions among the training frames' molecules, and teaches a model to recognise them.

No charge labels are needed. A frame's total charge and the count of each molecule's electrons
nearly always settle which molecules are ions.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import torch

from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.geometry.components import label_components
from molbatch.geometry.neighbors import count_pairs, neighbors
from molbatch.keys import PAIR_I, PAIR_J
from molbatch.nn import Potential
from molbatch.nn.charges import CATIONS, PAULING, Charges, charges_of
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.preparation import prepare
from molbatch.training.charge_fit import Fragment, count_free_valences, fit_fragments
from molbatch.training.frames import FRAME_KEYS, frame_keys
from molbatch.training.survey import Survey

_SAMPLED_ATOMS, _ATOMS_A_CHUNK = 100_000, 5000
# The fit takes the commonest ions up to this many atoms, and as many of neutral molecules.
_FITTED_ATOMS = 5000
# Out to this many Å, ions polarise each other and trade charge, which a field does not describe.
_LONGEST_CUTOFF, _MOST_NEIGHBORS, _LEAST_SHARE_APART = 10, 30, 0.1


def choose_ion_cutoff(part: Survey, usual: float) -> float:
    """Return the longest cutoff that costs few pairs and that gaps in the frames reach out to."""
    batch = next(iter(numbered_chunks(_sample(part, _ATOMS_A_CHUNK), FRAME_KEYS, _SAMPLED_ATOMS)))

    def count_parts(cutoff: float) -> int:
        near = neighbors(batch, cutoff)
        pairs = torch.stack([near.column(PAIR_I), near.column(PAIR_J)]).numpy()
        return label_components(pairs, batch.rows())[1]

    chosen = usual
    parts = apart = count_parts(usual)
    for cutoff in range(math.floor(usual) + 1, _LONGEST_CUTOFF + 1):
        if parts == batch.size or count_pairs(batch, cutoff).sum() > _MOST_NEIGHBORS * batch.rows():
            break
        before, parts = parts, count_parts(cutoff)
        if parts < before and apart - parts >= _LEAST_SHARE_APART * batch.size:
            chosen = float(cutoff)
    return chosen


def fit_formal_charges(model: Potential, part: Survey, new_elements: Collection[int]) -> None:
    """Fit a model's formal charges to a sample of the frames, unless they are right already."""
    if (charges := charges_of(model)) is None:
        return
    votes, examples = defaultdict[int, Counter[int]](Counter), dict[int, Fragment]()
    frames = _sample(part, _SAMPLED_ATOMS)
    for batch in numbered_chunks(frames, frame_keys(model, part.frames), _ATOMS_A_CHUNK):
        inputs = prepare(model, batch.to(model.device), False, with_sources=False).inputs
        states = zip(inputs.charge.round().tolist(), inputs.multiplicity.tolist(), strict=True)
        for (total, multiplicity), fragments in zip(
            states, _find_fragments(model, charges, inputs), strict=True
        ):
            shares = _share_charge(fragments, int(total), multiplicity == 1)
            for fragment, share in zip(fragments, shares, strict=False):
                votes[fragment.kind][share] += 1
                examples.setdefault(fragment.kind, fragment)
    chosen, room = [], {False: _FITTED_ATOMS, True: _FITTED_ATOMS}
    for kind in sorted(votes, key=lambda kind: -votes[kind].total()):
        share = votes[kind].most_common(1)[0][0]
        if room[bool(share)] > 0:
            room[bool(share)] -= len(examples[kind].numbers)
            chosen.append((examples[kind], share))
    # A lone atom that the frames do not show keeps its charge, or is neutral if it is new.
    lone = {int(fragment.numbers[0]) for fragment, _ in chosen if len(fragment.numbers) == 1}
    species = torch.arange(len(model.elements), device=model.device)
    known = charges.formal(species, torch.zeros_like)[0].round().long().tolist()
    for number, share in zip(model.elements, known, strict=True):
        if number not in lone:
            atom = Fragment(0, np.array([number]), np.zeros((2, 0), int))
            chosen.append((atom, share * (number not in new_elements)))
    fit_fragments(model, charges.formal, chosen)


def _sample(part: Survey, atoms: int) -> Dataset:
    """Return evenly spaced frames that have about this many atoms."""
    stride = max(math.ceil(part.atoms / atoms), 1)
    return numbered_view(part.frames, torch.arange(0, len(part), stride))


def _find_fragments(
    model: Potential, charges: Charges, inputs: PackedInputs
) -> Iterator[list[Fragment]]:
    """Yield the fragments of each structure."""
    orders = charges.bond_orders(inputs.species, inputs.i, inputs.j, inputs.vectors.norm(dim=1))
    bonds = torch.stack([inputs.i, inputs.j])[:, orders > 0.5].cpu().numpy()
    numbers = np.array(model.elements)[inputs.species.cpu().numpy()]
    graph, count, labels = label_components(bonds, len(numbers))
    # Each round mixes the neighbours into a whole number for each atom, so sums are exact.
    colours = numbers.astype(float)
    for _ in range(3):
        colours = (colours * 31 + graph @ (colours**2 % 1_000_003)) % 1_000_003
    kinds, sizes = np.bincount(labels, colours**2 % 1_000_003), np.bincount(labels)
    order = labels.argsort(stable=True)
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    bonds = bonds[:, labels[bonds[0]].argsort(stable=True)]
    bond_ends = np.bincount(labels[bonds[0]], minlength=count).cumsum()
    structures, owners = defaultdict(list), inputs.batch.tolist()
    members = np.split(order, sizes.cumsum()[:-1]), np.split(places[bonds], bond_ends[:-1], 1)
    for kind, atoms, own in zip(kinds, *members, strict=False):
        structures[owners[atoms[0]]].append(Fragment(int(kind), numbers[atoms], own))
    return (structures[place] for place in range(len(inputs.charge)))


def _share_charge(fragments: list[Fragment], total: int, is_singlet: bool) -> list[int]:
    """Return each fragment's charge, or nothing if the frame does not settle them."""
    if len(fragments) == 1:
        return [total]
    shares = [CATIONS.get(int(fragment.numbers[0]), 0) for fragment in fragments]
    rest, left = [place for place, share in enumerate(shares) if not share], total - sum(shares)
    # In a closed shell, a fragment with an odd number of protons is an ion.
    odd = [place for place in rest if fragments[place].numbers.sum() % 2]
    if not is_singlet:
        return []
    if len({fragments[place].kind for place in rest}) == 1:
        return [] if left % len(rest) else [share or left // len(rest) for share in shares]
    if abs(left) > len(odd) or (len(odd) + left) % 2:
        return []
    odd.sort(key=lambda place: np.mean([PAULING.get(z, 2.0) for z in fragments[place].numbers]))
    cations = (len(odd) + left) // 2
    if {fragments[p].kind for p in odd[:cations]} & {fragments[p].kind for p in odd[cations:]}:
        return []
    if cations < len(odd) and not all(_is_onium(fragments[place]) for place in odd[:cations]):
        return []  # These are more likely the radicals of a broken bond than a salt.
    for rank, place in enumerate(odd):
        shares[place] = 1 if rank < cations else -1
    return shares


def _is_onium(fragment: Fragment) -> bool:
    """Return whether some N, O, P or S has all its bonds, so that it can bear a positive charge."""
    is_full = count_free_valences(fragment) <= 0
    return bool(np.isin(fragment.numbers[is_full], [7, 8, 15, 16]).any())
