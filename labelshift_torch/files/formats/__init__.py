"""One reader for each format. Only NumPy's need no pyarrow, so the others load on demand."""

import bz2
import gzip
import lzma
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..table import FileError, Table, reading

STANDARD_INPUT = Path("-")
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **{".xlsx": "xlsx", ".npz": "npz", ".npy": "npy"},
}
# A pipe has no name to go by. What starts with none of these is CSV.
SIGNATURES = {b"PAR1": "parquet", b"PK\3\4": "npz", b"\x93NUMPY": "npy", b"{": "json", b"[": "json"}
GZIP_SIGNATURE = b"\x1f\x8b"


@dataclass(frozen=True)
class Source:
    """Where a table's bytes are, and what messages call them."""

    path: Path
    name: str
    open: Callable[..., Any] = open
    encoding: str = "utf-8"


def open_table(
    path: Path, cleanup: ExitStack, encoding: str = "utf-8", labels: Sequence[str] = ()
) -> Table:
    """The table in a file, a folder of parts, a pipe, or `BOOK.xlsx#SHEET`.

    `labels` are names that the label column may have, which help to find a header under titles.
    """
    book, _, sheet = str(path).rpartition("#")
    if not path.exists() and book.lower().endswith(".xlsx"):
        path = Path(book)
    else:
        sheet = ""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    if path != STANDARD_INPUT and not path.exists():
        raise FileError(name, "no such file")
    if path == STANDARD_INPUT or not (path.is_file() or path.is_dir()):
        path = _copy_of_pipe(path, cleanup)
    if path.is_dir():
        from .folder import FolderTable

        return FolderTable(path, lambda part: open_table(part, cleanup, encoding, labels))
    with reading(name, "table"):
        kind, opener = _format_of(path, name)
    return _reader(kind, Source(path, name, opener, encoding), labels, sheet)


def _copy_of_pipe(path: Path, cleanup: ExitStack) -> Path:
    """A table is read more than once, so a pipe's bytes wait on disk."""
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "input"
    pipe = sys.stdin.buffer if path == STANDARD_INPUT else cleanup.enter_context(path.open("rb"))
    with copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def _format_of(path: Path, name: str) -> tuple[str, Callable[..., Any]]:
    if not path.suffix:
        with path.open("rb") as file:
            opener: Callable[..., Any] = gzip.open if file.read(2) == GZIP_SIGNATURE else open
        with opener(path, "rb") as file:
            start = file.read(8)
        return next((v for k, v in SIGNATURES.items() if start.startswith(k)), "csv"), opener
    ending = path.suffix.lower()
    if ending in COMPRESSIONS:
        kind = FORMATS.get(Path(path.stem).suffix.lower() or ".csv")
        if kind in ("csv", "json"):
            return kind, COMPRESSIONS[ending]
    elif ending in FORMATS:
        return FORMATS[ending], open
    endings = "".join(path.suffixes[-2:]) if ending in COMPRESSIONS else ending
    cause = f"cannot read {endings} files; save it as .csv, .jsonl, .parquet, .xlsx, .npz or .npy"
    raise FileError(name, cause)


def _reader(kind: str, source: Source, labels: Sequence[str], sheet: str) -> Table:
    if kind in ("npz", "npy"):
        from .numpy_files import ArrayTable

        return ArrayTable(source, archive=kind == "npz")
    if kind == "parquet":
        from .parquet import ParquetTable

        return ParquetTable(source)
    if kind == "json":
        from .json_lines import JsonTable

        return JsonTable(source)
    if kind == "xlsx":
        from .excel import ExcelTable

        return ExcelTable(source, labels, sheet)
    from .delimited import CsvTable

    return CsvTable(source, labels)
