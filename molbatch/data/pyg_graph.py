"""This file needs PyG, which is optional, so `to_pyg` imports it only when it is called."""

from __future__ import annotations

from typing import Any

from torch_geometric.data import Data


# Users' pickles name this class by its path.
class Graph(Data):
    """PyG shifts this graph's indices by the rows of the level that they point into."""

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        origins = self.molbatch if isinstance(self.molbatch, list) else [self.molbatch]
        field = origins[0].keys.get(key)
        level = dict(origins[0].meta.row_indices).get(field)
        if level is None:
            return super().__inc__(key, value, *args, **kwargs)
        return sum(origin.rows[level] for origin in origins)
