"""Puts a `Weigher` around a Trainer's training steps, and stops a step that escapes it."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from .audit import Audit
from .interception import Intercepting, Rerouting
from .isolation import eager, wrapped
from .weighting import NOTHING_WEIGHTED, Weigher

ON_OTHER_LABELS = (
    " This step has a loss over as many classes, but not on the part of the batch that was taken "
    "for the labels. If it is the class loss, pass labels_fn=lambda batch: ..., which returns them."
)


def for_the_loss(weights: Tensor, trainer: Any) -> Tensor:
    """A copy of `weights` on the module's device, in the precision that its losses have."""
    module = trainer.lightning_module
    double = trainer.precision == "64-true" or module.dtype == torch.float64
    return weights.to(torch.float64 if double else torch.float32).to(module.device, copy=True)


def _within(
    context: AbstractContextManager[Any], function: Callable[..., Any]
) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with context:
            return function(*args, **kwargs)

    return run


class StepWeighting:
    """Audits the first step of each epoch; the others only swap the loss functions and count."""

    def __init__(
        self, trainer: Any, weigher: Weigher, find_labels: Callable[[Any], list[Tensor]]
    ) -> None:
        self._trainer, self.weigher, self._find_labels = trainer, weigher, find_labels
        self._automatic = trainer.lightning_module.automatic_optimization
        self._intercepting, self._recomputing = Intercepting(weigher), Intercepting(weigher)
        self._audit: Audit | None = None
        self._audited_counts: set[int] = set()
        self._always_audit = False
        self._rerouting: Rerouting | None = None
        self._went_backward = False
        self.audit_next = True
        self.on_own_weights: Callable[[Tensor], None] = lambda _: None

    def install(self, patches: ExitStack) -> None:
        patches.enter_context(wrapped(self._trainer.strategy, "training_step", self._step))
        patches.enter_context(wrapped(self._trainer.strategy, "backward", self._backward))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weigher = self.weigher
        weigher.start_step()
        self._went_backward = False
        optimizer_steps = 0 if self._automatic else self._trainer.global_step
        if self.audit_next or self._always_audit:
            self._audit = audit = Audit(self._find_labels(args[0]) if args else [])
            weigher.accepts, weigher.on_loss = audit.accepts, audit.add
            with eager(), self._intercepting, audit.provenance:
                output = step(*args, **kwargs)
        else:
            step = step if self._rerouting is None else _within(self._rerouting, step)
            with self._intercepting:
                output = step(*args, **kwargs)
        if not self._automatic and (
            self._went_backward or self._trainer.global_step != optimizer_steps
        ):
            self._verify()
        return output

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kw: Any) -> Any:
        self._went_backward = True
        if self._audit is not None:
            self._audit.check(loss, self.weigher.by_hand, self.weigher.excused)
            backward = _within(eager(), backward)
        with self._recomputing:  # checkpointed code runs again, and must get the same loss
            result = backward(loss, *args, **kw)
        if self._automatic:
            self._verify()  # before the optimizer uses the gradients
        return result

    def _verify(self) -> None:
        weigher, audit = self.weigher, self._audit
        if not (weigher.count if audit is None else audit.reached):
            if weigher.excused:
                return
            cause = ON_OTHER_LABELS if audit is not None and audit.passed_over else ""
            raise RuntimeError(NOTHING_WEIGHTED.format(classes=weigher.classes) + cause)
        if audit is None:
            self.audit_next = weigher.count not in self._audited_counts
            return
        self.audit_next = False
        self._audited_counts.add(weigher.count)
        if (own := audit.own_class_weights()) is not None:
            self.on_own_weights(own)
        if audit.provenance.needed:
            self._rerouting = Rerouting()
        if audit.passed_over and not self._always_audit:
            self._always_audit = True
            warnings.warn(
                "A loss in training_step has as many classes but is not on the batch's labels, so "
                "it is left unweighted. Telling the losses apart slows each step and bypasses "
                "torch.compile: put that loss inside `with labelshift_torch.unweighted():`.",
                stacklevel=1,
            )
        self._audit = weigher.accepts = weigher.on_loss = None
