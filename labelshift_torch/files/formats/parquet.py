"""Parquet files."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from ..table import BATCH_CELLS, TableBatch, reading
from . import Source
from .arrow import ArrowTable


class ParquetTable(ArrowTable):
    """Rows are counted from 0, as pandas does."""

    kind = "Parquet file"

    def __init__(self, source: Source) -> None:
        super().__init__(source.name)
        self.path = source.path
        with reading(self.file, self.kind):
            schema = parquet.read_schema(self.path)
            self.names = schema.names
        self.pandas_types = (schema.metadata or {}).get(b"pandas")
        if len(set(self.names)) < len(self.names):
            twice = max(self.names, key=self.names.count)
            raise self.fault(f"two columns are headed {twice!r}")

    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[TableBatch]:
        # Without the first two settings, a row group is read whole, however large.
        with parquet.ParquetFile(
            self.path, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        ) as file:
            start, needed = 0, set(only)
            columns = [name for name in self.names if name in needed] or None
            for batch in file.iter_batches(_batch_rows(file.metadata), columns=columns):
                rows = np.arange(start, start + len(batch))
                arrays = dict(
                    zip(batch.schema.names, map(_without_views, batch.columns), strict=True)
                )
                yield TableBatch(arrays, rows, self.file)
                start += len(batch)
            if start != file.metadata.num_rows:
                raise ValueError(f"it holds {start} of its {file.metadata.num_rows} rows")


def _without_views(column: pa.Array) -> pa.Array:
    """Polars writes text as views, which few of Arrow's functions take."""
    is_view = pa.types.is_string_view(column.type)
    return column.cast(pa.large_string()) if is_view else column


def _batch_rows(metadata: parquet.FileMetaData) -> int:
    """Lists count with all their entries."""
    if not metadata.num_row_groups or not (group := metadata.row_group(0)).num_rows:
        return 1024
    cells = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1024, BATCH_CELLS * group.num_rows // cells)
