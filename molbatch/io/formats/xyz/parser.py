"""Parsing a block of xyz frames into records, and finding the frames that are bad."""

from __future__ import annotations

import re
from itertools import dropwhile

import numpy as np

from molbatch.io.formats.xyz.atom_lines import AtomLines, Property, parse_layout
from molbatch.io.formats.xyz.blocks import Block
from molbatch.io.formats.xyz.comments import BARE_ENERGY, CP2K, QM9, Comments
from molbatch.io.formats.xyz.scanning import BLANK
from molbatch.io.named_cells import as_cells
from molbatch.io.parsing import atomic_number, parse_float
from molbatch.io.records import (
    FORMAT_UNITS,
    MAX_ATOMS,
    BadRecord,
    FieldPart,
    Record,
    Records,
    rows_of_spans,
)
from molbatch.keys import CELL, PBC, POSITIONS
from molbatch.options import ReadOptions

_PLAIN = [Property("species", "S", 1), Property("pos", "R", 3)]
_CELL_VECTOR = re.compile(r"VEC([123])\s", re.IGNORECASE)
# CP2K's files of positions, forces and velocities differ in nothing but their names and numbers.
_CP2K_VECTORS = re.compile(r"-(frc|vel)-(?:r-)?[0-9_-]+\.xyz(\.\w+)?$", re.IGNORECASE)
_SHORTEST_BOND = 0.6  # Å


