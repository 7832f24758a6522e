"""Reading any source: whole, as a stream of chunks, or in pieces that workers share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import LazyStackedTensorDict

from molbatch.io import units
from molbatch.io.field_types import Schema, build_batch, check_keys
from molbatch.io.labels import pruned, standardised
from molbatch.io.names import LABELS, chosen_key, means_none
from molbatch.io.records import Records
from molbatch.io.report import Place, ReadReport, bad_record
from molbatch.io.shaping import shape_labels
from molbatch.io.tasks import Piece, describe, find_pieces, raw_chunks
from molbatch.options import ReadOptions, spelled
from molbatch.ragged import Batch, as_layout, join

__all__ = ["Piece", "conclude", "plan_pieces", "read", "read_chunks", "read_packed", "read_piece"]


def read(source: Any, **options: Any) -> LazyStackedTensorDict:
    """Read molecules into a lazy stack, in eV and Å. For large sets, use `mb.Dataset`.

    Args:
        source: A file, archive, folder, glob or store, or a list of them.
        **options: energy_key, forces_key, gradient_key, stress_key and virial_key name labels that
            have no usual name. energy_unit, length_unit and stress_unit give units that the file
            does not. Also format, on_error ("raise" or "skip"), repair, and for SMILES smiles_key,
            conformers and embed_seed.
    """
    return as_layout(read_packed(source, ReadOptions.of(**options)), "lazy")


def read_packed(source: Any, options: ReadOptions, report: ReadReport | None = None) -> Batch:
    """A whole source as one batch. Each file is parsed once."""
    _check_units(options)
    account, schema = ReadReport(), Schema()
    chunks = []
    for piece in find_pieces(source, options, account, cut=False):
        for chunk in _shaped_chunks(piece, options, account):
            _survey(chunk, schema)
            chunks.append(chunk)
    _check_schema(schema, options, source, account)
    chunks.reverse()
    # Each raw chunk is freed as soon as it is finished.
    batches = list(_finished((chunks.pop() for _ in range(len(chunks))), schema, options, account))
    conclude(account, options, report)
    if not batches:
        return Batch(0, {}, {"atoms": torch.zeros(1, dtype=torch.long)})
    return batches[0] if len(batches) == 1 else join(batches)


def read_chunks(
    source: Any, options: ReadOptions, report: ReadReport | None = None
) -> Iterator[Batch]:
    """A source in bounded memory. A first pass settles the fields' types and finds bad records."""
    account = ReadReport()
    for piece in _planned(source, options, map, cut=False):
        yield from read_piece(piece, options, account)
    conclude(account, options, report)


def plan_pieces(
    source: Any, options: ReadOptions, map: Callable[..., Iterable[Any]] = map
) -> list[Piece]:
    """Picklable units of work, in order. `map` may spread the first pass over workers."""
    return _planned(source, options, map, cut=True)


def read_piece(
    piece: Piece, options: ReadOptions, report: ReadReport | None = None
) -> Iterator[Batch]:
    """The molecules of one piece. It warns of nothing: merge the reports and call `warn`."""
    report = ReadReport() if report is None else report
    if piece.account is not None:
        report.merge(piece.account)
    yield from _finished(_shaped_chunks(piece, options, report), piece.schema, options, report)


def _planned(
    source: Any, options: ReadOptions, map: Callable[..., Iterable[Any]], cut: bool
) -> list[Piece]:
    _check_units(options)
    account, schema = ReadReport(), Schema()
    pieces = find_pieces(source, options, account, cut)
    for found in map(partial(_survey_piece, options=options), pieces):
        schema.merge(found)
    _check_schema(schema, options, source, account)
    return [
        dataclasses.replace(piece, schema=schema, account=None if n else account)
        for n, piece in enumerate(pieces)
    ]


def _survey_piece(piece: Piece, options: ReadOptions) -> Schema:
    schema = Schema()
    if not piece.path.is_dir():
        unembedded = dataclasses.replace(options, conformers=0)
        for chunk in _shaped_chunks(piece, unembedded, ReadReport()):
            _survey(chunk, schema)
    return schema


