"""Excel workbooks, whose sheets openpyxl turns into the text of tables."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial

from molbatch.errors import MolbatchError
from molbatch.io.streams import Entry, most_unpacked, unpacking_error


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
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
                with warnings.catch_warnings(action="ignore"):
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


def _without_blank_end(row: tuple[object, ...]) -> list[object]:
    cells = list(row)
    while cells and cells[-1] is None:
        cells.pop()
    return cells
