"""Kept rows together with their class probabilities on the target, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..core.numerics import exp_in_place
from ..core.rows import Rows
from ..diagnostics.samples import random_order

CHUNK_VALUES, CHUNK_ROWS = 2**19, 2**13
KEPT_CHUNKS = 4  # enough rows for a variance
MOST_VALUES, MOST_ROWS = 2**26, 2**18  # of a side; past either, a random sample stands for it


class Chunk(NamedTuple):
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

    def _chunk(self, start: int) -> Chunk:
        rows = self.rows[start : start + self._step]
        scores = rows.dense()
        labels = scores.new_empty(0).long() if rows.labels is None else rows.labels
        posterior = exp_in_place(self.correct(scores))
        return Chunk(
            scores, posterior.double(), labels, (scores.max(1).indices, posterior.max(1).indices)
        )

    @cached_property
    def sample(self) -> list[Chunk]:
        """The first few chunks, which hold all rows or a random part."""
        return list(map(self._chunk, range(0, len(self), self._step)[:KEPT_CHUNKS]))

    def __iter__(self) -> Iterator[Chunk]:
        yield from self.sample
        yield from map(self._chunk, range(0, len(self), self._step)[KEPT_CHUNKS:])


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
