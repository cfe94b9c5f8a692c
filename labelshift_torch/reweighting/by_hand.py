"""The public helpers for weighting a loss by hand."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.inputs import as_tensor
from ..tracing.tape import Operation
from .loss_weighting import BY_HAND, WEIGHTED, LossWeighting, current, running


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
    """The importance-weighted mean of a loss: mean(β[y] · losses).

    Args:
        losses: One unreduced loss for each row, token or pixel.
        labels: Class indices in the same shape, or soft labels with classes along dimension 1.
        weights: β [K]. Left out, they are those of the running callback or `reweighted` block;
            where there is none, as in validation, the result is the plain mean.
        ignore_index: Rows with this label, or a negative one, are left out.

    Returns:
        A scalar, which no callback weights again.

    Raises:
        ValueError: If there is not one loss for each label.

    Example:
        >>> weighted_loss(torch.tensor([1.0, 3.0]), torch.tensor([0, 1]), [0.5, 1.5])
        tensor(2.5000)
    """
    step = current()
    step = None if step is None or step.exempting else step
    with nullcontext() if step is None else step.paused():
        soft = labels.is_floating_point() and labels.ndim == losses.ndim + 1 and labels.shape[1] > 1
        fitting = not soft and labels.numel() == losses.numel() and losses.ndim
        rows = labels.reshape(losses.shape) if fitting else labels
        if (rows[:, 0] if soft else rows).shape != losses.shape:
            raise ValueError(
                f"losses must hold one value for each label: got shapes {tuple(losses.shape)} and "
                f'{tuple(labels.shape)}. Compute them with reduction="none".'
            )
        mean = partial(_mean, labels=rows, ignore_index=ignore_index)
        if step is None:
            return mean(losses, weights)
        if weights is None and not step.is_adjusted(losses):
            weights = step.weights
        step.take_over(losses)
        loss = mean(losses, weights)
        step.log.append(Operation(lambda x, _: mean(x, None), (losses, labels), {}, loss))
        seen = rows.detach().movedim(1, 0).flatten(1).sum(1) if soft else rows
        return step.settle(loss, WEIGHTED, (seen, None if soft else ignore_index))


def _mean(losses: Tensor, weights: Any, labels: Tensor, ignore_index: int) -> Tensor:
    terms, soft = (
        losses.to(torch.promote_types(losses.dtype, torch.float32)),
        labels.ndim > losses.ndim,
    )
    counted = (
        torch.ones_like(losses, dtype=torch.bool)
        if soft
        else (labels >= 0) & (labels != ignore_index)
    )
    if weights is not None:
        weights = torch.as_tensor(weights).to(terms)
        terms = terms * (
            (labels.movedim(1, -1) * weights).sum(-1) if soft else weights[labels.long() * counted]
        )
    return terms.where(counted, 0).sum() / counted.sum().clamp_min(1)


@contextmanager
def reweighted(weights: Any, reweight: bool | str = True) -> Iterator[None]:
    """Within a `with`, torch's cross-entropies in this thread are weighted by β. For plain loops.

    For any other loss, use `Reweighter.weigh` or `weighted_loss`.

    Args:
        weights: β [K].
        reweight: "logits" gives the logit-adjusted loss, and False leaves the losses alone.

    Raises:
        RuntimeError: If no loss was weighted, or one is under activation checkpointing.

    Example:
        >>> logits = torch.zeros(1, 2, requires_grad=True)
        >>> with reweighted([9.0, 1.0]):
        ...     loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0]))
        >>> round(loss.item(), 3)  # 9 log 2
        6.238
    """
    step, outer = LossWeighting(as_weights(weights), adjusts_logits(reweight)), current()
    step.exempting, token = not reweight, running.set(step)
    try:
        with nullcontext() if outer is None else outer.paused(), step:
            yield
    finally:
        running.reset(token)
    if outer is not None:
        outer.settled.update(step.settled)
    loss = step.last_loss()
    if reweight and not step.has_weighted and (loss is None or not step.is_all_exempt(loss)):
        raise RuntimeError(
            "No loss was reweighted. Recognised are torch's cross_entropy, nll_loss and "
            f"single-logit binary cross-entropy, over {len(step.weights)} classes. {BY_HAND}"
        )


@contextmanager
def unweighted() -> Iterator[None]:
    """What is computed within the `with` trains without weights: a second task, a discriminator.

    Other losses of the step are weighted as usual, also on the same logits.

    Example:
        >>> logits, labels = torch.zeros(1, 2, requires_grad=True), torch.tensor([0])
        >>> with reweighted([9.0, 1.0]), unweighted():
        ...     loss = torch.nn.functional.cross_entropy(logits, labels)
        >>> round(loss.item(), 3)  # log 2
        0.693
    """
    step = current()
    if step is None:
        yield
        return
    before, step.exempting = step.exempting, True
    try:
        yield
    finally:
        step.exempting = before
