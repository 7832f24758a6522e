"""`Dataset` gives molecules by position, from memory or a store, and views of them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, overload

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.checks import check_whole
from molbatch.data.absence import Watch
from molbatch.data.bridges import level_table, molecule_table
from molbatch.data.mapping import MapFunction, map_chunks
from molbatch.data.sources import (
    CHUNK_ATOMS,
    Computation,
    InMemory,
    OnDisk,
    Provenance,
    Root,
    Source,
    pack_molecules,
    provenance_of,
)
from molbatch.data.splits import Size, Splits, Stratify, draw_folds, draw_split, read_split
from molbatch.data.views import (
    Chosen,
    Concatenated,
    Interleaved,
    Numbered,
    Strided,
    Zipped,
    first_molecules,
)
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.formats import format_of_filename
from molbatch.io.read import read_chunks, read_packed
from molbatch.io.report import ReadReport, list_readings, merge_reports
from molbatch.io.streams import list_column
from molbatch.keys import DATASET_INDEX, Key
from molbatch.options import ReadKeywords, ReadOptions
from molbatch.paths import PathLike, paths_in
from molbatch.ragged import (
    Batch,
    KeyLike,
    Meta,
    as_key,
    as_keys,
    join,
    missing_field,
)
from molbatch.ragged.columns import as_positions, as_value, is_scalar_index
from molbatch.ragged.layouts import Gatherable
from molbatch.ragged.meta import is_key
from molbatch.ragged.schema import without_unheld
from molbatch.ragged.summary import describe_schema
from molbatch.ragged.tensordicts import show_in_jupyter
from molbatch.store import is_store, write_store
from molbatch.store.gather import Keys

if TYPE_CHECKING:
    import pandas

    from molbatch.data.opening import Data

Positions: TypeAlias = Sequence[int] | np.ndarray | Tensor

_COUNTED_AT_ONCE = 2**16


class Dataset(Gatherable, torch.utils.data.Dataset):
    """Molecules held in columns, in memory or in a store.

    `data[3]` is a molecule, `data["atoms", "forces"]` a flat column, and a slice, list or mask
    gives a view. Whatever comes out is a copy.

    Args:
        source: A store, which is memory-mapped; anything that `mb.read` reads, which is held in
            memory; molecules in any layout; or another dataset.
        **options: The reading options of `mb.read`.
    """

    def __init__(self, source: Data | Source, **options: Unpack[ReadKeywords]) -> None:
        self._source: Source = _open_source(source, options)

    def __len__(self) -> int:
        return len(self._source)

    @overload
    def __getitem__(self, index: str | Key) -> Tensor | Any: ...
    @overload
    def __getitem__(self, index: int | np.integer) -> TensorDict: ...
    @overload
    def __getitem__(self, index: slice | Positions) -> Dataset: ...
    def __getitem__(self, index: Any) -> Any:
        if is_key(index):
            if (key := as_key(index)) not in self:
                raise missing_field(key, self._source.schema.fields)
            return self.gather(np.arange(len(self)), [key])[key]
        if isinstance(index, slice) and _follows_appends(index):
            return Dataset(Strided(self._source, int(index.start or 0), None, int(index.step or 1)))
        positions = as_positions(index, len(self)).cpu().numpy()
        if is_scalar_index(index):
            return show_in_jupyter(next(iter(self.gather(positions))))
        return Dataset(Chosen(self._source, positions))

    def __getitems__(self, positions: Positions) -> Batch:
        return self.gather(positions)

    def __setitem__(self, index: object, value: object) -> None:
        raise MolbatchError("A dataset does not change in place. Make a new one with data.map.")

    def __iter__(self) -> Iterator[TensorDict]:
        for chunk in self.chunks(256):
            yield from chunk

    def __contains__(self, key: KeyLike) -> bool:
        return key in self._source.schema.empty()

    def __add__(self, other: Data) -> Dataset:  # type: ignore[override]
        return Dataset.concat([self, other])

    def __repr__(self) -> str:
        return describe_schema(self._source.schema, "Dataset", len(self))

    def _repr_html_(self) -> str:
        # The display code brings matplotlib, which is slow to import.
        from molbatch.viz.display import dataset_html

        return dataset_html(self)

    @property
    def meta(self) -> Meta:
        """Return the declared levels and indices, the pairs' cutoff and the units."""
        return self._source.schema.meta

    @property
    def levels(self) -> tuple[str, ...]:
        """Return the names of the levels, such as "atoms" and "bonds"."""
        return self._source.schema.levels

    @property
    def path(self) -> Path | None:
        """Return the store's folder if this is a whole store, and else None."""
        return self._source.store.path if isinstance(self._source, OnDisk) else None

    @property
    def report(self) -> ReadReport:
        """Return what reading the files behind it found: label keys, units and skipped records."""
        return merge_reports(self._history())

    def keys(self) -> list[str | Key]:
        """Return every field's key, as you would type it."""
        return [key[0] if len(key) == 1 else key for key in self._source.schema.fields]

    def gather(self, positions: Positions, keys: Iterable[KeyLike] | None = None) -> Batch:
        """Return the molecules at [n] positions as a new packed batch. This is thread-safe.

        `keys` are fields, groups and levels, as for `Batch.only`. Any positions give the same
        fields and presence masks.
        """
        array = np.asarray(
            positions.numpy(force=True) if isinstance(positions, Tensor) else positions
        )
        if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
            raise MolbatchError(
                f"gather takes a flat list of integer positions, not {array.dtype} of shape "
                f"{list(array.shape)}. For a mask, use data[mask]."
            )
        return self._source.gather(np.ascontiguousarray(array, dtype=np.int64), _as_paths(keys))

    def chunks(
        self, size: int | None = None, keys: Iterable[KeyLike] | None = None
    ) -> Iterator[Batch]:
        """Yield all molecules in order, `size` at a time, or as many as fit in a few megabytes."""
        size = None if size is None else check_whole("A chunk's size", size)
        source, paths = first_molecules(self._source, len(self)), _as_paths(keys)
        step = size or 2**16
        for start in range(0, len(source), step):
            positions = np.arange(start, min(start + step, len(source)))
            for span in [positions] if size else source.spans(positions, paths):
                yield source.gather(span, paths)

    def counts(self, level: str = "atoms") -> Tensor:
        """Return the [len] rows that each molecule has in a level."""
        counts = torch.empty(len(self), dtype=torch.long, device="cpu")
        for start in range(0, len(counts), _COUNTED_AT_ONCE):
            end = min(start + _COUNTED_AT_ONCE, len(counts))
            counts[start:end] = self.gather(np.arange(start, end), [(level, "batch")]).counts(level)
        return counts

    def present(self, key: KeyLike) -> Tensor:
        """Return [len] whether each molecule holds a field, a group of fields or a level."""
        path, schema = as_key(key), self._source.schema
        held = [name for name in schema.names() if name[: len(path)] == path]
        if not held or not schema.partial.issuperset(held):
            return torch.full((len(self),), bool(held))
        masks = [chunk.present(path) for chunk in self.chunks(keys=[path])]
        return torch.cat([torch.zeros(0, dtype=torch.bool), *masks])

    def fingerprint(self) -> str:
        """Return a digest that changes when the molecules or their order do."""
        return self._source.fingerprint()

    def per_molecule_cache(
        self, name: str, compute: Callable[[Batch], Tensor], keys: Iterable[KeyLike] | None = None
    ) -> Tensor:
        """Return the [len] values of `compute`, which are kept until the data changes.

        Views share them, and a store keeps them on disk. `name` must say all that they depend on
        besides the molecules, such as a cutoff.
        """
        if len(self) == 0:
            return torch.arange(0)
        computation = Computation(name, compute, _as_paths(keys))
        return torch.from_numpy(self._source.cached_values(computation, np.arange(len(self))))

    def filter(self, keep: Callable[[Batch], Tensor | np.ndarray | Sequence[bool]]) -> Dataset:
        """Return a view of the molecules for which `keep` is true. It maps a batch to [B] bool."""
        if not callable(keep):
            raise MolbatchError("filter takes a function. To select by a mask, use data[mask].")
        masks, warned = [torch.zeros(0, dtype=torch.bool)], set[Key]()
        for chunk in self.chunks():
            with Watch(chunk, "filter's function", warned) as watch:
                masks.append(_check_mask(keep(chunk), chunk.size))
            watch.check_selection(masks[-1])
        return self[torch.cat(masks)]

    def map(
        self,
        function: MapFunction,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        workers: int = 1,
        batch_size: int | None = None,
    ) -> Dataset:
        """Return a new dataset of `function`'s results, in memory or in the store `out`.

        `function` gets packed batches. It returns molecules in any layout, or a dict of columns to
        add to the batch. A cast of a field, under any key, is absent wherever that field is.

        Args:
            function: Any function, a lambda included. Workers get a copy of what it refers to.
            out: The store to write.
            overwrite: Whether to replace that store.
            workers: Processes that share the batches, which are the same for any number of them.
            batch_size: The molecules in a batch; by default up to 8,192. For a slow function,
                choose it so that every worker has several batches.
        """
        if not callable(function):
            raise MolbatchError(
                'map takes a function, as in map(lambda batch: {"size": mb.counts(batch)}).'
            )
        workers = check_whole("workers", workers)
        size = None if batch_size is None else check_whole("batch_size", batch_size)
        provenance = self._provenance()
        with closing(map_chunks(function, self.chunks(size), workers)) as chunks:
            if out is not None:
                path = _check_store_name(out)
                write_store(path, chunks, overwrite=overwrite, provenance=provenance)
                return Dataset(OnDisk(out))
            parts = [without_unheld(chunk) for chunk in chunks] or [self.gather([])]
        return Dataset(InMemory(join(parts), provenance))

    def split(
        self, *, by: KeyLike | None = None, stratify: Stratify = None, seed: int = 0, **sizes: Size
    ) -> Splits:
        """Return seeded, disjoint views, as in `data.split(train=0.8, validation=0.1, test=0.1)`.

        Args:
            by: "formula", "scaffold" or a per-molecule field. Molecules that share it stay
                together, so the sizes are met as nearly as whole groups allow.
            stratify: A per-molecule field, or a list of them. Each part gets its share of every
                class, of the gaps, and of every tenth of a continuous field's values.
            seed: The same seed and data give the same split.
            **sizes: A fraction or a count for each name; one may be None, for the rest. A list of
                positions, such as a published test set, is set aside before the others are drawn.
        """
        return draw_split(self, sizes, by, stratify, seed)

    def folds(
        self, k: int = 5, *, by: KeyLike | None = None, stratify: Stratify = None, seed: int = 0
    ) -> list[Splits]:
        """Return `k` splits into "train" and "validation", which validate each molecule once.

        `by`, `stratify` and `seed` are as for `split`.
        """
        return draw_folds(self, k, by, stratify, seed)

    def load_split(self, path: PathLike | None = None) -> Splits:
        """Return the split that was saved to `path`, or with this store."""
        return read_split(self, path)

    def to_pandas(self, level: str | None = None) -> pandas.DataFrame:
        """Return a table with a row for each molecule, or for each row of a level. Absent is NA.

        The table of molecules has their own fields and each level's counts. That of a level has
        the columns "molecule" and "row" (and "column" for matrices), then its fields, with a
        column for each component. Rows and indices count within the molecule.
        """
        schema, everyone = self._source.schema, np.arange(len(self))
        if level is None:
            keys = [key for key in schema.fields if key[0] not in schema.levels]
            keys += [(name, "batch") for name in schema.levels]
            return molecule_table(self.gather(everyone, keys))
        if level not in schema.levels:
            raise MolbatchError(
                f"There is no level {level!r}; the levels are {list(schema.levels)}. For a row a "
                "molecule, leave `level` out."
            )
        return level_table(self.gather(everyone, [level]), level)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Dataset:
        """Write a store, and return it opened. For other formats, use `mb.write`."""
        write_store(
            _check_store_name(path),
            self.chunks(),
            overwrite=overwrite,
            provenance=self._provenance(),
        )
        return Dataset(OnDisk(path))

    def append(self, molecules: Data, **options: Unpack[ReadKeywords]) -> None:
        """Add anything that `Dataset` takes to the end. A store is changed on disk."""
        if not isinstance(self._source, Root):
            raise MolbatchError(
                "A view cannot be appended to. Append to the dataset that it was made from, or "
                "make a longer view with Dataset.concat."
            )
        if paths := paths_in(molecules):
            provenance: Provenance = {}
            chunks = _stream_files(paths, ReadOptions.of(**options), provenance)
            self._source.append(chunks, provenance)
            return
        _refuse_options(options)
        if isinstance(molecules, Dataset):
            self._source.append(molecules.chunks(), molecules._provenance())
        else:
            self._source.append([pack_molecules(molecules).detach().to("cpu")], {})

    def shard(self, rank: int, world_size: int) -> Dataset:
        """Return a view of every `world_size`-th molecule, starting at `rank`."""
        if not 0 <= rank < world_size:
            raise MolbatchError(
                f"rank={rank} does not fit world_size={world_size}. Ranks count from 0 to "
                "world_size - 1."
            )
        return self[rank::world_size]

    @staticmethod
    def concat(datasets: Iterable[Data]) -> Dataset:
        """Return a view of datasets end to end. A field that some lack is absent there."""
        return Dataset(Concatenated(_sources_of(datasets, "concat")))

    @staticmethod
    def interleave(datasets: Iterable[Data]) -> Dataset:
        """Return a view that takes one molecule of each dataset in turn, until all run out."""
        return Dataset(Interleaved(_sources_of(datasets, "interleave")))

    @staticmethod
    def zip(*merged: Data, **named: Data) -> Dataset:
        """Return a view whose molecule n has the fields of molecule n of each dataset.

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

    def _history(self) -> list[Provenance]:
        return [entry for root in self._source.roots() for entry in root.history()]

    def _provenance(self) -> Provenance:
        """Return where the molecules first came from, for a dataset that is made from this one."""
        origins = list_readings(self._history())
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
    for span in list(data._source.spans(np.arange(len(data)), paths, atoms))[share]:
        yield data.gather(span, paths).with_fields({DATASET_INDEX: frame_numbers(data, span)})


def _open_source(source: Data | Source, options: ReadKeywords) -> Source:
    """Return a store mapped, other files read into memory, or molecules copied."""
    paths = paths_in(list_column(source))
    if paths is None:
        _refuse_options(options)
        if isinstance(source, Dataset):
            return source._source
        return (
            source if isinstance(source, Source) else InMemory(pack_molecules(source).clone(), {})
        )
    reading = ReadOptions.of(**options)
    provenance = provenance_of(paths, reading)
    if not reading.repair and all(map(is_store, paths)):
        if unused := provenance["options"]:
            message = f"A store has been read already, so {', '.join(unused)} did not apply to it."
            warnings.warn(message, MolbatchWarning, stacklevel=3)
        return OnDisk(paths[0]) if len(paths) == 1 else Concatenated(list(map(OnDisk, paths)))
    report = ReadReport()
    batch = read_packed(paths, reading, report)
    return InMemory(batch, {**provenance, "report": report.to_dict()})


def _stream_files(
    paths: list[PathLike], options: ReadOptions, provenance: Provenance
) -> Iterator[Batch]:
    """Yield the molecules of files chunk by chunk, and fill in `provenance` after the last."""
    report = ReadReport()
    yield from read_chunks(paths, options, report)
    provenance.update(provenance_of(paths, options), report=report.to_dict())


def _refuse_options(options: ReadKeywords) -> None:
    if options:
        raise MolbatchError(
            f"Reading options ({', '.join(options)}) apply to files, and these molecules have "
            "been read already. Give the options where the files are read."
        )


def _check_mask(result: object, size: int) -> Tensor:
    """Return what a filter's function gave for `size` molecules as [size] bool on the CPU."""
    mask = as_value(result)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (size,):
        found = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        raise MolbatchError(
            f"filter gave its function a batch of {size} molecules and needs a boolean for each, "
            f'as from lambda batch: batch["energy"] < 0, not {found[:80]}.'
        )
    return mask.cpu()


def _as_paths(keys: Iterable[KeyLike] | None) -> Keys:
    return None if keys is None else tuple(as_keys(keys))


def _follows_appends(index: slice) -> bool:
    """Return whether a slice runs to the end, so that an append only lengthens it."""
    return index.stop is None and (index.start or 0) >= 0 and (index.step is None or index.step > 0)


def _sources_of(datasets: Iterable[Data], verb: str) -> list[Source]:
    lone = isinstance(datasets, Dataset | str | os.PathLike)
    sources = [] if lone else [Dataset(dataset)._source for dataset in datasets]
    if not sources:
        raise MolbatchError(f"Dataset.{verb} needs a list of one or more datasets.")
    return sources


def _check_store_name(path: PathLike) -> PathLike:
    format = format_of_filename(os.fspath(path))
    if format is not None and format.name != "ase":
        raise MolbatchError(
            f"A dataset is saved as a store, which is a folder, but {path} names another format. "
            "End the name in .store, or use mb.write(destination, data)."
        )
    return path
