"""When the callbacks estimate: before training, in validation runs, and after the last step."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isclose
from typing import Any

from torch import Tensor

from ..core.storage import State
from ..discovery.host import Hints
from ..results.estimate import Estimate
from .aligning import Aligner
from .capture import SourceCapture
from .formats import CALLBACK, Notes
from .passes import Passes
from .reweighter import Reweighter
from .target import Target, check_target
from .training import Training


class Schedule:
    """A framework's callback supplies the loaders, and calls the private methods from its hooks."""

    _how_to_validate: str
    _passes: Passes

    def __init__(
        self,
        target: Any,
        reweighter: Reweighter,
        hints: Hints,
        every: int | None,
        max_target_rows: int | None,
    ) -> None:
        check_target(target)
        for name, value in (("every", every), ("max_target_rows", max_target_rows)):
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise ValueError(f"{name} must be a positive whole number or None; got {value!r}")
        self._given_target, self._engine, self._hints = target, reweighter, hints
        self._every, self._max_target_rows = every, max_target_rows
        self._notes = Notes()
        self._forget_run()

    def _forget_run(self) -> None:
        vars(self).pop("_passes", None)
        self._target: Target | None = None
        self._training: Training | None = None
        self._capture: SourceCapture | None = None
        self._target_failure: Exception | None = None

    def _source(self) -> tuple[Any, int | None] | None:
        """The validation loader and how many of its batches count."""
        raise NotImplementedError

    def _default_target(self) -> tuple[Any, int | float | None]:
        """The target where none was given, and how many of its batches count."""
        raise NotImplementedError

    def _progress(self) -> tuple[float, float]:
        """The share of training that is done, and its length in epochs; outside training, zeros."""
        raise NotImplementedError

    @property
    def reweighter(self) -> Reweighter:
        """The engine, which holds the state."""
        return self._engine

    @property
    def estimate(self) -> Estimate | None:
        """The method's latest answer, or None before the first."""
        return self.reweighter.estimate

    @property
    def weights(self) -> Tensor | None:
        """The class weights [K] that the loss uses, or None before the first estimate."""
        return self.reweighter.weights

    @property
    def history(self) -> Tensor:
        """The weights after each estimate of the latest training run and since: [estimates, K]."""
        return self.reweighter.history

    def report(self) -> str:
        """What shifted, whether label shift explains it, and the weights that the loss uses.

        Raises:
            RuntimeError: If there is no estimate yet.
        """
        return self.reweighter.report()

    def state_dict(self) -> State:
        """CPU tensors and builtins, which load with `weights_only=True` and torch alone."""
        return CALLBACK.write(
            {"reweighter": self.reweighter.state_dict(), "notes": self._notes.state_dict()}
        )

    def load_state_dict(self, state_dict: State) -> None:
        """Take up the state of this or any earlier release. Raises ValueError for a later one's."""
        state = CALLBACK.read(state_dict)
        self._engine.load_state_dict(state["reweighter"])
        self._notes = Notes.from_state_dict(state["notes"])

    def _required_source(self, reason: str = "") -> tuple[Any, int | None]:
        if (source := self._source()) is None:
            needed = "The callback needs labelled validation rows."
            raise ValueError(
                f"{reason}, so it cannot correct. {self._how_to_validate}"
                if reason
                else f"{needed} {self._how_to_validate}"
            )
        return source

    def _as_target(self, rows: Any, limit: int | float | None) -> Target:
        engine, like = self._engine, (self._source() or [None])[0]
        return Target(rows, engine.ranks, engine.seed, self._max_target_rows, limit, like)

    def _own_target(self) -> Target:
        if self._target is None:
            given = self._given_target
            self._target = self._as_target(
                *(self._default_target() if given is None else (given, None))
            )
            self._signature = self._engine.ranks.gathered(self._target.signature())[0]
        return self._target

    def _target_has_changed(self) -> bool:
        self._own_target()
        now, then = self._signature, self._notes.target
        return len(now) != len(then) or not all(map(partial(isclose, rel_tol=1e-5), now, then))

    def _model_has_changed(self) -> bool:
        return not all(
            self._engine.ranks.gathered(self._notes.is_of(self._passes.reader.host.module))
        )

    def _note_model(self) -> None:
        reader = self._passes.reader
        self._notes.note_model(reader.host.module)
        self._notes.outlets = reader.wiring.outlets

    def _aligner(self, target: Target) -> Aligner | None:
        source = self._source()
        return source and self._passes.aligner(target, *source)

    def _recalibrate(self) -> bool:
        return self._engine.recalibrate(self._engine.maps is None or not self._model_has_changed())

    @property
    def _has_lost_maps(self) -> bool:
        return self._engine.unaligned is not None and self._engine.maps is None

    def _compute(self, training: bool = True, aligns: bool = True) -> None:
        """Estimate from the rows of the callback's own target."""
        engine, (done, epochs) = self._engine, self._progress()
        made = len(engine.history)
        engine.expect_estimates(made / done if made and done else epochs * (1 - done))
        engine.compute(training, self._aligner(self._own_target()) if aligns else None)
        self._passes.warn_of_unlabelled_positions()
        self._notes.target, self._notes.is_pinned = self._signature, self._given_target is not None

    def _start_training(
        self, resumed: bool, loader: Any, limit: int | None, loss_of: Callable[[Any], Any]
    ) -> None:
        """Have weights ready for the first step: a checkpoint's, or newly estimated ones."""
        engine, passes, source = self._engine, self._passes, self._required_source()
        if self._own_target().is_one_shot and self._every:
            raise ValueError(
                "target is an iterator, which can be read only once, but it is read in every "
                "validation run. Pass a DataLoader or a list of batches, or every=None."
            )
        resumed = resumed and engine.weights is not None and not self._target_has_changed()
        if not resumed:
            engine.restart(same_model=not self._model_has_changed())
            self._notes.validations = 0
        passes.read_source(*source, only_wiring=resumed)
        passes.read_training_labels(loader, limit, resumed)
        if not resumed:
            passes.read_target(self._own_target())
            self._compute()
            self._note_model()
            self._warn_if_untrained()
        self._training = Training(passes, loss_of)

    def _warn_if_untrained(self) -> None:
        if self._every is None and (confusion := self._engine.required().confusion) is not None:
            chance = confusion.sum(0) @ confusion.sum(1)
            if confusion.trace() - chance < 0.02 * (1 - chance):
                warnings.warn(
                    "every=None estimates only before training, and this model cannot tell the "
                    "classes apart yet. Use a trained model, or every=1.",
                    stacklevel=1,
                )

    def _begin_validation(self, loader: Any) -> None:
        self._capture, self._target_failure = SourceCapture(self._passes, loader), None
        self._has_read_target = False

    @property
    def _estimate_is_due(self) -> bool:
        every = self._every
        return self._training is None or bool(every and (self._notes.validations + 1) % every == 0)

    def _read_target_once(self) -> None:
        """After a run's first step, averaged weights are in place and buffers are synchronised."""
        if not self._has_read_target:
            self._has_read_target, self._validated = True, Notes()
            self._validated.note_model(self._passes.reader.host.module)
            if self._estimate_is_due:
                try:
                    self._passes.read_target(self._own_target())
                except Exception as error:
                    self._target_failure = error

    def _end_validation(self) -> None:
        """In mid-training, a failure leaves the last good weights and warns."""
        if self._capture is not None:
            self._capture.begin()  # if this rank had no batch, it still has its share of the target
        self._read_target_once()
        is_due, self._capture = self._estimate_is_due, None
        if self._training is not None:
            self._notes.validations += 1
            self._training.has_trained_since_validation = False
        try:
            if self._target_failure is not None:
                raise self._target_failure
            if is_due:  # another callback may already have swapped the validated weights out
                is_same = self._validated.is_of(self._passes.reader.host.module)
                self._compute(aligns=all(self._engine.ranks.gathered(is_same)))
            else:
                self._recalibrate()
        except Exception as error:
            self._engine.reset()
            if self._training is None:
                raise
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"No new estimate, so the last good weights stay. {cause}", stacklevel=1)
        else:
            notes, validated = self._notes, self._validated
            notes.parameters, notes.buffers = validated.parameters, validated.buffers
            notes.outlets = self._passes.reader.wiring.outlets

    def _validate_alone(self) -> None:
        """A validation run of our own, where the framework makes none."""
        self._capture, self._target_failure, self._has_read_target = None, None, False
        self._passes.read_source(*self._required_source())
        self._end_validation()

    def _end_training(self) -> None:
        """Steps after the last validation, or weight averaging, leave the calibration stale."""
        self._engine.follow_train_mix()
        if self._model_has_changed() or self._has_lost_maps:
            with suppress(ValueError):  # a model that has diverged; `export` will refuse it
                self._read_again(has_target=True, is_stale=False)

    def _read_again(self, has_target: bool, is_stale: bool) -> None:
        """Recalibrate; estimate too if the estimate `is_stale`, or the model's outputs are new."""
        self._passes.read_source(*self._required_source())
        if not (has_target and is_stale):
            is_stale = (self._recalibrate() and self._every is not None) or self._has_lost_maps
            is_stale = is_stale and has_target and not self._own_target().is_one_shot
        if is_stale:
            self._passes.read_target(self._own_target())
            self._compute(training=False)
        self._note_model()
