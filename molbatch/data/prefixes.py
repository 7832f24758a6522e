"""Adding results to a batch under a prefix, so that they never replace one of its fields."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.options import PredictOptions
from molbatch.ragged import Batch, show_key


def check_prefix(prefix: object) -> None:
    """Refuse a prefix that is not text."""
    if not isinstance(prefix, str):
        usual = PredictOptions.prefix
        raise MolbatchError(f"The prefix must be text, such as {usual!r}, not {prefix!r}.")


def add_prefix(key: Key, prefix: str = PredictOptions.prefix) -> Key:
    """Return a key with the prefix before its last name."""
    return (*key[:-1], prefix + key[-1])


def require_new(batch: Batch, keys: Iterable[Key], prefix: str) -> None:
    """Refuse keys that the batch has already under the prefix."""
    for key in keys:
        if add_prefix(key, prefix) in batch:
            raise MolbatchError(
                f"The data already has {show_key(add_prefix(key, prefix))}, and predictions never "
                "replace a field. Choose another prefix, as in prefix='new_' (--prefix new_)."
            )


def add_with_prefix(batch: Batch, result: Batch, prefix: str) -> Batch:
    """Return a batch with the fields of `result`, which is for the same molecules, added."""
    require_new(batch, result.fields, prefix)
    units = {add_prefix(key, prefix): unit for key, unit in result.meta.units.items()}
    return batch.with_fields(
        {add_prefix(key, prefix): column for key, column in result.fields.items()},
        offsets={} if "atoms" in batch.offsets else result.offsets,
        presence={
            add_prefix(key, prefix): held
            for key, held in result.presence.items()
            if key in result.fields
        },
        meta=replace(batch.meta, units={**batch.meta.units, **units}),
    )
