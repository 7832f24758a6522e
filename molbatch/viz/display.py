"""What batches, datasets and audit reports look like in Jupyter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, Key
from molbatch.ragged import Batch
from molbatch.ragged.schema import Kind
from molbatch.viz import markup
from molbatch.viz.choosing import Collection
from molbatch.viz.distributions import bin_edges, draw_histogram
from molbatch.viz.figures import label, new_figure
from molbatch.viz.showing import cards

if TYPE_CHECKING:
    from molbatch.data.audit import Finding
    from molbatch.data.inspection import Inspection

# Showing a collection takes a moment whatever its size: past these, a sample stands for it.
_MOST_MOLECULES, _MOST_ATOMS = 5000, 500_000
_PICTURES, _PICTURE_SIZE, _MOST_ATOMS_DRAWN = 6, 120, 500
_FRAMES_LISTED, _FRAMES_DRAWN = 10, 4
_HEADER = ("field", "type", "unit", "finite range", "held by")


def batch_html(x: Any) -> str:
    """A packed batch or a lazy stack: its fields, its sizes and a few of its molecules."""
    try:
        collection = Collection(x)
        if isinstance(x, Batch):
            if x.device.type != "meta":
                where = "" if x.device.type == "cpu" else f" on {x.device}"
                return _summary("Batch", collection, where)
        else:
            shape = "" if x.batch_dims == 1 else f" in shape {list(x.batch_size)}"
            return _summary("LazyStack", collection, shape)
    except MolbatchError:
        pass  # A lazy stack may hold fields that have no packed form, and its repr knows those.
    return f"<pre>{'<br>'.join(map(markup.text, repr(x).splitlines()))}</pre>"


def dataset_html(data: Dataset) -> str:
    """A dataset: its fields, its sizes and a few of its molecules."""
    return _summary("Dataset", Collection(data))


def inspection_html(report: Inspection) -> str:
    """An audit: what the dataset holds, then each finding with pictures of frames at fault."""
    found = markup.plural(len(report.findings), "finding") if report.findings else "nothing found"
    title = f"<div><b>Audit</b> of {markup.plural(report.molecules, 'molecule')}: {found}</div>"
    collection = Collection(report.data)
    sample = collection.gather(_sample(collection), [("atoms", "batch")])
    table = markup.table(_HEADER, _inspected_rows(report))
    notes = [f"{report.periodic:,} periodic."] if report.periodic else []
    if report.elements:
        notes.append("Atoms: " + ", ".join(f"{s} {n:,}" for s, n in report.elements.items()))
    if sample.size < len(collection):
        notes.append(f"The histogram is of {sample.size:,} molecules picked at random.")
    body = markup.beside(table, _histogram(sample))
    body += "".join(map(markup.note, [*notes, *report.report.lines()]))
    body += "".join(_finding(finding, report.data) for finding in report.findings)
    return f"<div>{title}{body}</div>"


def _finding(finding: Finding, data: Dataset) -> str:
    frames = [str(frame) for frame in finding.frames[:_FRAMES_LISTED]]
    if finding.same_as:
        frames = [f"{frame} = {same}" for frame, same in zip(frames, finding.same_as, strict=False)]
    listed = ", ".join(frames + ["…"] * (len(finding.frames) > len(frames)))
    drawn = finding.frames[:_FRAMES_DRAWN]
    return (
        '<div style="border-left:3px solid #d9730d;padding-left:10px;margin:10px 0">'
        f"<b>{markup.text(finding.check)}</b> in {markup.plural(len(finding.frames), 'frame')}: "
        f"{listed}<div>{markup.text(finding.message)}</div>"
        f"{_pictures(data.gather(drawn), drawn)}</div>"
    )


def _inspected_rows(report: Inspection) -> Iterator[list[str]]:
    for level in (None, *report.levels):
        if level is not None:
            rows = report.levels[level]
            yield [
                f"{level}: {markup.plural(rows['total'], 'row')}, {_each(rows['min'], rows['max'])}"
            ]
        for one in report.fields:
            if one.level == level:
                name, kind = ".".join(one.key[1:] if level else one.key), Kind(one.dtype, one.shape)
                bounds = "" if one.min is None else _between(one.min, one.max)
                yield [
                    name,
                    str(kind),
                    one.unit or "",
                    bounds,
                    _share(one.present, report.molecules),
                ]


def _summary(kind: str, collection: Collection, detail: str = "") -> str:
    total = len(collection)
    title = f"<div><b>{kind}</b> of {markup.plural(total, 'molecule')}{markup.text(detail)}</div>"
    positions = _sample(collection)
    batch = collection.gather(positions)
    sampled = batch.size < total
    body = markup.beside(markup.table(_HEADER, _field_rows(batch, sampled)), _histogram(batch))
    if sampled:
        body += markup.note(f"The table and the sizes are of {batch.size:,} picked at random.")
    spread = np.unique(np.linspace(0, batch.size - 1, min(batch.size, _PICTURES)).astype(int))
    if batch.present(NUMBERS).any():
        body += _pictures(batch[spread], positions[spread].tolist())
    return f"<div>{title}{body}</div>"


def _sample(collection: Collection) -> np.ndarray:
    """Sorted positions: all, or a seeded sample, as a stride could fall in step with the data."""
    total = len(collection)
    positions = np.random.default_rng(0).choice(total, min(total, _MOST_MOLECULES), replace=False)
    if isinstance(collection.held, Dataset) and "atoms" in collection.held.levels:
        atoms = collection.gather(positions, [("atoms", "batch")]).counts().numpy().cumsum()
        positions = positions[: 1 + np.searchsorted(atoms, _MOST_ATOMS)]
    return np.sort(positions)


def _pictures(batch: Batch, positions: list[int]) -> str:
    drawn = cards(batch, positions, "still", _PICTURE_SIZE, most_atoms=_MOST_ATOMS_DRAWN)
    return f"<div>{drawn}</div>"


def _histogram(batch: Batch) -> str:
    counts = batch.counts().numpy() if "atoms" in batch.offsets else np.zeros(0)
    if len(np.unique(counts)) < 2:
        return ""
    figure = new_figure(3.2, 1.9)
    axes = figure.add_subplot()
    draw_histogram(axes, counts, bin_edges(counts))
    label(axes, "", "atoms", "molecules")
    return markup.image(figure._repr_png_(), "png", "histogram of sizes", 320)


def _field_rows(batch: Batch, sampled: bool) -> Iterator[list[str]]:
    for level in (None, *batch.offsets):
        if level is not None:
            yield [_level_heading(batch, level, sampled)]
        for key, column in batch.fields.items():
            if batch.level_of(key) != level:
                continue
            name, unit = ".".join(key[1:] if level else key), batch.meta.units.get(key, "")
            share = _share(int(batch.present(key).sum()), batch.size)
            share = "all sampled" if sampled and share == "all" else share
            yield [name, str(Kind.of(column)), unit, _range(batch, key), share]


def _level_heading(batch: Batch, level: str, sampled: bool) -> str:
    parts = [] if sampled else [markup.plural(batch.rows(level), "row")]
    if batch.size:
        parts.append(_each(*map(int, batch.counts(level).aminmax())))
    if level == "pairs" and batch.meta.cutoff is not None:
        parts.append(f"within {batch.meta.cutoff:g} Å")
    return f"{level}: {', '.join(parts)}"


def _range(batch: Batch, key: Key) -> str:
    """The least and the greatest of the values that are present, or the first few if text."""
    column, level, held = batch.fields[key], batch.level_of(key), batch.present(key)
    held = held[batch.batch_ids(level)] if level else held
    if not isinstance(column, Tensor):
        distinct = list(dict.fromkeys(map(str, column[held.numpy()])))
        first = [entry if len(entry) <= 16 else entry[:15] + "…" for entry in distinct[:3]]
        return ", ".join(first + ["…"] * (len(distinct) > 3))
    values = column[held].ravel()
    if values.is_complex():
        return ""
    numbers = (values.double() if values.is_floating_point() else values).numpy()
    finite = numbers[np.isfinite(numbers)]
    parts = [_between(finite.min().item(), finite.max().item())] if finite.size else []
    if finite.size < numbers.size:
        parts.append(f"{numbers.size - finite.size:,} not finite")
    return "; ".join(parts)


def _between(*bounds: Any) -> str:
    words = [f"{bound:.6g}" if isinstance(bound, float) else str(bound) for bound in bounds]
    return " to ".join(dict.fromkeys(words))


def _each(low: int, high: int) -> str:
    return f"{_between(low, high)} each"


def _share(held: int, total: int) -> str:
    return "all" if held == total else f"{held:,} of {total:,}"
