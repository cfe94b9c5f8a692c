"""Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from .saved import CHUNK_CELLS
from .table import Batch, TableOutputs


class ParquetOutputs(TableOutputs):
    """Rows are counted from 0, as pandas does."""

    def __init__(self, path: Path, ids: Sequence[str] = ()) -> None:
        self.path = path
        try:
            schema = parquet.read_schema(path)
        except (pa.ArrowException, OSError) as error:
            raise self.fault(f"cannot be read as Parquet ({error})") from None
        super().__init__(path, schema.names, None, ids)

    def _batches(self) -> Iterator[Batch]:
        start, size = 0, max(1024, CHUNK_CELLS // len(self.header))
        try:
            # Without these two settings, a row group is read whole, however large.
            with parquet.ParquetFile(self.path, buffer_size=2**16, pre_buffer=False) as file:
                for batch in file.iter_batches(size):
                    yield (
                        [_plain(column) for column in batch.columns],
                        np.arange(start, start + len(batch)),
                    )
                    start += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise self.fault(f"is damaged ({error})", start) from None


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
