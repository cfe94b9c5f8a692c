"""Training under the estimated weights, within one call of fit."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .audit import warn_if_balanced_twice
from .batches import fetch, tensors
from .census import Census, class_counts
from .internals import validation_is_due
from .isolation import fingerprint, own_randomness, side_effects_undone
from .ranks import summed
from .reporting import metrics
from .session import Session
from .step_weighting import StepWeighting, for_the_loss
from .train_mix import TrainMix
from .weighting import Weigher, adjusts_logits


class Fitting:
    def __init__(self, session: Session, resumed: bool, patches: ExitStack) -> None:
        """Has weights ready for the first step: a checkpoint's, or newly estimated ones."""
        self._session, self._trainer, self._memory = session, session.trainer, session.memory
        self._module, memory = session.reader.module, session.memory
        self._loader_mark: object = None
        self._named_untrained: set[int] = set()
        resumed = resumed and not session.target_has_changed()
        if not resumed:
            if session.model_has_changed():
                memory.applied_weights = None
            memory.history, memory.validations, memory.label_counts = [], 0, None
            memory.untrained = []
        survey = session.own_survey(with_target=not resumed, wiring_only=resumed)
        wiring = session.reader.wiring
        assert wiring is not None
        self._wiring, classes = wiring, wiring.form.num_classes
        self.mix = TrainMix(classes, self._module.device, partial(summed, self._trainer))
        self._take_census()
        if memory.label_counts is not None:
            self.mix.load_state_dict(memory.label_counts)
        self._epoch_is_complete = False
        session.train_prior = self._train_prior
        if not resumed:
            session.conclude(survey, True, fingerprint(self._module), tolerant=False)
            self._announce()
        elif memory.validation_owed:
            # Lightning skips that run on resuming, or runs only part of it.
            self._epoch_is_complete, due = self._trainer.is_last_batch, session.estimate_is_due
            memory.validations += 1
            session.conclude(session.own_survey(due), due, fingerprint(self._module), tolerant=True)
        self.trained_since_validation = self.has_trained = False
        self._steps = self._weighting(patches) if session.settings.reweight else None

    def _train_prior(self, guess: Tensor | None) -> Tensor | None:
        prior = self.mix.prior(self._epoch_is_complete, guess)
        if prior is not None and self._session.settings.train_prior is None:
            self._memory.untrained = self.mix.unseen
        return prior

    def _warn_of_untrained_classes(self) -> None:
        estimate = self._memory.required_estimate()
        new = set(self._memory.untrained) - set(estimate.unestimated) - self._named_untrained
        if new and self.mix.saw_all_rows and self._steps and not self._trainer.fast_dev_run:
            self._named_untrained |= new
            names = estimate.class_names
            warnings.warn(
                f"LabelShiftCallback: {len(new)} classes have validation rows but no training row, "
                "so no weight can teach them. They keep a weight of 1, and the others average 1: "
                + ", ".join(names[index] for index in sorted(new)[:10]),
                stacklevel=1,
            )

    def _announce(self) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics(self._memory), step=self._trainer.global_step)
        estimate = self._memory.estimate
        assert estimate is not None
        if self._session.settings.every is None and (confusion := estimate.confusion) is not None:
            chance = confusion.sum(0) @ confusion.sum(1)
            if confusion.trace() - chance < 0.02 * (1 - chance):
                warnings.warn(
                    "LabelShiftCallback(every=None) estimates only before training, and this model "
                    "cannot tell the classes apart yet. Use a trained model, or every=1.",
                    stacklevel=1,
                )

    def _weighting(self, patches: ExitStack) -> StepWeighting:
        assert self._memory.weights is not None
        # Written in place from here on, so that compiled steps keep their graph.
        weights = for_the_loss(self._memory.weights, self._trainer)
        self._session.on_weights = lambda new: weights.copy_(for_the_loss(new, self._trainer))
        adjust = adjusts_logits(self._session.settings.reweight)
        weigher = Weigher(weights, adjust, single_logit=self._wiring.form.class_dim is None)
        steps = StepWeighting(self._trainer, weigher, self._label_tensors)
        steps.on_own_weights = self._check_own_weights
        steps.install(patches)
        return steps

    def _check_own_weights(self, class_weights: Tensor) -> None:
        assert self._memory.estimate is not None
        warn_if_balanced_twice(class_weights, self._memory.estimate.source_prior)

    def _label_tensors(self, batch: Any) -> list[Tensor]:
        """The labels of a training batch, if it holds them where validation batches do."""
        if self._wiring.label_path is None:
            return []
        found = list(tensors(fetch(batch, self._wiring.label_path)).values())
        try:
            if self._session.settings.labels_fn is None:
                class_counts(found[0], self._wiring.form.num_classes)
        except (IndexError, TypeError, ValueError):
            return []
        return found

    def _take_census(self) -> bool:
        """Read the training loader's mix, unless it is the loader that was last read."""
        loader, reader = self._trainer.train_dataloader, self._session.reader
        if self._session.settings.train_prior is not None or loader is self._loader_mark:
            return False
        self._loader_mark = loader
        with own_randomness(0, self._module.device), side_effects_undone(self._module):
            census = Census(
                loader,
                lambda batch: reader.labels(reader.prepared(batch)),
                self._wiring.form.num_classes,
                self._trainer.num_training_batches,
                quick=bool(self._trainer.fast_dev_run),
            )
        self.mix.expect(census, self._wiring.ignored)
        return True

    def start_epoch(self) -> None:
        self._epoch_is_complete = False
        if self._steps is not None:
            self._steps.audit_next = True
        self._take_census()
        self._follow_mix()

    def after_batch(self, batch: Any, batch_idx: int) -> None:
        self.trained_since_validation = self.has_trained = True
        if self._steps is not None:
            self._memory.applied_weights = self._memory.weights
            if (seen := self._steps.weigher.labels) is not None:
                self.mix.counter.add(*seen)
        self._epoch_is_complete = self._trainer.is_last_batch
        if self.mix.is_provisional and self._session.settings.train_prior is None:
            if self._steps is None and self._wiring.label_path is not None:
                labels = fetch(batch, self._wiring.label_path)
                if isinstance(labels, Tensor) and not labels.is_floating_point():
                    self.mix.counter.add(labels, -100)
            if batch_idx & (batch_idx + 1) == 0:  # after 1, 2, 4, 8, ... batches
                self._follow_mix()

    def note_progress(self) -> None:
        """Put into the memory what a checkpoint needs in order to resume from here."""
        self._memory.label_counts = self.mix.state_dict()
        owed = self.trained_since_validation and validation_is_due(self._trainer)
        self._memory.validation_owed = owed

    def end_epoch(self) -> None:
        self.mix.end_epoch(self._epoch_is_complete)
        self._epoch_is_complete = False

    def _follow_mix(self) -> None:
        """Keep β relative to the training mix where that changes between estimates."""
        memory = self._memory
        assert memory.estimate is not None
        if self._session.settings.train_prior is not None:
            return
        known = memory.train_prior
        prior = self._session.train_prior(memory.estimate.source_prior if known is None else None)
        if prior is not None and (known is None or not torch.allclose(prior, known, 1e-9, 0)):
            self._session.adopt(memory.estimate.relative_to(prior), memory.held)
            memory.train_prior = prior
        self._warn_of_untrained_classes()

    def end(self) -> None:
        """Steps after the last validation, or weight averaging, leave the calibration stale."""
        self.note_progress()
        self._warn_of_untrained_classes()
        if self._session.model_has_changed():
            survey = self._session.own_survey(with_target=False)
            self._session.conclude(survey, False, fingerprint(self._module), tolerant=True)