class BlockParser:
    """The parser of one block of B frames. A frame's body is its lines with text below the comment.

    Attributes:
        filled: The lines that are not blank.
        owners: [B] which of the block's files each frame is in.
        bodies: [B] where each body starts in `filled`.
        promised, found: [B] the atoms that each header promises, and the lines of each body.
        whole: [B] whether each frame has at least the lines that it promises.
    """

    def __init__(self, block: Block) -> None:
        self.block, self.lines = block, block.lines
        self.filled = np.flatnonzero(self.lines.counts[: block.stop] != BLANK)
        self._measure_frames()
        if lost := self._find_lost_headers():
            block.headers = np.union1d(block.headers, lost)
            self._measure_frames()
        headers, owners = block.headers, self.owners
        before = np.array([origin[1:] for origin in block.origins])[owners]
        numbers = np.arange(len(headers)) - np.searchsorted(owners, owners) + before[:, 1] + 1
        self.chunk = Records(
            files=[block.origins[owner].file for owner in owners.tolist()],
            numbers=numbers,
            lines=headers - block.firsts[owners] + before[:, 0] + 1,
            counts={"atoms": np.where(self.whole, self.promised, 0)},
            dialects=[FORMAT_UNITS] * len(headers),
        )

    def _measure_frames(self) -> None:
        block, headers = self.block, self.block.headers
        self.owners = np.searchsorted(block.firsts, headers, "right") - 1
        file_ends = np.append(block.firsts[1:], block.stop)[self.owners]
        self.ends = np.minimum(np.append(headers[1:], block.stop), file_ends)
        self.promised = self.lines.counts[headers]
        self.bodies = np.searchsorted(self.filled, np.minimum(headers + 2, self.ends))
        self.found = np.searchsorted(self.filled, self.ends) - self.bodies
        self.whole = (self.promised >= 0) & (self.promised <= self.found)
        self.whole &= (self.promised <= MAX_ATOMS) & (headers + 1 < self.ends)

    def _trailing_lines(self, frame: int) -> list[int]:
        """Return the lines of a frame's body that follow its promised atoms."""
        body = self.bodies[frame]
        return self.filled[body + self.promised[frame] : body + self.found[frame]].tolist()

    def _overlong_frames(self) -> list[int]:
        return np.flatnonzero(self.whole & (self.found > self.promised)).tolist()

    def _find_lost_headers(self) -> list[int]:
        """Return the lines after a whole frame that are no atoms. Each starts a bad record."""
        lost = []
        for frame in self._overlong_frames():
            trailing = self._trailing_lines(frame)
            if self.lines[self.block.headers[frame] + 1].startswith("gdb"):
                trailing = trailing[3:] if len(trailing) < 5 else trailing[-1:]
                trailing = [] if _is_atom(self.lines[self._trailing_lines(frame)[0]]) else trailing
            trailing = list(dropwhile(lambda n: _CELL_VECTOR.match(self.lines[n]), trailing))
            if trailing and not _is_atom(self.lines[trailing[0]]):
                lost.append(trailing[0])
        return lost

    def parse(self, options: ReadOptions, any_vectors: bool = False) -> Records:
        """Return the records. With `any_vectors`, the "positions" may be forces or velocities."""
        chunk, lines = self.chunk, self.lines
        for frame in np.flatnonzero(~self.whole).tolist():
            chunk.reject(frame, self._describe_fault(frame))
        below = np.minimum(self.block.headers + 1, len(lines) - 1)
        starts = lines.starts[below]
        bounds = zip(
            starts.tolist(), np.where(self.whole, lines.ends[below], 0).tolist(), strict=True
        )
        comments = Comments([lines.data[start:end] for start, end in bounds], chunk, options)
        _name_geometry(chunk, options)
        for frame, (reason, line) in chunk.bad.items():
            if self.whole[frame] and line is None:
                chunk.bad[frame] = (reason, int(chunk.lines[frame]) + 1)
        self._read_footers()
        rows = self.filled[rows_of_spans(self.bodies, chunk.counts["atoms"])]
        self._read_atoms(AtomLines(lines, rows, chunk, self._line_in_file, options), comments)
        if not any_vectors:
            self._reject_other_vectors(comments.from_ipi)
        if doubts := [line for line in self.block.unended if self._check_last_number(line, rows)]:
            file = chunk.files[int(np.searchsorted(self.block.headers, doubts[0], "right")) - 1]
            others = f" (like {len(doubts) - 1} more)" if len(doubts) > 1 else ""
            chunk.cautions.append(
                f"{file}{others} ends in {lines[doubts[0]].split()[-1]!r} without a newline, so "
                "that number may be cut off. If it is whole, end the file with a newline."
            )
        return chunk

    def _describe_fault(self, frame: int) -> str:
        promised, header = self.promised[frame], self.lines[self.block.headers[frame]]
        if promised < 0:
            return f"expected the number of atoms, but the line is {header[:60]!r}"
        if promised > MAX_ATOMS:
            return f"the header claims {header[:30]} atoms, and the limit is {MAX_ATOMS:,}"
        return (
            f"the header promises {promised} atoms, but {self.found[frame]} lines follow the "
            "comment line; the frame is cut off, or its count is wrong"
        )

    def _line_in_file(self, line: int) -> int:
        owner = int(np.searchsorted(self.block.firsts, line, "right")) - 1
        return int(line - self.block.firsts[owner]) + self.block.origins[owner].lines + 1

    def _reject_other_vectors(self, from_ipi: np.ndarray) -> None:
        """Reject the frames in which CP2K or i-PI wrote forces or velocities, not positions."""
        chunk = self.chunk
        from_cp2k = [n for n, dialect in enumerate(chunk.dialects) if dialect is CP2K]
        if not from_cp2k and not len(from_ipi):
            return
        counts, wrong = chunk.counts["atoms"], np.zeros(len(chunk), dtype=bool)
        for frames, values, *_ in chunk.parts.get(POSITIONS, ()):
            if len(filled := frames[counts[frames] > 0]):
                starts = np.cumsum(counts[filled]) - counts[filled]
                extent = np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
                wrong[filled] = np.linalg.norm(extent, axis=1) < _SHORTEST_BOND
        wrong &= counts > 1
        for frame in (*from_cp2k, *from_ipi.tolist()):
            if wrong[frame] or _CP2K_VECTORS.search(chunk.files[frame]):
                chunk.reject(
                    frame,
                    "these are a program's forces or velocities, not positions. Read the file of "
                    "positions that was written with it",
                )

    def _read_cell_vectors(self, frame: int, trailing: list[int]) -> Record:
        """Return the cell that the lines VEC1 to VEC3 give, which is periodic along those only."""
        cell, pbc = np.zeros((3, 3)), np.zeros(3, dtype=bool)
        for axis, line in enumerate(trailing):
            label, *words = self.lines[line].split()
            vector = [parse_float(word) for word in words]
            if axis > 2 or label.upper() != f"VEC{axis + 1}" or len(vector) != 3 or None in vector:
                reason = "the cell must be the lines VEC1 to VEC3 in order, with 3 numbers each"
                self.chunk.reject(frame, reason, self._line_in_file(line))
                break
            cell[axis], pbc[axis] = vector, True
        # ASE writes these lines beside Lattice and pbc, which say the same or more.
        fields = {CELL: cell, PBC: pbc}
        for key in CELL, PBC:
            if any(frame in part.frames for part in self.chunk.parts.get(key, ())):
                del fields[key]
        return Record(fields)

    def _read_footers(self) -> None:
        """Read cell vectors and QM9's footers, and reject other frames that are too long."""
        found = {}
        for frame in self._overlong_frames():
            trailing = self._trailing_lines(frame)
            if _CELL_VECTOR.match(self.lines[trailing[0]]):
                found[frame] = self._read_cell_vectors(frame, trailing)
                continue
            if self.chunk.dialects[frame] is not QM9 or _is_atom(self.lines[trailing[0]]):
                reason = (
                    f"more than the {self.promised[frame]} atoms that the header promises follow"
                )
                self.chunk.reject(frame, reason, self._line_in_file(trailing[0]))
                continue
            words = [self.lines[line].split() for line in trailing]
            frequencies = [parse_float(word) for word in words[0]]
            if len(words) != 3 or None in frequencies or list(map(len, words[1:])) != [2, 2]:
                reason = "a QM9 footer has a line each of frequencies, SMILES and InChI"
                self.chunk.reject(frame, reason, self._line_in_file(trailing[0]))
                continue
            names = [("smiles",), ("smiles_relaxed",), ("inchi",), ("inchi_relaxed",)]
            found[frame] = Record(
                {("modes", "frequencies"): np.array(frequencies)}, {"modes": len(frequencies)}
            )
            found[frame].fields.update(zip(names, words[1] + words[2], strict=True))
        self.chunk.add_fields(found)

    def _read_atoms(self, atoms: AtomLines, comments: Comments) -> None:
        groups: dict[tuple[int, str], list[int]] = {}
        plain = np.flatnonzero(self.whole & (comments.layout_of < 0))
        for frame, width in zip(plain.tolist(), atoms.first_widths()[plain].tolist(), strict=True):
            dialect, name = self.chunk.dialects[frame], "extra_columns"
            if dialect is QM9:
                name, width = "mulliken_charges", 5
            elif dialect is BARE_ENERGY and width == 7:
                name = "forces"
            groups.setdefault((width - 4, name), []).append(frame)
        for (extra, name), frames in groups.items():
            if extra > 0 and name == "extra_columns":
                self.chunk.cautions.append(
                    "Unnamed columns follow the positions. They are the per-atom field "
                    "'extra_columns'; if they are forces, give forces_key=\"extra_columns\"."
                )
            more = [Property(name, "R", extra)] if extra > 0 else []
            self._read_layout(atoms, np.array(frames), [*_PLAIN, *more])
        for number, text in enumerate(comments.layouts):
            self._read_layout(atoms, np.flatnonzero(comments.layout_of == number), text)

    def _read_layout(
        self, atoms: AtomLines, frames: np.ndarray, layout: list[Property] | str
    ) -> None:
        try:
            atoms.read(frames, parse_layout(layout) if isinstance(layout, str) else layout)
        except BadRecord as error:
            for frame in frames.tolist():
                self.chunk.reject(frame, error.args[0], int(self.chunk.lines[frame]) + 1)

    def _check_last_number(self, line: int, rows: np.ndarray) -> bool:
        """Return whether the last number of a file without a last newline may have lost digits.

        One that is plainly short of its column makes a bad record.
        """
        row = int(np.searchsorted(rows, line))
        if row == len(rows) or rows[row] != line:
            return False
        frame = int(np.searchsorted(self.block.headers, line, "right")) - 1
        first = self.block.firsts[self.owners[frame]]
        lines = [self.lines[n] for n in rows[max(row - 8, 0) : row + 1] if n >= first]
        *words, word = ("".join(text.split()[-1:]) for text in lines)
        *above, last = (len(re.sub(r"^[^.]*", "", text)) for text in (*words, word))
        # Short decimals are typed by hand, and long ones of mixed length are Python's.
        fixed_width = len(set(above)) == 1 and last < above[0] and above[0] > 5
        if fixed_width or (len(above) > 3 and min(above) > 14 and last < 11):
            self.chunk.reject(
                frame,
                "the file ends in the middle of a number, so it is cut off (if it is whole, end "
                "it with a newline)",
                self._line_in_file(line),
            )
        fills_column = last > 5 and set(above) == {last}
        return not (fills_column or frame in self.chunk.bad or parse_float(word) is None)


