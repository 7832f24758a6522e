"""Jupyter shows batches, datasets and audits as the HTML that is made here."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from molbatch.data.audit import Finding
from molbatch.data.dataset import Dataset
from molbatch.data.inspection import Inspection
from molbatch.data.opening import Indexable, gather_molecules, open_in_place
from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, Key
from molbatch.ragged import Batch, Meta, Molecules, layout_of
from molbatch.ragged.meta import MATRICES
from molbatch.ragged.padded import widths_of
from molbatch.ragged.schema import Kind
from molbatch.ragged.summary import FieldSummary, Summary, level_notes, present_values, unit_text
from molbatch.viz import markup
from molbatch.viz.data_plots import bin_edges, draw_histogram
from molbatch.viz.figures import label_axes, new_figure
from molbatch.viz.gallery import draw_cards

# Showing molecules takes a moment however many there are: past these, a sample stands for them.
_MOST_MOLECULES, _MOST_ATOMS = 5000, 500_000
_PICTURES, _PICTURE_SIZE, _MOST_ATOMS_DRAWN = 6, 120, 500
_FRAMES_DRAWN = 4
_HEADER = ("field", "type", "unit", "finite range", "held by")
_TITLES = {
    "packed": "Batch",
    "lazy": "LazyStack",
    "nested": "Nested batch",
    "padded": "Padded batch",
}
_COUNTS_ONLY = [("atoms", "batch")]


def batch_html(x: Molecules) -> str:
    """Return the fields, the sizes and a few molecules of any layout, or of one molecule."""
    try:
        molecules, detail = open_in_place(x), ""
        if isinstance(x, TensorDictBase) and x.batch_dims > 1:
            detail += f" in shape {list(x.batch_size)}"
        if layout_of(x) == "padded":
            widths = (f"{n} {level}" for level, n in widths_of(x).items() if level != MATRICES)
            detail += f", padded to {', '.join(widths)}"
        device = str(molecules.device) if isinstance(molecules, Batch) else "cpu"
        if device != "cpu":
            detail += f" on {device}"
        if device != "meta":
            lone = isinstance(x, TensorDictBase) and x.batch_dims == 0
            return _overview_html(None if lone else _TITLES[layout_of(x)], molecules, detail)
    except MolbatchError:
        pass  # A tensordict may hold fields that have no packed form, and its repr knows those.
    return f"<pre>{'<br>'.join(map(markup.text, repr(x).splitlines()))}</pre>"


def dataset_html(data: Dataset) -> str:
    """Return the fields, the sizes and a few molecules of a dataset."""
    return _overview_html("Dataset", data)


def inspection_html(report: Inspection) -> str:
    """Return what an audited dataset holds, then each finding with pictures of frames at fault."""
    found = markup.plural(len(report.findings), "finding") if report.findings else "nothing found"
    title = f"<div><b>Audit</b> of {markup.plural(report.molecules, 'molecule')}: {found}</div>"
    sample = report.data.gather(_sample_positions(report.data), _COUNTS_ONLY)
    ranges = {
        one.key: "" if one.min is None else _range_text(one.min, one.max) for one in report.fields
    }
    rows = _table_rows(report.molecules, report.levels, report.fields, ranges, report.data.meta)
    notes = [f"{report.periodic:,} periodic."] if report.periodic else []
    if report.elements:
        notes.append("Atoms: " + ", ".join(f"{s} {n:,}" for s, n in report.elements.items()))
    if sample.size < len(report.data):
        notes.append(f"The histogram is of {sample.size:,} molecules picked at random.")
    body = markup.columns(markup.table(_HEADER, rows), _histogram_html(sample))
    body += "".join(map(markup.note, [*notes, *report.report.lines()]))
    body += "".join(_finding_html(finding, report.data) for finding in report.findings)
    return f"<div>{title}{body}</div>"


def _finding_html(finding: Finding, data: Dataset) -> str:
    drawn = finding.frames[:_FRAMES_DRAWN]
    return (
        '<div style="border-left:3px solid #d9730d;padding-left:10px;margin:10px 0">'
        f"<b>{markup.text(finding.check)}</b> in {markup.plural(len(finding.frames), 'frame')}: "
        f"{finding.list_frames('…')}<div>{markup.text(finding.message)}</div>"
        f"{_pictures_html(data.gather(drawn), drawn)}</div>"
    )


def _overview_html(kind: str | None, molecules: Indexable, detail: str = "") -> str:
    """Return the overview of a kind of collection, or with None of a lone molecule."""
    total = len(molecules)
    what = f"<b>{kind}</b> of {markup.plural(total, 'molecule')}" if kind else "<b>Molecule</b>"
    title = f"<div>{what}{markup.text(detail)}</div>"
    positions = _sample_positions(molecules)
    batch = gather_molecules(molecules, positions)
    summary, sampled = Summary(Kind.of).add(batch), batch.size < total
    local = batch.with_local_indices()
    ranges = {key: _values_text(local, key) for key in batch.fields}
    rows = _table_rows(
        batch.size, summary.levels, summary.fields.values(), ranges, batch.meta, sampled
    )
    body = markup.columns(markup.table(_HEADER, rows), _histogram_html(batch))
    if sampled:
        body += markup.note(f"The table and the sizes are of {batch.size:,} picked at random.")
    spread = np.unique(np.linspace(0, batch.size - 1, min(batch.size, _PICTURES)).astype(int))
    if batch.present(NUMBERS).any():
        body += _pictures_html(batch[spread], positions[spread].tolist())
    return f"<div>{title}{body}</div>"


def _sample_positions(molecules: Indexable) -> np.ndarray:
    """Return all positions or a seeded sample, sorted. A stride could fall in step with data."""
    total = len(molecules)
    positions = np.random.default_rng(0).choice(total, min(total, _MOST_MOLECULES), replace=False)
    if isinstance(molecules, Dataset) and "atoms" in molecules.levels:
        atoms = molecules._source.sizes(positions, None).cumsum()
        positions = positions[: 1 + np.searchsorted(atoms, _MOST_ATOMS)]
    return np.sort(positions)


def _pictures_html(batch: Batch, positions: list[int]) -> str:
    drawn = draw_cards(batch, positions, "still", _PICTURE_SIZE, most_atoms=_MOST_ATOMS_DRAWN)
    return f"<div>{drawn}</div>"


def _histogram_html(batch: Batch) -> str:
    counts = batch.counts().numpy() if "atoms" in batch.offsets else np.zeros(0)
    if len(np.unique(counts)) < 2:
        return ""
    figure = new_figure(3.2, 1.9)
    axes = figure.add_subplot()
    draw_histogram(axes, counts, bin_edges(counts))
    label_axes(axes, "", "atoms", "molecules")
    return markup.image(figure._repr_png_(), "png", "histogram of sizes", 320)


def _table_rows(
    molecules: int,
    levels: Mapping[str, Mapping[str, int]],
    fields: Collection[FieldSummary],
    ranges: Mapping[Key, str],
    meta: Meta,
    sampled: bool = False,
) -> Iterator[list[str]]:
    """Yield a row for each field of a summary, with a heading before those of each level."""
    for level in (None, *levels):
        if level is not None:
            rows = levels[level]
            parts = [] if sampled else [markup.plural(rows["total"], "row")]
            if "min" in rows:
                parts.append(f"{_range_text(rows['min'], rows['max'])} each")
            parts += level_notes(meta, level)
            yield [f"{level}: {', '.join(parts)}"]
        for one in fields:
            if one.level == level:
                everyone = "all sampled" if sampled else "all"
                share = (
                    everyone if one.present == molecules else f"{one.present:,} of {molecules:,}"
                )
                yield [one.name, one.kind, unit_text(meta, one.key), ranges[one.key], share]


def _values_text(batch: Batch, key: Key) -> str:
    """Return the least and the greatest of a field's present values, or the first few of text."""
    column = batch.fields[key]
    if not isinstance(column, Tensor):
        distinct = list(dict.fromkeys(map(str, column[batch.present_rows(key).numpy()])))
        first = [entry if len(entry) <= 16 else entry[:15] + "…" for entry in distinct[:3]]
        return ", ".join(first + ["…"] * (len(distinct) > 3))
    if column.is_complex():
        return ""
    values = present_values(batch, key).ravel()
    numbers = (values.double() if values.is_floating_point() else values).numpy()
    finite = numbers[np.isfinite(numbers)]
    parts = [_range_text(finite.min().item(), finite.max().item())] if finite.size else []
    if finite.size < numbers.size:
        parts.append(f"{numbers.size - finite.size:,} not finite")
    return "; ".join(parts)


def _range_text(*bounds: object) -> str:
    words = [f"{bound:.6g}" if isinstance(bound, float) else str(bound) for bound in bounds]
    return " to ".join(dict.fromkeys(words))
