"""The parts into which pairs or bonds join atoms."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def label_components(pairs: np.ndarray, atoms: int) -> tuple[csr_array, int, np.ndarray]:
    """Return the graph of [2, P] pairs, its number of connected parts, and each atom's part."""
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (atoms, atoms)).tocsr()
    return graph, *csgraph.connected_components(graph, directed=False)
