"""Fits the network of formal charges to molecules whose total charges are known.

A few ions say little about what else the network will meet. So it also sees made-up neutral
molecules, and molecules with the partial bonds that heat and close contacts give.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase.symbols import Symbols
from torch import Tensor

from molbatch.errors import MolbatchWarning
from molbatch.nn import Potential
from molbatch.nn.charges import CATIONS, FormalCharges
from molbatch.ragged import segment_sum

# The bonds that an atom of a neutral molecule may have, with the usual number first.
VALENCES = {
    1: (1,), 5: (3,), 6: (4,), 7: (3,), 8: (2,), 9: (1,), 14: (4,), 15: (3, 5), 16: (2, 4, 6),
    17: (1,), 35: (1,), 53: (1,),
}  # fmt: skip
# The elements that give and take protons.
_POLAR = [7, 8, 9, 15, 16, 17, 35, 53]
_STEPS, _RATE, _ATOMS_A_STEP = 1000, 0.01, 2000
_BATCHES, _MADE_UP_A_BATCH, _IONS_A_BATCH, _CONTACTS_A_BATCH = 40, 40, 20, 50
_LARGEST_IMAGINED = 40  # In atoms. Copies of crystals or proteins would make the fit crawl.
# Where the two conflict, as a made-up quinone does with a real phenolate, the real molecule wins.
_IMAGINED_WEIGHT = 0.2
_TOLERANCE = 0.02  # In e.


class Fragment(NamedTuple):
    """Atoms that bonds join.

    Attributes:
        kind: A number that fragments share if they have the same graph of bonds.
        numbers: [m] atomic numbers.
        bonds: [2, Q] places among those, with each bond in both directions.
        orders: [Q] from 0 to 1, or None if all bonds are whole.
    """

    kind: int
    numbers: np.ndarray
    bonds: np.ndarray
    orders: np.ndarray | None = None


Example = tuple[Fragment, int]


def count_free_valences(fragment: Fragment) -> np.ndarray:
    """Return each atom's [m] usual number of bonds, less the number of its neighbours."""
    usual = np.array([VALENCES.get(z, (0,))[0] for z in fragment.numbers])
    return usual - np.bincount(fragment.bonds[0], minlength=len(usual))


class _Examples:
    """Fragments end to end, with their total charges."""

    def __init__(self, model: Potential, formal: FormalCharges, given: Sequence[Example]) -> None:
        fragments, totals = zip(*given, strict=True)
        whole, sizes = _join(fragments), [len(fragment.numbers) for fragment in fragments]
        arrays = whole.numbers, *whole.bonds, whole.orders, sizes, totals
        numbers, self._i, self._j, orders, counts, self._totals = (
            torch.as_tensor(array, device=model.device) for array in arrays
        )
        self._formal, self._orders = formal, orders.to(model.dtype).unsqueeze(1)
        self._species = model.species_of_number[numbers]
        self._owners = torch.repeat_interleave(counts)
        self._before = self.measure()[1].detach()

    def measure(self) -> tuple[Tensor, Tensor]:
        """Return each fragment's error in e, and the network's [n] outputs."""
        found, outputs, _ = self._formal(self._species, self._sum_bonded)
        # The gradient passes through the dead zone as if there were none.
        found = found.detach() + (outputs - outputs.detach())
        return segment_sum(found, self._owners, len(self._totals)) - self._totals, outputs

    def loss(self) -> Tensor:
        errors, outputs = self.measure()
        # The second term gathers an ion's charge on few atoms, and leaves the others as they were.
        return errors.abs().sum() + 0.2 * (outputs - self._before).abs().sum()

    def _sum_bonded(self, features: Tensor) -> Tensor:
        return segment_sum(features.index_select(0, self._j) * self._orders, self._i, len(features))


