"""PyG graphs that users pickled with the first release name their `Origin` by this path."""

from molbatch.data.bridges import Origin as Origin
