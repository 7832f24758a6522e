"""`vmap` runs a function that was written for one molecule over a ragged batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import take_rows
from molbatch.ragged.jagged import jagged_rows
from molbatch.ragged.layouts import Gatherable, field_like, pack
from molbatch.ragged.matrices import as_square
from molbatch.ragged.tensordicts import build_tree

# A jagged argument is handled as a batch with this one field.
_JAGGED = ("atoms", "")


def vmap(
    fn: Callable[..., Any], out_levels: str | Sequence[str | None] | None = None
) -> Callable[..., Any]:
    """Turn a function of one molecule into a function of a ragged batch.

    Molecules of equal sizes go through `torch.vmap` together, so `fn` sees no padding and must
    obey the rules of `torch.vmap`: no `.item()`, and no branching on values.

    Args:
        fn: Returns a tensor or a tuple of tensors. For each batch among the inputs it gets one
            molecule, without its text fields; for each [B, ...] or jagged tensor, one entry.
            Keyword arguments reach it unchanged.
        out_levels: The level, such as "atoms", of results that have a row for each of its rows:
            one for all results, or one (or None) for each. These come back laid out like a field
            of the first ragged input. Other results are stacked to [B, ...].
    """
    name = getattr(fn, "__name__", repr(fn))

    @functools.wraps(fn)
    def call_on_batch(*inputs: Any, **options: Any) -> Any:
        batches = _pack_inputs(name, inputs)
        groups = _SizeGroups(batches)
        tensors = [groups.split(batch.with_local_indices()) for batch in batches]
        bare = [isinstance(value, Tensor) for value in inputs]

        def call_on_molecule(*flat: Tensor) -> Any:
            values = iter(flat)
            members = [{key: next(values) for key in columns} for columns in tensors]
            arguments = [
                leaves.popitem()[1] if is_bare else _build_argument(batch, leaves)
                for is_bare, batch, leaves in zip(bare, batches, members, strict=True)
            ]
            return _check_result(name, fn(*arguments, **options))

        call_on_group = torch.vmap(call_on_molecule, randomness="different")
        by_field = [parts for columns in tensors for parts in columns.values()]
        results = [call_on_group(*group) for group in zip(*by_field, strict=True)]
        if not results:
            raise MolbatchError(f"The inputs of vmap({name}) hold no tensors. Give it some.")
        single = isinstance(results[0], Tensor)
        by_output = [results] if single else list(zip(*results, strict=True))
        levels = _levels_by_output(name, out_levels, len(by_output))
        outputs = []
        for position, (parts, level) in enumerate(zip(by_output, levels, strict=True)):
            label = f"Result {position} of {name}"
            if level is None:
                advice = 'If it has a row for each atom, pass out_levels="atoms".'
                outputs.append(_restore_order(label, parts, groups.order, advice))
            else:
                outputs.append(_lay_out_rows(label, parts, groups, inputs, batches, level))
        return outputs[0] if single else tuple(outputs)

    return call_on_batch


class _SizeGroups:
    """These groups gather the molecules that agree in every row count of every input."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        size = batches[0].size
        counts = [batch.counts(level).tolist() for batch in batches for level in batch.offsets]
        table = np.array([*counts, [0] * size], dtype=np.int64)
        order = np.lexsort(table)
        changes = np.flatnonzero(np.diff(table[:, order]).any(0)) + 1
        bounds = np.array([0, *changes, size])
        self.order = torch.as_tensor(order, device=batches[0].device)
        self.sizes: list[int] = np.diff(bounds).tolist()
        self._leaders = order[bounds[:-1]].tolist() if size else []

    def row_counts(self, batch: Batch, level: str) -> list[int]:
        """Return, for each group, the rows that one of its molecules has in a level."""
        return batch.counts(level)[self._leaders].tolist()

    def rows(self, batch: Batch, level: str) -> Tensor:
        """Return the [sum n] positions of a level's packed rows, group after group."""
        rows = torch.arange(batch.rows(level), device=batch.device)
        key, offsets = (level, "row"), {level: batch.level_offsets(level)}
        return Batch(batch.size, {key: rows}, offsets).take(self.order).column(key)

    def split(self, batch: Batch) -> dict[Key, list[Tensor]]:
        """Return each numeric field as one [G, n, ...] or [G, ...] tensor for each group."""
        rows = {level: self.rows(batch, level) for level in batch.offsets}
        counts = {level: self.row_counts(batch, level) for level in batch.offsets}
        fields = {}
        for key, column in batch.fields.items():
            if not isinstance(column, Tensor):
                continue
            trailing, level = column.shape[1:], batch.level_of(key)
            if batch.size == 0:
                # Only a run on a stand-in can tell the shapes of the results for no molecules.
                fields[key] = [column.new_zeros(*[1] * (2 if level else 1), *trailing)]
            elif level:
                shapes = list(zip(self.sizes, counts[level], strict=True))
                parts = take_rows(column, rows[level]).split([size * n for size, n in shapes])
                fields[key] = [p.view(*s, *trailing) for p, s in zip(parts, shapes, strict=True)]
            else:
                fields[key] = take_rows(column, self.order).split(self.sizes)
        return fields


