"""Turn a stream's scores into class likelihoods, as the validation rows teach."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..alignment.map import Alignment
from ..calibration.fit import Calibration
from ..core.inputs import logs_of
from ..core.numerics import piece_rows
from ..core.rows import Rows


def dense_chunks(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """Log-probabilities [n, K] and labels [n], a few rows at a time."""
    step = piece_rows(rows.num_classes, rows.values.device)
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        assert chunk.labels is not None
        yield chunk.dense().double(), chunk.labels


@dataclass
class LikelihoodReader:
    inputs: str
    calibration: Calibration
    top: int | None  # the scores that each validation row kept, where classes are many
    known: Tensor  # the classes that have validation rows
    offset: Tensor  # added to the log-likelihood of each of them
    alignment: Alignment | None = None  # of the stream's log-likelihoods with the validation rows'

    @classmethod
    def fit(
        cls, source: Rows, calibration: Calibration, inputs: str
    ) -> tuple["LikelihoodReader", Tensor]:
        """A reader, and the class that it finds likeliest for each row of `source`."""
        counts = source.label_counts()
        known = counts.nonzero()[:, 0]
        counts = counts[known]
        self = cls(inputs, calibration, source.top, known, torch.zeros_like(counts))
        predicted, weights = [], torch.zeros_like(counts)
        for log_probs, _ in dense_chunks(source):
            log_likelihood = calibration.log_likelihood(log_probs)
            predicted.append(log_likelihood.argmax(1))
            likelihoods = self.likelihoods(log_likelihood)
            weights += (likelihoods @ counts).reciprocal() @ likelihoods
        # One EM step on the validation rows should find weights of 1. Unless it is made to, a long
        # stream gives all to whichever of two look-alike classes the calibration happens to favour.
        self.offset = -weights.clamp(0.5, 2).log()
        return self, torch.cat(predicted)

    def log_probs(self, table: Tensor) -> Tensor:
        """[n, K], with the top k that validation rows kept, so that one calibration serves both."""
        log_probs = logs_of(table, self.inputs)
        return Rows.of(log_probs, self.top).dense().double()

    def aligned(self, log_likelihood: Tensor) -> Tensor:
        return log_likelihood if self.alignment is None else self.alignment(log_likelihood)

    def outputs(self, log_probs: Tensor, log_likelihood: Tensor | None = None) -> Tensor:
        """The vectors [n, K] whose means the fixed modes match.

        These are the model's own probabilities, unless only its calibrated ones can be aligned.
        """
        if self.alignment is None:
            return log_probs.exp()
        if log_likelihood is None:
            log_likelihood = self.calibration.log_likelihood(log_probs)
        return log_likelihood.softmax(1)

    def likelihoods(self, log_likelihood: Tensor) -> Tensor:
        """p(x|y) for the known classes, scaled so that each row sums to 1."""
        if len(self.known) < log_likelihood.shape[1]:
            log_likelihood = log_likelihood[:, self.known]
        return (log_likelihood + self.offset).softmax(1)
