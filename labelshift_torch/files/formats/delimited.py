"""CSV files, as programs and spreadsheets write them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO

import pyarrow as pa
from pyarrow import csv as arrow_csv

from ..table import FileError, TableBatch, reading
from . import Source
from .arrow import batch_of
from .sheet import HEAD_ROWS, SheetTable, filled
from .text import BLOCK_SIZE, LONGEST_LINE, open_text, owned_buffer

DELIMITERS = ";\t|,"  # the comma comes last, since it may be the decimal mark
LONGEST_CELL_LINES = 10_000  # past this, an open quote is taken for a stray one
# A name, and under it one number a row, whose comma is a decimal mark.
ONE_COLUMN = re.compile(r"[^,;\t|]*[^\d\s,;|][\r\n]+(-?\d+(,\d+([eE][+-]?\d+)?)?[\r\n]+)+")


class CsvTable(SheetTable):
    """Every column but the scores is read as text, so that it is carried as it was written."""

    kind = "CSV file"

    def __init__(self, source: Source, labels: Sequence[str]) -> None:
        super().__init__(source.name)
        self.source = source
        with reading(self.file, self.kind), open_text(source) as file:
            lines = list(islice(iter(lambda: file.readline(LONGEST_LINE), ""), HEAD_ROWS))
        longest = max(map(len, lines), default=0)
        if longest >= LONGEST_LINE:
            raise self.fault("has a line of over 8 million characters, so is no table of scores")
        self.delimiter = _find_delimiter(lines)
        records = _split(lines, self.delimiter)
        cut = len(lines) == HEAD_ROWS and len(records) > 2  # the last may end inside a cell
        self._find_header(records[:-1] if cut else records, labels)
        self.block_size = max(BLOCK_SIZE, 256 * longest)

    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[TableBatch]:
        with open_text(self.source) as file:
            above = islice(csv.reader(file, delimiter=self.delimiter), self.header_row)
            start, size = 1 + len(list(above)), self.block_size // 8  # the first is read as text
            while text := _whole_rows(file, size):
                table = self._table(text, start, scores)
                # An open quote in the last column would silently swallow every row after it.
                if _quotes(text) % 2 and re.search("[\r\n]", str(table[-1][-1].as_py())):
                    cause = "a quote opens here and never closes"
                    raise FileError(self.file, cause, start + len(table) - 1)
                named = table.select(list(self.places.values())).rename_columns(list(self.places))
                yield batch_of(named, start, self.file)
                start, size = start + len(table), self.block_size

    def _table(self, text: str, start: int, scores: Sequence[str]) -> pa.Table:
        """Once the decimal mark is known, Arrow parses the scores itself where they are plain."""
        for numeric in ([scores] if scores and self.numbers.marks else []) + [[]]:
            with suppress(pa.ArrowInvalid):
                return self._parse(text, numeric)
        return self._parse(self._without_blank_rows(text, start), [])

    def _parse(self, text: str, numeric: Sequence[str]) -> pa.Table:
        types = {str(place): pa.string() for place in range(self.width)}
        types |= {str(self.places[name]): pa.float64() for name in numeric if name in self.places}
        block = owned_buffer(text)
        return arrow_csv.read_csv(
            block,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=block.size + 1, column_names=list(types)
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=self.numbers.marks[0] if numeric else ".",
            ),
        )

    def _without_blank_rows(self, text: str, start: int) -> str:
        """The text with rows of spaces emptied. Any other row of the wrong width is a fault."""
        mended = io.StringIO(newline="")
        writer = csv.writer(mended, delimiter=self.delimiter)
        records = csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter)
        try:
            for row, cells in enumerate(records, start):
                if filled(cells) and len(cells) != self.width:
                    cause = f"has {len(cells)} cells, but the header has {self.width}"
                    raise FileError(self.file, cause, row)
                writer.writerow(cells if filled(cells) else [])
        except csv.Error as error:
            cause = f"cannot be read as CSV, perhaps for an open quote ({error})"
            raise FileError(self.file, cause) from None
        return mended.getvalue()


def _whole_rows(file: IO[str], size: int) -> str:
    """About `size` characters, up to a line's end that is not inside quotes."""
    parts = [file.read(size), file.readline(LONGEST_LINE)]
    quotes = sum(map(_quotes, parts))
    while quotes % 2 and parts[-1] and len(parts) < LONGEST_CELL_LINES:
        parts.append(file.readline(LONGEST_LINE))
        quotes += _quotes(parts[-1])
    return "".join(parts)


def _quotes(text: str) -> int:
    return text.count('"') if '"' in text else 0  # searching is many times faster than counting


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter))
    except csv.Error:  # a cell past the module's limit: a long line cut at the wrong mark
        return []


def _find_delimiter(lines: list[str]) -> str:
    """The mark that cuts the most rows into the same number of cells."""

    def regular_rows(mark: str) -> int:
        widths = Counter(len(cells) for cells in _split(lines, mark) if filled(cells))
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 1))
        return count if width > 1 else 0

    if ONE_COLUMN.fullmatch("".join(lines) + "\n"):
        return ";"
    best = max(DELIMITERS, key=regular_rows)
    return " " if not regular_rows(best) and 2 * regular_rows(" ") > len(lines) else best
