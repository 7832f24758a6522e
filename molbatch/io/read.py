"""Reading any source: whole, as a stream of chunks, or in pieces that workers share.

A source is divided into pieces, whose formats parse them into records. All records are surveyed
before any is packed, so that each field gets one type however the source was divided.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Unpack, cast

import numpy as np
import torch
from tensordict import LazyStackedTensorDict

from molbatch.errors import MolbatchError
from molbatch.io import labels, streams
from molbatch.io.field_types import build_batch, drop_unheld
from molbatch.io.formats import (
    Format,
    format_of_filename,
    format_of_folder,
    format_to_read,
    look_up_format,
    owner_of,
)
from molbatch.io.formats.ase_files import LOG_SUFFIXES, is_known_log
from molbatch.io.formats.smiles import SMILES, Listed, cut_listed, listed_smiles, read_listed
from molbatch.io.labels import LabelSurvey
from molbatch.io.named_matrices import move_matrices
from molbatch.io.records import FORMAT_UNITS, HYDROGENS, NO_UNITS, Records
from molbatch.io.repair import repair_structures
from molbatch.io.report import Place, ReadReport, bad_record
from molbatch.io.streams import Entry, Paths
from molbatch.io.units import check_unit_options
from molbatch.options import ReadKeywords, ReadOptions
from molbatch.ragged import Batch, as_layout, join

# Files below _SMALL_BYTES share a piece, of up to this many files and this much work in xyz bytes.
_SMALL_BYTES = 64 << 10
_GROUP_FILES, _GROUP_BYTES = 2048, 2 << 20
_NOT_DATA = re.compile(r"(readme|licen[sc]e|citation)[^/]*$|\.(md|rst|py|sh|pdf|png)$", re.I)


# The repr is a stored format: a conversion names its staged parts by it, and resumes by name.
@dataclass(frozen=True)
class Piece:
    """One unit of work: some whole files, or a span of one.

    Attributes:
        paths: One file or store, or several small files. SMILES in memory have none.
        span: Which part of the one file, in its format's own terms; None for all of it.
        alone: Whether the source is one file, which therefore cannot be skipped.
        survey: The fields of the whole source.
        report: What planning found to report. Only the first piece has it.
    """

    paths: tuple[Path, ...]
    span: object = None
    alone: bool = False
    survey: LabelSurvey = field(default_factory=LabelSurvey, compare=False, repr=False)
    report: ReadReport | None = field(default=None, compare=False, repr=False)

    @property
    def path(self) -> Path:
        return self.paths[0]


Map = Callable[[Callable[[Piece], LabelSurvey], list[Piece]], Iterable[LabelSurvey]]


def read(source: Paths, **options: Unpack[ReadKeywords]) -> LazyStackedTensorDict:
    """Read molecules into a lazy stack, in eV and Å. For large sets, use `mb.Dataset`.

    Args:
        source: A file, archive, folder, glob or store, or a list of them. With format="smiles" it
            may also be a list of SMILES.
        **options: energy_key, forces_key, gradient_key, stress_key, virial_key and charge_key name
            labels that have no usual name, and positions_key, numbers_key and cell_key the arrays
            of a structure. energy_unit, length_unit, stress_unit, stress_sign, elements and
            encoding give what the file does not. matrices lists the atom-by-atom matrices to keep.
            The others are format, on_error ("raise" or "skip"), repair, bonds, and for SMILES
            smiles_key, conformers and embed_seed.
    """
    return as_layout(read_packed(streams.list_column(source), ReadOptions.of(**options)), "lazy")


def read_packed(source: object, options: ReadOptions, report: ReadReport | None = None) -> Batch:
    """Read a whole source as one batch. Each file is parsed once."""
    check_unit_options(options)
    own_report, survey = ReadReport(), LabelSurvey()
    chunks = []
    for piece in find_pieces(source, options, own_report, cut=False):
        for chunk in _parse_piece(piece, options, own_report):
            if isinstance(chunk, Records):
                survey.add(chunk)
            chunks.append(chunk)
    survey.check_keys(options, _describe(source), own_report)
    chunks.reverse()
    # Popping frees each raw chunk as soon as it is packed.
    raw = (chunks.pop() for _ in range(len(chunks)))
    batches = list(_pack_chunks(raw, survey, options, own_report))
    conclude(own_report, options, report)
    if not batches:
        return Batch(0, {}, {"atoms": torch.zeros(1, dtype=torch.long)})
    return batches[0] if len(batches) == 1 else join(batches)


def read_chunks(
    source: object, options: ReadOptions, report: ReadReport | None = None
) -> Iterator[Batch]:
    """Read a source in bounded memory. A first pass settles the types and finds bad records."""
    own_report = ReadReport()
    for piece in plan_pieces(source, options, cut=False):
        yield from read_piece(piece, options, own_report)
    conclude(own_report, options, report)


def plan_pieces(
    source: object, options: ReadOptions, map: Map = map, cut: bool = True
) -> list[Piece]:
    """Survey a source, and return its picklable pieces. `map` may spread the survey on workers."""
    check_unit_options(options)
    report, survey = ReadReport(), LabelSurvey()
    pieces = find_pieces(source, options, report, cut)
    for found in map(partial(_survey_piece, options=options), pieces):
        survey.merge(found)
    survey.check_keys(options, _describe(source), report)
    return [
        replace(piece, survey=survey, report=None if n else report)
        for n, piece in enumerate(pieces)
    ]


def read_piece(
    piece: Piece, options: ReadOptions, report: ReadReport | None = None
) -> Iterator[Batch]:
    """Read one planned piece. This warns of nothing: merge the reports and call `conclude`."""
    report = ReadReport() if report is None else report
    if piece.report is not None:
        report.merge(piece.report)
    yield from _pack_chunks(_parse_piece(piece, options, report), piece.survey, options, report)


def conclude(report: ReadReport, options: ReadOptions, total: ReadReport | None) -> None:
    """End a read: warn of what its report holds, and add that report to the caller's `total`."""
    labels.report_missing_labels(options, report)
    if total is not None:
        total.merge(report)
    report.warn()


