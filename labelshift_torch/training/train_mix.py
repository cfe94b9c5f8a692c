"""The class mix that the training loss sees, which β is relative to.

It is read from the training loader before the first step, so the first epoch is already right.
The labels that reach the loss are counted too, and win where they contradict the loader.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.numerics import result_dtype
from ..core.storage import State
from .census import Census

LEAST_COUNT = 0.5  # for a class that was never seen, so that its weight stays finite
_WAITING_BATCHES = 256


class LabelCounter:
    """Counts the labels that reach the loss, many batches at a time and without host syncs."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self._counts = torch.zeros(classes + 1, dtype=result_dtype(device), device=device)
        self._waiting: list[Tensor] = []
        self._ignored = -100

    def add(self, seen: Tensor, ignored: int | None) -> None:
        """`seen` is class indices, or with `ignored` None a count for each class."""
        if ignored is None:
            self._counts[:-1] += seen.to(self._counts)
            return
        self._waiting.append(seen.clone())  # a loader may reuse its memory
        self._ignored = ignored
        if seen.ndim != 1 or len(self._waiting) >= _WAITING_BATCHES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            labels = torch.cat([*self._waiting[:-1], self._waiting[-1].reshape(-1)]).long()
            other = len(self._counts) - 1
            valid = (labels >= 0) & (labels < other) & (labels != self._ignored)
            labels = labels.where(valid, other).to(self._counts.device)
            self._counts.scatter_add_(0, labels, torch.ones_like(labels, dtype=self._counts.dtype))
            self._waiting = []

    def counts(self) -> Tensor:
        self._flush()
        return self._counts[:-1].to("cpu", copy=True).double()

    def clear(self) -> None:
        self._flush()
        self._counts.zero_()


class TrainMix:
    def __init__(self, classes: int, device: torch.device, total: Callable[[Tensor], Tensor]):
        """`total` sums a CPU tensor over the ranks."""
        self._total = total
        self.counter = LabelCounter(classes, device)
        self._expected: Tensor | None = None
        self._rows, self._is_exact = 0.0, False
        self._last_epoch: Tensor | None = None
        self.unseen: list[int] = []  # the classes with no row behind the latest `prior`
        self.saw_all_rows = False  # whether that was from a whole epoch, so that they have none

    def expect(self, census: Census, ignored: tuple[int, ...]) -> None:
        counts = self.counter.counts().zero_() if census.counts is None else census.counts
        counts[[label for label in ignored if 0 <= label < len(counts)]] = 0
        marks = torch.tensor([census.rows, census.counts is None, not census.is_exact, 1])
        summed = self._total(torch.cat([counts, marks.double()]))
        rows, failed, sampled, ranks = summed[-4:].tolist()
        self._expected = None if failed else summed[:-4] / ranks
        self._rows, self._is_exact, self._last_epoch = rows / ranks, not sampled, None

    @property
    def is_provisional(self) -> bool:
        return self._expected is None and self._last_epoch is None

    def end_epoch(self, complete: bool) -> None:
        if complete and (seen := self._total(self.counter.counts())).sum() > 0:
            self._last_epoch = seen
        self.counter.clear()

    def prior(self, complete: bool, guess: Tensor | None) -> Tensor | None:
        """The mix [K], or None where nothing contradicts `guess`, the validation mix.

        `complete` says that the epoch in progress has had its last batch.
        """
        seen = self._last_epoch
        if complete or self.is_provisional:
            so_far = self._total(self.counter.counts())
            seen = so_far if so_far.sum() > 0 else seen
        counts = self._expected
        if seen is None:
            pass
        elif counts is None:
            settled = complete or not self.is_provisional
            counts = seen if settled or guess is None or _differ(seen, guess, 1) else None
        elif _differ(seen, counts, float(counts.sum()) / self._rows) or (
            not self._is_exact and seen.sum() > counts.sum()
        ):
            counts = seen
        if counts is None:
            return None
        self.unseen = (counts == 0).nonzero()[:, 0].tolist()
        whole_epoch = complete or self._last_epoch is not None
        self.saw_all_rows = whole_epoch if counts is seen else self._is_exact
        counts = counts.where(counts > 0, LEAST_COUNT)
        return counts / counts.sum()

    def state_dict(self) -> State:
        return {"so_far": self.counter.counts(), "last_epoch": self._last_epoch}

    def load_state_dict(self, state: State) -> None:
        self.counter.add(state["so_far"], None)
        self._last_epoch = state["last_epoch"]


def over_seen_rows(weights: Tensor, prior: Tensor, unseen: list[int]) -> Tensor:
    """`weights` that average 1 over the training rows, and 1 for the classes that have none.

    The target's share of those classes would otherwise be missing from every step's loss.
    """
    if not unseen:
        return weights
    seen = torch.ones_like(weights, dtype=torch.bool)
    seen[unseen] = False
    mean = (weights * prior)[seen].sum() / prior[seen].sum()
    return (weights / mean).where(seen & (mean > 0), 1)


def _differ(seen: Tensor, expected: Tensor, labels_a_row: float) -> bool:
    """A chi-squared test far beyond chance. The tokens or pixels of a row count as one draw."""
    draws = float(seen.sum()) / max(labels_a_row, 1)
    ours, theirs = seen / seen.sum(), expected.cpu() / expected.sum().cpu()
    statistic = draws * ((ours - theirs).square() / (theirs + 1 / draws)).sum()
    return float(statistic) > len(seen) + 6 * (2 * len(seen)) ** 0.5 + 10