def _pack_inputs(name: str, inputs: Sequence[Any]) -> list[Batch]:
    if not inputs:
        raise MolbatchError(f"vmap({name}) got no inputs. Pass it a batch of molecules.")
    batches = [_pack_input(name, position, value) for position, value in enumerate(inputs)]
    for position, batch in enumerate(batches):
        if batch.size != batches[0].size:
            raise MolbatchError(
                f"vmap({name}) got inputs of different lengths: input 0 has {batches[0].size} "
                f"and input {position} has {batch.size}. Each needs one entry a molecule."
            )
    return batches


def _pack_input(name: str, position: int, value: Any) -> Batch:
    if isinstance(value, Tensor) and value.is_nested:
        rows, offsets = jagged_rows(value)
        return Batch(len(offsets) - 1, {_JAGGED: rows}, {"atoms": offsets})
    if isinstance(value, Tensor) and value.ndim:
        return Batch(len(value), {("",): value}, {})
    if isinstance(value, Batch | Gatherable) or (
        isinstance(value, TensorDictBase) and value.batch_dims
    ):
        return pack(value)
    kind = type(value).__name__ + " with no batch dimension" * hasattr(value, "shape")
    raise MolbatchError(
        f"Input {position} of vmap({name}) is a {kind}. Inputs are batches of molecules, or "
        "tensors with one entry a molecule; pass anything else by keyword."
    )


def _build_argument(batch: Batch, leaves: dict[Key, Tensor]) -> TensorDictBase:
    """Build the one molecule that the function sees from its tensors."""
    top: dict[Key, Any] = {key: value for key, value in leaves.items() if not batch.level_of(key)}
    for level in batch.offsets:
        if fields := {key[1:]: value for key, value in leaves.items() if key[0] == level}:
            square = batch.meta.is_square(level)
            fields = {key: as_square(rows) for key, rows in fields.items()} if square else fields
            top[level,] = build_tree(fields, next(iter(fields.values())).shape[: 1 + square])
    return build_tree(top, ())


def _check_result(name: str, result: Any) -> Any:
    parts = result if isinstance(result, tuple) and result else (result,)
    for position, part in enumerate(parts):
        if not isinstance(part, Tensor):
            raise MolbatchError(
                f"Result {position} of {name} is a {type(part).__name__}. Under vmap, a function "
                "must return a tensor or a tuple of tensors."
            )
    return tuple(result) if isinstance(result, tuple) else result


def _levels_by_output(
    name: str, out_levels: str | Sequence[str | None] | None, outputs: int
) -> Sequence[str | None]:
    if out_levels is None or isinstance(out_levels, str):
        return [out_levels] * outputs
    if len(out_levels) != outputs:
        raise MolbatchError(
            f"{name} has {outputs} results, but out_levels has {len(out_levels)} entries. "
            "Give a level, or None, for each."
        )
    return out_levels


def _restore_order(label: str, parts: Sequence[Tensor], places: Tensor, advice: str) -> Tensor:
    """Join the groups' results, whose entries belong at `places`, in the batch's order."""
    for part in parts:
        if part.shape[1:] != parts[0].shape[1:]:
            raise MolbatchError(
                f"{label} has entries of shape {list(parts[0].shape[1:])} for some molecules and "
                f"{list(part.shape[1:])} for others. {advice}"
            )
    inverse = torch.empty_like(places)
    inverse[places] = torch.arange(len(places), device=places.device)
    return torch.cat(list(parts)).index_select(0, inverse)


def _lay_out_rows(
    label: str,
    parts: Sequence[Tensor],
    groups: _SizeGroups,
    inputs: Sequence[Any],
    batches: Sequence[Batch],
    level: str,
) -> Any:
    """Lay the groups' results out like a field of the first input that has the level."""
    source = next((n for n, batch in enumerate(batches) if level in batch.offsets), None)
    if source is None:
        raise MolbatchError(f"{label} is declared for the level {level!r}, which no input has.")
    x, batch = inputs[source], batches[source]
    if batch.meta.is_square(level):
        parts = [part.flatten(1, 2) if part.ndim > 2 else part for part in parts]
    for part, rows in zip(parts, groups.row_counts(batch, level) or [1], strict=True):
        if part.shape[1:2] != (rows,):
            raise MolbatchError(
                f"{label} has shape {list(part.shape[1:])} for a molecule with {rows} rows in "
                f"{level!r}. Return one entry for each row, or change out_levels."
            )
    flat = [part.flatten(0, 1) for part in parts]
    ordered = _restore_order(
        label, flat, groups.rows(batch, level), "Only the first dimension may vary."
    )
    return field_like(x, batch, ordered, level)
