"""The callback: short hooks that delegate."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.inputs import Array
from ..core.storage import State
from ..results.estimate import Estimate
from ..streaming.tracker import PriorTracker
from .base import Callback, refuse_unsupported
from .correction import StepCorrection, corrected, corrector, exported
from .fitting import Fitting
from .internals import validation_loop
from .isolation import wrapped
from .memory import Memory
from .ranks import Mailbox, gathered
from .reporting import Figures, metrics
from .session import Session
from .settings import Settings
from .validation import ValidationRun


class LabelShiftCallback(Callback):
    """Estimates the target's class mix in each validation run, and trains or predicts for it.

    Args:
        target: Unlabelled batches (a loader, a list), a Dataset, or a tensor of rows. By default
            the predict loader of the datamodule or module, else its test loader.
        method: An estimator's name, or an estimator object.
        reweight: True weights each row's training loss by β; "logits" trains with the
            logit-adjusted loss; False leaves training as it is.
        correct: Correct the module's logits in `test` and `predict`.
        shrink: Train with weights shrunk toward 1 by their own noise. False takes the raw ones.
        check: What to do when more than the class mix has changed. "hold" warns and, if the
            change is large, assumes no shift; "warn" only warns; "off" does not run the check.
        track: Follow a moving mix during `predict`, in `tracker`; `correct` then uses that mix.
        every: Estimate in every Nth validation run of `fit`. None: only before training.
        max_target_rows: Read only a random sample of the target, or the start of a stream.
        source_loader: Which of several validation loaders holds held-out source rows.
        train_prior: The training mix [K], if it should not be read from the training loader.
        logits_fn: `(module, batch)` to logits, where they cannot be found.
        labels_fn: `batch` to class indices, where they cannot be found.
        mask_fn: `batch` to a mask that is True for the rows, tokens or pixels that count.
        inputs: "probabilities" if the module returns one a row and no validation loss shows it.
        class_names: Names for the report and the plots.
        seed: Seeds the callback's own sampling. Training's random streams are never touched.

    Example:
        >>> callback = LabelShiftCallback(target=unlabelled_loader)  # doctest: +SKIP
        >>> Trainer(callbacks=[callback]).fit(model, train_loader, val_loader)  # doctest: +SKIP
    """

    def __init__(
        self,
        target: Any = None,
        method: Any = "bbse",
        reweight: bool | str = True,
        correct: bool = False,
        *,
        shrink: bool = True,
        check: str = "hold",
        track: bool = False,
        every: int | None = 1,
        max_target_rows: int | None = None,
        source_loader: int = 0,
        train_prior: Any = None,
        logits_fn: Callable[[Any, Any], Any] | None = None,
        labels_fn: Callable[[Any], Any] | None = None,
        mask_fn: Callable[[Any], Any] | None = None,
        inputs: str | None = None,
        class_names: Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        arguments = locals()
        self.settings = Settings(**{name: arguments[name] for name in Settings.__annotations__})
        self.reweight = reweight
        self.tracker: PriorTracker | None = None
        self._memory, self._mailbox = Memory(), Mailbox()
        self._forget_run()

    def __getstate__(self) -> dict[str, Any]:
        """A copy made in the middle of a run takes none of the run's patches along."""
        idle = object.__new__(type(self))
        idle._forget_run()
        return {**vars(self), **vars(idle)}

    def _forget_run(self) -> None:
        self._session: Session | None = None
        self._fitting: Fitting | None = None
        self._validation: ValidationRun | None = None
        self._patches, self._validation_patches = ExitStack(), ExitStack()
        self._correction: StepCorrection | None = None
        self._figures = Figures()
        self._restored = False

    @property
    def estimate(self) -> Estimate | None:
        """The method's latest answer, or None before the first."""
        return self._current().estimate

    @property
    def weights(self) -> Tensor | None:
        """The class weights [K] that the loss uses, or None before the first estimate."""
        return self._current().weights

    @property
    def history(self) -> Tensor:
        """The weights after each estimate of the latest `fit` and since: [estimates, K]."""
        history = self._current().history
        return torch.stack(history) if history else torch.zeros(0, 0, dtype=torch.float64)

    def report(self) -> str:
        """Whether anything shifted, whether label shift explains it, and how sure β is."""
        return self._current().required_estimate().report()

    def correct(self, logits: Array) -> Tensor:
        """The target's log-probabilities [n, K] from the module's uncorrected logits [n, K]."""
        if self.settings.correct and self._correction is not None and self._correction.in_step:
            raise RuntimeError("With correct=True, this step's logits are already corrected.")
        return corrected(self._current(), logits)

    def export(self, model: nn.Module) -> nn.Module:
        """A plain copy of `model`'s network, in eval mode, that returns corrected logits."""
        return exported(self._current(), model)

    def _current(self) -> Memory:
        if self._session is None and (state := self._mailbox.collect()) is not None:
            self._memory.load_state_dict(state)
        return self._memory

    def state_dict(self) -> State:
        if self._fitting is not None:
            self._fitting.note_progress()
        return self._current().state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._current().load_state_dict(state_dict)
        self._restored = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        refuse_unsupported(self, trainer)
        if "dataloader_iter" in inspect.signature(pl_module.validation_step).parameters:
            raise ValueError("LabelShiftCallback needs a validation_step that takes a batch.")
        self._session = Session(trainer, self.settings, self._current())
        if stage == "validate":
            self._join_skipped_validations(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._mailbox.in_worker and trainer.local_rank == 0:
            self._mailbox.post(self.state_dict())
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fitting is not None:
            self._fitting.note_progress()
        self._release()

    def _release(self) -> None:
        self._validation_patches.close()
        self._patches.close()
        self._forget_run()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._session is not None
        resumed = self._restored and trainer.global_step > 0 and self._memory.weights is not None
        self._fitting = Fitting(self._session, resumed, self._patches)
        if self.settings.correct:
            self._memory.required_outlets()
        self._join_skipped_validations(trainer)
        # The strategy's hook comes after every callback's, so averaged weights are in place.
        end = partial(self._end_training, trainer)
        self._patches.enter_context(wrapped(trainer.strategy, "on_train_end", end))

    def _end_training(self, trainer: Any, hook: Callable[[], None]) -> None:
        assert self._fitting is not None
        self._fitting.end()
        self._figures.send(trainer, self._memory, final=True)
        hook()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fitting is not None:
            self._fitting.start_epoch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fitting is not None:
            self._fitting.after_batch(batch, batch_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fitting is not None:
            self._fitting.end_epoch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._session is not None
        # Before any step, the estimate is fresh, and a resumed run may have only some batches.
        rehearsal = trainer.state.fn == "fit" and not (self._fitting and self._fitting.has_trained)
        self._validation = ValidationRun(self._session, self._validation_patches, rehearsal)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        assert self._validation is not None
        self._validation.before_batch(dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert self._validation is not None
        self._validation.after_batch()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish_validation()
        if self._memory.estimate is not None and not trainer.barebones:
            # Every rank holds the same values; syncing only quiets Lightning's reminder to.
            sync = trainer.world_size > 1 and all(gathered(trainer, True))
            pl_module.log_dict(metrics(self._memory), sync_dist=sync, add_dataloader_idx=False)
            self._figures.send(trainer, self._memory, final=trainer.state.fn == "validate")

    def _finish_validation(self) -> None:
        assert self._validation is not None
        self._validation_patches.close()
        validation, self._validation = self._validation, None
        validation.finish()
        if self._fitting is not None:
            self._fitting.trained_since_validation = False

    def _join_skipped_validations(self, trainer: Any) -> None:
        """Lightning runs no hook on a rank with no validation batch, but the others wait for it."""
        loop = validation_loop(trainer)

        def run(validate: Callable[[], Any]) -> Any:
            results = validate()
            assert self._session is not None
            if loop.skip and self._session.source() is not None:
                self.on_validation_start(trainer, None)
                self._finish_validation()
                if not trainer.barebones:
                    gathered(trainer, False)
            return results

        if trainer.world_size > 1:
            self._patches.enter_context(wrapped(loop, "run", run))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self.settings.correct:
            self._install_correction(trainer, "test_step", track=False)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        if self.settings.correct or self.settings.track:
            self._install_correction(trainer, "predict_step", self.settings.track)

    def _install_correction(self, trainer: Any, step: str, track: bool) -> None:
        assert self._session is not None
        module = trainer.lightning_module
        self._session.bring_up_to_date(with_rows=track)
        estimate = self._current().required_estimate()
        correct: Callable[[Tensor], Tensor | None]
        if track:
            self.tracker = PriorTracker.from_estimate(estimate)
            correct = self._track
        else:
            correct = corrector(self._memory).to(module.device)
        outlets = self._memory.required_outlets()
        self._correction = StepCorrection(module, outlets, correct, estimate.inputs, not track)
        self._correction.install(trainer.strategy, step, self._patches)

    def _track(self, rows: Tensor) -> Tensor | None:
        assert self.tracker is not None
        self.tracker.update(rows)
        return self.tracker.correct(rows) if self.settings.correct else None
