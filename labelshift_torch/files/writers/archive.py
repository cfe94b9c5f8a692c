"""Write a NumPy archive in bounded memory."""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from . import Predictions, free_names


def write_archive(path: Path, pieces: Iterator[Predictions], classes: list[str]) -> None:
    """An archive's members are written one after another, so each waits in a file of its own."""
    with ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        for carried, probabilities, decided in pieces:
            own = {"probabilities": probabilities, "predictions": probabilities.argmax(1)} | decided
            *names, listing = free_names([*own, "classes"], carried)
            arrays = carried | dict(zip(names, own.values(), strict=True))
            for name, array in arrays.items():
                if name not in spools:
                    spools[name] = _Spool(stack.enter_context(tempfile.TemporaryFile()))
                spools[name].append(array)
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        with archive.open(f"{listing}.npy", "w") as member:
            np.save(member, np.array(classes))
        for name, spool in spools.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                spool.write_joined(member)


class _Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.pieces, self.rows = file, 0, 0
        self.dtype: np.dtype = np.dtype(bool)

    def append(self, array: np.ndarray) -> None:
        self.dtype = np.result_type(self.dtype, array.dtype) if self.pieces else array.dtype
        self.pieces, self.rows, self.row_shape = (
            self.pieces + 1,
            self.rows + len(array),
            array.shape[1:],
        )
        np.save(self.file, array, allow_pickle=False)

    def write_joined(self, member: IO[bytes]) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False}
        npy.write_array_header_1_0(member, header | {"shape": (self.rows, *self.row_shape)})
        self.file.seek(0)
        for _ in range(self.pieces):
            member.write(np.load(self.file).astype(self.dtype, copy=False).tobytes())
