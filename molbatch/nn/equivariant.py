"""Operations on features that turn with the molecule.

Features are [M, n, C]: for each of n atoms and C channels, the M coefficients of a function on the
sphere (see `sphere.py`). Each operation is written twice: in torch, which is the reference and
serves any device, and as a formula for one channel, from which a fused CPU loop is made.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.nn.fusion import Operand, Program, run
from molbatch.nn.harmonics import HIGHEST_RANK, gaunt, grid, harmonics, members, ranks_up_to
from molbatch.nn.pairs import Pairs
from molbatch.nn.scaling import ExactBuffers

_DIRECTIONS = Operand(members(HIGHEST_RANK).stop - 1, shared=True)


def expand(pairs: Pairs, cutoff: float, radial: int) -> tuple[Tensor, ...]:
    """Each pair's [P, 15] harmonics, [P, radial] waves in distance, and [P, 1] envelope.

    With t the distance over the cutoff, wave n is sin(nπt) / 2nt, and the envelope (1 - t²)².
    """
    vectors = pairs.vectors / cutoff
    if pairs.half is not None:
        return tuple(run(_expansion(radial), vectors))
    t = vectors.norm(dim=1, keepdim=True)
    orders = torch.arange(1, radial + 1, dtype=t.dtype, device=t.device)
    waves = torch.sin(t * (orders * math.pi)) / (t * (2 * orders))
    return torch.stack(harmonics(*(vectors / t).unbind(1)), dim=1), waves, (1 - t * t).relu() ** 2


@functools.cache
def _expansion(radial: int) -> Program:
    def formula(vector: Any) -> Any:
        square: Any = sum(part * part for part in vector)
        inverse, room = square.rsqrt(), (1 - square).relu()
        angle = square * inverse * math.pi
        waves = [0, angle.sin() * inverse]
        while len(waves) <= radial:
            waves.append(2 * angle.cos() * waves[-1] - waves[-2])
        scaled = [waves[n] * (0.5 / n) for n in range(1, radial + 1)]
        return harmonics(*(part * inverse for part in vector)), scaled, [room * room]

    outputs = [_DIRECTIONS, Operand(radial, shared=True), Operand(shared=True)]
    return Program.of(formula, [Operand(3, shared=True)], outputs)


class Convolution(ExactBuffers):
    """Sums over neighbours of their features times the direction's harmonics, as in NequIP.

    A path couples one rank of the sender's with one of the direction's into one of the result's,
    and has a filter of its own.

    Args:
        sent: The highest rank of the senders' features.
        summed: The highest rank of the direction and of the result.
    """

    couplings: Tensor
    path_of_row: Tensor
    into_members: Tensor

    def __init__(self, sent: int, summed: int) -> None:
        super().__init__()
        self.sent, self.summed = sent, summed
        paths = _paths(sent, summed)
        self.paths = len(paths)
        rows = [(number, m) for number, (*_, rank) in enumerate(paths) for m in members(rank)]
        couplings = np.stack([_coupling(*paths[k])[:, :, m] for k, m in rows])
        self.keep("couplings", couplings[:, : members(sent).stop].transpose(2, 0, 1))
        self.keep("path_of_row", np.array([number for number, _ in rows]))
        self.keep("into_members", np.eye(members(summed).stop)[:, [m for _, m in rows]])

    def forward(
        self, features: Tensor, filters: Tensor, directions: Tensor, pairs: Pairs
    ) -> Tensor:
        """From features, [P, paths * C] filters and [P, 15] harmonics, to features."""
        _, atoms, channels = features.shape
        if pairs.half is not None:
            program = _convolution(self.sent, self.summed)
            operands = filters, directions, features
            return run(program, *operands, channels=channels, pairs=pairs.half)[0]
        couplings = self.couplings.to(directions.dtype)
        by_pair = torch.addmm(couplings[0].flatten(), directions, couplings[1:].flatten(1))
        senders = features.transpose(0, 1).index_select(0, pairs.j)
        rows = by_pair.unflatten(1, couplings.shape[1:]) @ senders
        rows = rows * filters.unflatten(1, (-1, channels)).index_select(1, self.path_of_row)
        sums = rows.new_zeros(atoms, *rows.shape[1:]).index_add(0, pairs.i, rows)
        return (self.into_members.to(sums.dtype) @ sums).transpose(0, 1)


def _paths(sent: int, summed: int) -> list[tuple[int, ...]]:
    """The ranks of sender, direction and result whose product is not zero."""
    triples = product(range(sent + 1), range(summed + 1), range(summed + 1))
    return [(a, b, c) for a, b, c in triples if abs(a - b) <= c <= a + b and (a + b + c) % 2 == 0]


@functools.cache
def _coupling(*ranks: int) -> np.ndarray:
    """[16, 16, 16] one path's part of `gaunt`, scaled to keep features at a mean square of 1."""
    block, coupling = np.ix_(*map(members, ranks)), np.zeros_like(gaunt())
    coupling[block] = gaunt()[block]
    return coupling * math.sqrt(len(members(ranks[2])) / np.square(coupling).sum())


