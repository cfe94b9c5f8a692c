"""Where class scores sit in a module's output, and their conversion to and from rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batches import Path, fetch, tensors, with_part


@dataclass(frozen=True)
class ScoreForm:
    """Scores are at `path` of an output, with classes along `class_dim` (None: one logit a row)."""

    path: Path
    class_dim: int | None
    num_classes: int
    inputs: str = "logits"

    def scores(self, output: Any) -> Tensor:
        found = fetch(output, self.path)
        if not isinstance(found, Tensor) or (
            self.class_dim is not None and found.shape[self.class_dim] != self.num_classes
        ):
            got = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise ValueError(
                f"Expected scores for {self.num_classes} classes, as in validation, but got {got}. "
                "Pass logits_fn=lambda module, batch: ... to say how a batch becomes logits."
            )
        return found

    def rows(self, scores: Tensor) -> Tensor:
        """[n, K], or [n] for one logit a row; every token or pixel is a row."""
        if self.class_dim is None:
            return scores.reshape(-1)
        return scores.movedim(self.class_dim, -1).reshape(-1, self.num_classes)

    def label_rows(self, labels: Tensor, scores: Tensor) -> Tensor:
        """int64 [n], from class indices or from one-hot labels."""
        if self.class_dim is not None and labels.shape == scores.shape:
            return self.rows(labels.float()).argmax(-1)
        return (labels.round() if labels.is_floating_point() else labels).reshape(-1).long()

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

    def replaced(self, output: Any, log_probs: Tensor) -> Any:
        return with_part(output, self.path, self.shaped_like(self.scores(output), log_probs))


def possible_forms(output: Any, labels: Tensor) -> Iterator[ScoreForm]:
    """Each way in which a part of `output` has one score vector for every label."""
    found = tensors(output)
    for path in sorted(found, key=lambda path: path[-1:] != ("logits",)):
        scores = found[path]
        if not scores.is_floating_point() or scores.ndim == 0:
            continue
        if path[-1:] == ("loss",):
            continue
        one_hot = labels.shape == scores.shape and scores.ndim > 1
        for dim in (1, -1) if scores.ndim > 3 else (-1, 1)[: scores.ndim - 1]:
            width = scores.shape[dim]
            if width < 2:
                continue
            positions = scores.movedim(dim, -1).shape[:-1]
            if (one_hot and _sums_to_one(labels, dim)) or (
                _same_positions(positions, labels.shape) and _are_indices(labels)
            ):
                yield ScoreForm(path, dim, width)
        if _same_positions(scores.shape, labels.shape) and _are_indices(labels):
            yield ScoreForm(path, None, 2)


def _same_positions(one: torch.Size, other: torch.Size) -> bool:
    if one.numel() != other.numel():
        return False
    sizes = [[size for size in shape if size != 1] for shape in (one, other)]
    return sizes[0] == sizes[1] or len(sizes[0]) == 1  # the module may flatten its tokens


def _are_indices(labels: Tensor) -> bool:
    return not labels.is_floating_point() or bool((labels == labels.round()).all())


def _sums_to_one(labels: Tensor, dim: int) -> bool:
    return bool(((labels.float().sum(dim) - 1).abs() < 0.02).all() and (labels >= 0).all())
