"""What every format offers: named columns, read a batch of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .spelling import find_names, listed

BATCH_CELLS = 2**18  # 2 MB of float64


class FileError(ValueError):
    """A fault in a file, with the file's name and the row as its users would count it."""

    def __init__(self, file: object, cause: str, row: int | None = None) -> None:
        super().__init__(f"{file}{'' if row is None else f', row {row}'}: {cause}")


@contextmanager
def reading(file: object, kind: str) -> Iterator[None]:
    """Names the file in whatever a library raises on damaged bytes, which can be any error."""
    try:
        yield
    except (FileError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise FileError(file, f"cannot be read ({error.strerror})") from error
        raise FileError(file, f"is damaged, cut short or no {kind} ({error})") from error


@dataclass(frozen=True)
class TableBatch:
    columns: dict[str, Any]  # NumPy or Arrow arrays
    rows: np.ndarray  # [n] where each row stands in its file
    file: str

    def fault(self, cause: str, position: int) -> FileError:
        return FileError(self.file, cause, self.rows[position])

    def take(self, positions: np.ndarray) -> "TableBatch":
        columns = {
            name: column[positions] if isinstance(column, np.ndarray) else column.take(positions)
            for name, column in self.columns.items()
        }
        return TableBatch(columns, self.rows[positions], self.file)


class Table(ABC):
    """A file's columns. A cell may hold a vector: a list, a record, or a row of a matrix."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.header_row: int | None = None
        self.entries: dict[str, list[str]] = {}  # names of a vector column's entries, if it has any

    @abstractmethod
    def batches(self, scores: Sequence[str] = (), only: Sequence[str] = ()) -> Iterator[TableBatch]:
        """One pass over the rows. Formats use the two hints to save work.

        `scores` are columns that must hold numbers, and `only` all the columns that are needed.
        """

    @abstractmethod
    def numbers_in(self, batch: TableBatch, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Those of the columns that hold numbers [n] or vectors [n, K], with NaN for a bad cell."""

    @abstractmethod
    def scores(self, batch: TableBatch, names: Sequence[str]) -> np.ndarray:
        """[n, K] from K columns or one of vectors. A cell that is no number is a `FileError`."""

    @abstractmethod
    def coded(self, batch: TableBatch, name: str) -> tuple[list[Any], np.ndarray]:
        """A column's distinct values, and each row's place among them."""

    @cached_property
    def head(self) -> TableBatch:
        batch = next(self.batches(), None)
        if batch is None:
            raise self.fault("holds no rows")
        return batch

    @property
    def header(self) -> list[str]:
        return list(self.head.columns)

    def find(self, name: str) -> str | None:
        """The column that a user means by `name`."""
        place = find_names([name], self.header)[0]
        return None if place is None else self.header[place]

    def require(self, name: str, option: str) -> str:
        column = self.find(name)
        if column is None:
            cause = f"has no column {name!r} for {option}; it has {listed(self.header, 12)}"
            raise self.fault(cause)
        return column

    def several_labels(self, name: str) -> FileError:
        return self.fault(
            f"{name!r} holds several values a row. Name a column with each row's one class with "
            "--label; for multi-label data, estimate each label on its own"
        )

    def fault(self, cause: str) -> FileError:
        return FileError(self.file, cause, self.header_row)
