"""What all formats that are read into Arrow arrays have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..table import Table, TableBatch, reading
from . import vectors
from .numbers import NotANumber, NumberReader, is_text, loose_numbers, plain_numbers

MOST_SAMPLED = 2**26  # numbers from one column


class ArrowTable(Table):
    """Leaves out empty rows, and turns cells into numbers."""

    kind: str  # the format, as messages call it
    pandas_types: bytes | None = None  # pandas' own record of the columns' types

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.numbers = NumberReader()
        self._widths: dict[str, int] = {}  # of the columns of lists
        self._name_lists: dict[str, str] = {}  # the column that names such a column's entries

    @abstractmethod
    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[TableBatch]:
        """The rows as they stand in the file, with nulls for empty cells."""

    def batches(self, scores: Sequence[str] = (), only: Sequence[str] = ()) -> Iterator[TableBatch]:
        needed = [*only, *self._name_lists.values()] if only else []
        with reading(self.file, self.kind):
            for batch in self._read(scores, needed):
                for name in only:  # a part, or a stretch of JSON, may lack a column
                    if name not in batch.columns:
                        batch.columns[name] = pa.nulls(len(batch.rows))
                if len((batch := self._without_empty_rows(batch)).rows):
                    yield batch

    def _without_empty_rows(self, batch: TableBatch) -> TableBatch:
        return batch

    def numbers_in(self, batch: TableBatch, names: Sequence[str]) -> dict[str, np.ndarray]:
        found = {}
        for name in names:
            if name not in batch.columns:
                continue
            column = plain_numbers(_decoded(batch.columns[name]))
            if (lists := self._lists(batch, name, column)) is not None:
                values = self._loose_lists(name, lists)
            elif fields := vectors.record_fields(column):
                entries = self.entries.setdefault(name, list(fields))
                cells = [loose_numbers(fields[e]) if e in fields else None for e in entries]
                missing = np.full(len(column), np.nan)
                values = np.stack([missing if each is None else each for each in cells], 1)
            else:
                values = loose_numbers(column)
            if values is not None:
                found[name] = values
        return found

    def _lists(self, batch: TableBatch, name: str, column: pa.Array) -> pa.Array | None:
        lists = vectors.as_lists(column)
        for key in vectors.NAME_LISTS if lists is not None else ():
            if key in batch.columns and (pairs := vectors.paired(batch.columns[key], lists)):
                self._name_lists[name] = key
                return pairs
        if name in self._name_lists:
            raise self.fault(
                f"{self._name_lists[name]!r} and {name!r} differ in length in some row"
            )
        return lists

    def _loose_lists(self, name: str, lists: pa.Array) -> np.ndarray | None:
        if name not in self._widths:
            if entries := vectors.entry_names(lists):
                self.entries[name] = entries
            self._widths[name] = len(entries) if entries else vectors.usual_length(lists)
        width = self._widths[name]
        if not width or len(lists) * width > MOST_SAMPLED:  # pairs whose names are free text
            return None
        values = np.full((len(lists), width), np.nan)
        whole = pc.equal(pc.list_value_length(lists), width).fill_null(False)
        try:
            cells = vectors.list_cells(lists.filter(whole), width, self.entries.get(name))
        except NotANumber:
            return values
        if (numbers := loose_numbers(cells)) is not None:
            values[whole.to_numpy(zero_copy_only=False)] = numbers.reshape(-1, width)
        return values

    def scores(self, batch: TableBatch, names: Sequence[str]) -> np.ndarray:
        name, columns = names[0], [_decoded(batch.columns[name]) for name in names]
        if len(names) > 1 and not self._widths.keys().isdisjoint(names):  # lists of one score
            return np.hstack([self.scores(batch, [each]) for each in names])
        if name in self._widths:
            return self._list_scores(batch, name, columns[0])
        if name in self.entries:
            fields, names = vectors.record_fields(columns[0]), self.entries[name]
            columns = [fields.get(entry, pa.nulls(len(batch.rows))) for entry in names]
        try:
            return self.numbers.read(columns)
        except NotANumber as error:
            raise batch.fault(f"the score for {names[error.column]!r} {error}", error.row) from None

    def _list_scores(self, batch: TableBatch, name: str, column: pa.Array) -> np.ndarray:
        lists, width = self._lists(batch, name, column), self._widths[name]
        if lists is None:
            raise batch.fault(f"{name!r} holds no list of scores", 0)
        try:
            cells = vectors.list_cells(lists, width, self.entries.get(name))
        except NotANumber as error:
            raise batch.fault(f"{name!r} {error}", error.row) from None
        try:
            return self.numbers.read([cells]).reshape(-1, width)
        except NotANumber as error:
            raise batch.fault(f"a score in {name!r} {error}", error.row // width) from None

    def coded(self, batch: TableBatch, name: str) -> tuple[list[Any], np.ndarray]:
        column = _decoded(batch.columns.get(name, pa.nulls(len(batch.rows))))
        if pa.types.is_nested(column.type):
            raise self.several_labels(name)
        if pa.types.is_null(column.type):
            return [None], np.zeros(len(column), np.intp)
        coded = pc.dictionary_encode(column, null_encoding="encode")
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _decoded(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def filled_rows(batch: TableBatch) -> TableBatch:
    """Without the rows in which every cell is empty or spaces."""
    empty = np.ones(len(batch.rows), bool)
    for column in sorted(batch.columns.values(), key=is_text):  # numbers settle it soonest
        blank = column.is_null()
        if is_text(column):
            blank = pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)
        empty &= blank.to_numpy(zero_copy_only=False)
        if not empty.any():
            return batch
    return batch.take((~empty).nonzero()[0])


def column_of(cells: Sequence[Any]) -> pa.Array:
    """Python's values as a column. Those that fit no one type become text."""
    for kind in (None, pa.uint64()):
        with suppress(pa.ArrowException, OverflowError):
            if kind is None or all(type(cell) in (int, type(None)) for cell in cells):
                return pa.array(cells, kind)
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def batch_of(table: pa.Table, start: int, file: str) -> TableBatch:
    columns = [column.combine_chunks() for column in table.columns]
    rows = np.arange(start, start + len(table))
    return TableBatch(dict(zip(table.column_names, columns, strict=True)), rows, file)
