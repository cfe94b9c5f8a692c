"""Write the target's corrected predictions beside its other columns."""

from collections.abc import Iterator
from pathlib import Path

from ..core.storage import atomic_path
from ..results.estimate import Estimate
from .formats.numpy_files import ArrayTable
from .pair import FilePair
from .writers import Predictions


def write_corrected(path: Path, pair: FilePair, found: Estimate) -> None:
    """A second pass over the target file. `path` ends in .csv, .parquet or .npz."""
    pieces = _predictions(pair, found)
    table, ending = pair.target.table, path.suffix.lower()
    with atomic_path(path) as temporary:
        if ending != ".npz":
            from .writers.arrow_output import write_table

            write_table(temporary, ending, pieces, pair.classes, table)
            return
        from .writers.archive import write_archive

        if not isinstance(table, ArrayTable):
            from .writers.arrow_output import with_numpy_columns

            pieces = with_numpy_columns(pieces, table)
        write_archive(temporary, pieces, pair.classes)


def _predictions(pair: FilePair, found: Estimate) -> Iterator[Predictions]:
    for chunk in pair.target.chunks(carry=True):
        yield Predictions(chunk.carried, found.correct(chunk.scores).exp().float().numpy())
