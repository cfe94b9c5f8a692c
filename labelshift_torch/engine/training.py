"""Training steps under a `Reweighter`, for a framework that runs the loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reweighting.balancing import UNEVEN, balancing_exponent, class_factors
from ..reweighting.losses import adjustment
from ..reweighting.step_weighting import KnownLogits
from ..reweighting.usual_step import UsualStepWeighting
from ..tracing.nested import Path, copied, fetch, tensors
from ..tracing.wrapping import EditedLogits
from .passes import Passes

BALANCING_STEPS = 256  # of an epoch, in which a batch with enough classes is waited for


def for_the_loss(weights: Tensor, module: torch.nn.Module, device: torch.device) -> Tensor:
    """`weights` on the module's device, in the precision that its losses have."""
    double = any(part.dtype == torch.float64 for part in module.parameters())
    return weights.to(torch.float64 if double else torch.float32).to(device)


class Training:
    def __init__(self, passes: Passes, loss_of: Callable[[Any], Any]) -> None:
        """`loss_of` gives the loss in a step's result, if that is yet to be back-propagated."""
        self._loss_of = loss_of
        self._passes, self._reweighter, self._reader = passes, passes.reweighter, passes.reader
        wiring, host = self._reader.wiring, self._reader.host
        like = fetch(self._reader.example, wiring.label_path or ())
        self._label_path = wiring.label_path
        self._label_kind = _kind(like) if isinstance(like, Tensor) else None
        self._weights = self._reweighter.required().weights
        expected = KnownLogits(wiring.form, wiring.outlets)
        self._weighting = UsualStepWeighting(
            host.module, self._weights, self._reweighter.adjusts_logits, expected, host.compiler
        )
        self._batches, self._knows_balancing = 0, False
        self._exponent: float | None = None  # of balancing, as this rank has measured it
        self.has_trained = self.has_trained_since_validation = False

    def start_epoch(self, loader: Any, limit: int | None) -> None:
        self._weighting.follow_module()
        self._passes.read_training_labels(loader, limit)
        self._batches, self._exponent = 0, None
        self._knows_balancing = not self._reweighter.reweight
        self._follow_mix()

    def step(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Run the training step `step(batch, *args)`."""
        reweighter, weighting, labels = self._reweighter, self._weighting, self._labels_in(batch)
        if reweighter.reweight:
            if self._weights is not reweighter.weights:
                host, self._weights = self._reader.host, reweighter.weights  # type: ignore[assignment]
                weighting.use(for_the_loss(self._weights, host.module, host.device))
            if self._reader.hints.labels_fn is not None:
                weighting.given_labels = partial(self._reader.labels, copied(batch, clone=False))
            result, seen = weighting.run(partial(step, batch, *args), labels, self._loss_of)
            last = None
            for part, ignored in seen:
                if last is None or (len(labels) > 1 and part is not last):
                    reweighter.update_train(part, ignored)
                last = part
        else:
            self._count_unweighted(labels, batch)
            result = step(batch, *args)
        self.has_trained = self.has_trained_since_validation = True
        self._batches = done = self._batches + 1
        is_due = done & (done - 1) == 0  # after 1, 2, 4, 8, ... batches
        if is_due and (reweighter.needs_train_labels or weighting.on_loss is not None):
            self._follow_mix()
        return result

    def _count_unweighted(self, labels: dict[Path, Tensor], batch: Any) -> None:
        if self._reweighter.needs_train_labels and len(labels) == 1:
            (part,) = labels.values()
            if not part.is_floating_point():
                is_given = self._reader.hints.labels_fn is not None
                self._reweighter.update_train(self._reader.labels(batch) if is_given else part)

    def _labels_in(self, batch: Any) -> dict[Path, Tensor]:
        """Where validation has them; else, as with several loaders, all parts like them."""
        path, kind = self._label_path, self._label_kind
        if path is None:
            return {}
        own = fetch(batch, path)
        found = {path: own} if isinstance(own, Tensor) else {}
        if kind is None or (found and _kind(own) == kind):
            return found
        alike = {p: part for p, part in tensors(batch).items() if _kind(part) == kind}
        return {p: part for p, part in alike.items() if p[-1:] == path[-1:]} or alike or found

    def _follow_mix(self) -> None:
        reweighter, exponent = self._reweighter, None
        if self._weighting.on_loss is not None:
            exponent = reweighter.ranks.first(self._exponent)
            self._knows_balancing = exponent is not None or self._batches >= BALANCING_STEPS
        reweighter.follow_train_mix(exponent)
        prior = reweighter.data_prior
        is_uneven = prior is not None and prior.max() > UNEVEN * prior[prior > 0].min()
        self._weighting.on_loss = (
            self._measure_balancing if is_uneven and not self._knows_balancing else None
        )

    def _measure_balancing(self, loss: Tensor) -> None:
        if self._exponent is None and (prior := self._reweighter.data_prior) is not None:
            found = class_factors(self._weighting, loss)
            self._exponent = 0.0 if found is None else balancing_exponent(*found, prior)

    def as_on_the_source(self) -> EditedLogits:
        """Within a `with`, the logits have the trained-for shift taken off again.

        A model that has learnt β is worse on source rows, so the user's validation metrics would
        otherwise prefer the model that has not.
        """
        wiring, host, applied = (
            self._reader.wiring,
            self._reader.host,
            self._reweighter.applied_weights,
        )
        if applied is None:
            return EditedLogits(host.module, {}, lambda form, scores: None)
        offsets = for_the_loss(adjustment(applied) / wiring.head_scale, host.module, host.device)
        return EditedLogits(
            host.module, wiring.heads, lambda form, scores: form.shifted(scores, offsets)
        )


def _kind(labels: Tensor) -> tuple[int, bool]:
    return labels.ndim, labels.dtype.is_floating_point
