"""A few rows of each label, from which the score columns are told."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..spelling import label_text
from ..table import Table
from .vocabulary import is_id_name

SAMPLE_CELLS = 2**20
MOST_ROWS, LEAST_ROWS = 500, 2  # of each label
ENOUGH_ROWS = 30  # of each label, to stop before the file's end
SPARE_LABELS = 1000  # with this many more labels than scores, the column holds no classes


@dataclass(frozen=True)
class Sample:
    columns: dict[str, np.ndarray]  # the numeric ones: [n], or [n, K] for vectors
    labels: dict[str, int] = field(default_factory=dict)  # each label's rows in the file
    codes: np.ndarray | None = None  # [n] each row's place in `labels`


def is_whole(values: np.ndarray) -> bool:
    return not (np.isfinite(values) & (values != values.round())).any()


def unlabelled_sample(table: Table, names: Sequence[str]) -> Sample:
    """Rows from the file's start, of those columns among `names` that hold numbers."""
    rows = len(table.head.rows)
    head = table.head.take(np.arange(0, rows, math.ceil(rows / MOST_ROWS)))
    columns = table.numbers_in(head, names)
    return Sample({k: v[:, 0] if v.shape[1:] == (1,) else v for k, v in columns.items()})


def labelled_sample(table: Table, names: Sequence[str], label: str) -> Sample:
    """Reads on until there are labels for all scores, since a file may be sorted by class."""
    head = unlabelled_sample(table, names).columns
    widths = [values.shape[1] for values in head.values() if values.ndim == 2]
    scalars = sum(v.ndim == 1 and not (is_id_name(k) and is_whole(v)) for k, v in head.items())
    most_classes = max(2, scalars, *widths)
    quota = np.clip(
        SAMPLE_CELLS // most_classes // max(1, scalars + sum(widths)), LEAST_ROWS, MOST_ROWS
    )
    counts: Counter[str] = Counter()
    labels: list[str] = []
    pieces = []
    for batch in table.batches(only=[*head, label]):
        distinct, codes = table.coded(batch, label)
        taken = []
        for code, rows in enumerate(np.bincount(codes)):
            text = label_text(distinct[code])
            if text and counts[text] < quota and len(labels) * most_classes < SAMPLE_CELLS:
                taken.append((codes == code).nonzero()[0][: quota - counts[text]])
                labels += [text] * len(taken[-1])
            if text:
                counts[text] += int(rows)
            if len(counts) > most_classes + SPARE_LABELS:
                raise table.fault(
                    f"{label!r} holds too many labels; name the classes' with --label"
                )
        if taken:
            found = table.numbers_in(batch.take(np.concatenate(taken)), list(head))
            pieces.append((found, sum(map(len, taken))))
        if len(counts) >= most_classes and min(counts.values()) >= min(quota, ENOUGH_ROWS):
            break
    if not counts:
        raise table.fault(f"{label!r} is empty; it must hold each row's true class")
    columns = {name: _joined(name, values.shape[1:], pieces) for name, values in head.items()}
    places = {text: place for place, text in enumerate(counts)}
    return Sample(columns, dict(counts), np.array([places[text] for text in labels]))


def _joined(
    name: str, shape: tuple[int, ...], pieces: list[tuple[dict[str, np.ndarray], int]]
) -> np.ndarray:
    return np.concatenate(
        [
            found[name].reshape(rows, *shape) if name in found else np.full((rows, *shape), np.nan)
            for found, rows in pieces
        ]
    )
