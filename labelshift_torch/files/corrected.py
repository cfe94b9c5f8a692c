"""Write the target's corrected predictions beside its other columns."""

from collections.abc import Iterator
from pathlib import Path

from ..core.storage import atomic_path
from .formats.numpy_files import ArrayTable
from .outputs import SavedOutputs
from .writers import Predictions


def write_corrected(path: Path, target: SavedOutputs, pieces: Iterator[Predictions]) -> None:
    """`path` ends in .csv, .parquet or .npz."""
    table, classes, ending = target.table, target.reading.classes, path.suffix.lower()
    with atomic_path(path) as temporary:
        if ending != ".npz":
            from .writers.arrow_output import write_table

            write_table(temporary, ending, pieces, classes, table)
            return
        from .writers.archive import write_archive

        if not isinstance(table, ArrayTable):
            from .writers.arrow_output import with_numpy_columns

            pieces = with_numpy_columns(pieces, table)
        write_archive(temporary, pieces, classes)
