"""Operations on features that rotate with the molecule.

Features are [M, n, C]: for each of n atoms and C channels, the M coefficients of a function on the
sphere, in the spherical harmonics up to some degree l (see `harmonics.py`).
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from molbatch.nn.fusion import Operand
from molbatch.nn.harmonics import MAX_DEGREE, components, degrees_up_to, gaunt, grid, harmonics
from molbatch.nn.operations import Operation, Pairs
from molbatch.ragged import segment_sum

_HARMONICS = Operand(components(MAX_DEGREE).stop - 1, shared=True)
Order = TypeVar("Order", float, Tensor)


class PairBasis(Operation):
    """Expands [P, 3] vectors into [P, 15] harmonics, a [P, radial] Bessel basis and an envelope.

    The vectors are in units of the cutoff. With t their length, Bessel function n is
    sin(nπt) / 2nt, and the [P, 1] envelope is (1 - t²)².
    """

    def __init__(self, radial: int) -> None:
        outputs = [_HARMONICS, Operand(radial, shared=True), Operand(shared=True)]
        super().__init__([Operand(3, shared=True)], outputs)
        self.radial = radial

    def plain(self, vectors: Tensor) -> list[Tensor]:
        t = vectors.norm(dim=1, keepdim=True)
        orders = torch.arange(1, self.radial + 1, dtype=t.dtype, device=t.device)
        bessel = torch.sin(t * (orders * math.pi)) / (t * self._damping(orders))
        angular = torch.stack(harmonics(*(vectors / t).unbind(1)), dim=1)
        return [angular, bessel, (1 - t * t).relu() ** 2]

    def formula(self, vector: Any) -> list[Any]:
        square: Any = sum(part * part for part in vector)
        inverse, room = square.rsqrt(), (1 - square).relu()
        angle = square * inverse * math.pi
        sines = [0, angle.sin() * inverse]
        while len(sines) <= self.radial:
            sines.append(2 * angle.cos() * sines[-1] - sines[-2])
        bessel = [sines[n] * (1 / self._damping(n)) for n in range(1, self.radial + 1)]
        return [harmonics(*(part * inverse for part in vector)), bessel, [room * room]]

    def _damping(self, n: Order) -> Order:
        return 2 * n


class DampedBasis(PairBasis):
    """A `PairBasis` whose wave n of N is damped by exp(-3.2 n² / N²) in place of 1 / n.

    That gives smoother functions of the distance. It is from the RACEv2 draft (myung-group/BAM_V2).
    """

    def _damping(self, n: Order) -> Order:
        return 2 * math.e ** (3.2 * (n / self.radial) ** 2)


class Convolution(Operation):
    """Sums the neighbours' features times the harmonics of their directions, as in NequIP.

    It takes [P, paths * C] filters, [P, 15] harmonics and features, and gives features. A path
    couples one degree of the sender with one of the direction into one of the result, and has a
    filter of its own.

    Args:
        sent: The highest degree of the senders' features.
        summed: The highest degree of the direction and of the result.
    """

    couplings: Tensor
    path_of_row: Tensor
    into_components: Tensor

    def __init__(self, sent: int, summed: int) -> None:
        triples = product(range(sent + 1), range(summed + 1), range(summed + 1))
        paths = [
            (a, b, c) for a, b, c in triples if abs(a - b) <= c <= a + b and (a + b + c) % 2 == 0
        ]
        senders, sums = (Operand(planes=components(d).stop, on_atoms=True) for d in (sent, summed))
        super().__init__([Operand(len(paths)), _HARMONICS, senders], [sums])
        self.paths, self.size = paths, sums.planes
        rows = [(number, m) for number, (*_, c) in enumerate(paths) for m in components(c)]
        couplings = np.stack([_coupling(*paths[k])[:, :, m] for k, m in rows])
        self.keep("couplings", couplings[:, : senders.planes].transpose(2, 0, 1))
        self.keep("path_of_row", np.array([number for number, _ in rows]))
        self.keep("into_components", np.eye(sums.planes)[:, [m for _, m in rows]])

    def plain(
        self, filters: Tensor, angular: Tensor, features: Tensor, pairs: Pairs
    ) -> list[Tensor]:
        _, atoms, channels = features.shape
        couplings = self.couplings.to(angular.dtype)
        by_pair = torch.addmm(couplings[0].flatten(), angular, couplings[1:].flatten(1))
        senders = features.transpose(0, 1).index_select(0, pairs.j)
        rows = by_pair.unflatten(1, couplings.shape[1:]) @ senders
        rows = rows * filters.unflatten(1, (-1, channels)).index_select(1, self.path_of_row)
        sums = segment_sum(rows, pairs.i, atoms)
        return [(self.into_components.to(sums.dtype) @ sums).transpose(0, 1)]

    def formula(self, filters: Any, angular: Any, features: Any) -> list[Any]:
        basis, (at_i, at_j) = [1.0, *angular], features
        return [[self._message(filters, basis, at_j, 1), self._message(filters, basis, at_i, -1)]]

    def _message(self, filters: Any, basis: Any, sender: Any, sign: int) -> list[Any]:
        sums: list[Any] = [0] * self.size
        for weight, (a, b, c) in zip(filters, self.paths, strict=True):
            # The harmonics of odd degree change sign with the direction.
            coupling, weight = _coupling(a, b, c), weight * sign**b
            # The filter multiplies whichever side has fewer entries.
            before, after = (weight, 1) if a <= c else (1, weight)
            for m in components(c):
                sums[m] += after * sum(
                    sender[k] * before * _combine(coupling[k, :, m], basis)
                    for k in components(a)
                    if coupling[k, :, m].any()
                )
        return sums


@functools.cache
def _coupling(*degrees: int) -> np.ndarray:
    """Return one path's [16, 16, 16] part of `gaunt`, scaled to keep a mean square of 1."""
    block, coupling = np.ix_(*map(components, degrees)), np.zeros_like(gaunt())
    coupling[block] = gaunt()[block]
    return coupling * math.sqrt(len(components(degrees[2])) / np.square(coupling).sum())


