"""A callback for class weights that are already known."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...engine.training import for_the_loss
from ...reweighting.by_hand import adjusts_logits, as_weights
from ...reweighting.usual_step import UsualStepWeighting
from ...tracing.nested import is_label_name, tensors
from ...tracing.wrapping import wrapped
from .base import Callback, loss_finder, refuse_unsupported, skip_idle_hooks


class FixedWeights(Callback):
    """Weights a module's training loss by a given β, as `LabelShiftCallback` does by its own.

    Args:
        weights: β [K].
        reweight: "logits" gives the logit-adjusted loss, and False leaves training as it is.

    Raises:
        ValueError: If a weight is negative or not finite.
        RuntimeError: In a step that has no loss to weight, or several on different labels.

    Example:
        >>> callback = FixedWeights([0.2 / 0.5, 0.8 / 0.5])
    """

    def __init__(self, weights: Any, reweight: bool | str = True) -> None:
        self.weights, self.reweight = as_weights(weights), reweight
        self._adjust_logits, self._patches = adjusts_logits(reweight), ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        refuse_unsupported(self, trainer)
        skip_idle_hooks(self)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        weights = for_the_loss(self.weights, pl_module, pl_module.device)
        weighting = UsualStepWeighting(pl_module, weights, self._adjust_logits, expected=None)
        loss_of = loss_finder(pl_module)

        def around(step: Callable[..., Any], batch: Any, *args: Any) -> Any:
            parts = tensors(
                batch
            )  # with no validation to learn from, any but the first may be labels
            named = {path: part for path, part in parts.items() if path and is_label_name(path[-1])}
            return weighting.run(
                partial(step, batch, *args), named or dict(list(parts.items())[1:]), loss_of
            )[0]

        if self.reweight:
            self._patches.enter_context(wrapped(trainer.strategy, "training_step", around))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()
