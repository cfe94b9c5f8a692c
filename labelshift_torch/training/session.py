"""Estimating, within one call of fit, validate, test or predict."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from math import isclose
from typing import Any

import torch
from torch import Tensor

from ..core.storage import moved
from ..diagnostics.shift_tests import SERIOUS_DISTANCE
from ..results.estimate import Estimate
from ..results.statistics import ShiftStatistics
from .damping import damped
from .internals import prepared_validation_loaders
from .isolation import fingerprint, same_model
from .memory import Memory
from .ranks import gathered
from .reader import Reader
from .settings import Settings
from .survey import Survey
from .target import NoTargetError, Target, declared_loader, separate_loaders
from .train_mix import over_seen_rows

CHECK_LEVEL = 0.01
HELD = 'Using the estimate could cost accuracy, so the weights are held at 1; check="warn" uses it.'
NEEDS_VALIDATION = (
    "LabelShiftCallback needs labelled validation rows. Give the Trainer a validation loader and "
    "the module a validation_step, and leave limit_val_batches above 0."
)


def _warn(message: str) -> None:
    warnings.warn(f"LabelShiftCallback: {message}", stacklevel=2)


class Session:
    def __init__(self, trainer: Any, settings: Settings, memory: Memory) -> None:
        self.trainer, self.settings, self.memory = trainer, settings, memory
        self.reader = Reader(trainer, settings)
        self.train_prior: Callable[[Tensor | None], Tensor | None] = lambda _: memory.train_prior
        self.on_weights: Callable[[Tensor], object] = lambda _: None

    @cached_property
    def target(self) -> Target:
        return Target(self.trainer, self.settings)

    @property
    def estimate_is_due(self) -> bool:
        """Whether the next validation run of `fit` reads the target."""
        every, memory = self.settings.every, self.memory
        return memory.estimate is None or bool(every and (memory.validations + 1) % every == 0)

    def source(self) -> tuple[Any, float] | None:
        """The validation loader and how many of its batches count."""
        trainer, index = self.trainer, self.settings.source_loader
        if trainer.state.fn in ("fit", "validate"):
            loaders, limits = prepared_validation_loaders(trainer), trainer.num_val_batches
        else:
            found = trainer.val_dataloaders
            found = declared_loader(trainer, "validate") if found is None else found
            loaders = [] if found is None else separate_loaders(found)
            limits = [float("inf")] * len(loaders)
        if not loaders:
            return None
        if not 0 <= index < len(loaders):
            raise ValueError(f"source_loader is {index}, but there are {len(loaders)} loaders.")
        self.reader.loader_count = len(loaders)
        return loaders[index], limits[index]

    def own_survey(
        self, with_target: bool, wiring_only: bool = False, missing: str = NEEDS_VALIDATION
    ) -> Survey:
        """Read the rows outside a validation run."""
        if (source := self.source()) is None:
            raise ValueError(missing)
        survey = Survey(self.trainer, self.settings, self.reader, source[0])
        target = self.target if with_target else None
        survey.read_source(min(source[1], 1) if wiring_only else source[1])
        survey.share_wiring()
        if target is not None:
            survey.read_target(target)
        return survey

    def model_has_changed(self) -> bool:
        same = same_model(fingerprint(self.reader.module), self.memory.model)
        return not all(gathered(self.trainer, same))

    def target_has_changed(self) -> bool:
        try:
            now, then = self.target.signature(), self.memory.target
        except NoTargetError:  # a checkpoint's estimate can be used without its target
            return False
        same = len(now) == len(then) and all(map(partial(isclose, rel_tol=1e-5), now, then))
        return not gathered(self.trainer, same)[0]

    def bring_up_to_date(self, with_rows: bool) -> None:
        """Before correcting, the estimate must be for this target and fit this very model.

        `with_rows`: it must also hold the model's validation rows, as a tracker needs.
        """
        model_has_changed = self.model_has_changed()
        if self.memory.estimate is None:
            reason, with_target = "There is no estimate yet", True
        elif self.target_has_changed():
            reason, with_target = "The last estimate is for another target", True
        elif with_rows and (model_has_changed or not self.memory.rows_are_current):
            reason, with_target = "Tracking needs this model's validation outputs", True
        elif model_has_changed:
            reason, with_target = "The model has changed since it was calibrated", False
        else:
            return
        remedy = "Run trainer.validate(model, val_loader) with this callback first."
        survey = self.own_survey(with_target, missing=f"{reason}, so it cannot correct. {remedy}")
        self.conclude(survey, with_target, fingerprint(self.reader.module), tolerant=False)

    def conclude(self, survey: Survey, with_target: bool, model: Tensor, tolerant: bool) -> None:
        """Estimate, or without the target only recalibrate, for the model with that fingerprint.

        With `tolerant`, a failure leaves the last good weights and warns.
        """
        memory, statistics = self.memory, survey.merged()
        prior = self.train_prior(None) if with_target else None
        try:
            with torch.inference_mode(False):
                if with_target:
                    self._estimate(statistics(), prior)
                else:
                    assert memory.estimate is not None
                    memory.estimate = memory.estimate.recalibrated(statistics())
        except Exception as error:
            if not tolerant:
                raise
            _warn(
                f"no new estimate, so the last good weights stay. {type(error).__name__}: {error}"
            )
            return
        wiring = self.reader.wiring
        assert wiring is not None
        memory.model, memory.outlets, memory.rows_are_current = model, wiring.outlets, with_target

    def _estimate(self, statistics: ShiftStatistics, prior: Tensor | None) -> None:
        memory, settings = self.memory, self.settings
        if memory.weights is not None and len(memory.weights) != statistics.num_classes:
            memory.history, memory.applied_weights, prior = [], None, None
            memory.untrained = []
        estimate = statistics.estimate(
            train_prior=prior if settings.train_prior is None else settings.train_prior,
            applied_weights=memory.applied_weights,
            class_names=settings.class_names,
        )
        # The check needs independent rows, which one example's tokens or pixels are not.
        assert self.reader.wiring is not None
        checking = settings.check != "off" and not self.reader.wiring.per_position
        test = estimate.label_shift_test if checking else None
        rejected = test is not None and test.p_value < CHECK_LEVEL
        serious = test is not None and test.distance > SERIOUS_DISTANCE
        held = rejected and serious and settings.check == "hold"
        self.adopt(estimate, held, damp=self.trainer.state.fn == "fit" and bool(memory.history))
        assert memory.weights is not None
        memory.train_prior = prior
        memory.history.append(memory.weights.cpu())
        memory.target = self.target.signature()
        if rejected:
            _warn(
                "the target is not a mixture of the validation classes: more than the class mix "
                "has changed (see callback.report()). "
                + (HELD if held else "The weights may be off.")
            )
        if estimate.unestimated and not self.trainer.fast_dev_run:
            names = [estimate.class_names[index] for index in estimate.unestimated]
            _warn(
                f"{len(names)} classes have no validation rows and keep a weight of 1: "
                + ", ".join(names[:10])
            )

    def adopt(self, estimate: Estimate, held: bool, damp: bool = False) -> None:
        memory, settings = self.memory, self.settings
        weights = estimate.safe_weights if settings.shrink else estimate.weights
        weights = over_seen_rows(weights, estimate.source_prior, memory.untrained)
        if damp and settings.shrink and settings.reweight:
            assert memory.weights is not None and memory.estimate is not None
            weights = damped(
                weights, estimate.source_prior, memory.weights, memory.estimate.source_prior
            )
            weights = over_seen_rows(weights, estimate.source_prior, memory.untrained)
        if not weights.isfinite().all():
            raise ValueError("the estimated weights are not finite")
        weights = moved(torch.ones_like(weights) if held else weights, weights.device)
        memory.estimate, memory.weights, memory.held = estimate, weights, held
        self.on_weights(weights)
