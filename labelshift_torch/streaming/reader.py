"""Turn a stream's scores into class likelihoods, as the validation rows teach."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..calibration.fit import Calibration
from ..core.inputs import both_columns, normalised_logs
from ..core.numerics import piece_rows
from ..core.rows import Rows
from ..core.storage import State


def dense_pieces(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """Log-probabilities [n, K] and labels [n], a few rows at a time."""
    step = piece_rows(rows.num_classes, rows.values.device)
    for first in range(0, len(rows), step):
        piece = rows[first : first + step]
        assert piece.labels is not None
        yield piece.dense().double(), piece.labels


@dataclass
class Reader:
    inputs: str
    calibration: Calibration
    top: int | None  # the scores that each validation row kept, where classes are many
    known: Tensor  # the classes that have validation rows
    anchor: Tensor  # an offset to the log-likelihood of each of them

    @classmethod
    def fit(cls, source: Rows, calibration: Calibration, inputs: str) -> tuple["Reader", Tensor]:
        """A reader, and the class that it finds likeliest for each row of `source`."""
        counts = source.label_counts()
        known = counts.nonzero()[:, 0]
        counts = counts[known]
        self = cls(inputs, calibration, source.top, known, torch.zeros_like(counts))
        predicted, weights = [], torch.zeros_like(counts)
        for log_probs, _ in dense_pieces(source):
            log_likelihood = calibration.log_likelihood(log_probs)
            predicted.append(log_likelihood.argmax(1))
            likelihoods = self.likelihoods(log_likelihood)
            weights += (likelihoods @ counts).reciprocal() @ likelihoods
        # One EM step on the validation rows should find weights of 1. Unless it is made to, a long
        # stream gives all to whichever of two look-alike classes the calibration happens to favour.
        self.anchor = -weights.clamp(0.5, 2).log()
        return self, torch.cat(predicted)

    def log_probs(self, table: Tensor) -> Tensor:
        """[n, K], cut as the validation rows were, so that one calibration serves both."""
        log_probs = normalised_logs(both_columns(table, self.inputs), self.inputs)
        return Rows.of(log_probs, self.top).dense().double()

    def likelihoods(self, log_likelihood: Tensor) -> Tensor:
        """p(x|y) for the known classes, scaled so that each row sums to 1."""
        if len(self.known) < log_likelihood.shape[1]:
            log_likelihood = log_likelihood[:, self.known]
        return (log_likelihood + self.anchor).softmax(1)

    def state(self) -> State:
        return {**vars(self), "calibration": dict(self.calibration.state_dict())}

    @classmethod
    def from_state(cls, state: State) -> "Reader":
        return cls(**{**state, "calibration": Calibration.from_state_dict(state["calibration"])})
