"""Ragged batches in four layouts. Nothing here knows any chemistry."""

from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, blank_rows, offsets_of, segment_sum, text_column
from molbatch.ragged.editing import cat, equal, join, select, stack, to
from molbatch.ragged.history import History
from molbatch.ragged.layouts import (
    Layout,
    Molecules,
    SameLayout,
    as_layout,
    batch_ids,
    counts,
    densify,
    layout_of,
    like,
    mask,
    pack,
    pad,
    present,
    unbind,
)
from molbatch.ragged.meta import KeyLike, Meta, as_key, as_keys, missing_field, show_key
from molbatch.ragged.segments import broadcast, max_by_molecule, reduce, softmax, sum_by_molecule
from molbatch.ragged.vmap import vmap

__all__ = [
    "Batch",
    "Column",
    "History",
    "KeyLike",
    "Layout",
    "Meta",
    "Molecules",
    "SameLayout",
    "as_key",
    "as_keys",
    "as_layout",
    "batch_ids",
    "blank_rows",
    "broadcast",
    "cat",
    "counts",
    "densify",
    "equal",
    "join",
    "layout_of",
    "like",
    "mask",
    "max_by_molecule",
    "missing_field",
    "offsets_of",
    "pack",
    "pad",
    "present",
    "reduce",
    "segment_sum",
    "select",
    "show_key",
    "softmax",
    "stack",
    "sum_by_molecule",
    "text_column",
    "to",
    "unbind",
    "vmap",
]
