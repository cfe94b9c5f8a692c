"""Tables that people may have edited, with titles above the header and totals at the foot."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..spelling import clean, folded
from ..table import FileError, TableBatch
from .arrow import ArrowTable, filled_rows
from .numbers import NumberReader, is_text
from .vectors import PRINTED_LIST

HEAD_ROWS = 60  # the header must be among these
WHOLE = re.compile(r"\s*[+-]?\d+\s*")
TOTAL_NAMES = ("total", "totals", "grand total", "average")
LEAST_TOTALLED = 5  # with fewer rows, the last may equal the sum of the others by chance


class SheetTable(ArrowTable):
    """Rows are counted as a spreadsheet shows them, from 1, with title and empty rows."""

    def _find_header(self, records: list[list[str]], labels: Sequence[str]) -> None:
        """Sets `header_row`, and `places`, which says where each named column stands."""
        rows = [(place, cells) for place, cells in enumerate(records, 1) if filled(cells)]
        if not rows:
            raise FileError(self.file, "is empty")
        found = header_among(rows, labels)
        if found is None:
            cause = "needs a header row that names each score column's class"
            raise FileError(self.file, cause, rows[0][0])
        self.header_row, header = found
        self._name_columns(header, [cells for place, cells in rows if place > found[0]])

    def _name_columns(self, header: list[str], body: list[list[str]]) -> None:
        if body and all(len(cells) == len(header) + 1 for cells in body):
            # R heads no column of row names; other programs end each row with a delimiter.
            header = ["", *header] if any(cells[-1].strip() for cells in body) else [*header, ""]
        self.width = len(header)
        self.places: dict[str, int] = {}
        for place, name in enumerate(header):
            if name.strip() or any(filled(cells[place : place + 1]) for cells in body):
                unnamed_again = not name.strip() and name in self.places
                self.places[f"column {place + 1}" if unnamed_again else name] = place
        twice = [name for name, count in Counter(map(clean, header)).items() if name and count > 1]
        if twice:
            raise self.fault(f"two columns are headed {twice[0]!r}")

    def _without_empty_rows(self, batch: TableBatch) -> TableBatch:
        return filled_rows(batch)

    def batches(self, scores: Sequence[str] = (), only: Sequence[str] = ()) -> Iterator[TableBatch]:
        self._sums, self._count, self._last = 0.0, 0, np.empty(0)
        for batch in super().batches(scores, only):
            yield batch
        if scores and self._count and (self._last_adds_up() or _last_is_called_total(batch)):
            raise batch.fault("this row holds totals, not one row's scores; remove it", -1)

    def scores(self, batch: TableBatch, names: Sequence[str]) -> np.ndarray:
        scores = super().scores(batch, names)
        with np.errstate(all="ignore"):
            self._sums = self._sums + scores.sum(0, np.float64)
        self._count, self._last = self._count + len(scores), scores[-1].astype(np.float64)
        return scores

    def _last_adds_up(self) -> bool:
        last = self._last
        telling = np.isfinite(last).all() and np.count_nonzero(last) > 1
        adds_up = telling and np.allclose(self._sums - last, last, rtol=1e-3)
        return bool(adds_up and self._count > LEAST_TOTALLED)


def _last_is_called_total(batch: TableBatch) -> bool:
    """A word that other rows hold too, such as the rating "average", is no heading."""
    return any(
        folded(column[-1].as_py()) in TOTAL_NAMES and pc.equal(column, column[-1]).true_count == 1
        for column in batch.columns.values()
        if is_text(column) and len(column) > 1
    )


def header_among(
    rows: list[tuple[int, list[str]]], labels: Sequence[str]
) -> tuple[int, list[str]] | None:
    """The row with a label column's name, else the last full row of text before the numbers start.

    Where classes are named by numbers, it is the first row whose numbers are all whole.
    """
    usual = np.median([filled(cells) for _, cells in rows[len(rows) // 2 :]])
    header, names = None, set(map(folded, labels))
    for place, cells in rows:
        index = len(cells) == 2 and not cells[0]  # pandas leaves its index unnamed
        full = filled(cells) + index >= max(min(usual, 2), usual - 1)  # a title is not
        texts = pa.array(cells, pa.string())
        numeric = NumberReader.numbers_among(texts).is_valid()
        numerals = texts.filter(pc.or_(numeric, pc.match_substring_regex(texts, PRINTED_LIST)))
        whole = all(map(WHOLE.fullmatch, numerals.to_pylist()))
        if whole and filled(cells) > 1 and names.intersection(map(folded, cells)):
            return place, cells
        if full and (not len(numerals) or (header is None and whole)):
            header = place, cells
        elif len(numerals) and (full or header):
            return header
    return next(((p, cells) for p, cells in rows if header and filled(cells) >= usual), None)


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
