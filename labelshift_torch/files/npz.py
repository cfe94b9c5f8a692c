"""Read a NumPy archive a chunk at a time. `numpy.load` would read each array whole."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from .saved import CHUNK_CELLS, Chunk, SavedOutputs, clean, listed

SCORE_KEYS = ("logits", "probabilities")


class NpzOutputs(SavedOutputs):
    """Holds `logits` or `probabilities`, and perhaps `labels`, `classes` and `ids`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self.keys = [name.removesuffix(".npy") for name in archive.namelist()]
        except zipfile.BadZipFile:
            raise self.fault("is damaged, or was not saved by numpy.savez") from None
        found = [key for key in SCORE_KEYS if key in self.keys]
        if not found:
            raise self.fault(
                f"needs an array named 'logits', but holds {listed(self.keys) or 'none'}"
            )
        self.key = found[0]
        shape, dtype = self._describe(self.key)
        if len(shape) not in (1, 2) or 0 in shape or dtype.kind not in "fiu":
            raise self.fault(
                f"{self.key!r} must hold numbers [rows, classes], but is {dtype} {list(shape)}"
            )
        self.rows, self.width = shape[0], math.prod(shape[1:])
        self.step = max(1, CHUNK_CELLS // self.width)
        self.names = None
        if "classes" in self.keys:
            count = max(2, self.width)
            self.names = [clean(name) for name in next(self._column("classes", count, count))]
            if len(set(self.names)) < count:
                raise self.fault("'classes' names a class twice")

    def chunks(self, classes: Sequence[str] | None = None) -> Iterator[Chunk]:
        if classes is not None and "labels" not in self.keys:
            raise self.fault(f"needs an array named 'labels', but holds {listed(self.keys)}")
        labels = self._column("labels", self.rows, self.step)
        ids = self._column("ids", self.rows, self.step)
        for start, scores in zip(
            range(0, self.rows, self.step), self._pieces(self.key, self.step), strict=True
        ):
            rows, indices = np.arange(start, start + len(scores)), None
            if classes is not None:
                indices = self._indices(next(labels), rows, classes)
            carried = {"ids": next(ids)} if "ids" in self.keys else {}
            yield Chunk(scores.reshape(len(rows), -1), rows, indices, carried)

    def _indices(self, labels: np.ndarray, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        if labels.dtype.kind != "U" and self.names is None:  # columns known by position alone
            classes = [str(index) for index in range(len(classes))]
        distinct, codes = np.unique(labels, return_inverse=True)
        return self.class_indices(distinct.tolist(), codes, rows, classes)

    def _column(self, key: str, rows: int, step: int) -> Iterator[np.ndarray]:
        shape, _ = self._describe(key)
        if shape not in ((rows,), (rows, 1)):
            raise self.fault(f"{key!r} must have shape [{rows}], but has {list(shape)}")
        for piece in self._pieces(key, step):
            yield (np.char.decode(piece) if piece.dtype.kind == "S" else piece).ravel()

    def _describe(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as member:
            shape, _, dtype = _header(member)
        if dtype.hasobject:
            raise self.fault(
                f"{key!r} holds pickled objects, which are not loaded; "
                "save it with .astype(str) or .astype(float)"
            )
        return shape, dtype

    def _pieces(self, key: str, step: int) -> Iterator[np.ndarray]:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as member:
                shape, by_column, dtype = _header(member)
                if by_column and len(shape) == 2:
                    yield from _transposed_pieces(member, shape, dtype, step)
                    return
                for start in range(0, shape[0], step):
                    piece = (min(step, shape[0] - start), *shape[1:])
                    yield np.frombuffer(
                        member.read(math.prod(piece) * dtype.itemsize), dtype
                    ).reshape(piece)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise self.fault(f"{key!r} is damaged ({error})") from None


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = npy.read_magic(member) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(member)


def _transposed_pieces(
    member: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, step: int
) -> Iterator[np.ndarray]:
    """Rows of a Fortran-ordered array, as pandas gives. They need seeks, so go through a file."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(member, copy)
        for start in range(0, shape[0], step):
            columns = np.empty((shape[1], min(step, shape[0] - start)), dtype)
            for index, column in enumerate(columns):
                copy.seek((index * shape[0] + start) * dtype.itemsize)
                if copy.readinto(column.view(np.uint8).data) < column.nbytes:
                    raise EOFError("it ends early")
            yield columns.T