def find_pieces(source: object, options: ReadOptions, report: ReadReport, cut: bool) -> list[Piece]:
    """List a source's files in order. Small ones are grouped, and with `cut` large ones divided."""
    if listed := listed_smiles(source, options):
        return [Piece((), span) for span in cut_listed(listed, cut)]
    paths = _find_files(source, options, report)
    pieces: list[Piece] = []
    group: list[Path] = []
    group_work, alone = 0, len(paths) == 1
    for path in paths:
        size = path.stat().st_size
        work = size * (format_of_filename(path.name) or Format).cost
        is_file = path.is_file() and not streams.is_archive(path.name)
        is_small = is_file and size < _SMALL_BYTES and work < _GROUP_BYTES
        if group and not (is_small and len(group) < _GROUP_FILES and group_work < _GROUP_BYTES):
            pieces.append(Piece(tuple(group), None, alone))
            group, group_work = [], 0
        if is_small:
            group.append(path)
            group_work += work
            continue
        spans: Sequence[object] = ()
        if cut and is_file:
            entry = replace(Entry.of(path), encoding=options.encoding)
            if (format := format_to_read(entry, options)).cut:
                spans = format.cut(replace(entry, report=report), options)
        pieces += [Piece((path,), span, alone) for span in spans or [None]]
    return [*pieces, Piece(tuple(group), None, alone)] if group else pieces


def _find_files(source: object, options: ReadOptions, report: ReadReport) -> list[Path]:
    """List the files and stores to read. A side file gives way to the one that it goes with."""
    paths: list[Path] = []
    others: list[Path] = []
    for matches, named in streams.expand_paths(source):
        found = [file for path in matches for file in _find_under(path, named)]
        data = [x for x in found if (named and x in matches) or _is_data(x, options) or x.is_dir()]
        # Beside other data, a log most often repeats it.
        data = data or [path for path in found if not options.format and is_known_log(path)]
        paths, others = paths + data, others + sorted(set(found) - set(data))
    listed = set(paths)
    for path in others:
        if path not in listed and owner_of(path) not in listed:
            _leave_out(str(path), report)
    paths = [path for path in paths if owner_of(path) not in listed]
    if repeats := [name for name, n in Counter(map(os.path.abspath, paths)).items() if n > 1]:
        report.caution(f"Named more than once, and read each time: {_describe(repeats)}.")
    owners = {
        path: streams.owner_of_table(path) for path in paths if streams.is_label_table(path.name)
    }
    paths = [owners.get(path) or path for path in paths if owners.get(path) not in listed]
    if not paths:
        raise MolbatchError(
            f"There is no file of a known format in {_describe(source)}. Name the files, or give "
            "their format with format= (--format)."
        )
    return paths