@torch.enable_grad()
def fit_fragments(model: Potential, formal: FormalCharges, examples: Sequence[Example]) -> None:
    """Make the formal charges of each fragment sum to its total, unless they do already."""
    seen = _Examples(model, formal, examples)
    if seen.measure()[0].abs().max() < _TOLERANCE:
        return
    weights, is_fitted = list(formal.parameters()), bool(formal.readout.any())
    if is_fitted:
        _warn(
            "The model learns the charges of molecules that are new to it, and may forget those of "
            "ions that these frames lack. To keep them, give the old data as replay (--replay)."
        )
    rng = np.random.default_rng(0)
    small = [example for example in examples if len(example[0].numbers) <= _LARGEST_IMAGINED]
    imagined = [_Examples(model, formal, _imagine(model, small, rng)) for _ in range(_BATCHES)]
    atoms = sum(len(fragment.numbers) for fragment, _ in examples)
    turns = min(atoms // _ATOMS_A_STEP + 1, len(examples))
    real = [_Examples(model, formal, examples[turn::turns]) for turn in range(turns)]
    old = [weight.clone() for weight in weights]
    optimizer = torch.optim.Adam(formal.requires_grad_().parameters(), foreach=True)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS) ** 2
        loss = real[step % turns].loss() + _IMAGINED_WEIGHT * imagined[step % _BATCHES].loss()
        if is_fitted:
            loss = loss + sum((w - o).square().sum() for w, o in zip(weights, old, strict=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    formal.requires_grad_(False)
    errors = seen.measure()[0]
    if errors.abs().max() > _TOLERANCE:
        worst = int(errors.abs().argmax())
        (fragment, total), error = examples[worst], float(errors[worst])
        _warn(
            f"The model gives {Symbols(fragment.numbers).formula:hill} a charge of "
            f"{total + error:.2f} e in place of {total}, so it may trade charge with far "
            "molecules. Check the frames' total charges."
        )


def _imagine(model: Potential, seen: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    """Return made-up neutral molecules, the ions' acids and bases, and groups in close contact."""
    known = [z for z in model.elements if z in VALENCES]
    ions, made = [example for example in seen if example[1]] or seen, []
    if 1 in known and len(known) > 1:
        made = [(_make_up(known, rng), 0) for _ in range(_MADE_UP_A_BATCH)]
        picked = (ions[int(place)] for place in rng.permutation(len(ions))[:_IONS_A_BATCH])
        made += [_neutralize(ion, total, rng) for ion, total in picked]
    touching = []
    for _ in range(_CONTACTS_A_BATCH):
        pools = (ions, seen, ions, made or seen)[rng.integers(4)], seen
        chosen = [pool[int(rng.integers(len(pool)))] for pool in pools]
        fragments, totals = zip(*chosen, strict=True)
        touching.append((_shake(_join(fragments), rng), sum(totals)))
    return made + touching


def _neutralize(ion: Fragment, total: int, rng: np.random.Generator) -> Example:
    """Return an ion with one proton more or less, which shows what it is that makes it an ion."""
    numbers, (i, j) = ion.numbers, ion.bonds
    is_polar = np.isin(numbers, _POLAR)
    room = count_free_valences(ion)
    if total < 0 and len(bases := np.flatnonzero(is_polar & (room > 0))):
        ends = [rng.choice(bases), len(numbers)]
        bonds = np.column_stack([ion.bonds, ends, ends[::-1]])
        return Fragment(0, np.append(numbers, 1), bonds), total + 1
    if total > 0 and len(acidic := np.flatnonzero((numbers[i] == 1) & is_polar[j])):
        proton = i[rng.choice(acidic[room[j[acidic]] == room[j[acidic]].min()])]
        bonds = ion.bonds[:, (i != proton) & (j != proton)]
        return Fragment(0, np.delete(numbers, proton), bonds - (bonds > proton)), total - 1
    return ion, total


def _make_up(elements: list[int], rng: np.random.Generator) -> Fragment:
    """Return random bonds between a few atoms, with hydrogen on the valences left over."""
    heavy = [z for z in elements if z > 1]
    shares = np.array([{6: 6.0, 7: 3.0, 8: 4.0}.get(z, 1.0) for z in heavy])
    numbers = rng.choice(heavy, rng.integers(1, 10), p=shares / shares.sum())
    free = np.array([VALENCES[z][rng.integers(len(VALENCES[z]))] for z in numbers])
    bonds = list[tuple[int, int]]()
    for atom in range(1, len(numbers)):
        if len(earlier := np.flatnonzero(free[:atom])):
            # Joining the atoms with the most room gives the crowded groups that resemble ions.
            other = rng.choice(earlier, p=free[earlier] / free[earlier].sum())
            order = min(rng.choice([1, 2, 3], p=[0.55, 0.4, 0.05]), free[atom], free[other])
            free[[atom, other]] -= order
            bonds.append((atom, other))
    holders = np.repeat(np.arange(len(free)), free)
    pairs = np.array([*bonds, *((a, len(free) + k) for k, a in enumerate(holders))]).T
    numbers = np.concatenate([numbers, np.ones_like(holders)])
    return Fragment(0, numbers, np.concatenate([pairs, pairs[::-1]], 1))


def _shake(fragment: Fragment, rng: np.random.Generator) -> Fragment:
    """Return a fragment with a stretched bond, a short hydrogen bond or two atoms that collide."""
    numbers, (i, j) = fragment.numbers, fragment.bonds
    is_polar, orders, kind = np.isin(numbers, _POLAR), np.ones(len(i)), rng.integers(4)
    donated = i[(numbers[i] == 1) & is_polar[j]]
    if kind == 0 and len(i):
        ends = fragment.bonds[:, rng.integers(len(i))]
        orders[np.isin(fragment.bonds, ends).all(0)] = rng.uniform(0.2, 1)
        return fragment._replace(orders=orders)
    if kind < 3 and len(donated):
        # An atom with a free valence, as in an anion, accepts the shortest hydrogen bonds.
        pulls = is_polar * (1 + 4 * (count_free_valences(fragment) > 0))
        a, b = rng.choice(donated), rng.choice(len(pulls), p=pulls / pulls.sum())
        order = rng.random()
    elif len(heavy := np.flatnonzero(~np.isin(numbers, [1, *CATIONS]))) > 1:
        a, b, order = *rng.choice(heavy, 2, replace=False), rng.uniform(0, 0.8)
    else:
        return fragment
    if ((i == a) & (j == b)).any():
        return fragment
    bonds = np.column_stack([fragment.bonds, [a, b], [b, a]])
    return Fragment(0, numbers, bonds, np.append(orders, [order, order]))


def _join(fragments: Sequence[Fragment]) -> Fragment:
    """Return the fragments end to end, with an order for every bond."""
    starts = np.cumsum([0, *(len(fragment.numbers) for fragment in fragments)])
    bonds = [fragment.bonds + start for fragment, start in zip(fragments, starts, strict=False)]
    orders = [np.ones(f.bonds.shape[1]) if f.orders is None else f.orders for f in fragments]
    numbers = np.concatenate([fragment.numbers for fragment in fragments])
    return Fragment(0, numbers, np.concatenate(bonds, 1), np.concatenate(orders))


def _warn(message: str) -> None:
    warnings.warn(message, MolbatchWarning, stacklevel=3)
