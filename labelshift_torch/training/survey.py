"""One reading of the validation and target rows, merged over the ranks."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.storage import State
from ..results.statistics import ShiftStatistics
from .batches import copied
from .loaders import batches_of, length, unpadded_rows
from .ranks import gathered
from .reader import Reader, ScoredRows
from .settings import Settings
from .target import Target, batch_rows
from .wiring import Wiring

PROGRESS_DELAY = 2.0  # seconds before a pass shows a progress bar
_TOLERATED_UNLABELLED = 0.1

Parcel = tuple[State | None, list[float] | None]  # statistics, and a digest of their rows


class _Side:
    """One rank's statistics of the source or the target."""

    def __init__(self, may_repeat: bool) -> None:
        """`may_repeat`: other ranks may be reading the very same rows."""
        self.statistics: ShiftStatistics | None = None
        self.may_repeat = may_repeat
        self.digest: Tensor | float = 0.0
        self.rows = 0

    def note(self, scores: Tensor) -> None:
        self.rows += len(scores)
        if self.may_repeat and len(scores):
            values = scores.float().nan_to_num(0, 0, 0).reshape(len(scores), -1)
            self.digest += torch.stack([values[:, 0].sin().sum(), values[:, -1].cos().sum()])

    def parcel(self) -> Parcel:
        digest = [self.rows, *self.digest.tolist()] if isinstance(self.digest, Tensor) else None
        return None if self.statistics is None else self.statistics.state_dict(), digest


class Survey:
    def __init__(self, trainer: Any, settings: Settings, reader: Reader, loader: Any) -> None:
        self._trainer, self._settings = trainer, settings
        self._reader, self._loader = reader, loader
        self._is_distributed = trainer.world_size > 1
        self._target = _Side(False)
        self._failure: Exception | None = None
        self._rows_left = unpadded_rows(self._loader)
        self._source = _Side(self._is_distributed and self._rows_left is None)
        self._unlabelled: Tensor | int = 0

    @property
    def _wiring(self) -> Wiring:
        assert self._reader.wiring is not None
        return self._reader.wiring

    def _new_statistics(self) -> ShiftStatistics:
        form, settings = self._wiring.form, self._settings
        statistics = ShiftStatistics(
            form.num_classes, settings.method, form.inputs, keep_rows=True, seed=settings.seed
        )
        statistics.names.update(source="the validation logits", target="the target logits")
        statistics.label_names.update(source="the validation labels")
        return statistics

    def _statistics(self, side: _Side) -> ShiftStatistics:
        side = side if self._is_distributed else self._source  # one process needs only one set
        if side.statistics is None:
            side.statistics = self._new_statistics()
        return side.statistics

    def add_source(self, rows: ScoredRows, batch_size: int) -> None:
        scores, labels, present = rows
        assert labels is not None
        if self._rows_left is not None:
            real = min(batch_size, self._rows_left)
            self._rows_left -= real
            if real < batch_size:
                end = len(scores) * real // batch_size
                scores, labels = scores[:end], labels[:end]
                present = None if present is None else present[:end]
        counted = present
        for ignored in self._wiring.ignored:
            counted = labels != ignored if counted is None else counted & (labels != ignored)
        if len(rows.scores) > batch_size and counted is not None:
            self._unlabelled += (~counted if present is None else present & ~counted).sum()
        self._statistics(self._source).update_source(scores, labels, counted)
        self._source.note(scores)

    def read_source(self, limit: float) -> None:
        """A pass of our own over the validation rows."""
        reader = self._reader
        count = length(self._loader) if limit == float("inf") else int(limit)
        with reader.evaluating():
            batches = self._shown(islice(batches_of(self._loader), count), count, "validation")
            for index, raw in enumerate(batches):
                if reader.wiring is None:
                    reader.example = copied(raw, clone=True)
                batch = reader.prepared(raw)
                size = batch_rows(batch)
                if reader.wiring is None:
                    self.add_source(reader.learn(batch, None)[1], size)
                else:
                    self.add_source(reader.source_rows(batch, index), size)

    def share_wiring(self) -> None:
        """A rank with no validation batch learns the wiring from one that had some."""
        reader, trainer = self._reader, self._trainer
        wired = gathered(trainer, reader.wiring is not None)
        if not any(wired):
            raise ValueError("LabelShiftCallback needs validation rows, but the loader gave none.")
        if not all(wired):
            teacher = wired.index(True)
            lesson = (reader.wiring, reader.example) if trainer.global_rank == teacher else None
            lesson = gathered(trainer, lesson)[teacher]
            assert lesson is not None and lesson[0] is not None
            if reader.wiring is None:
                reader.adopt(lesson[0])
                reader.example = lesson[1]

    def read_target(self, target: Target) -> None:
        """A failure is kept for `merged`, so that every rank still reaches the same collectives."""
        self._target = side = _Side(self._is_distributed and not target.is_split)
        try:
            with self._reader.evaluating():
                batches = self._shown(target.batches(), target.batch_count(), "target")
                for index, batch in enumerate(batches):
                    scores, _, present = self._reader.target_rows(batch, index)
                    self._statistics(side).update_target(scores, present)
                    side.note(scores)
        except Exception as error:
            error.add_note("This happened while LabelShiftCallback scored the target's batches.")
            self._failure = error

    def _shown(self, batches: Iterable[Any], total: int | None, name: str) -> Iterator[Any]:
        if self._trainer.progress_bar_callback is None or not self._trainer.is_global_zero:
            return iter(batches)
        title = f"Label shift: {name}"
        return iter(tqdm(batches, title, total, leave=False, unit="batch", delay=PROGRESS_DELAY))

    def merged(self) -> Callable[[], ShiftStatistics]:
        """Exchange statistics. The result raises on every rank if any rank failed."""
        problem = None if self._failure is None else repr(self._failure)
        sides = [side.parcel() for side in (self._source, self._target) if self._is_distributed]
        everyone = gathered(self._trainer, (problem, sides))

        def result() -> ShiftStatistics:
            if self._failure is not None:
                raise self._failure
            for rank, (problem, _) in enumerate(everyone):
                if problem is not None:
                    raise RuntimeError(f"scoring the target failed on rank {rank}: {problem}")
            self._warn_of_unlabelled_positions()
            if not self._is_distributed:
                return self._statistics(self._source)
            total, device = self._new_statistics(), self._reader.module.device
            for parcels in zip(*(sides for _, sides in everyone), strict=True):
                for state in _without_repeats(parcels):
                    total.merge(
                        ShiftStatistics.from_state_dict(state, self._settings.method, device)
                    )
            return total

        return result

    def _warn_of_unlabelled_positions(self) -> None:
        if int(self._unlabelled) > _TOLERATED_UNLABELLED * self._source.rows:
            warnings.warn(
                "Many validation tokens or pixels have an ignored label, but target batches have "
                "no labels to mark such positions, so they count as if they had a class. Pass "
                "mask_fn=lambda batch: ..., True for the positions that count.",
                stacklevel=1,
            )


def _without_repeats(parts: Iterable[Parcel]) -> Iterator[State]:
    """Ranks that read an unsharded stream all hold the same rows, which count once."""
    seen: list[Tensor] = []
    for statistics, digest in parts:
        if digest is not None:
            mark = torch.tensor(digest)
            slack = 1e-3 + 1e-6 * digest[0]  # rounding, if the ranks shuffled differently
            if any((mark - other).abs().max() < min(slack, 0.5) for other in seen):
                continue
            seen.append(mark)
        if statistics is not None:
            yield statistics
