"""A callback for class weights that are already known."""

from contextlib import ExitStack
from typing import Any

from .base import Callback, refuse_unsupported
from .step_weighting import StepWeighting, for_the_loss
from .weighting import Weigher, adjusts_logits, as_weights


class FixedWeights(Callback):
    """Weights a module's training loss by a given β [K], as `LabelShiftCallback` does by its own.

    `reweight="logits"` gives the logit-adjusted loss.

    Example:
        >>> callback = FixedWeights([0.2 / 0.5, 0.8 / 0.5])
    """

    def __init__(self, weights: Any, reweight: bool | str = True) -> None:
        self.weights = as_weights(weights)
        self.reweight = reweight
        self._adjust_logits = adjusts_logits(reweight)
        self._patches = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        refuse_unsupported(self, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.reweight:
            weigher = Weigher(
                for_the_loss(self.weights, trainer), self._adjust_logits, single_logit=None
            )
            StepWeighting(trainer, weigher, lambda batch: []).install(self._patches)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()
