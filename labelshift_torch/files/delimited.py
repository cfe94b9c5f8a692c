"""CSV files, as programs and spreadsheets write them."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from .numbers import NumberReader
from .saved import folded
from .table import LABEL_NAMES, Batch, TableOutputs

DELIMITERS = ";\t|,"  # the comma comes last, since it may be the decimal mark
HEAD_LINES = 60  # the header must be among these
LONGEST_LINE = 2**23
LONGEST_CELL_LINES = 10_000  # past this, an open quote is taken for a stray one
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
        self.block_size = max(2**20, 256 * max(map(len, lines)))
        super().__init__(path, header, header_row, ids)

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
            with self.path.open(encoding=encoding, newline="") as file:
                yield file
        except UnicodeError:
            raise self.fault(
                f"is not {self.encoding} text; save it as 'CSV UTF-8', or name its encoding "
                "(Excel's plain CSV: --encoding cp1252; its Unicode text: --encoding utf-16)"
            ) from None
        except csv.Error as error:
            raise self.fault(
                f"cannot be read as CSV, perhaps for an open quote ({error})"
            ) from None

    def _head(self) -> list[str]:
        with self._open() as file:
            lines = list(islice(iter(lambda: file.readline(LONGEST_LINE), ""), HEAD_LINES))
        if not lines:
            raise self.fault("is empty")
        if max(map(len, lines)) >= LONGEST_LINE:
            raise self.fault("has a line of over 8 million characters, so is no table of scores")
        return lines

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
        # Arrow's streaming reader is not used: it calls into Python from threads of its own, which
        # can abort the process at exit.
        assert self.header_row is not None
        with self._open() as file:
            start = 1 + len(
                list(islice(csv.reader(file, delimiter=self.delimiter), self.header_row))
            )
            while text := _whole_rows(file, self.block_size):
                try:
                    columns = self._columns(text)
                except pa.ArrowInvalid:
                    columns = self._columns(self._without_blank_rows(text, start))
                # An open quote in the last column would silently swallow every row after it.
                if text.count('"') % 2 and "\n" in (columns[-1][-1].as_py() or ""):
                    raise self.fault(
                        "a quote opens here and never closes", start + len(columns[0]) - 1
                    )
                yield columns, np.arange(start, start + len(columns[0]))
                start += len(columns[0])

    def _columns(self, text: str) -> list[pa.Array]:
        names = [str(index) for index in range(len(self.header))]
        block = pa.BufferOutputStream()
        size = block.write(text.encode())
        table = arrow_csv.read_csv(
            block.getvalue(),
            arrow_csv.ReadOptions(use_threads=False, block_size=size + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", " "],
                strings_can_be_null=True,
            ),
        )
        return table.combine_chunks().to_batches()[0].columns

    def _without_blank_rows(self, text: str, start: int) -> str:
        """The text with rows of spaces emptied. Any other row of the wrong width is a fault."""
        mended, width = io.StringIO(newline=""), len(self.header)
        writer = csv.writer(mended, delimiter=self.delimiter)
        for row, cells in enumerate(
            csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter), start
        ):
            if _filled(cells) and len(cells) != width:
                raise self.fault(f"has {len(cells)} cells, but the header has {width}", row)
            writer.writerow(cells if _filled(cells) else [])
        return mended.getvalue()


def _whole_rows(file: TextIO, size: int) -> str:
    """About `size` characters, up to a line's end that is not inside quotes."""
    parts = [file.read(size), file.readline(LONGEST_LINE)]
    quotes = sum(part.count('"') for part in parts)
    while quotes % 2 and parts[-1] and len(parts) < LONGEST_CELL_LINES:
        parts.append(file.readline(LONGEST_LINE))
        quotes += parts[-1].count('"')
    return "".join(parts)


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
