"""Estimate from a validation file and a target file, holding only a chunk of either at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from ..results.estimate import Estimate
from ..results.statistics import ShiftStatistics
from .npz import NpzOutputs
from .saved import Chunk, SavedOutputs, folded, listed


def open_outputs(path: Path, ids: Sequence[str] = (), encoding: str = "utf-8") -> SavedOutputs:
    """The reader for the path's ending. Only tables need pyarrow."""
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    ending = path.suffix.lower()
    if ending == ".npz":
        return NpzOutputs(path)
    if ending in (".parquet", ".pq"):
        from .parquet import ParquetOutputs

        return ParquetOutputs(path, ids)
    if ending in (".csv", ".tsv", ".txt"):
        from .delimited import CsvOutputs

        return CsvOutputs(path, ids, encoding)
    raise ValueError(
        f"{path}: cannot read {ending or 'such'} files; save it as .csv, .parquet or .npz"
    )


class FilePair:
    """Two files of one model's outputs, with the target's columns matched to the validation's."""

    def __init__(
        self, validation: SavedOutputs, target: SavedOutputs, inputs: str = "logits"
    ) -> None:
        self.validation, self.target, self.inputs = validation, target, inputs
        names = (
            validation.names or target.names or [str(k) for k in range(max(2, validation.width))]
        )
        if validation.names is None and set(names) == {str(k) for k in range(len(names))}:
            names = sorted(names, key=int)
        self.order = self._match(names)
        self.classes = names if len(names) > 1 else [f"not {names[0]}", names[0]]

    def _match(self, names: list[str]) -> list[int] | None:
        """Where each class stands among the target's columns; None for the same order."""
        target, theirs, other = self.target, self.target.names or names, self.validation.path
        exact = set(theirs) == set(names) or any(
            len(set(map(folded, n))) < len(n) for n in (names, theirs)
        )
        key = str if exact else folded
        places, wanted = (
            {key(name): place for place, name in enumerate(theirs)},
            set(map(key, names)),
        )
        if missing := [name for name in names if key(name) not in places]:
            raise target.fault(f"has no scores for {listed(missing)}, which {other} has")
        if extra := [name for name in theirs if key(name) not in wanted]:
            raise target.fault(
                f"has scores for {listed(extra)}, which {other} lacks; "
                "name a column that is no class with --id"
            )
        if target.width != self.validation.width:
            raise target.fault(
                f"has {target.width} scores a row, but {other} has {self.validation.width}"
            )
        order = [places[key(name)] for name in names]
        if order == sorted(order):
            return None
        if target.width == 1:
            raise target.fault(
                f"has one score a row, and its classes in another order than {other}"
            )
        return order

    def estimate(
        self,
        method: str = "auto",
        train_prior: Sequence[float] | None = None,
        seed: int = 0,
        keep_rows: bool = True,
    ) -> Estimate:
        statistics = ShiftStatistics(len(self.classes), method, self.inputs, keep_rows, seed)
        statistics.names.update(source=str(self.validation.path), target=str(self.target.path))
        for chunk in self.validation.chunks(self.classes):
            assert chunk.labels is not None
            statistics.update_source(chunk.scores, chunk.labels)
        for chunk in self.target_chunks():
            statistics.update_target(chunk.scores)
        try:
            return statistics.estimate(train_prior=train_prior, class_names=self.classes)
        except ValueError as error:
            raise ValueError(self._reworded(str(error))) from error

    def target_chunks(self) -> Iterator[Chunk]:
        """The target's rows, with their scores in the order of `classes`."""
        for chunk in self.target.chunks():
            yield (
                chunk if self.order is None else replace(chunk, scores=chunk.scores[:, self.order])
            )

    def _reworded(self, message: str) -> str:
        """The library's message, with the command's options and the file's own row numbers."""
        message = re.sub(r'inputs="(\w+)"', r"--inputs \1", message)
        for file in (self.validation, self.target):
            if found := re.search(rf"row (\d+) of {re.escape(str(file.path))} ", message):
                rows = chain.from_iterable(chunk.rows for chunk in file.chunks())
                row = next(islice(rows, int(found[1]), None))
                return str(file.fault(message.replace(found[0], "this row "), row))
        return message.replace("train_prior", "--train-prior")
