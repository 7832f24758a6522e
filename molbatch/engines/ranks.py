"""How MPI ranks lend each other their pairs, so that a model of several layers needs no ghosts.

Atoms are numbered through all ranks in turn, and a periodic image has the number of its atom. A
rank owns the pairs that start at its atoms. It borrows those that its atoms' energies depend on,
and hands their gradients back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Pairs(NamedTuple):
    """The [P] numbers of two atoms, and the [P, 3] vectors from i to j in Å."""

    i: np.ndarray
    j: np.ndarray
    vectors: np.ndarray


class _Loan(NamedTuple):
    """The places of the pairs that a rank has lent, and how many it got from each rank."""

    lent: np.ndarray
    borrowed: np.ndarray


class Ranks:
    """This is one rank's view of all. Every rank must make the same calls in the same order.

    Args:
        comm: The communicator, or None for a single process.
        atoms: How many atoms this rank owns.

    Attributes:
        own: The numbers of this rank's atoms.
    """

    def __init__(self, comm: Intracomm | None, atoms: int) -> None:
        self._comm, self._loans = comm, list[_Loan]()
        self._counts = np.full(1 if comm is None else comm.size, atoms)
        if comm is not None:
            comm.Allgather(np.array([atoms]), self._counts)
        self._starts = np.append(0, self._counts.cumsum())
        first = int(self._starts[0 if comm is None else comm.rank])
        self.own = slice(first, first + atoms)

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Return a value for each atom of all ranks, from those for this rank's atoms."""
        if self._comm is None:
            return values
        whole = np.empty(self._starts[-1], values.dtype)
        self._comm.Allgatherv(values, (whole, self._counts))
        return whole

    def borrow(self, pairs: Pairs, hops: int | None) -> tuple[Pairs, np.ndarray]:
        """Return this rank's pairs followed by borrowed ones, and [N] whose pairs those are.

        Args:
            pairs: This rank's, sorted by `i`.
            hops: How many pairs away an atom's energy looks, or None for any distance.
        """
        held = np.zeros(self._starts[-1], bool)
        held[self.own] = True
        if self._comm is None:
            return pairs, held
        parts = [pairs]
        for _ in range(1 if hops is None else hops - 1):
            reached = np.full_like(held, hops is None)
            reached[parts[-1].j] = True
            parts.append(self._fetch(pairs, np.flatnonzero(reached & ~held)))
            held |= reached
        return Pairs(*map(np.concatenate, zip(*parts, strict=True))), held

    def hand_back(self, gradients: np.ndarray) -> np.ndarray:
        """Return all ranks' sum for this rank's pairs, from [P, 3] rows for those of `borrow`."""
        for lent, borrowed in reversed(self._loans):
            gradients, theirs = np.split(gradients, [len(gradients) - borrowed.sum()])
            np.add.at(gradients, lent, self._swap(theirs, borrowed)[0])
        return gradients

    def _fetch(self, pairs: Pairs, atoms: np.ndarray) -> Pairs:
        """Return other ranks' pairs that start at some sorted atoms, and serve their requests."""
        asked, by_rank = self._swap(atoms, np.diff(atoms.searchsorted(self._starts)))
        firsts = pairs.i.searchsorted(asked)
        sizes = pairs.i.searchsorted(asked, "right") - firsts
        offsets = np.append(0, sizes.cumsum())
        lent = np.repeat(firsts - offsets[:-1], sizes) + np.arange(offsets[-1])
        counts = np.diff(offsets[np.append(0, by_rank.cumsum())])
        (i, borrowed), (j, _), (vectors, _) = (self._swap(rows[lent], counts) for rows in pairs)
        self._loans.append(_Loan(lent, borrowed))
        return Pairs(i, j, vectors)

    def _swap(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Send the next `counts[k]` rows to rank k, and return what arrives in the same form."""
        assert self._comm is not None
        arriving, width = np.empty_like(counts), int(np.prod(rows.shape[1:]))
        self._comm.Alltoall(counts, arriving)
        received = np.empty((arriving.sum(), *rows.shape[1:]), rows.dtype)
        self._comm.Alltoallv((rows, counts * width), (received, arriving * width))
        return received, arriving
