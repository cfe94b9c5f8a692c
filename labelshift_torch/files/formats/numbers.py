"""Columns of cells as a matrix of scores, however a spreadsheet spelled the numbers."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)$"


class NotANumber(ValueError):
    def __init__(self, cause: str, position: int, rows: int) -> None:
        super().__init__(cause)
        self.column, self.row = divmod(position, rows)


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_number(column: pa.Array) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal
    return any(test(column.type) for test in tests)


def plain_numbers(column: pa.Array) -> pa.Array:
    """Text as float64 if every cell is a plain number, which is quick to find out."""
    try:
        return column.cast(pa.float64()) if is_text(column) else column
    except pa.ArrowInvalid:
        return column


def loose_numbers(column: pa.Array) -> np.ndarray | None:
    """The cells as float64, with NaN for the others, or None unless most cells are numbers."""
    filled = len(column) - column.null_count
    if is_text(column := plain_numbers(column)):
        column = NumberReader.numbers_among(column)
    if not is_number(column) or 2 * (len(column) - column.null_count) <= filled:
        return None
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


class NumberReader:
    """Reads one file's batches. It remembers the decimal mark, since a file may use only one."""

    def __init__(self) -> None:
        self.marks: list[str] = []

    def read(self, columns: Sequence[pa.Array]) -> np.ndarray:
        """[rows, columns] of floats, or `NotANumber` for the first cell that is none."""
        rows, kinds = len(columns[0]), {column.type for column in columns}
        if len(kinds) > 1 or not is_number(columns[0]):
            common = pa.float64() if all(map(is_number, columns)) else pa.string()
            columns = [column.cast(common, safe=False) for column in columns]
        cells = pa.concat_arrays(columns)  # one call for all columns, however wide the table
        if cells.null_count:
            raise NotANumber("is empty", _first(cells.is_null()), rows)
        if is_text(cells):
            cells = self._parse(cells, rows)
        elif not pa.types.is_floating(cells.type):
            cells = cells.cast(pa.float64())
        return cells.to_numpy().reshape(len(columns), rows).T

    def _parse(self, cells: pa.Array, rows: int) -> pa.Array:
        plain = cells
        if self._has_mark(cells, ",", rows):
            plain = pc.replace_substring(cells, ",", ".")
        self._has_mark(cells, ".", rows)
        try:
            return plain.cast(pa.float64())
        except pa.ArrowInvalid:
            numbers = self.numbers_among(cells)
        if numbers.null_count:
            position = _first(numbers.is_null())
            raise NotANumber(
                f"is {cells[position].as_py()!r}, which is not a number", position, rows
            )
        return numbers

    def _has_mark(self, cells: pa.Array, mark: str, rows: int) -> bool:
        if mark not in self.marks:
            if ord(mark) not in np.frombuffer(cells.buffers()[2], np.uint8):
                return False
            marked = pc.and_(pc.match_substring(cells, mark), self.numbers_among(cells).is_valid())
            if not marked.true_count:
                return False
            if self.marks:
                position = _first(marked)
                cause = (
                    f"is {cells[position].as_py()!r}, but other scores have {self.marks[0]!r} "
                    "as their decimal mark; use one mark throughout"
                )
                raise NotANumber(cause, position, rows)
            self.marks.append(mark)
        return True

    @staticmethod
    def numbers_among(cells: pa.Array) -> pa.Array:
        """Each cell's number, or null. Allows spaces, a decimal comma, a typeset minus and %."""
        text = pc.utf8_trim_whitespace(cells)
        percent = pc.ends_with(text, "%")
        text = pc.utf8_rtrim_whitespace(pc.utf8_rtrim(text, "%"))
        text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
        numbers = pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64())
        return pc.if_else(percent, pc.divide(numbers, 100), numbers)


def _first(found: pa.Array) -> int:
    return pc.index(found, True).as_py()
