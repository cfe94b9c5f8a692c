"""Where class scores sit in a module's output, and their conversion to and from rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.numerics import at_least_float32
from .nested import Path, fetch, tensors, with_part


@dataclass(frozen=True)
class ScoreForm:
    """Scores are at `path` of an output, with classes along `class_dim` (None: one logit a row)."""

    path: Path
    class_dim: int | None
    num_classes: int
    inputs: str = "logits"

    def fits(self, output: Any) -> bool:
        found = fetch(output, self.path)
        return isinstance(found, Tensor) and (
            self.class_dim is None
            or (found.ndim > 1 and found.shape[self.class_dim] == self.num_classes)
        )

    def scores(self, output: Any) -> Tensor:
        found = fetch(output, self.path)
        if not self.fits(output):
            got = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise ValueError(
                f"Expected scores for {self.num_classes} classes, as in validation, but got {got}. "
                "Pass logits_fn=lambda module, batch: ... to say how a batch becomes logits."
            )
        return found

    def replaced(self, output: Any, scores: Tensor) -> Any:
        return with_part(output, self.path, scores)

    def positions(self, scores: Tensor) -> torch.Size:
        """The shape of `scores` without the classes."""
        if self.class_dim is None:
            return scores.shape
        shape, dim = scores.shape, self.class_dim % scores.ndim
        return shape[:dim] + shape[dim + 1 :]

    def rows(self, scores: Tensor) -> Tensor:
        """[n, K], or [n] for one logit a row; every token or pixel is a row."""
        if self.class_dim is None:
            return scores.reshape(-1)
        return scores.movedim(self.class_dim, -1).reshape(-1, self.num_classes)

    def rows_of_kind(self, scores: Tensor, inputs: str) -> Tensor:
        """`rows`, as "logits" or "probabilities", in at least float32."""
        rows = at_least_float32(self.rows(scores))
        if inputs == self.inputs:
            return rows
        if inputs == "probabilities":
            return rows.sigmoid() if rows.ndim == 1 else rows.softmax(-1)
        return rows.logit() if rows.ndim == 1 else rows.log()

    def is_one_hot(self, labels: Tensor, scores: Tensor) -> bool:
        return self.class_dim is not None and labels.shape == scores.shape

    def label_rows(self, labels: Tensor, scores: Tensor) -> Tensor:
        """int64 [n], from class indices or from one-hot labels."""
        if self.is_one_hot(labels, scores):
            return self.rows(labels.float()).argmax(-1)
        return (labels.round() if labels.is_floating_point() else labels).reshape(-1).long()

    def spread(self, values: Tensor, scores: Tensor) -> Tensor:
        """One value a row [n], shaped to multiply `scores`."""
        values = values.reshape(self.positions(scores))
        return values if self.class_dim is None else values.unsqueeze(self.class_dim)

    def shaped_like(self, scores: Tensor, log_probs: Tensor) -> Tensor:
        """Rows of log-probabilities [n, K] in the shape, kind and dtype of `scores`."""
        probabilities = self.inputs == "probabilities"
        if self.class_dim is None:
            positive = log_probs[:, 1]
            values = positive.exp() if probabilities else positive - log_probs[:, 0]
            return values.reshape(scores.shape).to(scores.dtype)
        values = log_probs.exp() if probabilities else log_probs
        values = values.reshape(scores.movedim(self.class_dim, -1).shape)
        return values.movedim(-1, self.class_dim).contiguous().to(scores.dtype)

    def shifted(self, scores: Tensor, offsets: Tensor) -> Tensor:
        """`scores` with `offsets` [K] added to their logits. Normalised scores stay normalised."""
        values, dim = at_least_float32(scores), self.class_dim
        offsets, probabilities = offsets.to(values), self.inputs == "probabilities"
        if dim is None:
            gap = offsets[1] - offsets[0]
            moved = values * gap.exp()
            return (moved / (moved + 1 - values) if probabilities else values + gap).to(scores)
        offsets = offsets.reshape(-1, *[1] * (scores.ndim - 1 - dim % scores.ndim))
        if probabilities:
            moved = values * offsets.exp()
            return (moved / moved.sum(dim, True)).to(scores)
        return ((values + offsets).log_softmax(dim) + values.logsumexp(dim, True)).to(scores)


def possible_forms(output: Any, labels: Tensor) -> Iterator[ScoreForm]:
    """Each way in which a part of `output` has, by its shape, one score vector for every label."""
    found = tensors(output)
    for path in sorted(found, key=lambda path: path[-1:] != ("logits",)):
        scores = found[path]
        if not scores.is_floating_point() or scores.ndim == 0 or path[-1:] == ("loss",):
            continue
        for dim in (1, -1) if scores.ndim > 3 else (-1, 1)[: scores.ndim - 1]:
            form = ScoreForm(path, dim, scores.shape[dim])
            fits = labels.shape == scores.shape or _same(form.positions(scores), labels.shape)
            if fits and form.num_classes > 1:
                yield form
        if _same(scores.shape, labels.shape):
            yield ScoreForm(path, None, 2)


def _same(one: torch.Size, other: torch.Size) -> bool:
    sizes = [[size for size in shape if size != 1] for shape in (one, other)]
    flattened = min(map(len, sizes)) == 1  # the module may flatten its tokens, or the step labels
    return one.numel() == other.numel() and (sizes[0] == sizes[1] or flattened)
