"""Reading tables as spreadsheets save them, with any delimiter, title rows and decimal commas."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from molbatch.errors import MolbatchError
from molbatch.io.parsing import Spelled, parse_cell, parse_scalar
from molbatch.io.records import BadRecord
from molbatch.io.report import Place
from molbatch.io.streams import Entry

WHITE_SPACE = " "
_HEAD_LINES = 50
Row = tuple[int, dict[str, Spelled] | BadRecord]


def _number_pattern(point: str, separator: str) -> re.Pattern[str]:
    """Return the pattern of a number with this decimal mark and thousands separator."""
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{separator} '’\xa0\u202f][0-9]{{3}})+)"
    return re.compile(rf"(?=.*[0-9])[-+−]?{whole}(?:[{point}][0-9]*)?(?:[eEdD][-+]?[0-9]+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
# Such as 1,234 or 1.234, which is a number with either decimal mark.
_EITHER = re.compile(r"[-+−]?[1-9][0-9]{0,2}([.,])[0-9]{3}")


class Table:
    """A table whose header is the first line that `is_header` accepts under some delimiter.

    It keeps only the table's layout, so that a worker can go straight to any row.

    Attributes:
        names: The columns' names, made distinct; empty if no line is a header.
        size: The rows below the header that have any text.
        cautions: What the user should know.
    """

    def __init__(
        self, entry: Entry, is_header: Callable[[list[str]], bool], delimiters: str
    ) -> None:
        self._delimiter, self._header_line = ",", 0
        self.names: list[str] = []
        self.size = 0
        self.cautions: list[str] = []
        head = list(islice(entry.lines(), _HEAD_LINES))
        for number, line in enumerate(head, 1):
            options = {d: split_line(line, d) for d in delimiters if is_header(split_line(line, d))}
            # White space is the last resort, as names may have spaces in them.
            options = {
                d: c for d, c in options.items() if d != WHITE_SPACE and len(c) > 1
            } or options
            if options:
                self._delimiter = max(options, key=lambda d: len(options[d]))
                self._header_line = number
                self.names = _make_distinct(options[self._delimiter])
                if any(above.strip(f" \t{delimiters}") for above in head[: number - 1]):
                    self.cautions.append(f"The lines above line {number} were taken for a title.")
                break
        self._points = self._decimal_marks(entry) if self.names else []

    def _split_rows(self, entry: Entry, first_line: int = 0) -> Iterator[tuple[int, list[str]]]:
        first_line = first_line or self._header_line + 1
        lines = entry.lines(first_line - 1)
        if self._delimiter == WHITE_SPACE:
            numbered = enumerate(map(str.split, lines), first_line)
            yield from ((number, cells) for number, cells in numbered if cells)
            return
        reader = csv.reader(
            (f"{line}\n" for line in lines),
            delimiter=self._delimiter,
            skipinitialspace=self._delimiter != "\t",
        )
        line = first_line
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield line, cells
                line = first_line + reader.line_num
        except csv.Error as error:
            place = Place(entry.name, None, line)
            raise MolbatchError(
                f"{place}: {error}. Look for a quote that is not closed."
            ) from error

    def _decimal_marks(self, entry: Entry) -> list[str | None]:
        """Return for each column the decimal mark that all its numbers fit, or None for text."""
        fitting = [{".", ","} for _ in self.names]
        doubts: dict[int, tuple[int, str]] = {}
        either: dict[tuple[int, str], tuple[int, str]] = {}
        grouped = False
        for line, cells in self._split_rows(entry):
            self.size += 1
            for n, cell in enumerate(cells if len(cells) == len(self.names) else []):
                if fitting[n] and (fits := _fitting_marks(cell)) is not None:
                    fitting[n] &= fits
                    if "," in cell or "." in cell:
                        doubts.setdefault(n, (line, cell))
                        grouped |= bool(fitting[n]) and cell.count(",") + cell.count(".") > 1
                        if match := _EITHER.fullmatch(cell):
                            either.setdefault((n, match[1]), (line, cell))
        shown = {mark for marks in fitting if len(marks) == 1 for mark in marks}
        chosen: list[str | None] = []
        for n, marks in enumerate(fitting):
            line, cell = doubts.get(n, (0, ""))
            unsettled = len(marks) == 2 and len(shown) != 1 and ("," in cell or (cell and shown))
            # Beside 2,5, the cell 1.234 is as likely to have been typed with the other mark.
            point = max(marks & shown or marks, default=None)
            thousands = None if grouped or not point else either.get((n, ".,".replace(point, "")))
            if thousands and len(marks) == 1:
                (line, cell), unsettled = thousands, True
            if unsettled:
                raise MolbatchError(
                    f"{Place(entry.name, None, line)}: {cell!r} in the column "
                    f"{self.names[n]!r} may be a decimal or have a thousands separator. Save the "
                    "table with decimal points and no thousands separators."
                )
            if marks == {","} and len(shown) == 2:
                self.cautions.append(
                    f"The column {self.names[n]!r} has commas where others have decimal points, "
                    "so it is read as text."
                )
                point = None
            elif thousands:
                self.cautions.append(
                    f"{thousands[1]!r} in the column {self.names[n]!r} is taken to have a "
                    f"thousands separator, as the decimal mark of other columns is {point!r}."
                )
            chosen.append(point)
        return chosen

    def rows(self, entry: Entry, first_line: int = 0) -> Iterator[Row]:
        """Yield each row's line, and its cells by column name or the reason why it is bad."""
        width = len(self.names)
        for line, cells in self._split_rows(entry, first_line):
            if len(cells) < width or any(cells[width:]):
                yield line, BadRecord(f"the row has {len(cells)} cells, and the header {width}")
            elif any("\n" in cell and cell.count(self._delimiter) >= width for cell in cells):
                raise MolbatchError(
                    f"{Place(entry.name, None, line)}: a quote is not closed, so it "
                    "swallows the rows below. Close it."
                )
            else:
                values = map(_parse_number_cell, cells, self._points)
                yield line, dict(zip(self.names, values, strict=True))


# Columns of classes repeat a few cells many times.
@lru_cache(1024)
def _fitting_marks(cell: str) -> set[str] | None:
    """Return the decimal marks with which a cell is a number, or None if it is missing."""
    if parse_cell(cell).value is None or cell.lower() == "nan":
        return None
    return {mark for mark, form in _NUMBERS.items() if form.fullmatch(cell)}


@lru_cache(1024)
def _parse_number_cell(cell: str, point: str | None) -> Spelled:
    if point is None or not _NUMBERS[point].fullmatch(cell):
        return parse_cell(cell)
    plain = re.sub(rf"[^-+−0-9eEdD{point}]", "", cell).replace(point, ".")
    value = parse_scalar(plain)
    return Spelled(cell if isinstance(value, str) else value, cell)


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line."""
    if delimiter == WHITE_SPACE:
        return line.split()
    try:
        cells = next(
            csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), []
        )
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _make_distinct(names: list[str]) -> list[str]:
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column_{number}"
        while name in found:
            name = f"{name}_{number}"
        found[name] = None
    return list(found)