def _is_atom(line: str) -> bool:
    words = line.split()
    if len(words) < 4 or "." in words[0] or atomic_number(words[0]) is None:
        return False
    return parse_float(words[1]) is not None


def _name_geometry(chunk: Records, options: ReadOptions) -> None:
    """Turn the keys Lattice and pbc into the fields cell and pbc."""
    parts = chunk.parts
    found = {key: parts.pop(key) for key in list(parts) if key[0].lower() in ("lattice", "pbc")}
    if CELL in parts and options.cell_key != "cell":
        chunk.cautions.append("The key 'cell' is now 'original_cell': extxyz's cell is Lattice.")
    if CELL in parts:
        parts["original_cell",] = parts.pop(CELL)
    for key, members in found.items():
        if key[0] == options.cell_key:
            chunk.used_options.add("cell_key")
        for part in members:
            values = part.values.reshape(len(part.frames), -1)
            if key[0].lower() == "pbc":
                sound = part.kind in "bi" and values.shape[1] in (1, 3)
                if sound:
                    pbc = np.broadcast_to(values != 0, (len(values), 3))
                    parts.setdefault(PBC, []).append(FieldPart(part.frames, pbc))
            elif sound := part.kind in "if" and values.shape[1] in (3, 9):
                chunk.add(CELL, part.frames, as_cells(values))
            wanted = "three of T and F" if key[0].lower() == "pbc" else "9 numbers, or 3 lengths"
            for frame in [] if sound else part.frames:
                chunk.reject(frame, f"{key[0]} must be {wanted}")
