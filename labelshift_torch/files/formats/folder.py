"""A folder of parts, as Spark, Dask, DuckDB and pandas write one table."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from ..spelling import listed
from ..table import FileError, Table, TableBatch
from . import COMPRESSIONS, FORMATS
from .arrow import ArrowTable

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
LOGS = ("_delta_log", ".hoodie")  # their folders keep parts that are no longer in the table


class FolderTable(ArrowTable):
    """Parts in the order of their numbers. A folder named `column=value` adds that column."""

    kind = "folder of parts"

    def __init__(self, path: Path, open_part: Callable[[Path], Table]) -> None:
        super().__init__(str(path))
        self.path, self.open_part = path, open_part
        if any((path / log).exists() for log in LOGS):
            raise self.fault("is a versioned table, with outdated parts; export it as Parquet")
        if (path / "_temporary").exists() and not (path / "_SUCCESS").exists():
            raise self.fault("is still being written, or its job failed: it has no _SUCCESS")
        found = sorted(filter(self._is_part, path.rglob("*")), key=_natural_order)
        kinds = {_format(part) for part in found}
        kinds = {"parquet"} if "parquet" in kinds else kinds - {None} or kinds
        self.parts = [part for part in found if _format(part) in kinds]
        if not self.parts or len(kinds) > 1 or kinds & {"npz", "npy"}:
            holds = listed([part.name for part in found]) or "nothing"
            raise self.fault(f"must hold Parquet, CSV or JSON parts of one kind, but holds {holds}")

    def _is_part(self, path: Path) -> bool:
        steps = path.relative_to(self.path).parts
        hidden = any(step[0] in "._" and "=" not in step for step in steps)
        # Spark leaves an empty file for a CSV or JSON partition without rows.
        return not hidden and path.is_file() and (_format(path) == "parquet" or _size(path) > 0)

    def _read(self, scores: Sequence[str], only: Sequence[str]) -> Iterator[TableBatch]:
        for path in self.parts:
            part = self.open_part(path)
            if not isinstance(part, ArrowTable):
                raise FileError(path, "is no Parquet, CSV or JSON part")
            part.numbers = self.numbers
            self.pandas_types = self.pandas_types or part.pandas_types
            steps = (step.partition("=") for step in path.relative_to(self.path).parts[:-1])
            keys = {unquote(key): unquote(value) for key, equals, value in steps if equals}
            for batch in part.batches(scores, only):
                for key, value in keys.items():
                    cell = pa.scalar(None if value == NULL_PARTITION else value, pa.string())
                    batch.columns[key] = pa.repeat(cell, len(batch.rows))
                yield batch


def _size(path: Path) -> int:
    return path.stat().st_size


def _format(path: Path) -> str | None:
    name = Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(name.suffix.lower())


def _natural_order(path: Path) -> list[str]:
    """So that part.2 comes before part.10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), step) for step in path.parts]