def _shaped_chunks(
    piece: Piece, options: ReadOptions, report: ReadReport
) -> Iterator[Records | Batch]:
    for chunk in raw_chunks(piece, options, report):
        if isinstance(chunk, Records):
            shape_labels(chunk, options)
            if chunk.bad and options.on_error == "raise":
                first = min(chunk.bad)
                raise bad_record(_place(chunk, [first], 0), chunk.bad[first][0])
        yield chunk


def _survey(chunk: Records | Batch, schema: Schema) -> None:
    if isinstance(chunk, Records):
        schema.survey(chunk)


def _place(chunk: Records, frames: Sequence[int], position: int) -> Place:
    frame = frames[position]
    line = chunk.bad.get(frame, ("", None))[1] or chunk.lines[frame]
    return Place(chunk.files[frame], int(chunk.numbers[frame]) or None, int(line) or None)


def _finished(
    chunks: Iterable[Records | Batch], schema: Schema, options: ReadOptions, report: ReadReport
) -> Iterator[Batch]:
    for chunk in chunks:
        if isinstance(chunk, Records):
            for frame, (reason, _) in sorted(chunk.bad.items()):
                report.skip(_place(chunk, [frame], 0), reason)
            report.left_out |= chunk.left_out
            for caution in chunk.cautions:
                report.caution(caution)
            kept = [frame for frame in range(len(chunk)) if frame not in chunk.bad]
            if not kept:
                continue
            batch, dialects = (
                build_batch(chunk, schema, report).with_batch_indices(),
                chunk.dialects,
            )
            if chunk.bad:
                batch, dialects = (
                    pruned(batch.take(torch.tensor(kept))),
                    [dialects[n] for n in kept],
                )
            place: Callable[[int], Place] = partial(_place, chunk, kept)
            batch = standardised(batch, dialects, place, schema, options, report)
        else:
            batch, place = _stored(chunk, options, report), partial(_stored_place, report.molecules)
        if options.repair:
            from molbatch.io.repair import repaired

            batch = repaired(batch, place, options, report)
        report.molecules += batch.size
        if batch.size:
            yield batch


def _stored_place(before: int, molecule: int) -> Place:
    return Place("the stored molecules", before + molecule + 1, None)


def _stored(batch: Batch, options: ReadOptions, report: ReadReport) -> Batch:
    """A batch of a store or Parquet file, whose keys and units were settled when it was written."""
    given = [
        option.name
        for option in dataclasses.fields(options)
        if option.name.endswith(("_key", "_unit")) and getattr(options, option.name)
    ]
    if given:
        report.caution(
            f"Stores and Parquet files are in molbatch's own keys and units, so "
            f"{' and '.join(given)} did not apply to them."
        )
    for label in LABELS:
        key = ("atoms", label) if label == "forces" else (label,)
        if key in batch.fields:
            report.count_label(label, label, int(batch.present(key).sum()))
    return batch


def _check_units(options: ReadOptions) -> None:
    for name, powers in (
        ("energy", units.ENERGY),
        ("length", units.LENGTH),
        ("stress", units.STRESS),
    ):
        if (unit := getattr(options, f"{name}_unit")) is not None:
            units.checked_unit(unit, powers, f"{name}_unit")


def _check_schema(schema: Schema, options: ReadOptions, source: Any, report: ReadReport) -> None:
    if schema.forms:
        check_keys(schema, options, describe(source), report)


def conclude(account: ReadReport, options: ReadOptions, report: ReadReport | None) -> None:
    """End a read: warn of what `account` holds, and add it to the caller's report."""
    for label in LABELS:
        choice, frames = chosen_key(label, options), sum(account.labels.get(label, {}).values())
        if choice and not means_none(choice[1]) and frames < account.molecules:
            account.note(f"{account.molecules - frames} frames lack the {label} {choice[1]!r}.")
    was_parsed = "positions" in account.units  # Stores have a notice of their own.
    for option, labels in (("energy", LABELS), ("stress", ["stress"])):
        wanted = getattr(options, f"{option}_unit") and not chosen_key(option, options)
        if wanted and was_parsed and not any(account.labels.get(label) for label in labels):
            account.caution(
                f"{option}_unit was not used, as no {option} was found. If it has an unusual "
                f"name, give {spelled(f'{option}_key')}."
            )
    if report is not None:
        report.merge(account)
    account.warn()