def _find_under(path: Path, is_named: bool = False) -> list[Path]:
    """List the files, and the folders that are one source, at or under a path."""
    if not path.is_dir():
        if not path.exists():
            raise MolbatchError(f"{path} is a link to a file that is missing. Mend or remove it.")
        return [path] if is_named or path.is_file() else []
    if format_of_folder(path):
        return [path]
    try:
        names = sorted(os.listdir(path), key=streams.natural_order)
    except OSError as error:
        raise MolbatchError(f"Cannot list {path}: {error.strerror}.") from error
    return [x for name in names if not streams.is_hidden(name) for x in _find_under(path / name)]


def _is_data(path: Path | str, options: ReadOptions) -> bool:
    """Return whether to read a file that was found in a folder or an archive, or by a glob."""
    name = str(path)
    if streams.is_archive(name) or streams.is_label_table(name):
        return True
    if (format := format_of_filename(name)) is None:
        return bool(options.format) and not _NOT_DATA.search(name)
    return not options.format or format is look_up_format(options.format) or bool(format.delegates)


def _leave_out(name: str, report: ReadReport) -> None:
    """Report a file that is not read, in one line for its kind, as there may be a million."""
    if _NOT_DATA.search(name) and format_of_filename(name) is None:
        return
    suffix = os.path.splitext(name)[1]
    advice = "to read them, give format="
    if suffix.lower() in LOG_SUFFIXES:
        advice = f'to read logs that lie beside other data, name them, as in "*{suffix}"'
    kind = f"*{suffix}" if suffix else "files without a suffix"
    report.left_out.setdefault(kind, f"not read as data, starting with {name}; {advice}")


