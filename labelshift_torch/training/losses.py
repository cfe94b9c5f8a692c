"""torch's classification losses under importance weights β."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_SMALLEST_ADJUSTED_WEIGHT = 1e-6


class LossCall:
    """One call of cross_entropy, nll_loss or a binary cross-entropy, with arguments by name."""

    def __init__(self, name: str, function: Callable[..., Tensor], arguments: dict[str, Any]):
        self.name, self.function, self.arguments = name, function, arguments
        self.input: Tensor = arguments["input"]
        self.target: Tensor = arguments["target"]
        self.binary = name.startswith("binary")
        self.soft = self.binary or self.target.is_floating_point()
        self.class_dim = 1 if self.input.ndim > 1 else 0
        self.ignore_index: int = arguments.get("ignore_index", -100)
        self.reduction: str = arguments.get("reduction", "mean")
        if "size_average" in arguments or "reduce" in arguments:
            self._take_deprecated_reduction()

    def _take_deprecated_reduction(self) -> None:
        average, reduce = (self.arguments.pop(name, None) for name in ("size_average", "reduce"))
        if average is not None or reduce is not None:
            self.reduction = "none" if reduce is False else "sum" if average is False else "mean"
            self.arguments["reduction"] = self.reduction

    def run(self, **changes: Any) -> Tensor:
        return self.function(**(self.arguments | changes))


def row_weights(labels: Tensor, weights: Tensor) -> Tensor:
    """β[y]. Ignored labels lie outside the classes; their loss is 0, so any weight serves."""
    return weights[labels.long().clamp(0, len(weights) - 1)]


def importance_weighted(call: LossCall, weights: Tensor) -> Tensor:
    """The loss with each row times β[y], over the denominator that it had.

    A soft label is a mixture of hard ones, each with its own weight.
    """
    dtype = call.input.dtype
    weigh = _binary if call.binary else _soft if call.soft else _hard
    if dtype.itemsize >= 4:
        return weigh(call, weights if weights.dtype == dtype else weights.to(dtype))
    # Sums overflow in float16, and weights lose digits in bfloat16.
    call.input = call.arguments["input"] = call.input.float()
    loss = weigh(call, weights.float())
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(dtype)


def _own_weight(call: LossCall) -> Tensor | None:
    weight = call.arguments.get("weight")
    return None if weight is None else weight.to(call.input.dtype)


def _hard(call: LossCall, weights: Tensor) -> Tensor:
    own = _own_weight(call)
    if call.reduction == "mean":  # dividing the weights, not the loss, spares the backward pass
        target = call.target if call.target.dtype == torch.int64 else call.target.long()
        counted = target.ne(call.ignore_index)
        total = (
            counted.count_nonzero() if own is None else (row_weights(target, own) * counted).sum()
        )
        weights = weights.div(total)
    if call.arguments.get("label_smoothing"):
        # `weight=` would scale the smoothed part by the other classes' weights, not by β[y].
        losses = call.run(weight=own, reduction="none")
        return (losses * row_weights(call.target, weights).nan_to_num(0, 0)).sum()
    return call.run(weight=weights if own is None else weights * own, reduction="sum")


def _soft(call: LossCall, weights: Tensor) -> Tensor:
    along_classes = weights.reshape(-1, *[1] * (call.input.ndim - 1 - call.class_dim))
    target = call.target * along_classes
    if smoothing := call.arguments.get("label_smoothing"):
        target = (1 - smoothing) * target + smoothing * target.mean(call.class_dim, keepdim=True)
    return call.run(target=target, weight=_own_weight(call), label_smoothing=0.0)


def _binary(call: LossCall, weights: Tensor) -> Tensor:
    target = call.target.to(weights.dtype)
    positive = target * weights[1]
    weight = positive + (1 - target) * weights[0]
    target = positive / weight.clamp_min(torch.finfo(weight.dtype).tiny)
    own = _own_weight(call)
    return call.run(target=target, weight=weight if own is None else weight * own)


def expected_weights(call: LossCall, weights: Tensor) -> Tensor:
    """Each row's weight, in the shape of the unreduced loss."""
    if call.binary:
        return weights[0] + call.target * (weights[1] - weights[0])
    if call.soft:
        return (call.target.movedim(call.class_dim, -1) * weights).sum(-1)
    return row_weights(call.target, weights)


def logit_adjusted(call: LossCall, weights: Tensor) -> Tensor:
    """The loss of logits − log β: the logits themselves then learn the target's posterior."""
    offset = weights.clamp_min(_SMALLEST_ADJUSTED_WEIGHT).log().to(call.input.dtype)
    if call.name == "binary_cross_entropy":
        odds = (offset[0] - offset[1]).exp()
        return call.run(input=call.input * odds / (call.input * odds + (1 - call.input)))
    if call.binary:
        return call.run(input=call.input - (offset[1] - offset[0]))
    adjusted = call.input - offset.reshape(-1, *[1] * (call.input.ndim - 1 - call.class_dim))
    if call.name == "nll_loss":
        adjusted = adjusted.log_softmax(call.class_dim)
    return call.run(input=adjusted)
