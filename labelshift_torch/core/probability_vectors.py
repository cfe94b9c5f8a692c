"""Chunks of scores as the probability vectors that are summed."""

import torch
from torch import Tensor

from .numerics import NARROW, exp_in_place


class ProbabilityVectors:
    """Makes float64 vectors in memory that the next chunk reuses.

    On a CPU, fresh memory for every chunk would cost more than the sums themselves.
    """

    def __init__(self, inputs: str) -> None:
        self.inputs = inputs
        self._memory: dict[torch.dtype, Tensor] = {}

    def of(self, scores: Tensor) -> Tensor:
        """From float32 or float64 `scores` [n, K]. A bad row has NaN in its first column."""
        if self.inputs == "logits" and scores.shape[1] >= NARROW:
            vectors = torch.softmax(scores, 1, out=self._like(scores, scores.dtype))
            if vectors.dtype == torch.float64:
                return vectors
            return self._like(scores, torch.float64).copy_(vectors)
        # In float32, a narrow row would be rounded by its place in the batch.
        vectors = self._like(scores, torch.float64).copy_(scores)
        if self.inputs == "logits":
            exp_in_place(vectors.sub_(vectors.amax(1, keepdim=True)))
            return vectors.mul_(vectors.sum(1, keepdim=True).reciprocal_())
        totals = vectors.sum(1, keepdim=True)
        return vectors.div_(totals.where(totals.isfinite(), torch.nan))

    def _like(self, table: Tensor, dtype: torch.dtype) -> Tensor:
        (rows, width), memory = table.shape, self._memory.get(dtype)
        if not table.is_cpu:
            return table.new_empty(rows, width, dtype=dtype)
        if memory is None or len(memory) < rows * width:
            memory = self._memory[dtype] = table.new_empty(rows * width, dtype=dtype)
        memory = memory[: rows * width]
        return memory.view(width, rows).mT if width < NARROW else memory.view(rows, width)
