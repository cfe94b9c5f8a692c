"""CSV files, as programs and spreadsheets write them."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from .numbers import NumberReader
from .saved import folded
from .table import LABEL_NAMES, Batch, TableOutputs

DELIMITERS = ";\t|,"  # the comma comes last, since it may be the decimal mark
HEAD_LINES = 60  # the header must be among these
LONGEST_LINE = 2**23


class CsvOutputs(TableOutputs):
    """Rows are counted as a spreadsheet shows them, from 1, with title and empty rows."""

    def __init__(self, path: Path, ids: Sequence[str] = (), encoding: str = "utf-8") -> None:
        self.path, self.encoding = path, codecs.lookup(encoding).name
        lines = self._head()
        self.delimiter, header_row, header = self._find_header(lines)
        self.block_size = max(2**19, 256 * max(map(len, lines)))
        super().__init__(path, header, header_row, ids)

    def _head(self) -> list[str]:
        try:
            with self.path.open(encoding=self.encoding, newline="") as file:
                lines = [file.readline(LONGEST_LINE) for _ in range(HEAD_LINES)]
        except UnicodeError:
            raise self._encoding_fault() from None
        if max(map(len, lines)) >= LONGEST_LINE:
            raise self.fault("has a line of over 8 million characters, so is no table of scores")
        return [lines[0].removeprefix("\ufeff"), *filter(None, lines[1:])]

    def _encoding_fault(self) -> ValueError:
        return self.fault(
            f"is not {self.encoding} text; save it as 'CSV UTF-8', or name its encoding "
            "(Excel's plain CSV: --encoding cp1252; its Unicode text: --encoding utf-16)"
        )

    def _find_header(self, lines: list[str]) -> tuple[str, int, list[str]]:
        """The delimiter, and the header's row and cells.

        The header is the last row of text before the numbers start. Where classes are named by
        numbers, it is the first row with a 'label' cell, or the first with whole numbers alone.
        """
        splits = {mark: self._split(lines, mark) for mark in DELIMITERS}
        delimiter = max(splits, key=lambda mark: _regularity(splits[mark]))
        if not _regularity(splits[delimiter]):
            delimiter = ";"  # one column, in which a comma can only be a decimal mark
        rows = [
            (place, cells) for place, cells in enumerate(splits[delimiter], 1) if _filled(cells)
        ]
        if not rows:
            raise self.fault("is empty")
        usual = np.median([_filled(cells) for _, cells in rows[len(rows) // 2 :]])
        header = None
        for place, cells in rows:
            if any(folded(cell) in LABEL_NAMES for cell in cells) and _filled(cells) > 1:
                return delimiter, place, cells
            numbers = NumberReader.numbers_among(pa.array(cells)).is_valid().to_pylist()
            numerals = [cell for cell, is_number in zip(cells, numbers, strict=True) if is_number]
            wide = _filled(cells) >= max(min(usual, 2), usual - 1)
            if wide and (
                not numerals
                or (header is None and all(re.fullmatch(r"\s*[+-]?\d+\s*", n) for n in numerals))
            ):
                header = delimiter, place, cells
            elif numerals and (wide or header):
                break
        if header is None:
            raise self.fault("needs a header row that names each score column's class", rows[0][0])
        return header

    def _split(self, lines: list[str], delimiter: str) -> list[list[str]]:
        try:
            return list(csv.reader(io.StringIO("".join(lines), newline=""), delimiter=delimiter))
        except csv.Error:
            return []

    def _batches(self) -> Iterator[Batch]:
        assert self.header_row is not None
        names = [str(index) for index in range(len(self.header))]
        skipped: list[int] = []
        ragged: list[arrow_csv.InvalidRow] = []

        def on_ragged_row(row: arrow_csv.InvalidRow) -> str:
            if row.text.replace(self.delimiter, "").strip():
                ragged.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        options = (
            # Rows have numbers only without threads.
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=self.block_size,
                column_names=names,
                skip_rows_after_names=self.header_row,
                encoding=self.encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", " "],
                strings_can_be_null=True,
            ),
        )
        start = self.header_row + 1
        try:
            with arrow_csv.open_csv(self.path, *options) as reader:
                for batch in reader:
                    rows = np.arange(start, start + len(batch) + len(skipped))
                    rows = rows[~np.isin(rows, skipped)][: len(batch)]
                    start = rows[-1] + 1 if len(rows) else start
                    skipped[:] = [row for row in skipped if row >= start]
                    yield batch.columns, rows
        except (pa.ArrowInvalid, UnicodeError) as error:
            if ragged:
                row = ragged[0]
                raise self.fault(
                    f"has {row.actual_columns} cells, but the header has {row.expected_columns}",
                    row.number,
                ) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise self._encoding_fault() from None
            raise self.fault(f"cannot be read as CSV ({error})") from None


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(rows: list[list[str]]) -> int:
    """How many rows share the commonest width, if that is above 1 and a row of text has it too."""
    rows = [cells for cells in rows if _filled(cells)]
    widths = np.bincount([0] + [len(cells) for cells in rows])
    width = len(widths) - 1 - widths[::-1].argmax()
    return int(widths[width]) if width > 1 else 0
