"""Kept rows together with their class probabilities on the target, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.numerics import exp_in_place
from ..core.rows import Rows
from ..core.samples import at_most, random_order

CHUNK_VALUES, CHUNK_ROWS = 2**19, 2**13
KEPT_CHUNKS = 4  # enough rows for a variance
MOST_VALUES, MOST_ROWS = 2**26, 2**18  # of a side; past either, a random sample stands for it
# A calibration's prior pins a class's bias down about as well as this many doubtful rows. With it,
# the gain of correcting is unbiased on real classifiers of 20 to 100 classes; without, too high.
BIAS_PRECISION = 7.0


class ScoredRows(NamedTuple):
    scores: Tensor  # [n, K] the model's own log-probabilities
    posterior: Tensor  # [n, K] q(y|x)
    labels: Tensor  # [n], or empty
    predicted: tuple[Tensor, Tensor]  # [n] the likeliest classes by each of the two

    def chance_of(self, classes: Tensor) -> Tensor:
        return self.posterior.gather(1, classes[:, None])[:, 0]


class Posteriors:
    """`correct` maps log-probabilities [n, K] to the target's.

    Unless `every_row` is set, a bounded random sample of the rows is used.
    """

    def __init__(
        self, rows: Rows, correct: Callable[[Tensor], Tensor], seed: int, every_row: bool = False
    ) -> None:
        self._step = min(CHUNK_ROWS, max(64, CHUNK_VALUES // rows.num_classes))
        if len(rows) > KEPT_CHUNKS * self._step:
            limit = min(MOST_ROWS, max(KEPT_CHUNKS * self._step, MOST_VALUES // rows.num_classes))
            order = random_order(len(rows), seed, rows.values.device)
            rows = rows[order if every_row else order[:limit]]
        self.rows, self.correct = rows, correct

    def __len__(self) -> int:
        return len(self.rows)

    def _chunk(self, start: int) -> ScoredRows:
        rows = self.rows[start : start + self._step]
        scores = rows.dense()
        labels = scores.new_empty(0).long() if rows.labels is None else rows.labels
        posterior = self._posterior(scores, labels)
        predicted = scores.max(1).indices, posterior.max(1).indices
        return ScoredRows(scores, posterior.double(), labels, predicted)

    def _posterior(self, scores: Tensor, labels: Tensor) -> Tensor:
        return exp_in_place(self.correct(scores))

    @cached_property
    def sample(self) -> list[ScoredRows]:
        """The first few chunks, which hold all rows or a random part."""
        return list(map(self._chunk, range(0, len(self), self._step)[:KEPT_CHUNKS]))

    def __iter__(self) -> Iterator[ScoredRows]:
        yield from self.sample
        yield from map(self._chunk, range(0, len(self), self._step)[KEPT_CHUNKS:])


class HeldOut(Posteriors):
    """Validation rows, each about as it would be had the calibration not seen it.

    A row moves the classes' biases by one Newton step toward its label, which is taken back.
    """

    def __init__(
        self, rows: Rows, correct: Callable[[Tensor], Tensor], seed: int, mix: Tensor
    ) -> None:
        super().__init__(rows, correct, seed)
        self._counts = rows.label_counts()
        self._to_source = (self._counts / mix).where(mix > 0, 0).float()

    def _fitted(self, posterior: Tensor) -> Tensor:
        joint = posterior * self._to_source
        return joint.div_(joint.sum(1, keepdim=True).clamp(min=1e-30))

    @cached_property
    def _information(self) -> Tensor:
        """Of each class's bias [K]. A few rows show each class's doubt, with the others' help."""
        rows = at_most(self.rows, 2 * self._step, 0)
        fitted = self._fitted(exp_in_place(self.correct(rows.dense())))
        sizes, doubts = fitted.sum(0), (fitted * (1 - fitted)).sum(0)
        doubt = (doubts + doubts.sum() / len(rows)) / (sizes + 1)
        return (BIAS_PRECISION + self._counts * doubt).float()

    def _posterior(self, scores: Tensor, labels: Tensor) -> Tensor:
        posterior = super()._posterior(scores, labels)
        gradient = self._fitted(posterior)
        gradient.scatter_add_(1, labels[:, None], -torch.ones_like(gradient[:, :1]))
        posterior *= exp_in_place(gradient.div_(self._information))
        return posterior.div_(posterior.sum(1, keepdim=True))


@dataclass(frozen=True)
class Beliefs:
    """What is known of the target's labels."""

    target: Posteriors
    num_target: int
    validation: Posteriors
    labelled: Posteriors | None  # a random few of the target rows
    mix: Tensor  # [K] that the posteriors are for
    mix_variance: Tensor  # [K]
    design_effects: tuple[float, float]
    misfit: float  # how far a change of the inputs may move a figure near one half
