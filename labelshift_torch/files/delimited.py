"""CSV files, as programs and spreadsheets write them."""

import codecs
import csv
import re
from collections import Counter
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
WHOLE = re.compile(r"\s*[+-]?\d+\s*")
# A name, and under it one number a row, whose comma is a decimal mark.
ONE_COLUMN = re.compile(r"[^,;\t|]*[^\d\s,;|][\r\n]+(-?\d+(,\d+([eE][+-]?\d+)?)?[\r\n]+)+")


class CsvOutputs(TableOutputs):
    """Rows are counted as a spreadsheet shows them, from 1, with title and empty rows."""

    def __init__(self, path: Path, ids: Sequence[str] = (), encoding: str = "utf-8") -> None:
        self.path, self.encoding = path, codecs.lookup(encoding).name
        lines = self._head()
        self.delimiter = _find_delimiter(lines)
        header_row, header = self._find_header(_split(lines, self.delimiter))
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

    def _find_header(self, records: list[list[str]]) -> tuple[int, list[str]]:
        """The header's row and cells.

        It is the row with a 'label' cell, else the last full row of text before the numbers start.
        Where classes are named by numbers, it is the first row whose numbers are all whole.
        """
        rows = [(place, cells) for place, cells in enumerate(records, 1) if _filled(cells)]
        if not rows:
            raise self.fault("is empty")
        usual = np.median([_filled(cells) for _, cells in rows[len(rows) // 2 :]])
        header = None
        for place, cells in rows:
            full = _filled(cells) >= max(min(usual, 2), usual - 1)  # a title is not
            if _filled(cells) > 1 and any(folded(cell) in LABEL_NAMES for cell in cells):
                return place, cells
            texts = pa.array(cells)
            numerals = texts.filter(NumberReader.numbers_among(texts).is_valid()).to_pylist()
            could_be_names = header is None and all(map(WHOLE.fullmatch, numerals))
            if full and (not numerals or could_be_names):
                header = place, cells
            elif numerals and (full or header):
                break
        if header is None:
            raise self.fault("needs a header row that names each score column's class", rows[0][0])
        return header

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


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter))
    except csv.Error:  # a cell past the module's limit: a long line cut at the wrong mark
        return []


def _find_delimiter(lines: list[str]) -> str:
    """The mark that cuts the most rows into the same number of cells."""

    def regular_rows(mark: str) -> int:
        widths = Counter(len(cells) for cells in _split(lines, mark) if _filled(cells))
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 1))
        return count if width > 1 else 0

    return ";" if ONE_COLUMN.fullmatch("".join(lines) + "\n") else max(DELIMITERS, key=regular_rows)
