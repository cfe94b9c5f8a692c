"""NumPy's .npz and .npy files, a batch at a time. `numpy.load` would read each array whole."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..spelling import label_text
from ..table import BATCH_CELLS, FileError, Table, TableBatch, reading
from . import Source

CLASSES = "classes"
SCORE_KEYS = ("logits", "probabilities")
ROW_KEYS = ("labels", "ids")
SMALL_LABEL = 2**16  # up to here, counting finds the distinct labels sooner than sorting


class ArrayTable(Table):
    """Each array with a row for each row of scores is a column. Rows are counted from 0."""

    def __init__(self, source: Source, archive: bool) -> None:
        super().__init__(source.name)
        arrays = {"scores": StoredArray(source.path, source.name)}
        if archive:
            with reading(self.file, "NumPy archive"), zipfile.ZipFile(source.path) as file:
                members = [name for name in file.namelist() if name.endswith(".npy")]
            arrays = {m[:-4]: StoredArray(source.path, source.name, m) for m in members}
            needed = (CLASSES, *SCORE_KEYS, *ROW_KEYS)
            arrays = {k: a for k, a in arrays.items() if k in needed or not a.is_pickled()}
        classes = arrays.pop(CLASSES, None)
        shapes = {key: array.shape() for key, array in arrays.items()}
        if not shapes:
            raise self.fault("needs an array of numbers named 'logits', saved by numpy.savez")
        main = max(shapes, key=lambda key: (key in SCORE_KEYS, math.prod(shapes[key])))
        shape = shapes[main]
        if len(shape) not in (1, 2) or 0 in shape:
            raise self.fault(f"{main!r} must hold numbers [rows, classes], but is {list(shape)}")
        self.rows, self.step = shape[0], max(1, BATCH_CELLS // math.prod(shape[1:]))
        self.arrays: dict[str, StoredArray] = {}
        for key, array in arrays.items():
            if shapes[key][:1] == (self.rows,) or key in ROW_KEYS:
                self.attach(key, array)
        if classes is not None:
            self._name_entries(classes, {key: shapes[key] for key in self.arrays})

    def attach(self, key: str, array: "StoredArray") -> None:
        """Add a column, which may lie in another file."""
        if (shape := array.shape())[:1] != (self.rows,):
            cause = f"{key!r} must have shape [{self.rows}], but has {list(shape)}"
            raise FileError(array.file, cause)
        self.arrays[key] = array
        vars(self).pop("head", None)

    def _name_entries(self, classes: "StoredArray", shapes: dict[str, tuple[int, ...]]) -> None:
        names = [label_text(n) for piece in classes.pieces(BATCH_CELLS) for n in piece.tolist()]
        if len(set(names)) < len(names):
            raise self.fault(f"{CLASSES!r} names a class twice")
        fitting = [key for key, s in shapes.items() if max(2, math.prod(s[1:])) == len(names)]
        if not fitting:
            raise self.fault(f"{CLASSES!r} holds {len(names)} names, which fits no array of scores")
        self.entries = dict.fromkeys(fitting, names)

    def batches(self, scores: Sequence[str] = (), only: Sequence[str] = ()) -> Iterator[TableBatch]:
        # Fields of records are not among the keys, so asking for one reads everything.
        keys = list(only if only and set(only) <= set(self.arrays) else self.arrays)
        pieces = zip(*(self.arrays[key].pieces(self.step) for key in keys), strict=True)
        for start, parts in zip(range(0, self.rows, self.step), pieces, strict=True):
            columns: dict[str, np.ndarray] = {}
            for key, part in zip(keys, parts, strict=True):
                fields = part.dtype.names
                columns |= {field: part[field] for field in fields} if fields else {key: part}
            yield TableBatch(columns, np.arange(start, start + len(parts[0])), self.file)

    def numbers_in(self, batch: TableBatch, names: Sequence[str]) -> dict[str, np.ndarray]:
        columns = {name: batch.columns[name] for name in names}
        return {
            name: column.astype(float)
            for name, column in columns.items()
            if column.dtype.kind in "fiu" and column.ndim <= 2
        }

    def scores(self, batch: TableBatch, names: Sequence[str]) -> np.ndarray:
        columns = [batch.columns[name].reshape(len(batch.rows), -1) for name in names]
        return columns[0] if len(columns) == 1 else np.hstack(columns)

    def coded(self, batch: TableBatch, name: str) -> tuple[list[Any], np.ndarray]:
        column = batch.columns[name]
        if column.size != len(column):
            raise self.several_labels(name)
        column = column.ravel()
        if column.dtype.kind in "iu" and column.min() >= 0 and column.max() < SMALL_LABEL:
            column = column.astype(np.intp, copy=False)
            present = np.bincount(column) > 0
            return present.nonzero()[0].tolist(), (present.cumsum() - 1)[column]
        if column.dtype == "datetime64[ns]":  # whose values Python would see as integers
            column = column.astype("datetime64[us]")
        distinct, codes = np.unique(column, return_inverse=True)
        return distinct.tolist(), codes


@dataclass(frozen=True)
class StoredArray:
    """An .npy file, or a member of an archive."""

    path: Path
    file: str
    member: str | None = None

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        with reading(self.file, "NumPy file"), ExitStack() as stack:
            data: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(data))
                data = stack.enter_context(archive.open(self.member))
            first = npy.read_magic(data) == (1, 0)
            shape, by_column, dtype = (
                npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            )(data)
            yield data, shape, by_column and len(shape) > 1, dtype

    def is_pickled(self) -> bool:
        with self._open() as (_, _, _, dtype):
            return dtype.hasobject

    def shape(self) -> tuple[int, ...]:
        """Asked before any reading, so this is where pickles are refused."""
        with self._open() as (_, shape, _, dtype):
            if dtype.hasobject:
                cause = (
                    f"{self.member or 'it'} holds pickled objects, which are not loaded; "
                    "save it with .astype(str) or .astype(float)"
                )
                raise FileError(self.file, cause)
            return shape

    def pieces(self, step: int) -> Iterator[np.ndarray]:
        with self._open() as (data, shape, by_column, dtype):
            if by_column:
                yield from _transposed_pieces(data, shape, dtype, step)
                return
            for start in range(0, shape[0], step):
                piece = np.empty((min(step, shape[0] - start), *shape[1:]), dtype)
                _fill(piece, data)
                yield piece
            if data.read(1):
                raise ValueError("it holds more than its header says")


def _fill(array: np.ndarray, data: Any) -> None:
    if data.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:
        raise EOFError("it ends early")


def _transposed_pieces(
    data: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, step: int
) -> Iterator[np.ndarray]:
    """Rows of a Fortran-ordered array, as pandas gives. They need seeks, so go through a file."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(data, copy)
        for start in range(0, shape[0], step):
            columns = np.empty((math.prod(shape[1:]), min(step, shape[0] - start)), dtype)
            for index, column in enumerate(columns):
                copy.seek((index * shape[0] + start) * dtype.itemsize)
                _fill(column, copy)
            yield columns.T.reshape(-1, *shape[1:], order="F")
