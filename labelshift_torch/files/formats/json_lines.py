"""JSON Lines, and JSON files that hold one list of rows."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from ..table import Batch, FileError
from . import Source
from .arrow import ArrowTable, batch_of
from .text import BLOCK_SIZE, LONGEST_LINE, open_text, owned_buffer

LISTED_ROWS = 10_000  # of a batch, where they come from Python's own parser


class JsonTable(ArrowTable):
    """Rows are counted from 1. A row that is a list, not an object, is its `scores`."""

    kind = "JSON Lines file"

    def __init__(self, source: Source) -> None:
        super().__init__(source.name)
        self.source = source
        self._types: dict[str, pa.DataType] = {}

    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[Batch]:
        start = 1
        with open_text(self.source) as file:
            for text in _blocks(file):
                try:
                    table = self._parse(text)
                except pa.ArrowInvalid as error:
                    raise self._bad_row(text, start, error) from None
                yield batch_of(table, start, self.file)
                start += len(table)

    def _parse(self, text: str) -> pa.Table:
        block = owned_buffer(text)
        while True:
            table = arrow_json.read_json(
                block,
                arrow_json.ReadOptions(use_threads=False, block_size=block.size + 1),
                arrow_json.ParseOptions(pa.schema(self._types), newlines_in_values=False),
            )
            exact = {
                name: kind
                for name, column in zip(table.column_names, table.columns, strict=True)
                if (kind := _exact_type(name, column, text)) != column.type
            }
            if not exact:
                return table
            self._types |= exact

    def _bad_row(self, text: str, start: int, error: Exception) -> FileError:
        for row, line in enumerate(filter(str.strip, text.split("\n")), start):
            try:
                json.loads(line)
            except ValueError:
                return FileError(self.file, "is damaged, cut short or no JSON object", row)
        return FileError(self.file, f"from here on, rows differ in kind ({error})", start)


def _blocks(file: IO[str]) -> Iterator[str]:
    """Whole lines of JSON objects."""
    text = file.read(BLOCK_SIZE) + file.readline(LONGEST_LINE)
    if not re.match(r"\s*\[", text):
        while text:
            if not text.isspace():
                yield text
            text = file.read(BLOCK_SIZE) + file.readline(LONGEST_LINE)
        return
    file.seek(0)
    one_a_line = re.match(r"\s*\[.*\]\s*\n\s*\[", text) and not re.match(r"\s*\[\s*\[", text)
    rows = map(json.loads, filter(str.strip, file)) if one_a_line else iter(json.load(file))
    while some := list(islice(rows, LISTED_ROWS)):
        yield "\n".join(json.dumps(r if isinstance(r, dict) else {"scores": r}) for r in some)


def _exact_type(name: str, column: pa.ChunkedArray, text: str) -> pa.DataType:
    """Arrow would turn text that looks like a date into a time, and round unsigned 64-bit ids."""
    if pa.types.is_floating(column.type) and 2**63 <= (pc.max(column).as_py() or 0) <= 2**64:
        written_whole = re.search(rf'{re.escape(name)}"\s*:\s*\d{{19,20}}\s*[,}}]', text)
        return pa.uint64() if written_whole else column.type
    return _without_times(column.type)


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
