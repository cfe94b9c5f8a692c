"""Columns whose cells each hold all the scores of a row.

They are lists, lists printed as text, records of numbers, Spark's vectors, and lists of
(name, score) pairs such as Hugging Face's pipelines give.
"""

import ast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .numbers import NotANumber, is_number, is_text

SPARK_VECTOR = {"type", "size", "indices", "values"}
# "[0.1, 0.9]" from Python, and "[0.1 0.9]" from NumPy
PRINTED_LIST = r"(?i)^\s*\[([\s,]*([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|-?inf|nan))+[\s,]*\]\s*$"
PRINTED_PAIRS = r"""^\[\{['"]label['"]: .*['"]score['"]: """
# Zero-shot pipelines and TensorFlow Serving list each row's classes beside its scores.
NAME_LISTS = ("labels", "classes")


def as_lists(column: pa.Array) -> pa.Array | None:
    """The cells as lists of numbers or of (name, number) pairs; None for any other column."""
    kind = column.type
    if is_text(column):
        first = column.drop_null()[:8]
        if pc.match_substring_regex(first, PRINTED_PAIRS).true_count:
            return pa.array(map(_printed_pairs, column.to_pylist()))
        if not pc.match_substring_regex(first, PRINTED_LIST).true_count:
            return None
        inner = pc.utf8_trim(pc.replace_substring(column, ",", " "), "[] \r\n\t")
        return pc.ascii_split_whitespace(inner)
    if pa.types.is_struct(kind):
        is_vector = {field.name for field in kind} == SPARK_VECTOR
        return pc.struct_field(column, "values") if is_vector else None
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    elif not pa.types.is_nested(kind):
        return None
    items = column[:0].flatten()
    return column if is_number(items) or _pair(items) else None


def _printed_pairs(text: str | None) -> list[dict[str, str | float]] | None:
    try:
        pairs = ast.literal_eval(text or "")
        return [{"label": str(pair["label"]), "score": float(pair["score"])} for pair in pairs]
    except (ValueError, SyntaxError, TypeError, KeyError):
        return None  # named later, as a row without its scores


def is_list(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests)


def paired(names: pa.Array, scores: pa.Array) -> pa.Array | None:
    """Lists of (name, score) pairs, if the two columns' lists are equally long in every row."""
    if not (is_list(names.type) and is_text(names.flatten()) and is_number(scores.flatten())):
        return None
    lengths = _lengths(scores)
    if not np.array_equal(_lengths(names), lengths):
        return None
    fields = [names.flatten(), scores.flatten().cast(pa.float64())]
    pairs = pa.StructArray.from_arrays(fields, ["label", "score"])
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), pairs)


def record_fields(column: pa.Array) -> dict[str, pa.Array]:
    """The numeric fields of a column of records."""
    if not pa.types.is_struct(column.type):
        return {}
    fields = zip(column.type, column.flatten(), strict=True)
    return {field.name: values for field, values in fields if is_number(values)}


def _pair(items: pa.Array) -> tuple[pa.Array, pa.Array] | None:
    """The names and the numbers, of records that hold one of each."""
    if not pa.types.is_struct(items.type) or items.type.num_fields != 2:
        return None
    names, numbers = sorted(items.flatten(), key=lambda field: pa.types.is_floating(field.type))
    return (names.cast(pa.string()), numbers) if pa.types.is_floating(numbers.type) else None


def usual_length(lists: pa.Array) -> int:
    return int(np.bincount(_lengths(lists)).argmax())


def entry_names(lists: pa.Array) -> list[str] | None:
    """The names in lists of pairs: in the rows' order if they share one, and else sorted."""
    pair = _pair(lists.flatten())
    if pair is None:
        return None
    coded = pc.dictionary_encode(pair[0].drop_null())
    names, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    return names if np.array_equal(codes, np.arange(len(codes)) % len(names)) else sorted(names)


def list_cells(lists: pa.Array, width: int, names: list[str] | None) -> pa.Array:
    """Every list's entries, row after row, in the order of `names`."""
    lengths = _lengths(lists)
    if (wrong := lengths != width).any():
        row = int(wrong.argmax())
        advice = "; save every class's score (top_k=None in a pipeline)" if names else ""
        raise NotANumber(f"holds {lengths[row]} scores, not {width}{advice}", row, len(lists))
    pair = _pair(cells := lists.flatten())
    if pair is None:
        return cells
    places = pc.index_in(pair[0], pa.array(names)).fill_null(-1).to_numpy().reshape(-1, width)
    order = places.argsort(1)
    if (wrong := (np.take_along_axis(places, order, 1) != np.arange(width)).any(1)).any():
        raise NotANumber("names other classes than the first rows", int(wrong.argmax()), len(lists))
    return pair[1].take((order + width * np.arange(len(lists))[:, None]).ravel())


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
