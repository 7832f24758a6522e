"""Dataset: molecules by position, in memory or in a store, and views of them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.data import mapping, splits
from molbatch.data.origins import open_source, packed, refuse_options, streamed
from molbatch.data.sources import CHUNK_ATOMS, Computation, OnDisk, Root, Source
from molbatch.data.views import Chosen, Concatenated, Interleaved, Numbered, Strided, first
from molbatch.data.zipping import Zipped
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.formats import format_by_name
from molbatch.io.report import ReadReport, merged_report, readings
from molbatch.keys import DATASET_INDEX, Key
from molbatch.paths import paths_in
from molbatch.ragged import Batch, KeyLike, Meta, as_key, as_keys, missing_field
from molbatch.ragged.columns import as_positions, is_scalar_index
from molbatch.ragged.meta import is_key
from molbatch.store import write_store
from molbatch.store.gather import Keys

if TYPE_CHECKING:
    import pandas


_COUNTED_AT_ONCE = 2**16


class Dataset(torch.utils.data.Dataset):
    """Molecules in columns.

    `data[3]` is a molecule, `data["atoms", "forces"]` a flat column, and a slice, list or mask
    gives a view. Whatever comes out is a copy.

    Args:
        source: A store, which is memory-mapped; anything that `mb.read` reads, which is held in
            memory; molecules in any layout; or another dataset.
        **options: The reading options of `mb.read`.
    """

    def __init__(self, source: Any, **options: Any) -> None:
        if isinstance(source, Dataset):
            refuse_options(options)
            source = source._source
        self._source: Source = (
            source if isinstance(source, Source) else open_source(source, options)
        )

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        if is_key(index):
            return self._column(as_key(index))
        if isinstance(index, slice) and _follows_appends(index):
            return Dataset(Strided(self._source, int(index.start or 0), None, int(index.step or 1)))
        positions = as_positions(index, len(self)).cpu().numpy()
        if is_scalar_index(index):
            return next(iter(self.gather(positions)))
        return Dataset(Chosen(self._source, positions))

    def __getitems__(self, positions: Any) -> Batch:
        return self.gather(positions)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise MolbatchError("A dataset does not change in place. Make a new one with data.map.")

    def __iter__(self) -> Iterator[TensorDict]:
        for chunk in self.chunks(256):
            yield from chunk

    def __contains__(self, key: KeyLike) -> bool:
        return key in self._source.schema.empty()

    def __add__(self, other: Any) -> Dataset:  # type: ignore[override]
        return Dataset.concat([self, other])

    def __repr__(self) -> str:
        size, schema = len(self), self._source.schema
        lines = [f"Dataset of {size} molecule{'s' * (size != 1)}"]
        for key, kind in schema.fields.items():
            name = ".".join(key)
            notes = [schema.meta.units.get(key, ""), "(in some)" * (key in schema.partial)]
            line = " ".join(filter(None, [name, str(kind), *notes]))
            lines.append(f"  {line if line.isprintable() else repr(line)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from molbatch.viz.display import dataset_html

        return dataset_html(self)

    @property
    def meta(self) -> Meta:
        """Declarations, the pairs' cutoff and the units."""
        return self._source.schema.meta

    @property
    def levels(self) -> tuple[str, ...]:
        return self._source.schema.levels

    @property
    def path(self) -> Path | None:
        """The store's folder, if this is a whole store."""
        return self._source.store.path if isinstance(self._source, OnDisk) else None

    @property
    def report(self) -> ReadReport:
        """What reading the files behind this dataset found: label keys, units, records skipped."""
        return merged_report(self._history())

    def keys(self) -> list[str | Key]:
        """Every field's key, as you would type it."""
        return [key[0] if len(key) == 1 else key for key in self._source.schema.fields]

    def gather(self, positions: Any, keys: Iterable[KeyLike] | None = None) -> Batch:
        """The molecules at [n] positions as a packed batch, in new memory. Thread-safe.

        `keys` are fields, groups and levels, as for `Batch.only`. Any positions give the same
        fields and presence masks.
        """
        array = positions.numpy(force=True) if isinstance(positions, Tensor) else positions
        array = np.asarray(array)
        if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
            raise MolbatchError(
                f"gather takes a flat list of integer positions, not {array.dtype} of shape "
                f"{list(array.shape)}. For a mask, use data[mask]."
            )
        return self._source.gather(np.ascontiguousarray(array, dtype=np.int64), _as_paths(keys))

    def chunks(
        self, size: int | None = None, keys: Iterable[KeyLike] | None = None
    ) -> Iterator[Batch]:
        """All molecules in order, `size` at a time, or as many as fit in a few megabytes."""
        if size is not None and size < 1:
            raise MolbatchError(f"A chunk needs at least one molecule, not {size}.")
        source, paths = first(self._source, len(self)), _as_paths(keys)
        step = size or 2**16
        for start in range(0, len(source), step):
            positions = np.arange(start, min(start + step, len(source)))
            for span in [positions] if size else source.spans(positions):
                yield source.gather(span, paths)

    def counts(self, level: str = "atoms") -> Tensor:
        """[len] rows that each molecule has in a level."""
        counts = torch.empty(len(self), dtype=torch.long, device="cpu")
        for start in range(0, len(counts), _COUNTED_AT_ONCE):
            end = min(start + _COUNTED_AT_ONCE, len(counts))
            counts[start:end] = self.gather(np.arange(start, end), [(level, "batch")]).counts(level)
        return counts

    def present(self, key: KeyLike) -> Tensor:
        """[len] whether each molecule holds a field, a group of fields or a level."""
        path, schema = as_key(key), self._source.schema
        held = [name for name in schema.names() if name[: len(path)] == path]
        if not held or not schema.partial.issuperset(held):
            return torch.full((len(self),), bool(held))
        masks = [chunk.present(path) for chunk in self.chunks(keys=[path])]
        return torch.cat([torch.zeros(0, dtype=torch.bool), *masks])

    def fingerprint(self) -> str:
        """A digest that changes when the molecules or their order do."""
        return self._source.fingerprint()

    def per_molecule_cache(
        self, name: str, compute: Callable[[Batch], Tensor], keys: Iterable[KeyLike] | None = None
    ) -> Tensor:
        """[len] values of `compute`, worked out once for each molecule until the data changes.

        Views share them, and a store keeps them on disk. `name` must say all that they depend on
        besides the molecules, such as a cutoff.
        """
        if len(self) == 0:
            return torch.arange(0)
        computation = Computation(name, compute, _as_paths(keys))
        return torch.from_numpy(self._source.computed(computation, np.arange(len(self))))

    def filter(self, keep: Callable[[Batch], Any]) -> Dataset:
        """A view of the molecules for which `keep`, given a packed batch, returns true in [B]."""
        if not callable(keep):
            raise MolbatchError("filter takes a function. To select by a mask, use data[mask].")
        return self[mapping.chosen_by(keep, self.chunks())]

    def map(
        self,
        function: Callable[[Batch], Any],
        out: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
    ) -> Dataset:
        """A new dataset of `function`'s results for packed batches, in memory or the store `out`.

        `function` returns molecules in any layout, or a dict of columns to add to the batch.
        """
        if not callable(function):
            raise MolbatchError(
                'map takes a function, as in map(lambda batch: {"size": mb.counts(batch)}).'
            )
        chunks = (mapping.applied(function, chunk) for chunk in self.chunks())
        provenance = self._provenance()
        if out is not None:
            write_store(_store_name(out), chunks, overwrite=overwrite, provenance=provenance)
            return Dataset(OnDisk(out))
        return Dataset(mapping.in_memory(list(chunks) or [self.gather([])], provenance))

    def split(self, *, by: KeyLike | None = None, seed: int = 0, **sizes: Any) -> splits.Splits:
        """Seeded, disjoint views: `data.split(train=0.8, validation=0.1, test=0.1)`.

        Args:
            by: "formula", "scaffold" or a per-molecule field. Molecules that share it stay
                together, so the sizes are met as nearly as whole groups allow.
            seed: The same seed and data give the same split.
            **sizes: A fraction or a count for each name; one may be None, for the rest. A list of
                positions, such as a published test set, is set aside before the others are drawn.
        """
        return splits.split(self, sizes, by, seed)

    def load_split(self, path: str | os.PathLike[str] | None = None) -> splits.Splits:
        """A split that was saved to `path`, or with this store."""
        return splits.load(self, path)

    def to_pandas(self) -> pandas.DataFrame:
        """The per-molecule fields and each level's counts, one row for each molecule."""
        schema = self._source.schema
        keys = [key for key in schema.fields if key[0] not in schema.levels]
        keys += [(level, "batch") for level in schema.levels]
        return mapping.data_frame(self.gather(np.arange(len(self)), keys))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Dataset:
        """Write a store, and return it opened. For other formats, use `mb.write`."""
        write_store(
            _store_name(path), self.chunks(), overwrite=overwrite, provenance=self._provenance()
        )
        return Dataset(OnDisk(path))

    def append(self, molecules: Any, **options: Any) -> None:
        """Add anything that `Dataset` takes to the end. A store is changed on disk."""
        if not isinstance(self._source, Root):
            raise MolbatchError(
                "A view cannot be appended to. Append to the dataset that it was made from, or "
                "make a longer view with Dataset.concat."
            )
        provenance: dict[str, Any] = {}
        if paths := paths_in(molecules):
            self._source.append(streamed(paths, options, provenance), provenance)
            return
        refuse_options(options)
        if isinstance(molecules, Dataset):
            self._source.append(molecules.chunks(), molecules._provenance())
        else:
            self._source.append([packed(molecules).detach().to("cpu")], provenance)

    def shard(self, rank: int, world_size: int) -> Dataset:
        """Every `world_size`-th molecule, starting at `rank`."""
        if not 0 <= rank < world_size:
            raise MolbatchError(
                f"rank={rank} does not fit world_size={world_size}. Ranks count from 0 to "
                "world_size - 1."
            )
        return self[rank::world_size]

    @staticmethod
    def concat(datasets: Iterable[Any]) -> Dataset:
        """A view of datasets end to end. A field that only some have is absent in the rest."""
        return Dataset(Concatenated(_sources_of(datasets, "concat")))

    @staticmethod
    def interleave(datasets: Iterable[Any]) -> Dataset:
        """A view that takes one molecule of each dataset in turn, until all have run out."""
        return Dataset(Interleaved(_sources_of(datasets, "interleave")))

    @staticmethod
    def zip(*merged: Any, **named: Any) -> Dataset:
        """A view whose molecule n has the fields of molecule n of each dataset.

        Datasets without a name describe the same molecules, and must agree where they overlap.
        Those of `zip(a, other=b)` need not: b's fields are `("other", "energy")` and
        `("other_atoms", "forces")`. The view is as long as the shortest.
        """
        sources = _sources_of([*merged, *named.values()], "zip")
        if len(sizes := sorted({len(source) for source in sources})) > 1:
            message = f"The zipped datasets have lengths {sizes}; the view ends at {sizes[0]}."
            warnings.warn(message, MolbatchWarning, stacklevel=2)
        names = [*[None] * len(merged), *named]
        return Dataset(Zipped(list(zip(names, sources, strict=True))))

    def _column(self, key: Key) -> Any:
        if key not in self:
            raise missing_field(key, self._source.schema.fields)
        return self.gather(np.arange(len(self)), [key])[key]

    def _history(self) -> list[dict[str, Any]]:
        return [entry for root in self._source.roots() for entry in root.history()]

    def _provenance(self) -> dict[str, Any]:
        """For a dataset made from this one: where its molecules first came from."""
        origins = readings(self._history())
        return {"derived_from": origins} if origins else {}


