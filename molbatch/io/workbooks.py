"""Excel workbooks, whose sheets openpyxl turns into the text of tables."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from molbatch.errors import MolbatchError
from molbatch.io.streams import Entry, most_unpacked, unpacking_error

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet


def read_sheets(entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Yield the name of each sheet that has any value, and its cells as a CSV file in memory."""
    import openpyxl  # It is slow to import.

    with entry.on_disk() as path, path.open("rb") as file:
        # openpyxl raises whatever its code happens to meet.
        try:
            most = most_unpacked(entry.size)
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > most:
                raise unpacking_error(entry.name, most)
            with warnings.catch_warnings(action="ignore"):  # They are about styles.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                formulas = openpyxl.load_workbook(file, read_only=True)
            for sheet, typed in zip(book.worksheets, formulas.worksheets, strict=True):
                sheet.reset_dimensions()  # Some programs state them wrongly.
                typed.reset_dimensions()
                with warnings.catch_warnings(action="ignore"):
                    _report_unsaved(sheet, typed, entry)
                    rows = [_without_blank_end(row) for row in sheet.values]
                if width := max(map(len, rows), default=0):
                    text = io.StringIO()
                    csv.writer(text).writerows(row + [None] * (width - len(row)) for row in rows)
                    data = text.getvalue().encode()
                    raw = partial(io.BytesIO, data)
                    yield sheet.title, Entry(entry.name, len(data), raw, report=entry.report)
        except MolbatchError:
            raise
        except Exception as error:
            raise MolbatchError(
                f"{entry.name} cannot be read as an xlsx workbook ({error!r}). Save it as CSV."
            ) from error


def _report_unsaved(sheet: ReadOnlyWorksheet, typed: ReadOnlyWorksheet, entry: Entry) -> None:
    """Caution against formulas that were never worked out. `typed` is the sheet with formulas."""
    places = {(x.row, x.column) for row in typed.rows for x in row if x.data_type == "f"}
    cells = (x for row in (sheet.rows if places else ()) for x in row if hasattr(x, "row"))
    results = [x for x in cells if (x.row, x.column) in places]
    # Libraries that write formulas save no value for them, or a 0. Empty text has the type "str".
    unsaved = [x for x in results if x.value is None and x.data_type != "str"]
    if doubtful := results if all(x.value == 0 for x in results) else unsaved:
        entry.report.caution(
            f"{entry.name}, sheet {sheet.title}: {len(doubtful)} formulas, from "
            f"{doubtful[0].coordinate} on, have no saved value{'' if unsaved else ' but 0'}, and "
            f"are read as {'absent' if unsaved else '0'}. To work them out, open the workbook in "
            "a spreadsheet program and save it."
        )


def _without_blank_end(row: tuple[object, ...]) -> list[object]:
    cells = list(row)
    while cells and cells[-1] is None:
        cells.pop()
    return cells
