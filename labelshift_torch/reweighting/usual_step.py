"""A short way through the usual step, which a tiny network would otherwise spend a fifth longer on.

Most steps call a network, take one plain cross-entropy on the batch's labels, and return it. None
of that needs to know what was computed from what. So the calls are only listed, until the step does
anything else; the list is then handed to `StepWeighting`, as if that had followed from the start.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..tracing.internals import LOSS_KERNELS, SUM, is_checkpointed, pop_mode, push_mode
from ..tracing.nested import Path
from ..tracing.tape import tensors_among
from .loss_weighting import WEIGHTED, Seen, running
from .losses import SHORT_BATCH
from .step_weighting import WATCHED, StepWeighting

_UNSET = {"weight": None, "size_average": None, "reduce": None, "ignore_index": -100}
_PLAIN_OPTIONS = {
    functional.cross_entropy: {**_UNSET, "reduction": "mean", "label_smoothing": 0.0},
    functional.nll_loss: {**_UNSET, "reduction": "mean"},
}


class UsualStepWeighting(StepWeighting):
    """Gives the losses and gradients that `StepWeighting` gives."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._listed: list[tuple[Any, ...]] | None = None  # as on the tape; None while following
        self._target: Any = None  # the batch's labels
        self._weighted: Any = None  # the plain loss, its node, its input, and the labels seen
        super().__init__(*args, **kwargs)

    def use(self, weights: Tensor) -> None:
        super().use(weights)
        self._dtype = weights.dtype if weights.is_cpu and not self.adjust_logits else None
        self._classes = len(weights)
        self._shares: dict[int, Tensor] = {}  # the weights over each denominator so far

    def run(
        self, step: Callable[[], Any], labels: dict[Path, Tensor], loss_of: Callable[[Any], Any]
    ) -> tuple[Any, Seen]:
        if len(labels) != 1 or self._compiled or self._adjusted or self.on_loss:
            return super().run(step, labels, loss_of)
        self.labels, self._listed, token = labels, [], running.set(self)
        (self._target,) = labels.values()
        try:
            with self._networks:
                push_mode(self)
                try:
                    result = step()
                finally:
                    pop_mode()
            if self._listed is not None and self._weighted is not None:
                loss, node, _, seen = self._weighted
                if (result is loss or loss_of(result) is loss) and loss.grad_fn is node:
                    return result, seen
            self.follow()
            return result, self._concluded(loss_of(result))
        finally:
            running.reset(token)
            if self._listed is None or self.has_weighted:
                self.rewind()
            self._listed = self._target = self._weighted = None

    def follow(self) -> None:
        if self._listed is None:
            return
        listed, self._listed = self._listed, None
        with self.paused():
            self._mark_labels()
            for function, args, kwargs, result in listed:
                if function is None:
                    self._noted(args, result, edge=kwargs)
                else:
                    self.log.append((function, args, kwargs, result))
        if self._weighted is not None:
            _, node, scores, self.seen = self._weighted
            self.settled[node], self.has_weighted = WEIGHTED, True
            self.class_losses.append((scores, self._target))

    def _network_call(
        self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        listed, target = self._listed, self._target
        is_usual = listed is not None and not kwargs
        for part in args:
            is_usual = is_usual and type(part) is Tensor and part is not target
        if not is_usual or (listed and _uses(listed, target)):
            self.follow()
            return super()._network_call(name, forward, args, kwargs)
        self._in_network = True
        output = forward(*args)
        if self._listed is None or type(output) is not Tensor:
            self.follow()
            return self._noted(name, output)
        self._listed.append((None, name, (output.grad_fn, output.output_nr), output))
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_dynamo_compiling() and (listed := self._listed) is not None:
            kwargs = kwargs or {}
            if "reduction" in kwargs:
                is_plain = kwargs == _PLAIN_OPTIONS.get(func)
                if is_plain and (loss := self._plain_loss(func, *args)) is not None:
                    listed.append((func, args, kwargs, loss))
                    return loss
            elif func not in WATCHED:
                result = func(*args, **kwargs)
                if isinstance(result, (Tensor, tuple, list)) or func is Tensor.__setitem__:
                    listed.append((func, args, kwargs, result))
                return result
            self.follow()
        return super().__torch_function__(func, types, args, kwargs)

    def _before_backward(self, loss: Tensor) -> None:
        self.follow()
        super()._before_backward(loss)

    def _plain_loss(self, function: Any, scores: Tensor, target: Tensor) -> Tensor | None:
        """`importance_weighted` in one torch call, for the mean over a short batch on the CPU."""
        is_ours = target is self._target and target.is_cpu and target.ndim == 1
        if not (is_ours and scores.dtype is self._dtype) or self._weighted or is_checkpointed():
            return None
        if len(shape := scores.shape) != 2 or shape[1] != self._classes or shape[0] > SHORT_BATCH:
            return None
        labels = target.tolist()
        rows = len(labels) - labels.count(-100)
        if (shares := self._shares.get(rows)) is None:
            shares = self._shares[rows] = self.weights / rows
        loss = LOSS_KERNELS[function](scores, target, shares, SUM)
        if (node := loss.grad_fn) is None:
            return None
        self._weighted = loss, node, scores, [(labels, -100)]
        return loss


def _uses(calls: list[tuple[Any, ...]], tensor: Tensor) -> bool:
    given = [[*args, *kwargs.values()] for function, args, kwargs, _ in calls if function]
    return any(part is tensor for values in given for part in tensors_among(values))
