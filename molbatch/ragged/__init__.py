"""This package holds ragged batches in four layouts, and knows no chemistry.

Each line of modules imports only from the lines above it:

    meta, tensordicts, columns, jagged    keys, declarations, and the tensors of one field
    matrices                              the rows of atom-by-atom fields
    molecule, collation                   one molecule, and many as columns
    packed, summary, batch, schema        the packed layout, which is the ground truth
    nested, padded, layouts, lazy         the other layouts, and the conversions
    editing, segments, vmap, history      the operations on any layout
    methods/                              tensordict's own methods, made right for molecules
"""

from molbatch.ragged import methods  # noqa: F401 (It installs them on the classes.)
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, blank_rows, offsets_of, segment_sum, text_column
from molbatch.ragged.editing import as_layout, cat, equal, like, select, stack, to
from molbatch.ragged.history import History
from molbatch.ragged.layouts import (
    Layout,
    MoleculeList,
    Molecules,
    MoleculesLike,
    SameLayout,
    batch_ids,
    counts,
    densify,
    layout_of,
    mask,
    pack,
    pad,
    present,
    unbind,
)
from molbatch.ragged.lazy import LazyStack
from molbatch.ragged.meta import KeyLike, Meta, as_key, as_keys, missing_field, show_key
from molbatch.ragged.packed import join
from molbatch.ragged.segments import broadcast, max_by_molecule, reduce, softmax, sum_by_molecule
from molbatch.ragged.vmap import vmap

__all__ = [
    "Batch",
    "Column",
    "History",
    "KeyLike",
    "Layout",
    "LazyStack",
    "Meta",
    "MoleculeList",
    "Molecules",
    "MoleculesLike",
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