def numbered_view(data: Dataset, positions: Tensor) -> Dataset:
    """Return `data[positions]`, except that its molecules keep their numbers from `data`."""
    return Dataset(Numbered(data._source, positions.numpy()))


def frame_numbers(data: Dataset, positions: np.ndarray | None = None) -> Tensor:
    """Return the number that messages give each molecule, or those at [n] positions."""
    positions = np.arange(len(data)) if positions is None else positions.astype(np.int64)
    return torch.from_numpy(data._source.frame_numbers(positions))


def numbered_chunks(
    data: Dataset, keys: Iterable[Key], atoms: int = CHUNK_ATOMS, share: slice = slice(None)
) -> Iterator[Batch]:
    """Yield all molecules in order, about `atoms` atoms at a time, with their "dataset_index".

    `share` picks some of the chunks, as `slice(rank, None, world_size)` does for one process.
    """
    paths = _as_paths(keys)
    for span in list(data._source.spans(np.arange(len(data)), atoms))[share]:
        yield data.gather(span, paths).with_fields({DATASET_INDEX: frame_numbers(data, span)})


def _as_paths(keys: Iterable[KeyLike] | None) -> Keys:
    return None if keys is None else tuple(as_keys(keys))


def _follows_appends(index: slice) -> bool:
    """Whether a slice runs to the end, and appending leaves its earlier molecules as they are."""
    return index.stop is None and (index.start or 0) >= 0 and (index.step is None or index.step > 0)


def _sources_of(datasets: Iterable[Any], verb: str) -> list[Source]:
    lone = isinstance(datasets, Dataset | str | os.PathLike)
    sources = [] if lone else [Dataset(dataset)._source for dataset in datasets]
    if not sources:
        raise MolbatchError(f"Dataset.{verb} needs a list of one or more datasets.")
    return sources


def _store_name(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    if format_by_name(os.fspath(path)) not in (None, "ase"):
        raise MolbatchError(
            f"A dataset is saved as a store, which is a folder, but {path} names another format. "
            "End the name in .store, or use mb.write(destination, data)."
        )
    return path