def _combine(weights: np.ndarray, entries: list[Any]) -> Any:
    return sum(float(weights[k]) * entries[k] for k in np.flatnonzero(weights))


class Products(Operation):
    """Multiplies two functions a and b on the sphere into q, and takes invariants to third order.

    The input is [M, n, 2C], with a beside b. The first output is [n, invariants * C]: the mean of
    a, and degree by degree the scalar products of a with b and with q. If any degrees are passed
    on, the second is a beside q, as [M', n, 2C] without degree 0.

    Args:
        degree: The highest degree of a, b and q.
        passed: The highest degree of a and q to pass on.
    """

    bounds_mean = False
    to_grid: Tensor
    from_grid: Tensor
    per_degree: Tensor

    def __init__(self, degree: int, passed: int) -> None:
        size, kept = components(degree).stop, range(1, components(passed).stop)
        outputs = [Operand(2 * degree + 2), Operand(2, planes=len(kept))]
        super().__init__([Operand(2, planes=size)], outputs if passed else outputs[:1])
        self.degree, self.size, self.kept, self.invariants = degree, size, kept, outputs[0].width
        (values, shares), degrees = grid(), np.array(degrees_up_to(degree))
        self.keep("to_grid", values[:, :size])
        self.keep("from_grid", values[:, :size].T * shares / math.sqrt(size))
        of_degree = np.arange(degree + 1)[:, None] == degrees
        self.keep("per_degree", of_degree / np.sqrt(2 * degrees + 1))

    def plain(self, both: Tensor) -> list[Tensor]:
        shape = both.shape[1], both.shape[2] // 2
        a, b = (half.flatten(1) for half in both.chunk(2, dim=2))
        mean = a[:1]
        # Products of products would explode on crowded atoms; this bounds them smoothly.
        bound = (1 + (a * a + b * b).mean(0) / 2).rsqrt()
        a, b = a * bound, b * bound
        mean = a[:1] if self.bounds_mean else mean
        to_grid, from_grid, per_degree = (
            table.to(both.dtype) for table in (self.to_grid, self.from_grid, self.per_degree)
        )
        q = from_grid @ ((to_grid @ a) * (to_grid @ b))
        invariants = torch.cat([mean, per_degree[1:] @ (a * b), per_degree @ (a * q)])
        invariants = invariants.unflatten(1, shape).transpose(0, 1).flatten(1)
        if not self.kept:
            return [invariants]
        passed = [f[1 : self.kept.stop].unflatten(1, shape) for f in (a, q)]
        return [invariants, torch.cat(passed, dim=2)]

    def formula(self, both: Any) -> list[Any]:
        squares: Any = sum(entry * entry for entry in both)
        bound = (1 + squares * (1 / len(both))).rsqrt()
        a, b = ([entry * bound for entry in both[half::2]] for half in (0, 1))
        q = [self._coefficient(a, b, m) for m in range(self.size)]
        mean = a[0] if self.bounds_mean else both[0]
        invariants = [mean, *self._scalar_products(a, b)[1:], *self._scalar_products(a, q)]
        passed = [f[m] for m in self.kept for f in (a, q)]
        return [invariants, passed] if passed else [invariants]

    def _coefficient(self, a: Any, b: Any, m: int) -> Any:
        table, alike = gaunt()[: self.size, : self.size, m], defaultdict[float, Any](int)
        for first, second in zip(*table.nonzero(), strict=True):
            alike[float(table[first, second])] += a[first] * b[second]
        return sum(terms * (weight / math.sqrt(self.size)) for weight, terms in alike.items())

    def _scalar_products(self, u: Any, v: Any) -> list[Any]:
        blocks = map(components, range(self.degree + 1))
        return [sum(u[m] * v[m] for m in block) * len(block) ** -0.5 for block in blocks]


class BoundedProducts(Products):
    """`Products` in which the mean of a is bounded too, and with it every output."""

    bounds_mean = True


class Gate(Operation):
    """Makes features from [n, (1 + 2 * degree) * C] scalars and what `Products` passes on.

    The first C scalars are degree 0. Each higher degree is a plus q, each times its own scalars.
    """

    def __init__(self, degree: int) -> None:
        degrees = degrees_up_to(degree)
        inputs = [Operand(1 + 2 * degree), Operand(2, planes=len(degrees) - 1)]
        super().__init__(inputs, [Operand(planes=len(degrees))])
        self.degrees = degrees[1:]

    def plain(self, gates: Tensor, both: Tensor) -> list[Tensor]:
        channels = both.shape[2] // 2
        scalars, *per_degree = gates.split([channels] + [2 * channels] * self.degrees[-1], dim=1)
        gated = both * torch.stack([per_degree[d - 1] for d in self.degrees])
        return [torch.cat([scalars.unsqueeze(0), gated[:, :, :channels] + gated[:, :, channels:]])]

    def formula(self, gates: Any, both: Any) -> list[Any]:
        entries = zip(both[::2], both[1::2], self.degrees, strict=True)
        return [[gates[0], *(a * gates[2 * d - 1] + q * gates[2 * d] for a, q, d in entries)]]
