"""One file of a model's outputs, once its columns are known."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from ..core.audit import BadRowError
from ..results.groups import group_name
from .columns.readings import Reading
from .columns.vocabulary import UNLABELLED
from .spelling import folded, label_text, listed
from .table import FileError, Table, TableBatch

ROW_FAULTS = {
    "not_finite": "this row holds NaN or infinity. Drop it, or mend what produced it",
    "not_probabilities": "this row is negative or does not sum to 1, but --inputs is probabilities."
    " Pass --inputs logits for logits or log-probabilities, and save probabilities with more "
    "decimals. Multi-label scores need an estimate for each label, with --scores and --label",
    "not_logits": "the scores are probabilities, not logits. Pass --inputs probabilities",
}


@dataclass(frozen=True)
class SavedRows:
    scores: np.ndarray  # [n, K] in the classes' order, or [n, 1] for two classes
    labels: Any  # [n] class indices, with -1 for an unlabelled target row; None if not read
    carried: dict[str, Any]  # the other columns, as NumPy or Arrow arrays
    groups: Any  # [n] names, with None for an empty cell; None if not read


@dataclass(frozen=True)
class SavedOutputs:
    table: Table
    reading: Reading
    label: str | None
    partly_labelled: bool = False
    by: str | None = None  # the column of groups
    faults: dict[str, str] = field(default_factory=ROW_FAULTS.copy)

    def chunks(self, carry: bool = False) -> Iterator[SavedRows]:
        """One pass over the rows. With `carry`, it reads every column."""
        group, table = self.reading.group, self.table
        scored, order = set(group.columns), self._order()
        for batch in self._batches(carry):
            if missing := [name for name in group.columns if name not in batch.columns]:
                raise batch.fault(f"has no scores for {listed(missing)}", 0)
            scores = table.scores(batch, group.columns)
            yield SavedRows(
                scores if order is None else scores[:, order],
                None if self.label is None else self._labels(batch, self.label),
                {k: v for k, v in batch.columns.items() if k not in scored} if carry else {},
                None if self.by is None else self._groups(batch, self.by),
            )

    def _batches(self, carry: bool = False) -> Iterator[TableBatch]:
        scores = self.reading.group.columns
        needed = list(
            dict.fromkeys([*scores, *(c for c in (self.label, self.by) if c is not None)])
        )
        return self.table.batches(scores, () if carry else needed)

    def _order(self) -> list[int] | None:
        """Where each class stands in a vector column, if not in its own place."""
        group = self.reading.group
        if group.vector is None:
            return None
        entries = self.table.entries.get(group.vector) or map(str, range(len(group)))
        places = {name: place for place, name in enumerate(entries)}
        order = [places[name] for name in group.headings]
        return None if order == sorted(order) else order

    def _labels(self, batch: TableBatch, column: str) -> np.ndarray:
        distinct, codes = self.table.coded(batch, column)
        texts = [label_text(value) for value in distinct]
        places = self.reading.places(texts)
        blank = [self.partly_labelled and folded(text) in UNLABELLED for text in texts]
        if (unknown := (places < 0) & ~np.array(blank)).any():
            row = unknown[codes].argmax()
            text = texts[codes[row]]
            allowed = listed(self.reading.labels) + (", or empty" if self.partly_labelled else "")
            cause = f"the label is {repr(text) if text else 'empty'}, but must be one of {allowed}"
            raise batch.fault(cause, row)
        return places[codes]

    def _groups(self, batch: TableBatch, column: str) -> np.ndarray:
        try:
            distinct, codes = self.table.coded(batch, column)
        except FileError:
            raise self.table.fault(f"--by needs one value a row; {column!r} has several") from None
        return np.array([_group_text(cell) or None for cell in distinct], object)[codes]

    def bad_row(self, error: BadRowError, position: int | None) -> FileError:
        """The error for the row that came at `position`, under its number in the file."""
        cause = self.faults.get(error.kind, str(error))
        if position is not None:
            for batch in self._batches():
                if position < len(batch.rows):
                    return batch.fault(cause, position)
                position -= len(batch.rows)
        return FileError(self.table.file, cause)


def _group_text(cell: Any) -> str:
    """The same in every format. pandas writes whole numbers with gaps as "3.0"."""
    text = group_name(cell) if isinstance(cell, datetime) else label_text(cell)
    return re.sub(r"^(-?\d+)\.0$|^([\d-]{10})[ T]00:00:00(\.0+)?$", r"\1\2", text)
