"""Which columns of a table are scores, labels and ids, whatever format holds the table."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .numbers import NotANumber, NumberReader, is_text
from .saved import Chunk, SavedOutputs, clean, folded

LABEL_NAMES = ("label", "labels")
# Columns of whole numbers that are no class. The last three are pandas' names for a saved index.
ID_NAME = re.compile(
    r"(.*[_ .-])?(ids?|pred|prediction|predicted)|idx|index|row|#|unnamed: \d+|__index_level_\d+__|"
)
TOTAL_NAMES = ("total", "totals", "grand total", "average")
SAMPLE_ROWS = 200
LEAST_EVIDENCE = 5  # rows of whole numbers, before a column is doubted as a score

Batch = tuple[list[pa.Array], np.ndarray]  # columns, and each row's place in the file


class TableOutputs(SavedOutputs):
    """One score column for each class. Id and text columns are carried through."""

    names: list[str]

    def __init__(
        self, path: Path, header: Sequence[str], header_row: int | None, ids: Sequence[str]
    ) -> None:
        self.path, self.header_row = path, header_row
        self.header = [clean(name) for name in header]
        first = next(self._filled_batches(), None)
        if first is None:
            raise self.fault("holds no rows under its header")
        self._assign_columns(
            [column[:SAMPLE_ROWS] for column in first[0]], {folded(name) for name in ids}
        )
        self.names = [self.header[index] for index in self.scores]
        self.width = len(self.names)

    @abstractmethod
    def _batches(self) -> Iterator[Batch]:
        """The rows as they stand in the file, empty cells as nulls."""

    def _filled_batches(self) -> Iterator[Batch]:
        for columns, rows in self._batches():
            if all(column.null_count for column in columns):
                filled = np.any(
                    [column.is_valid().to_numpy(zero_copy_only=False) for column in columns], 0
                )
                columns, rows = [column.filter(filled) for column in columns], rows[filled]
            if len(rows):
                yield columns, rows

    def _assign_columns(self, sample: list[pa.Array], ids: set[str]) -> None:
        self.label: int | None = None
        self.scores: list[int] = []
        self.carried: list[int] = []
        whole, seen = [], set()
        for index, (name, column) in enumerate(zip(self.header, sample, strict=True)):
            key = folded(name)
            if not name and column.null_count == len(column):
                continue
            if name in seen or (key in LABEL_NAMES and self.label is not None):
                raise self.fault(f"two columns are headed {name!r}", self.header_row)
            seen.add(name)
            if key in LABEL_NAMES:
                self.label = index
                continue
            values = _sample_numbers(column)
            fractions = bool((values != values.round()).any())
            if key in ids or not len(values) or (ID_NAME.fullmatch(key) and not fractions):
                self.carried.append(index)
                continue
            if not name:
                raise self.fault(
                    f"column {index + 1} holds scores, but has no class name", self.header_row
                )
            self.scores.append(index)
            if not fractions:
                whole.append((name, len(values) >= LEAST_EVIDENCE and values.max() > 1))
        if not self.scores:
            raise self.fault(
                "has no column of scores; it needs one of numbers for each class", self.header_row
            )
        for name, doubted in whole if len(whole) < len(self.scores) else ():
            if doubted:
                cause = (
                    f"{name!r} holds whole numbers, unlike the scores; "
                    f"if it is no class, pass --id {name!r}"
                )
                raise self.fault(cause, self.header_row)

    def chunks(self, classes: Sequence[str] | None = None) -> Iterator[Chunk]:
        if classes is not None and self.label is None:
            raise self.fault(
                "needs a column headed 'label', with each row's true class", self.header_row
            )
        numbers, sums, count = NumberReader(), np.zeros(self.width), 0
        for columns, rows in self._filled_batches():
            try:
                scores = numbers.read([columns[index] for index in self.scores])
            except NotANumber as error:
                raise self.fault(
                    f"the score for {self.names[error.column]!r} {error}", rows[error.row]
                ) from None
            labels = None
            if classes is not None and self.label is not None:
                coded = pc.dictionary_encode(columns[self.label], null_encoding="encode")
                labels = self.class_indices(
                    coded.dictionary.to_pylist(), coded.indices.to_numpy(), rows, classes
                )
            carried = {self.header[index] or "row": columns[index] for index in self.carried}
            chunk = Chunk(scores, rows, labels, carried)
            with np.errstate(all="ignore"):
                sums, count = sums + scores.sum(0, np.float64), count + len(rows)
            yield chunk
        if _ends_in_totals(chunk, sums, count):
            raise self.fault("this row holds totals, not one row's scores; remove it", rows[-1])


def _ends_in_totals(chunk: Chunk, sums: np.ndarray, count: int) -> bool:
    """Whether the last row is called a total, or adds up the rows above it."""
    last = chunk.scores[-1].astype(np.float64)
    if any(folded(column[-1].as_py()) in TOTAL_NAMES for column in chunk.carried.values()):
        return True
    telling = count > LEAST_EVIDENCE and np.isfinite(last).all() and np.count_nonzero(last) > 1
    return bool(telling and np.allclose(sums - last, last, rtol=1e-3))


def _sample_numbers(column: pa.Array) -> np.ndarray:
    """The finite numbers among a column's first cells; none, for a column of text."""
    if is_text(column):
        column = NumberReader.numbers_among(column)
    elif not (
        pa.types.is_floating(column.type)
        or pa.types.is_integer(column.type)
        or pa.types.is_decimal(column.type)
    ):
        return np.empty(0)
    return column.drop_null().cast(pa.float64(), safe=False).to_numpy()
