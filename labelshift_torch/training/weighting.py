"""Weighting the losses of a step by β, and the public helpers for doing so by hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..core.inputs import as_tensor
from .interception import Intercepting, Rerouting, current
from .losses import (
    LossCall,
    expected_weights,
    importance_weighted,
    logit_adjusted,
)

NOTHING_WEIGHTED = (
    "No loss was reweighted in this training step. Recognised are torch's cross_entropy, nll_loss "
    "and single-logit binary cross-entropy, as functions or modules, over {classes} classes and "
    "on the batch's labels. For any other loss, compute one value a row and return "
    "labelshift_torch.weighted_loss(losses, labels). Code that is meant to train without weights "
    "goes inside `with labelshift_torch.unweighted():`."
)


class Weigher:
    """Computes the class losses of a step under `weights`, and records what it did."""

    def __init__(self, weights: Tensor, adjust_logits: bool, single_logit: bool | None) -> None:
        """`single_logit`: whether the model has one logit a row; None where that is unknown."""
        self.weights, self.adjust_logits, self.single_logit = weights, adjust_logits, single_logit
        self.classes = len(weights)
        self.suspended = False
        self.by_hand = False  # whether `weighted_loss` is in use, which takes the unreduced losses
        self.accepts: Callable[[LossCall], bool] | None = None
        self.on_loss: Callable[[LossCall | None, Tensor], None] | None = None
        self.start_step()

    def start_step(self) -> None:
        self.count = 0
        self.excused = False
        self.labels: tuple[Tensor, int | None] | None = None

    def is_class_loss(self, call: LossCall) -> bool:
        if not call.binary:
            return call.input.shape[call.class_dim] == self.classes
        if self.single_logit is None:
            return self.classes == 2 and call.input.shape[1:2].numel() == 1
        return self.single_logit

    def __call__(self, call: LossCall) -> Tensor:
        if self.suspended or not self.is_class_loss(call):
            return call.run()
        if self.accepts is not None and not self.accepts(call):
            return call.run()
        weights, device = self.weights, call.input.device
        if weights.device != device:
            weights = weights.to(device)
        if call.reduction != "none":
            loss = (logit_adjusted if self.adjust_logits else importance_weighted)(call, weights)
        elif self.by_hand:
            return call.run()
        else:
            loss = self._with_weighted_gradient(call.run(), expected_weights(call, weights))
        if loss.requires_grad:
            self.record(call, loss, _class_counts(call), None if call.soft else call.ignore_index)
        return loss

    def _with_weighted_gradient(self, losses: Tensor, weights: Tensor) -> Tensor:
        """Unreduced losses keep their values, as code such as a focal loss reads exp(−loss).

        Scaling their gradient trains on β[y] times whatever is made of each row.
        """
        weights = weights.detach().to(losses.dtype)
        if torch.compiler.is_compiling():
            return losses.detach() + (losses - losses.detach()) * weights
        if losses.requires_grad:
            losses.register_hook(lambda gradient: None if self.by_hand else gradient * weights)
        return losses

    def record(self, call: LossCall | None, loss: Tensor, seen: Tensor, ignore: int | None) -> None:
        """`seen` is class indices, or with `ignore` None a count for each class."""
        self.count += 1
        if self.labels is None:
            self.labels = seen, ignore
        if self.on_loss is not None:
            self.on_loss(call, loss)


def _class_counts(call: LossCall) -> Tensor:
    if not call.soft:
        return call.target
    target = call.target.detach().float()
    if call.binary:
        return torch.stack([(1 - target).sum(), target.sum()])
    return target.movedim(call.class_dim, 0).reshape(target.shape[call.class_dim], -1).sum(1)


def as_weights(weights: Any) -> Tensor:
    values = as_tensor(weights, "weights")
    values = values if values.is_floating_point() else values.float()
    if values.ndim != 1 or len(values) < 2 or not (values.isfinite() & (values >= 0)).all():
        raise ValueError(
            "weights must hold one finite, non-negative number for each of at least two classes; "
            f"got shape {tuple(values.shape)}, values {values.flatten()[:10].tolist()}."
        )
    with torch.inference_mode(False):
        return values.clone()


def adjusts_logits(reweight: bool | str) -> bool:
    if reweight not in (True, False, "logits"):
        raise ValueError(f'reweight must be True, False or "logits"; got {reweight!r}.')
    return reweight == "logits"


def weighted_loss(
    losses: Tensor, labels: Tensor, weights: Any = None, ignore_index: int = -100
) -> Tensor:
    """The importance-weighted mean of a handwritten loss: mean(β[y] · losses).

    Args:
        losses: one unreduced loss for each row, token or pixel.
        labels: class indices in the same shape, or soft labels with classes along dimension 1.
        weights: β [K]. Left out, they are the weights of the running `LabelShiftCallback`; where
            none is weighting, as in validation, the result is the plain mean.
        ignore_index: rows with this label, or a negative one, are left out.

    Example:
        >>> weighted_loss(torch.tensor([1.0, 3.0]), torch.tensor([0, 1]), [0.5, 1.5])
        tensor(2.5000)
    """
    soft = labels.is_floating_point() and labels.ndim == losses.ndim + 1 and labels.shape[1] > 1
    if not soft and labels.numel() == losses.numel() and losses.ndim:
        labels = labels.reshape(losses.shape)
    if (labels[:, 0] if soft else labels).shape != losses.shape:
        raise ValueError(
            f"losses must hold one value for each label: got shapes {tuple(losses.shape)} and "
            f'{tuple(labels.shape)}. Compute them with reduction="none".'
        )
    weigher = current.handler if isinstance(current.handler, Weigher) else None
    if weigher is not None and weigher.suspended:
        weigher = None
    if weights is None and weigher is not None:
        weights = weigher.weights
    dtype = torch.promote_types(losses.dtype, torch.float32)
    counted = (
        torch.ones_like(losses, dtype=torch.bool)
        if soft
        else (labels >= 0) & (labels != ignore_index)
    )
    terms = losses.to(dtype)
    if weights is not None:
        weights = torch.as_tensor(weights).to(losses.device, dtype)
        if soft:
            terms = terms * (labels.movedim(1, -1) * weights).sum(-1)
        else:
            terms = terms * weights[labels.long() * counted]
    loss = terms.where(counted, 0).sum() / counted.sum().clamp_min(1)
    if weigher is not None and loss.requires_grad:
        weigher.by_hand = True
        seen = labels.detach().movedim(1, 0).flatten(1).sum(1) if soft else labels
        weigher.record(None, loss, seen, None if soft else ignore_index)
    return loss


@contextmanager
def reweighted(weights: Any, reweight: bool | str = True) -> Iterator[None]:
    """Within a `with`, torch's classification losses are weighted by β [K]. For plain loops.

    `reweight="logits"` gives the logit-adjusted loss. Raises RuntimeError if no loss was weighted.

    Example:
        >>> logits = torch.zeros(1, 2, requires_grad=True)
        >>> with reweighted([9.0, 1.0]):
        ...     loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0]))
        >>> round(loss.item(), 3)  # 9 log 2
        6.238
    """
    weigher = Weigher(as_weights(weights), adjusts_logits(reweight), single_logit=None)
    weigher.suspended = not reweight
    matched = []

    def accepts(call: LossCall) -> bool:
        matched.append(call.name)
        return True

    weigher.accepts = accepts
    with Intercepting(weigher), Rerouting():
        yield
    if reweight and not (matched or weigher.count or weigher.excused):
        raise RuntimeError(NOTHING_WEIGHTED.format(classes=weigher.classes))


@contextmanager
def unweighted() -> Iterator[None]:
    """Within a `with`, losses are left as they are: for a second task, or a discriminator."""
    weigher = current.handler
    if not isinstance(weigher, Weigher):
        yield
        return
    before, weigher.suspended, weigher.excused = weigher.suspended, True, True
    try:
        yield
    finally:
        weigher.suspended = before
