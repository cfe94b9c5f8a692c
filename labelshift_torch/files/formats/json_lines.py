"""JSON Lines, and JSON files that hold one list of rows."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from ..table import FileError, TableBatch
from . import Source
from .arrow import ArrowTable, batch_of, column_of
from .text import BLOCK_SIZE, LONGEST_LINE, open_text, owned_buffer

LISTED_ROWS = 10_000  # of a batch, where they come from Python's own parser


class JsonTable(ArrowTable):
    """Rows are counted from 1. A row that is a list, not an object, is its `scores`."""

    kind = "JSON file"

    def __init__(self, source: Source) -> None:
        super().__init__(source.name)
        self.source = source
        self._types: dict[str, pa.DataType] = {}

    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[TableBatch]:
        start, self._types = 1, {}  # Arrow puts typed keys first, and each pass keeps the order
        with open_text(self.source) as file:
            for block in _blocks(file):
                table = self._parse(block, start) if isinstance(block, str) else _table_of(block)
                yield batch_of(table, start, self.file)
                start += len(table)

    def _parse(self, text: str, start: int) -> pa.Table:
        """Arrow is fast, but takes no NaN, no mixed types, and rounds unsigned 64-bit ids."""
        with suppress(pa.ArrowInvalid):
            table = self._arrow_table(owned_buffer(text))
            floats = (column for column in table.columns if pa.types.is_floating(column.type))
            if not any(2**63 <= (pc.max(column).as_py() or 0) <= 2**64 for column in floats):
                return table
        rows = []
        for row, line in enumerate(filter(str.strip, text.split("\n")), start):
            try:
                rows.append(json.loads(line))
            except ValueError:
                raise FileError(self.file, "is damaged, cut short or no JSON", row) from None
        return _table_of(rows)

    def _arrow_table(self, block: pa.Buffer) -> pa.Table:
        """Text that looks like a date is read again, so that it stays text."""
        table = arrow_json.read_json(
            block,
            arrow_json.ReadOptions(use_threads=False, block_size=block.size + 1),
            arrow_json.ParseOptions(pa.schema(self._types)),
        )
        exact = {field.name: _without_times(field.type) for field in table.schema}
        if changed := {k: kind for k, kind in exact.items() if kind != table[k].type}:
            self._types |= changed
            return self._arrow_table(block).select(table.column_names)
        return table


def _blocks(file: IO[str]) -> Iterator[str | list[Any]]:
    """Whole lines, or the parsed rows of a file that is one list."""
    text = file.read(BLOCK_SIZE) + file.readline(LONGEST_LINE)
    if re.match(r"\s*\[", text) and not re.match(r"\s*\[.*\]\s*\n\s*\[", text):
        rows = json.loads(text + file.read())
        yield from (rows[at : at + LISTED_ROWS] for at in range(0, len(rows), LISTED_ROWS))
        return
    while text:
        if not text.isspace():
            yield text
        text = file.read(BLOCK_SIZE) + file.readline(LONGEST_LINE)


def _table_of(rows: list[Any]) -> pa.Table:
    records = [row if isinstance(row, dict) else {"scores": row} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: column_of([record.get(name) for record in records]) for name in names})


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
