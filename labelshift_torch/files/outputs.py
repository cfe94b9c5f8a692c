"""One file of a model's outputs, once its columns are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .columns.readings import Reading
from .columns.vocabulary import UNLABELLED
from .spelling import folded, label_text, listed
from .table import FileError, Table, TableBatch


@dataclass(frozen=True)
class Chunk:
    scores: np.ndarray  # [n, K] in the classes' order, or [n, 1] for two classes
    labels: Any  # [n] class indices, with -1 for an unlabelled target row; None if not read
    carried: dict[str, Any]  # the other columns, as NumPy or Arrow arrays


@dataclass(frozen=True)
class SavedOutputs:
    table: Table
    reading: Reading
    label: str | None
    partly_labelled: bool = False

    def chunks(self, carry: bool = False) -> Iterator[Chunk]:
        """One pass over the rows. With `carry`, it reads every column."""
        group, table = self.reading.group, self.table
        scored, order = set(group.columns), self._order()
        for batch in self._batches(carry):
            if missing := [name for name in group.columns if name not in batch.columns]:
                raise batch.fault(f"has no scores for {listed(missing)}", 0)
            scores = table.scores(batch, group.columns)
            yield Chunk(
                scores if order is None else scores[:, order],
                None if self.label is None else self._labels(batch, self.label),
                {k: v for k, v in batch.columns.items() if k not in scored} if carry else {},
            )

    def _batches(self, carry: bool = False) -> Iterator[TableBatch]:
        scores = self.reading.group.columns
        needed = scores if self.label is None else [*scores, self.label]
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

    def fault(self, cause: str, position: int | None) -> FileError:
        """An error about the row that came at `position`, under its number in the file."""
        if position is not None:
            for batch in self._batches():
                if position < len(batch.rows):
                    return batch.fault(cause, position)
                position -= len(batch.rows)
        return FileError(self.table.file, cause)