@functools.cache
def _convolution(sent: int, summed: int) -> Program:
    paths = _paths(sent, summed)

    def received(filters: Any, basis: Any, sender: Any, sign: int) -> list[Any]:
        sums: list[Any] = [0] * members(summed).stop
        for weight, (a, b, c) in zip(filters, paths, strict=True):
            # The harmonics of odd rank change sign with the direction.
            coupling, weight = _coupling(a, b, c), weight * sign**b
            # The filter multiplies whichever side has fewer entries.
            before, after = (weight, 1) if a <= c else (1, weight)
            for m in members(c):
                sums[m] += after * sum(
                    sender[k] * before * _combination(coupling[k, :, m], basis)
                    for k in members(a)
                    if coupling[k, :, m].any()
                )
        return sums

    def formula(filters: Any, directions: Any, features: Any) -> Any:
        basis, (at_i, at_j) = [1.0, *directions], features
        return [[received(filters, basis, at_j, 1), received(filters, basis, at_i, -1)]]

    senders, sums = (Operand(planes=members(r).stop, on_atoms=True) for r in (sent, summed))
    return Program.of(formula, [Operand(len(paths)), _DIRECTIONS, senders], [sums])


def _combination(weights: np.ndarray, terms: list[Any]) -> Any:
    return sum(float(weights[k]) * terms[k] for k in np.flatnonzero(weights))


class Products(ExactBuffers):
    """From two functions a and b on the sphere, their product q, and invariants to third order.

    The invariants are the mean of a, and rank by rank the scalar products of a with b and with q.

    Args:
        rank: The highest rank of a, b and q.
        passed: The highest rank of a and q to return.
    """

    to_grid: Tensor
    from_grid: Tensor
    by_rank: Tensor

    def __init__(self, rank: int, passed: int) -> None:
        super().__init__()
        self.rank, self.passed, self.invariants = rank, passed, 2 * rank + 2
        (values, shares), ranks = grid(), np.array(ranks_up_to(rank))
        values = values[:, : len(ranks)]
        self.keep("to_grid", values)
        self.keep("from_grid", values.T * shares / math.sqrt(len(ranks)))
        self.keep("by_rank", (np.arange(rank + 1)[:, None] == ranks) / np.sqrt(2 * ranks + 1))

    def forward(self, both: Tensor, fused: bool) -> tuple[Tensor, ...]:
        """From [M, n, 2C] a beside b, to [n, invariants * C] and, if any are passed, a beside q.

        Those are [M', n, 2C], without rank 0.
        """
        _, atoms, width = both.shape
        if fused:
            return tuple(run(_products(self.rank, self.passed), both, channels=width // 2))
        a, b = (half.flatten(1) for half in both.chunk(2, dim=2))
        mean = a[:1]
        # Products of products would explode on crowded atoms; this bounds them smoothly.
        bound = (1 + (a * a + b * b).mean(0) / 2).rsqrt()
        a, b = a * bound, b * bound
        to_grid, from_grid, by_rank = (
            table.to(both.dtype) for table in (self.to_grid, self.from_grid, self.by_rank)
        )
        q = from_grid @ ((to_grid @ a) * (to_grid @ b))
        invariants = torch.cat([mean, by_rank[1:] @ (a * b), by_rank @ (a * q)])
        invariants = invariants.unflatten(1, (atoms, width // 2)).transpose(0, 1).flatten(1)
        if not self.passed:
            return (invariants,)
        kept = [f[1 : members(self.passed).stop].unflatten(1, (atoms, width // 2)) for f in (a, q)]
        return invariants, torch.cat(kept, dim=2)


@functools.cache
def _products(rank: int, passed: int) -> Program:
    size, kept = members(rank).stop, range(1, members(passed).stop)

    def coefficient(a: Any, b: Any, m: int) -> Any:
        table, alike = gaunt()[:size, :size, m], defaultdict[float, Any](int)
        for first, second in zip(*table.nonzero(), strict=True):
            alike[float(table[first, second])] += a[first] * b[second]
        return sum(products * (weight / math.sqrt(size)) for weight, products in alike.items())

    def by_rank(u: Any, v: Any) -> list[Any]:
        ranks = map(members, range(rank + 1))
        return [sum(u[m] * v[m] for m in alike) * len(alike) ** -0.5 for alike in ranks]

    def formula(both: Any) -> Any:
        squares: Any = sum(entry * entry for entry in both)
        bound = (1 + squares * (1 / len(both))).rsqrt()
        a, b = ([entry * bound for entry in both[half::2]] for half in (0, 1))
        q = [coefficient(a, b, m) for m in range(size)]
        invariants = [both[0], *by_rank(a, b)[1:], *by_rank(a, q)]
        return [invariants, [f[m] for m in kept for f in (a, q)]][: 1 + bool(passed)]

    outputs = [Operand(2 * rank + 2), Operand(2, planes=len(kept))]
    return Program.of(formula, [Operand(2, planes=size)], outputs[: 1 + bool(passed)])


def gate(gates: Tensor, both: Tensor, rank: int, fused: bool) -> Tensor:
    """Features from [n, (1 + 2 rank) * C] scalars and what `Products` passes on.

    The first C scalars are rank 0. Each higher rank is a and q, each times its own scalars.
    """
    channels = both.shape[2] // 2
    if fused:
        return run(_gating(rank), gates, both, channels=channels)[0]
    scalars, *by_rank = gates.split([channels] + [2 * channels] * rank, dim=1)
    gated = both * torch.stack([by_rank[r - 1] for r in ranks_up_to(rank)[1:]])
    return torch.cat([scalars.unsqueeze(0), gated[:, :, :channels] + gated[:, :, channels:]])


@functools.cache
def _gating(rank: int) -> Program:
    ranks = ranks_up_to(rank)

    def formula(gates: Any, both: Any) -> Any:
        entries = zip(both[::2], both[1::2], ranks[1:], strict=True)
        return [[gates[0], *(a * gates[2 * r - 1] + q * gates[2 * r] for a, q, r in entries)]]

    inputs = [Operand(1 + 2 * rank), Operand(2, planes=len(ranks) - 1)]
    return Program.of(formula, inputs, [Operand(planes=len(ranks))])
