"""A user's function is applied to a dataset's chunks, in this process or in several."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import cloudpickle
import torch
from tensordict import TensorDictBase

from molbatch.data.absence import Watch
from molbatch.data.bridges import for_other_process
from molbatch.data.workers import start_workers
from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, Molecules, as_key, pack

MapFunction: TypeAlias = Callable[[Batch], Molecules | Mapping[Any, object] | list[Any]]


def map_chunks(
    function: MapFunction, chunks: Iterable[Batch], workers: int
) -> Generator[Batch, None, None]:
    """Yield each chunk's result in order. Workers' warnings are given here, each once."""
    if workers == 1:
        warned: set[Key] = set()
        yield from (_map_chunk(function, chunk, warned) for chunk in chunks)
        return
    try:
        sent = cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise MolbatchError(
            f"map's function cannot be sent to workers ({error}). Open files and connections "
            "inside the function, or leave out workers=."
        ) from error
    work, given = partial(_map_in_worker, sent, torch.get_default_dtype()), set[str]()
    with start_workers(workers, None, "Try fewer workers or a smaller batch_size.") as map_in_order:
        for result, notices in map_in_order(work, map(for_other_process, chunks)):
            for category, message in notices:
                if message not in given:
                    given.add(message)
                    warnings.warn(message, category, stacklevel=2)
            yield result


def _map_in_worker(
    sent: bytes, dtype: torch.dtype, chunk: Batch
) -> tuple[Batch, list[tuple[type[Warning], str]]]:
    """Return a chunk's result and its warnings. `sent` is the function, from the parent process."""
    torch.set_default_dtype(dtype)
    function = cloudpickle.loads(sent)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = _map_chunk(function, chunk, set())
    return for_other_process(result), [(notice.category, str(notice.message)) for notice in caught]


def _map_chunk(function: MapFunction, chunk: Batch, warned: set[Key]) -> Batch:
    """Return the molecules that `function` gives, or the chunk with the columns that it gives."""
    with Watch(chunk, "map's function", warned) as watch:
        result = function(chunk)
        if isinstance(result, Batch | TensorDictBase | list):
            chunk = pack(result)
        elif isinstance(result, Mapping):
            for name, column in result.items():
                chunk[as_key(name)] = column
        else:
            raise MolbatchError(
                f"map's function returned {type(result).__name__}. Return the batch, or a dict of "
                'columns to add, as in lambda batch: {"size": mb.counts(batch)}.'
            )
        chunk = chunk.to("cpu")
    return watch.keep_absent(chunk).detach()
