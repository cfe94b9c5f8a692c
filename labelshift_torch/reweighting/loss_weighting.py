"""Weighting torch's own classification losses where they are called, on whatever logits."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..tracing.internals import is_checkpointed, torch_loss
from ..tracing.loss_call import LossCall
from ..tracing.tape import Tape, tensors_among
from .gradients import Node, WithScaledGradient, scale_gradient, upstream
from .losses import expected_weights, importance_weighted, logit_adjusted, seen_labels

BY_HAND = (
    "Compute one loss a row and return labelshift_torch.weighted_loss(losses, labels). Code that "
    "is meant to train without weights goes inside `with labelshift_torch.unweighted():`."
)
WEIGHTED, EXEMPT, OTHER_TASK = "weighted", "exempt", "other task"
Seen = list[tuple[Any, int | None]]  # as `seen_labels` gives them, or with the indices in a list

running: ContextVar["LossWeighting | None"] = ContextVar("labelshift_torch", default=None)


class LossWeighting(Tape):
    """Within a `with`, cross-entropies over len(weights) classes are weighted, in this thread."""

    def __init__(self, weights: Tensor, adjust_logits: bool) -> None:
        self.adjust_logits = adjust_logits
        self.exempting = False  # inside `unweighted`
        self.use(weights)
        super().__init__()

    def use(self, weights: Tensor) -> None:
        self.weights = weights

    def rewind(self) -> None:
        super().rewind()
        self.settled: dict[Node, str] = {}  # results whose gradient needs nothing more, and why
        self.seen: Seen = []
        self.class_losses: list[tuple[Tensor, Tensor]] = []  # their inputs and targets
        self.has_weighted = False
        self._unreduced: dict[Node, Any] = {}

    def follow(self) -> None:
        """Bring the record up to date, where a subclass puts that off."""

    def has_our_classes(self, call: LossCall) -> bool:
        if call.binary:
            return len(self.weights) == 2 and call.input.shape[1:2].numel() == 1
        return call.input.shape[call.class_dim] == self.weights.shape[0]

    def is_on_the_labels(self, call: LossCall) -> bool:
        return True

    def is_adjusted(self, values: Tensor) -> bool:
        """Whether `values` come from logits that already have log β taken off."""
        return False

    def weights_for(self, values: Tensor) -> Tensor:
        weights = self.weights
        return weights if weights.device == values.device else weights.to(values.device)

    def loss(self, call: LossCall) -> Tensor:
        if self.exempting:
            return self.settle(call.run(), EXEMPT)
        if not self.has_our_classes(call):
            return call.run()
        if is_checkpointed():
            return self.checkpointed_loss(call)
        if not self.is_on_the_labels(call):
            return self.settle(call.run(), OTHER_TASK)
        self.class_losses.append((call.input, call.target))
        self.has_weighted, weights = True, self.weights_for(call.input)
        if self.is_adjusted(call.input):
            loss = call.run()
        elif call.reduction != "none":
            loss = (logit_adjusted if self.adjust_logits else importance_weighted)(call, weights)
        elif (loss := call.run()).requires_grad:
            # The values stay, as code such as a focal loss reads exp(−loss).
            factors = expected_weights(call, weights).detach()
            self._unreduced[loss.grad_fn] = scale_gradient(get_gradient_edge(loss), factors)
        return self.settle(loss, WEIGHTED, seen_labels(call))

    def checkpointed_loss(self, call: LossCall) -> Tensor:
        raise RuntimeError(
            "A loss under activation checkpointing runs again in the backward pass, where it "
            f"would have no weights. Move it out of the checkpoint, or weight it there. {BY_HAND}"
        )

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if self.exempting:
            given = {id(part) for part in args}
            for part in tensors_among([result]):
                if id(part) not in given:
                    self.settle(part, EXEMPT)
        return result

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """In a loss that the user compiles, nothing can be followed, and shapes must do."""
        if "reduction" in kwargs and not self.exempting and torch_loss(function) is not None:
            call = LossCall(function, args, kwargs)
            if self.has_our_classes(call):
                self.has_weighted, weights = True, self.weights.to(call.input.device)
                if call.reduction == "none":
                    return WithScaledGradient.apply(call.run(), expected_weights(call, weights))
                return (logit_adjusted if self.adjust_logits else importance_weighted)(
                    call, weights
                )
        return function(*args, **kwargs)

    def settle(self, result: Tensor, why: str, seen: Any = None) -> Tensor:
        if (node := result.grad_fn) is not None:
            self.settled[node] = why
            if seen is not None:
                self.seen.append(seen)
        return result

    def take_over(self, losses: Tensor) -> None:
        """The caller weights `losses`, so the unreduced losses in them must not be weighted too."""
        self.has_weighted = True
        if self._unreduced:
            for node in upstream(losses.grad_fn, self._unreduced) & self._unreduced.keys():
                self._unreduced.pop(node).remove()

    def is_all_exempt(self, loss: Tensor) -> bool:
        """Whether all that `loss` trains lies behind `unweighted` blocks."""
        ends = (
            n
            for n in upstream(loss.grad_fn, self.settled)
            if n in self.settled or not n.next_functions
        )
        return all(self.settled.get(node) == EXEMPT for node in ends)

    def last_loss(self) -> Tensor | None:
        results = (operation.result for operation in reversed(self.operations))
        scalars = (r for r in results if isinstance(r, Tensor) and r.numel() == 1)
        return next((scalar for scalar in scalars if scalar.requires_grad), None)


def current() -> LossWeighting | None:
    if torch.compiler.is_compiling() or (step := running.get()) is None:
        return None
    step.follow()
    return step
