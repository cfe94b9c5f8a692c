"""torch's classification losses under importance weights β."""

import torch
from torch import Tensor

from ..tracing.loss_call import LossCall

SMALLEST_ADJUSTED_WEIGHT = 1e-6  # keeps log β finite
SHORT_BATCH = 256  # up to here, Python counts labels sooner than torch starts to


def row_weights(labels: Tensor, weights: Tensor) -> Tensor:
    """β[y]. Ignored labels lie outside the classes; their loss is 0, so any weight serves."""
    return weights[labels.long().clamp(0, weights.shape[0] - 1)]


def adjustment(weights: Tensor) -> Tensor:
    """−log β. A loss on logits plus this makes the logits learn the target's posterior."""
    return -weights.clamp_min(SMALLEST_ADJUSTED_WEIGHT).log()


def importance_weighted(call: LossCall, weights: Tensor) -> Tensor:
    """The loss with each row times β[y], over the denominator that it had.

    A soft label is a mixture of hard ones, each with its own weight.
    """
    dtype = call.input.dtype
    weigh = _binary if call.binary else _soft if call.soft else _hard
    if dtype.itemsize >= 4:
        return weigh(call, weights if weights.dtype == dtype else weights.to(dtype))
    call.input = call.input.float()  # sums overflow in float16, and weights lose digits in bfloat16
    loss = weigh(call, weights.float())
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(dtype)


def _own_weight(call: LossCall) -> Tensor | None:
    weight = call.options.get("weight")
    return None if weight is None else weight.to(call.input.dtype)


def _denominator(target: Tensor, ignore_index: int, own: Tensor | None) -> Tensor | int:
    is_short = target.is_cpu and target.ndim == 1 and target.numel() <= SHORT_BATCH
    if own is None and is_short and not torch.compiler.is_compiling():
        labels = target.tolist()
        return len(labels) - labels.count(ignore_index)
    counted = target.long().ne(ignore_index)
    return counted.count_nonzero() if own is None else (row_weights(target, own) * counted).sum()


def _hard(call: LossCall, weights: Tensor) -> Tensor:
    own = _own_weight(call)
    if call.reduction == "mean":  # dividing the weights, not the loss, spares the backward pass
        weights = weights.div(_denominator(call.target, call.ignore_index, own))
    if call.options.get("label_smoothing"):
        # `weight=` would scale the smoothed part by the other classes' weights, not by β[y].
        losses = call.run(weight=own, reduction="none")
        return (losses * row_weights(call.target, weights).nan_to_num(0, 0)).sum()
    return call.run(weight=weights if own is None else weights * own, reduction="sum")


def _soft(call: LossCall, weights: Tensor) -> Tensor:
    along_classes = weights.reshape(-1, *[1] * (call.input.ndim - 1 - call.class_dim))
    target = call.target * along_classes
    if smoothing := call.options.get("label_smoothing"):
        target = (1 - smoothing) * target + smoothing * target.mean(call.class_dim, keepdim=True)
    return call.run(target, weight=_own_weight(call), label_smoothing=0.0)


def _binary(call: LossCall, weights: Tensor) -> Tensor:
    target = call.target.to(weights.dtype)
    positive = target * weights[1]
    weight = positive + (1 - target) * weights[0]
    target = positive / weight.clamp_min(torch.finfo(weight.dtype).tiny)
    own = _own_weight(call)
    return call.run(target, weight=weight if own is None else weight * own)


def expected_weights(call: LossCall, weights: Tensor) -> Tensor:
    """Each row's weight, in the shape of the unreduced loss."""
    if call.binary:
        return weights[0] + call.target * (weights[1] - weights[0])
    if call.soft:
        return (call.target.movedim(call.class_dim, -1) * weights).sum(-1)
    return row_weights(call.target, weights)


def logit_adjusted(call: LossCall, weights: Tensor) -> Tensor:
    call.input = call.form.shifted(call.input, adjustment(weights))
    return call.run()


def seen_labels(call: LossCall) -> tuple[Tensor, int | None]:
    """Class indices and the one that is ignored; or a count for each class, and None."""
    if not call.soft:
        return call.target, call.ignore_index
    target = call.target.detach().float()
    if call.binary:
        return torch.stack([(1 - target).sum(), target.sum()]), None
    return call.form.rows(target).sum(0), None