def _describe(source: object) -> str:
    names = [str(one) for one in source] if isinstance(source, list | tuple) else [str(source)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _survey_piece(piece: Piece, options: ReadOptions) -> LabelSurvey:
    survey = LabelSurvey()
    format = format_of_folder(piece.path) if piece.paths and piece.path.is_dir() else None
    if not (format and format.is_standard):
        without_embedding = replace(options, conformers=0)
        for chunk in _parse_piece(piece, without_embedding, ReadReport()):
            if isinstance(chunk, Records):
                survey.add(chunk)
    return survey


def _parse_piece(
    piece: Piece, options: ReadOptions, report: ReadReport
) -> Iterator[Records | Batch]:
    """Yield a piece's records with their labels in shape, or else its finished batches."""
    for format, chunks in _open_files(piece, options, report):
        for chunk in chunks:
            if isinstance(chunk, Records):
                units = format.units if format else NO_UNITS
                chunk.dialects = [units if own is FORMAT_UNITS else own for own in chunk.dialects]
                move_matrices(chunk, options.matrices)
                labels.shape_labels(chunk, options)
                if chunk.bad and options.on_error == "raise":
                    first = min(chunk.bad)
                    raise bad_record(chunk.place(first), chunk.bad[first][0])
            yield chunk


def _open_files(
    piece: Piece, options: ReadOptions, report: ReadReport
) -> Iterator[tuple[Format | None, Iterable[Records | Batch]]]:
    """Yield the format and chunks of each file, or of each run of small files of one format."""
    if not piece.paths:
        yield SMILES, read_listed(cast(Listed, piece.span), options, report)
        return
    if piece.path.is_dir() and (format := format_of_folder(piece.path)):
        yield format, format.read(Entry.of(piece.path), options, None)
        return
    texts: list[tuple[str, bytes]] = []
    text_format, text_bytes = None, 0
    for entry in _list_entries(piece.paths, options, report):
        entry.encoding = options.encoding
        try:
            format = format_to_read(entry, options)
            entry.report = report  # Only now, or a look at a binary file would report an encoding.
            text, chunks = _open_file(entry, format, options, piece.span)
        except MolbatchError as error:
            if options.on_error != "skip" or (piece.alone and entry.path):
                raise
            format, text, chunks = None, b"", [_unreadable_file(entry, str(error).rstrip("."))]
        if texts and (not text or format is not text_format or text_bytes >= _GROUP_BYTES):
            yield _parse_texts(text_format, texts, options)
            texts, text_bytes = [], 0
        if text:
            texts.append((entry.name, text))
            text_format, text_bytes = format, text_bytes + len(text)
        else:
            yield format, chunks
        if options.encoding and format and not entry.encodings and piece.span is None:
            report.caution(f"encoding= does not apply to {format.name} files, so it was not used.")
    if texts:
        yield _parse_texts(text_format, texts, options)


def _open_file(
    entry: Entry, format: Format, options: ReadOptions, span: object
) -> tuple[bytes, Iterable[Records | Batch]]:
    """Return the text of a small file, to be parsed with others, or else the file's chunks."""
    if format.is_standard:
        return b"", format.read(entry, options, span)
    chunks: Iterator[Records | Batch] = iter(())
    is_small = entry.size < _SMALL_BYTES and streams.bare_name(entry.name) == entry.name
    if not (format.read_together and is_small):
        chunks = format.read(entry, options, span)
    elif (text := b"".join(entry.blocks(_GROUP_BYTES))).strip():
        return text, ()
    # A file that fails before its first chunk can still be skipped as a whole.
    first = next(chunks, None) or _unreadable_file(entry, "the file holds no molecules")
    return b"", chain([first], chunks)


def _parse_texts(
    format: Format | None, texts: list[tuple[str, bytes]], options: ReadOptions
) -> tuple[Format, list[Records]]:
    assert format and format.read_together
    return format, [format.read_together(texts, options)]


def _unreadable_file(entry: Entry, reason: str) -> Records:
    """Return one bad record that stands for a whole file."""
    chunk = Records([entry.name], [0], [0], {"atoms": np.zeros(1, np.int64)}, [NO_UNITS])
    chunk.reject(0, reason)
    return chunk


def _list_entries(
    paths: Iterable[Path], options: ReadOptions, report: ReadReport
) -> Iterator[Entry]:
    """Yield each file, or in place of an archive those of its members that are data."""
    for path in paths:
        if not streams.is_archive(path.name):
            yield Entry.of(path)
            continue
        found = False
        for member in streams.list_members(Entry.of(path)):
            if streams.is_archive(member.name):
                report.left_out[member.name] = "it is an archive inside an archive; unpack it"
            elif not _is_data(member.name, options):
                _leave_out(member.name, report)
            elif not streams.is_label_table(member.name):
                found = True
                yield member
        if not found:
            raise MolbatchError(
                f"There is no file of a known format in {path}. Give format= (--format), which "
                'for the logs of any programs is "ase".'
            )


def _pack_chunks(
    chunks: Iterable[Records | Batch], survey: LabelSurvey, options: ReadOptions, report: ReadReport
) -> Iterator[Batch]:
    """Yield the good records as batches in molbatch's keys and units, and report the bad ones."""
    place: Callable[[int], Place]
    for chunk in chunks:
        if isinstance(chunk, Records):
            for frame, (reason, _) in sorted(chunk.bad.items()):
                report.skip(chunk.place(frame), reason)
            report.left_out |= chunk.left_out
            for caution in chunk.cautions:
                report.caution(caution)
            kept = [frame for frame in range(len(chunk)) if frame not in chunk.bad]
            if not kept:
                continue
            batch = build_batch(chunk, survey, report).with_batch_indices()
            dialects, place = chunk.dialects, partial(_place_of_kept, chunk, kept)
            if chunk.bad:
                batch = drop_unheld(batch.take(torch.tensor(kept)))
                dialects = [dialects[frame] for frame in kept]
            batch = labels.standardize(batch, dialects, place, survey, options, report)
        else:
            labels.report_stored_labels(chunk, options, report)
            batch, place = chunk, partial(_place_of_stored, report.molecules)
        labels.count_matrices(batch, options, report)
        if options.repair:
            batch = repair_structures(batch, place, options, report)
        if not options.bonds:
            batch = _without_bonds(batch, report)
        report.molecules += batch.size
        if batch.size:
            yield batch


def _without_bonds(batch: Batch, report: ReadReport) -> Batch:
    """Drop the bonds, and the fields of atoms that mean nothing without them."""
    if "bonds" not in batch.offsets:
        return batch
    for key in batch.meta.dependents([("bonds",)]):
        report.left_out[key[-1]] = "it points into the bonds, which bonds=False drops"
    return batch.without(["bonds", HYDROGENS, ("atoms", "aromatic"), ("atoms", "chirality")])


def _place_of_kept(chunk: Records, kept: list[int], position: int) -> Place:
    return chunk.place(kept[position])


def _place_of_stored(before: int, position: int) -> Place:
    return Place("the stored molecules", before + position + 1, None)
