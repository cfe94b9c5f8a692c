"""Write the target's corrected predictions: its ids, the predicted class, and each probability."""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..core.storage import atomic_path
from ..results.estimate import Estimate
from .pair import FilePair

ENDINGS = (".csv", ".parquet", ".npz")
# A spreadsheet would run text that starts so. A plain signed number is safe, and stays as it is.
FORMULA = r"^(\s*[=@]|[\t\r]|\s*[+-].*[^0-9.,])"

Piece = tuple[dict[str, Any], np.ndarray]  # carried columns, and probabilities [n, K]


def write_corrected(path: Path, pair: FilePair, found: Estimate) -> None:
    """A second pass over the target file. `path` ends in one of `ENDINGS`."""
    pieces = (
        (chunk.carried, found.correct(chunk.scores).exp().float().numpy())
        for chunk in pair.target_chunks()
    )
    with atomic_path(path) as temporary:
        (_write_npz if path.suffix.lower() == ".npz" else _write_table)(
            temporary, pieces, pair.classes
        )


def _write_table(path: Path, pieces: Iterator[Piece], classes: list[str]) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv, parquet

    from .numbers import is_text

    as_csv, names = path.suffix.lower() == ".csv", pa.array(classes)

    def inert(column: pa.Array) -> pa.Array:
        return (
            pc.replace_substring_regex(column, FORMULA, r"'\1")
            if as_csv and is_text(column)
            else column
        )

    def batch(carried: dict[str, Any], probabilities: np.ndarray) -> pa.RecordBatch:
        predicted = "prediction"
        while predicted in carried or predicted in classes:
            predicted = f"corrected_{predicted}"
        columns = [
            *map(pa.array, carried.values()),
            names.take(probabilities.argmax(1)),
            *map(pa.array, probabilities.T),
        ]
        header = inert(pa.array([*carried, predicted, *classes])).to_pylist()
        return pa.record_batch([inert(column) for column in columns], names=header)

    batches = (batch(*piece) for piece in pieces)
    first = next(batches)
    with path.open("wb") as file:
        if as_csv and not "".join(first.schema.names).isascii():
            file.write("\ufeff".encode())  # without this mark, Excel garbles the accents
        with (csv.CSVWriter if as_csv else parquet.ParquetWriter)(file, first.schema) as writer:
            for each in chain([first], batches):
                writer.write_batch(each)


def _write_npz(path: Path, pieces: Iterator[Piece], classes: list[str]) -> None:
    """An archive's members are written one after another, so each waits in a file of its own."""
    with ExitStack() as stack:
        spools: dict[str, Any] = {}
        layouts: dict[str, list[tuple[np.dtype, tuple[int, ...]]]] = {}
        for carried, probabilities in pieces:
            arrays = {name: np.asarray(column) for name, column in carried.items()}
            arrays |= {"probabilities": probabilities, "predictions": probabilities.argmax(1)}
            for name, array in arrays.items():
                if name not in spools:
                    spools[name], layouts[name] = stack.enter_context(tempfile.TemporaryFile()), []
                array = array.astype(str) if array.dtype.hasobject else array
                np.save(spools[name], array)
                layouts[name].append((array.dtype, array.shape))
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        with archive.open("classes.npy", "w") as member:
            np.save(member, np.array(classes))
        for name, spool in spools.items():
            dtypes, shapes = zip(*layouts[name], strict=True)
            dtype, shape = np.result_type(*set(dtypes)), (sum(s[0] for s in shapes), *shapes[0][1:])
            spool.seek(0)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(
                    member, {"descr": dtype.str, "fortran_order": False, "shape": shape}
                )
                for _ in shapes:
                    member.write(np.load(spool).astype(dtype).tobytes())
