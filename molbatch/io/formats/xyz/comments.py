"""Parsing the comment lines of xyz frames: extxyz pairs, and the dialects of plain xyz."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from molbatch.io import units
from molbatch.io.formats.xyz.ipi import IPI_COMMENT, parse_ipi_comment
from molbatch.io.formats.xyz.scanning import distinct_spans, read_pairs, read_words
from molbatch.io.parsing import (
    JSON_PREFIX,
    Spelled,
    parse_extxyz_value,
    parse_float,
    parse_scalar,
)
from molbatch.io.records import (
    EXTRAS_KEY,
    NO_UNITS,
    BadRecord,
    Dialect,
    Record,
    Records,
    restore_extras,
    rows_of_spans,
)
from molbatch.keys import CHARGE, ENERGY, MULTIPLICITY, NAME
from molbatch.options import ReadOptions

_QM9_UNITS = {
    "A": "GHz", "B": "GHz", "C": "GHz", "mu": "debye", "alpha": "bohr^3", "homo": "hartree",
    "lumo": "hartree", "gap": "hartree", "r2": "bohr^2", "zpve": "hartree", "U0": "hartree",
    "U": "hartree", "H": "hartree", "G": "hartree", "Cv": "cal/(mol K)",
}  # fmt: skip
QM9 = Dialect(
    stated=(*_QM9_UNITS.items(), ("frequencies", "cm^-1"), ("length", "Å")),
    labels=(("energy", "U0"),),
    keeps_labels=True,
)
BARE_ENERGY = Dialect()
_HARTREE = Dialect(stated=(("energy", "hartree"),))
CP2K = Dialect(stated=_HARTREE.stated)
LAMMPS = Dialect()
_QM9_LINE = re.compile(rb"\s*gdb\s+[0-9]+(\s+\S+\s+[-+.0-9])")
_NUMBER = r"([-+−]?[0-9]*\.[0-9]*(?:[eEdD][-+]?[0-9]+)?)"
_IN_HARTREE = [
    (re.compile(pattern.replace("#", _NUMBER)), dialect)
    for pattern, dialect in (
        (r"energy:\s*#\s+gnorm:", _HARTREE),  # xtb
        (r"Coordinates from ORCA-job .* E\s+#$", _HARTREE),
        (r"i\s*=\s*[0-9]+,.*\bE\s*=\s*#$", CP2K),
    )
]
_STATED_IN_WORDS = re.compile(
    r"\b(cell|box|lattice|charge|multiplicity)\b[\s:=(\[]*[-+]?[0-9.]*[1-9]|\b(bohrs?)\b", re.I
)
_NAMED_ENERGY = re.compile(rf"(?:^|[,;|]\s*|\s)(?:energy|e)\s*[:=]\s*{_NUMBER}\s*([^\s,;|]*)", re.I)
_OTHER_ENERGY = re.compile(
    r"(?:\b(?:kinetic|kin|relative|rel|delta|free|gibbs|thermal|point|binding|interaction|formation"
    r"|atomi[sz]ation|adsorption|solvation|dispersion|correlation|exchange|repulsion|strain"
    r"|excitation|activation|fermi|homo|lumo|cutoff)|Δ)[\s.]*$",
    re.I,
)
_QUOTE_ESCAPE, _ESCAPE = re.compile(r'\\(["\\])'), re.compile(r"""\\([n"'\\\s=,\[\]{}])""")


class Comments:
    """The comment lines of a chunk's B frames. Making this adds their fields to the chunk.

    Attributes:
        layouts: The distinct values of Properties.
        layout_of: [B] each frame's place in `layouts`, or -1 if it has no Properties.
        from_ipi: The frames that i-PI wrote as extxyz.
    """

    def __init__(self, texts: list[bytes], chunk: Records, options: ReadOptions) -> None:
        self.layouts: list[str] = []
        self.layout_of = np.full(len(texts), -1)
        self.from_ipi = np.arange(0)
        self._chunk, self._data = chunk, b"\n".join([*texts, b""])
        self._text = np.frombuffer(self._data, np.uint8)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        starts = np.cumsum(lengths + 1) - lengths - 1
        pairs, loose = read_pairs(self._text, starts, starts + lengths)
        extended = (loose == 0) & (np.bincount(pairs[:, 0], minlength=len(texts)) > 0)
        if not extended.all():
            for frame in np.flatnonzero(~extended).tolist():
                extended[frame] = bool(re.search(rb"(?i)\b(properties|lattice)\s*=", texts[frame]))
                if extended[frame] and loose[frame] == 2:
                    chunk.reject(frame, "a quote in the comment line is not closed")
            plain = np.flatnonzero(~extended).tolist()
            self._read_plain({frame: texts[frame] for frame in plain}, options)
            pairs = pairs[extended[pairs[:, 0]]]
        frames, key_starts, key_ends, starts, ends = np.ascontiguousarray(pairs.T)
        names, which = self._distinct_texts(key_starts, key_ends)
        order, sizes = np.argsort(which, kind="stable"), np.bincount(which)
        for name, group in zip(names, np.split(order, np.cumsum(sizes)), strict=False):
            if _is_unit(name):
                group = self._read_unit(name, group, pairs, names, which)
            self._read_key(name, frames[group], starts[group], ends[group])

    def _read_unit(
        self, unit: str, group: np.ndarray, pairs: np.ndarray, names: list[str], which: np.ndarray
    ) -> np.ndarray:
        """Take `energy=-1.2 Ha` for `energy=-1.2 energy_unit=Ha`. Return the pairs left over."""
        frames, alone = pairs[:, 0], pairs[:, 3] < 0
        follows = (group > 0) & alone[group] & ~alone[group - 1]
        follows &= frames[group] == frames[group - 1]
        # Only a number has a unit, and Properties, whose unit is that of the positions.
        values = pairs[group - 1, 3]
        follows &= (
            np.isin(self._text[values], list(b"+-.[ 0123456789"))
            | np.array([name.lower() == "properties" for name in names])[which[group - 1]]
        )
        found = group[follows]
        for owner in np.unique(which[found - 1]).tolist():
            held = np.unique(frames[found[which[found - 1] == owner]])
            name = "length" if names[owner].lower() == "properties" else names[owner]
            self._chunk.add((f"{name}_unit",), held, np.full(len(held), unit))
        return group[~follows]

    def _read_key(
        self, name: str, frames: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> None:
        repeats = np.flatnonzero(np.diff(frames) == 0)
        for n in repeats:
            if self._data[starts[n] : ends[n]] != self._data[starts[n + 1] : ends[n + 1]]:
                self._chunk.reject(frames[n], f"the key {name!r} has two different values")
        if len(repeats):
            frames, starts, ends = (np.delete(x, repeats) for x in (frames, starts, ends))
        if name.lower() == "properties":
            texts, self.layout_of[frames] = self._distinct_texts(starts, ends)
            self.layout_of[frames] += len(self.layouts)
            self.layouts += texts
        elif name == EXTRAS_KEY:
            self._read_extras(frames, _decode_spans(self._data, starts, ends, name))
        else:
            if name == "ipi_comment":
                self.from_ipi = frames
                # The key outlives any conversion of the numbers, so it cannot be relied on.
                if b"positions{atomic_unit}" in self._data[starts[0] : ends[0]]:
                    self._chunk.cautions.append(
                        "'ipi_comment' speaks of atomic units. If the lengths are still in them, "
                        'they need length_unit="bohr" (--length-unit bohr).'
                    )
            alone = starts < 0
            self._chunk.add((name,), frames[alone], np.ones(int(alone.sum()), dtype=bool))
            self._read_values(name, frames[~alone], starts[~alone], ends[~alone])

    def _read_values(
        self, name: str, frames: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> None:
        """Add a key's values. Plain numbers go in bulk, and other text once for each spelling."""
        sizes, numbers, _, integers = read_words(self._text, starts, ends)
        owners, firsts = np.repeat(np.arange(len(frames)), sizes), np.cumsum(sizes) - sizes
        slow = (np.bincount(owners, np.isnan(numbers), len(frames)) > 0) | (sizes == 0)
        whole = np.bincount(owners, integers, len(frames)) == sizes
        forms = np.where(slow, -1, 2 * sizes + whole)
        for form in np.unique(forms[~slow]):
            chosen = np.flatnonzero(forms == form)
            values = numbers[rows_of_spans(firsts[chosen], sizes[chosen])].reshape(len(chosen), -1)
            values = values.astype(np.int64) if form % 2 else values
            spelling = partial(_decode_spans, self._data, starts[chosen], ends[chosen])
            self._chunk.add((name,), frames[chosen], values[:, 0] if form < 4 else values, spelling)
        if slow.any():
            texts, which = self._distinct_texts(starts[slow], ends[slow], name)
            parsed = [parse_extxyz_value(text) for text in texts]
            self._chunk.add_distinct((name,), frames[slow], parsed, which)

    def _distinct_texts(
        self, starts: np.ndarray, ends: np.ndarray, name: str = ""
    ) -> tuple[list[str], np.ndarray]:
        firsts, which = distinct_spans(self._text, starts, ends)
        return _decode_spans(self._data, starts[firsts], ends[firsts], name), which

    def _read_extras(self, frames: np.ndarray, texts: list[str]) -> None:
        found = {}
        for frame, text in zip(frames.tolist(), texts, strict=True):
            record = Record(counts={"atoms": int(self._chunk.counts["atoms"][frame])})
            try:
                restore_extras(text, record)
                found[frame] = record
            except BadRecord as error:
                self._chunk.reject(frame, *error.args)
        self._chunk.add_fields(found)

    def _read_plain(self, texts: dict[int, bytes], options: ReadOptions) -> None:
        found, qm9 = {}, {}
        cautions: list[str] = []
        for frame, text in texts.items():
            if _QM9_LINE.match(text):
                qm9[frame] = text.split()
                continue
            try:
                found[frame] = _parse_plain_comment(text.decode().strip(), options, cautions)
                self._chunk.dialects[frame] = found[frame].dialect
            except BadRecord as error:
                self._chunk.reject(frame, error.args[0])
        self._chunk.cautions += dict.fromkeys(cautions)
        self._chunk.add_fields(found)
        self._read_qm9(qm9)

    def _read_qm9(self, words: dict[int, list[bytes]]) -> None:
        rows = {}
        for frame, line in words.items():
            self._chunk.dialects[frame] = QM9
            try:
                row: list[float | None] = [float(word) for word in line[2:]]
            except ValueError:
                row = [parse_float(word.decode()) for word in line[2:]]
            if len(row) != len(_QM9_UNITS) or None in row:
                self._chunk.reject(frame, "a QM9 comment line has an index and 15 numbers")
            else:
                rows[frame] = row
        if rows:
            frames = np.array(list(rows))
            self._chunk.add(NAME, frames, np.array([f"gdb_{words[n][1].decode()}" for n in rows]))
            for name, column in zip(_QM9_UNITS, np.array(list(rows.values())).T, strict=True):
                self._chunk.add((name,), frames, column)


def _is_unit(word: str) -> bool:
    # Single letters, such as A, D and E, are more often flags.
    return word.lower() in ("au", "a.u.", "å") or (
        len(word) > 1 and units.parse_unit(word) is not None
    )


def _parse_plain_comment(text: str, options: ReadOptions, cautions: list[str]) -> Record:
    """Return the fields and dialect of a comment that is not extxyz, such as a bare energy."""
    number = parse_float(text)
    # A whole number is more often a frame's index.
    if number is not None and (options.energy_unit or not text.lstrip("+-").isdigit()):
        return Record({ENERGY: number}, dialect=BARE_ENERGY)
    record = Record({("comment",): text} if text else {}, dialect=NO_UNITS)
    if text.startswith("CSD_code"):
        return _parse_tmqm_comment(text, record)
    if IPI_COMMENT.search(text):
        return parse_ipi_comment(text, options, cautions)
    if re.match(r"Atoms(\. Timestep:|$)", text):
        record.dialect = LAMMPS
    if (said := _STATED_IN_WORDS.search(text)) and not (said[2] and options.length_unit):
        cautions.append(
            f"Comment lines speak of {(said[1] or said[2]).lower()!r} in free text, which was not "
            "used. Their text is the field 'comment'."
        )
    for pattern, dialect in _IN_HARTREE:
        if match := pattern.match(text):
            return Record({**record.fields, ENERGY: parse_float(match[1])}, dialect=dialect)
    named = list(_NAMED_ENERGY.finditer(text))
    matches = [match for match in named if not _OTHER_ENERGY.search(text[: match.start()][-30:])]
    if named and len({match[1] for match in matches}) != 1:
        cautions.append(
            "Comment lines name several energies, or only one of another kind, so those frames "
            "have no energy. Their text is the field 'comment'."
        )
    elif matches:
        match = matches[0]
        record.fields[ENERGY] = parse_float(match[1])
        word = match[2].strip("()[]")
        unit = units.parse_unit(word)
        if word.lower() in ("au", "a.u.") or (unit and unit.powers == units.ENERGY):
            record.fields["energy_unit",] = word
    return record


def _parse_tmqm_comment(text: str, record: Record) -> Record:
    for item in text.split("|"):
        name, _, value = (word.strip() for word in item.partition("="))
        if value:
            record.fields[name,] = Spelled(parse_scalar(value), value)
    charge, spin = (record.fields.get((name,), Spelled(None, "")).value for name in ("q", "S"))
    if isinstance(charge, int):
        record.fields[CHARGE] = charge
    if spin == 0:  # tmQM is closed-shell, and does not define S otherwise.
        record.fields[MULTIPLICITY] = 1
    return record


def _unescape(data: bytes, name: str) -> str:
    """Undo the specification's escapes, unless the backslashes are the text's own.

    ASE escapes only quotes, so those of JSON, SMILES and Windows paths come as they are.
    """
    text = data.decode()
    if "\\" not in text:
        return text
    is_own = text.startswith(JSON_PREFIX) or name == EXTRAS_KEY or "smiles" in name.lower()
    if is_own or "\\" in _ESCAPE.sub("", text):
        return _QUOTE_ESCAPE.sub(r"\1", text)
    return _ESCAPE.sub(lambda match: match[1].replace("n", "\n"), text)


def _decode_spans(data: bytes, starts: np.ndarray, ends: np.ndarray, name: str = "") -> list[str]:
    bounds = zip(starts.tolist(), ends.tolist(), strict=True)
    return [_unescape(data[start:end], name) for start, end in bounds]
