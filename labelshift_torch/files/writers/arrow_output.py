"""Write CSV and Parquet files, and turn Arrow's columns into NumPy's."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from ..formats.numbers import is_number, is_text
from ..formats.vectors import is_list
from ..table import Table
from . import Predictions, free_names

# A spreadsheet would run text that starts so. A signed number is safe, and stays as it is.
FORMULA = r"^(\s*[=@+-]|[\t\r])"
SIGNED_NUMBER = r"(?i)^\s*[+-]([\d.,]*(e[+-]?\d+)?\s*%?|inf)\s*$"


def write_table(
    path: Path, ending: str, pieces: Iterator[Predictions], classes: list[str], source: Table
) -> None:
    names = pa.array(classes)
    with _in_one_schema(pieces, source) as (carried, tables, _), path.open("wb") as file:
        first = next(tables)
        ours = free_names([*classes, "prediction", *first.decided], carried.names)
        header, writer = [*carried.names, *ours[len(classes) :], *ours[: len(classes)]], None
        if ending == ".csv":
            header = _cells(pa.array(header)).to_pylist()
            if not "".join(header).isascii():
                file.write("\ufeff".encode())  # without this mark, Excel garbles the accents
        for kept, probabilities, decided in chain([first], tables):
            members = _members_as_json if ending == ".csv" else _members
            arrays = [
                *kept.values(),
                names.take(probabilities.argmax(1)),
                *(pa.array(v) if v.ndim == 1 else members(v, names) for v in decided.values()),
                *map(pa.array, probabilities.T),
            ]
            if ending == ".csv":
                table = pa.table(list(map(_cells, arrays)), header)
                writer = writer or csv.CSVWriter(file, table.schema)
            else:
                table = pa.table(arrays, header, metadata=_pandas_types(source, carried.names))
                writer = writer or parquet.ParquetWriter(
                    file, table.schema, write_page_checksum=True
                )
            writer.write_table(table)
        if writer is not None:
            writer.close()


def _members(sets: np.ndarray, names: pa.Array) -> pa.Array:
    """A mask of classes [n, K] as lists of their names."""
    offsets = np.concatenate([[0], sets.sum(1).cumsum()])
    return pa.ListArray.from_arrays(offsets, names.take(sets.nonzero()[1]))


def _members_as_json(sets: np.ndarray, names: pa.Array) -> pa.Array:
    quoted = pa.array([json.dumps(name, ensure_ascii=False) for name in names.to_pylist()])
    return pc.binary_join_element_wise("[", pc.binary_join(_members(sets, quoted), ", "), "]", "")


def with_numpy_columns(pieces: Iterator[Predictions], source: Table) -> Iterator[Predictions]:
    """NumPy has no missing ints or text, so a column with gaps gains a mask, `NAME_missing`."""
    with _in_one_schema(pieces, source) as (carried, tables, shapes):
        gappy = [name for name in carried.names if None in shapes[name]]
        masks = dict(
            zip(gappy, free_names([f"{n}_missing" for n in gappy], carried.names), strict=True)
        )
        for kept, probabilities, decided in tables:
            arrays = {name: _as_numpy(column, shapes[name]) for name, column in kept.items()}
            for name, mask in masks.items():
                arrays[mask] = kept[name].is_null().to_numpy(zero_copy_only=False)
            yield Predictions(arrays, probabilities, decided)


@contextmanager
def _in_one_schema(
    pieces: Iterator[Predictions], source: Table
) -> Iterator[tuple[pa.Schema, Iterator[Predictions], dict[str, set[int | None]]]]:
    """The pieces again, from disk, all with the same columns and types.

    A column of a JSON file or of a folder's parts may first appear, or show its type, at the end.
    Also gives the lengths of each column's lists, with None if it has missing cells.
    """
    schema, count = pa.schema([]), 0
    lengths: dict[str, set[int | None]] = {}
    with tempfile.TemporaryFile() as spool:
        for carried, probabilities, decided in pieces:
            table = pa.table({name: _as_arrow(column) for name, column in carried.items()})
            try:
                schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise source.fault(f"a column changes its type between rows ({error})") from None
            for name in schema.names:
                seen = lengths.setdefault(name, {None} if count else set())
                seen |= _lengths(table[name]) if name in carried else {None}
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table)
            np.save(spool, np.frombuffer(stream.getvalue(), np.uint8))
            for array in (probabilities, *decided.values()):
                np.save(spool, array)
            count += 1
        spool.seek(0)
        yield schema, (_read_piece(spool, schema, list(decided)) for _ in range(count)), lengths


def _read_piece(spool: Any, schema: pa.Schema, decided: list[str]) -> Predictions:
    table = pa.ipc.open_stream(pa.py_buffer(np.load(spool))).read_all()
    probabilities, present = np.load(spool), set(table.column_names)
    columns = {
        field.name: table[field.name].combine_chunks().cast(field.type)
        if field.name in present
        else pa.nulls(len(probabilities), field.type)
        for field in schema
    }
    return Predictions(columns, probabilities, {name: np.load(spool) for name in decided})


def _lengths(column: pa.ChunkedArray) -> set[int | None]:
    if is_list(column.type):
        return set(pc.list_value_length(column).unique().to_pylist())
    return {None} if column.null_count and not pa.types.is_floating(column.type) else set()


def _as_arrow(column: Any) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column
    if column.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(
            _as_arrow(column.reshape(-1, *column.shape[2:])), column.shape[1]
        )
    return pa.array(column.astype(column.dtype.newbyteorder("="), copy=False))


def _as_numpy(column: pa.Array, lengths: set[int | None]) -> np.ndarray:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if is_list(kind) and len(lengths) == 1 and None not in lengths:
        items = column.flatten()
        if is_number(items) and not items.null_count:
            return _as_numpy(items, set()).reshape(len(column), *lengths)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return column.fill_null(pa.scalar(False).cast(kind)).to_numpy(zero_copy_only=False)
    if pa.types.is_floating(kind) or (pa.types.is_temporal(kind) and not pa.types.is_time(kind)):
        return column.to_numpy(zero_copy_only=False)
    return np.array(_as_text(column).fill_null("").to_pylist(), str)


def _as_text(column: pa.Array) -> pa.Array:
    """Lists and records become JSON, and bytes that are no text become hexadecimal."""
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        encode = (
            (lambda cell: json.dumps(cell, ensure_ascii=False, default=_plain))
            if pa.types.is_nested(column.type)
            else _plain
        )
        return pa.array([None if c is None else encode(c) for c in column.to_pylist()], pa.string())


def _plain(cell: Any) -> str:
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def _cells(column: pa.Array) -> pa.Array:
    """What a CSV file can hold, and no spreadsheet will run."""
    if is_number(column) and not pa.types.is_float16(column.type):
        return column
    text = column if is_text(column) else _as_text(column)
    risky = pc.match_substring_regex(text, FORMULA)
    if not risky.true_count:
        return text
    risky = pc.and_not(risky, pc.match_substring_regex(text, SIGNED_NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def _pandas_types(source: Table, carried: list[str]) -> dict[str, str] | None:
    """Without its own notes, pandas reads whole numbers with gaps as rounded floats."""
    notes = getattr(source, "pandas_types", None)
    if notes is None:
        return None
    columns = [c for c in json.loads(notes)["columns"] if c.get("field_name") in carried]
    columns = [column | {"name": column["field_name"]} for column in columns]
    return {"pandas": json.dumps({"index_columns": [], "column_indexes": [], "columns": columns})}
