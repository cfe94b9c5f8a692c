"""Excel workbooks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import openpyxl

from ..spelling import find_names, listed
from ..table import TableBatch, reading
from . import Source
from .arrow import column_of
from .sheet import HEAD_ROWS, SheetTable, filled, header_among

BATCH_CELLS = 2**16  # each is a Python object on the way


class ExcelTable(SheetTable):
    """The named sheet, or else the one visible sheet that holds a table of numbers."""

    kind = "Excel workbook"

    def __init__(self, source: Source, labels: Sequence[str], sheet: str) -> None:
        super().__init__(source.name)
        self.path = source.path
        with reading(self.file, self.kind), self._open() as book:
            sheets = [s for s in book.worksheets if sheet or s.sheet_state == "visible"]
            heads = {each.title: _head(each) for each in sheets}
        titles = list(heads)
        if not sheet:
            fitting = [title for title in titles if _holds_scores(heads[title], labels)]
        else:
            fitting = [titles[p] for p in find_names([sheet], titles) if p is not None]
        if len(fitting) > 1 or (sheet and not fitting):
            example = f"{self.file}#{(fitting or titles)[0]}"
            raise self.fault(f"has the sheets {listed(titles)}; name one, as in {example!r}")
        self.sheet = (fitting or titles)[0]
        self.file += f"#{self.sheet}" if len(titles) > 1 else ""
        self._find_header(heads[self.sheet], labels)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # of styles, which are not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                yield book

    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[TableBatch]:
        start, size = 1 + (self.header_row or 0), max(256, BATCH_CELLS // self.width)
        with self._open() as book:
            rows = _rows(book[self.sheet], start)
            while some := list(islice(rows, size)):
                cells = list(zip_longest(*some, [None] * self.width))
                columns = {
                    name: column_of(cells[place][:-1]) for name, place in self.places.items()
                }
                yield TableBatch(columns, np.arange(start, start + len(some)), self.file)
                start += len(some)


def _rows(sheet: Any, start: int = 1) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    return sheet.iter_rows(min_row=start, values_only=True)


def _head(sheet: Any) -> list[list[str]]:
    rows = [
        ["" if cell is None else str(cell) for cell in row]
        for row in islice(_rows(sheet), HEAD_ROWS)
    ]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _holds_scores(records: list[list[str]], labels: Sequence[str]) -> bool:
    rows = [(place, cells) for place, cells in enumerate(records) if filled(cells)]
    header = header_among(rows, labels) if rows else None
    body = [cells for place, cells in rows if header and place > header[0]]
    fractions = sum(any(c[-1:].isdigit() and not c.isalnum() for c in cells) for cells in body)
    return 2 * fractions > len(body) > 1
