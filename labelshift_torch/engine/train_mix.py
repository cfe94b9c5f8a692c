"""The class mix that the training loss sees, which β is relative to.

It is read from the training loader before the first step, so the first epoch is already right.
The labels that reach the loss are counted too, and win where they contradict the loader.
"""

import numpy as np
import torch
from torch import Tensor

from ..core.counts import class_counts
from ..core.storage import State
from .label_counts import LabelCounts
from .ranks import Ranks

LEAST_COUNT = 0.5  # for a class that was never seen, so that its weight stays finite
_WAITING_BATCHES, _LISTED_LABELS = 256, 2**14


class TrainMix:
    def __init__(self, classes: int, ranks: Ranks) -> None:
        self.classes, self._ranks = classes, ranks
        self._so_far = torch.zeros(classes, dtype=torch.float64)  # at the loss, in this epoch
        self._waiting: list[Tensor] = []
        self._listed: list[int] = []  # of short batches, for which a copy in torch takes longer
        self._ignored = -100
        self._expected: LabelCounts | None = None
        self._last_epoch: Tensor | None = None
        self.has_had_last_batch = False  # of the epoch in progress
        self.saw_all_rows = False  # whether the latest `counts` are of a whole epoch

    def add(self, seen: Tensor | list[int], ignored: int | None) -> None:
        """`seen` is class indices, or with `ignored` None a count for each class. No host sync."""
        if isinstance(seen, list) and ignored == -100:
            self._listed += seen
            if len(self._listed) >= _LISTED_LABELS:
                self._flush()
            return
        seen = torch.as_tensor(seen).as_subclass(Tensor)
        if ignored is None:
            self._count(
                class_counts(torch.arange(self.classes, device=seen.device), self.classes, seen)
            )
            return
        self._waiting.append(seen.clone())  # a loader may reuse its memory
        self._ignored = ignored
        if seen.ndim != 1 or len(self._waiting) >= _WAITING_BATCHES:
            self._flush()

    def _count(self, counts: Tensor) -> None:
        self._so_far = self._so_far.to(counts.device) + counts

    def _flush(self) -> None:
        if self._listed:
            self._count(class_counts(torch.from_numpy(np.array(self._listed)), self.classes))
            self._listed = []
        if self._waiting:
            labels = torch.cat([*self._waiting[:-1], self._waiting[-1].reshape(-1)]).long()
            self._count(class_counts(labels.where(labels != self._ignored, -1), self.classes))
            self._waiting = []

    def _seen(self) -> Tensor:
        self._flush()
        return self._so_far.cpu()

    def expect(self, found: LabelCounts | None, is_new: bool) -> None:
        """Take each rank's reading of the loader."""
        readings = self._ranks.gathered(found)
        known = [reading for reading in readings if reading is not None]
        self._expected, self._last_epoch = None, None if is_new else self._last_epoch
        if len(known) == len(readings):
            counts, examples, exact = zip(*known, strict=True)
            self._expected = LabelCounts(
                torch.stack(counts).mean(0), sum(examples) / len(known), all(exact)
            )

    @property
    def is_provisional(self) -> bool:
        return self._expected is None and self._last_epoch is None

    def end_epoch(self) -> None:
        if self.has_had_last_batch and (seen := self._ranks.summed(self._seen())).sum() > 0:
            self._last_epoch = seen
        self._waiting, self._listed, self._so_far = [], [], torch.zeros_like(self._so_far)
        self.has_had_last_batch = False

    def counts(self, guess: Tensor | None) -> Tensor | None:
        """The best counts [K], or None where nothing contradicts `guess`, the validation mix."""
        seen, expected, complete = self._last_epoch, self._expected, self.has_had_last_batch
        if complete or self.is_provisional:
            so_far = self._ranks.summed(self._seen())
            seen = so_far if so_far.sum() > 0 else seen
        self.saw_all_rows = complete or self._last_epoch is not None
        if expected is None:
            unsettled = seen is not None and guess is not None and not self.saw_all_rows
            return None if unsettled and not _differ(seen, guess, 1) else seen  # type: ignore[arg-type]
        total = float(expected.counts.sum())
        if seen is not None and (
            _differ(seen, expected.counts, total / expected.examples)
            or (not expected.is_exact and seen.sum() > total)
        ):
            return seen
        self.saw_all_rows = expected.is_exact
        return expected.counts

    def state_dict(self) -> State:
        return {"so_far": self._seen(), "last_epoch": self._last_epoch}

    def load_state_dict(self, state: State) -> None:
        self._waiting, self._listed = [], []
        self._so_far, self._last_epoch = state["so_far"], state["last_epoch"]


def _differ(seen: Tensor, expected: Tensor, labels_a_row: float) -> bool:
    """A chi-squared test far beyond chance. The tokens or pixels of a row count as one draw."""
    draws = float(seen.sum()) / max(labels_a_row, 1)
    ours, theirs = seen / seen.sum(), expected.cpu() / expected.sum().cpu()
    statistic = draws * ((ours - theirs).square() / (theirs + 1 / draws)).sum()
    return float(statistic) > len(seen) + 6 * (2 * len(seen)) ** 0.5 + 10
