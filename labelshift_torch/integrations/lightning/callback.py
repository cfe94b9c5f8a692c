"""The callback for Lightning. Its hooks are the flow.

Three methods are wrapped for the length of a run, since no hook can serve: the strategy's
`training_step` and `on_train_end`, and with several ranks the validation loop's `run`.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from ...core.storage import State
from ...discovery.host import Hints
from ...engine.adapter import Adapter
from ...engine.passes import Passes
from ...engine.reweighter import Reweighter
from ...tracing.isolation import eager
from ...tracing.wrapping import EditedLogits, wrapped
from .base import Callback, loss_finder, refuse_unsupported, skip_idle_hooks
from .figures import Figures
from .host import LightningHost
from .internals import validation_is_due, validation_loop
from .run import ValidationData, default_target, finite, progress
from .spawning import WorkerState


class LabelShiftCallback(Adapter, Callback):
    """Estimates the target's class mix in each validation run, and trains or predicts for it.

    Args:
        target: Unlabelled batches (a loader, a list), several loaders, any indexable data set, a
            tensor of rows, or `(X, y)`. Its labels are never read. By default training is for the
            predict loader of the datamodule or module, else its test loader, and `correct` is for
            the mix of whichever loader the rows come from.
        method: An estimator's name, or an estimator object. By default it is "bbse". "auto"
            then answers in its place past 2,000 classes, and where it contradicts "bbse" on an
            overconfident model, whose noise could erase a class.
        reweight: True weights each row's training loss by β; "logits" trains with the
            logit-adjusted loss; False leaves training as it is.
        correct: Correct the module's logits in `test` and `predict`.
        shrink: Train with weights shrunk toward 1 by their own noise. False takes the raw ones.
        check: Where more than the class mix has changed, "hold" draws the weights back toward 1
            and warns, "warn" only warns, and "off" does not run the check.
        track: Follow a moving mix during `predict`, in `tracker`; `correct` then uses that mix.
        every: Estimate in every Nth validation run of `fit`. None: only before training.
        max_target_rows: Read only a random sample of the target, or the start of a stream.
        source_loader: Which of several validation loaders holds held-out source rows.
        train_prior: The training mix [K], if it should not be read from the training loader.
        labelled_target: A few random target rows with labels, shaped like validation's. They make
            the weights and corrections hold under any shift.
        logits_fn: `(module, batch)` to logits, where they cannot be found.
        labels_fn: `batch` to class indices, where they cannot be found.
        mask_fn: `batch` to a mask that is True for the rows, tokens or pixels that count.
        inputs: "probabilities" if the module returns one a row and no validation loss shows it.
        class_names: Names [K] for the report and the plots.
        seed: Seeds the callback's own sampling. Training's random streams are never touched.

    Attributes:
        tracker: The `PriorTracker` of the latest `predict`, if it used one.

    Raises:
        ValueError: For a bad argument; and before the first step, if there are no validation or
            target rows, or the logits or labels cannot be found. It names the argument to pass.
        RuntimeError: In a training step that has no loss to weight.

    Example:
        >>> callback = LabelShiftCallback(target=unlabelled_loader)  # doctest: +SKIP
        >>> Trainer(callbacks=[callback]).fit(model, train_loader, val_loader)  # doctest: +SKIP
    """

    _how_to_validate = (
        "Give the module a validation_step and a validation loader, with limit_val_batches above "
        "0, and run trainer.fit or trainer.validate with this callback first."
    )

    def __init__(
        self,
        target: Any = None,
        method: Any = None,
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
        labelled_target: Any = None,
        logits_fn: Callable[[Any, Any], Any] | None = None,
        labels_fn: Callable[[Any], Any] | None = None,
        mask_fn: Callable[[Any], Any] | None = None,
        inputs: str | None = None,
        class_names: Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        engine = Reweighter(
            method,
            reweight,
            shrink=shrink,
            check=check,
            train_prior=train_prior,
            labelled_target=labelled_target,
            class_names=class_names,
            seed=seed,
        )
        hints = Hints(logits_fn, labels_fn, mask_fn, inputs)
        Adapter.__init__(self, target, engine, hints, correct, track, every, max_target_rows)
        self.reweight, self._source_index = reweight, source_loader
        self._worker_state = WorkerState()
        self._state_key = f"LabelShiftCallback-{id(self)}"  # unique, until `setup` knows its place
        self._validation = ValidationData()

    def _forget_run(self) -> None:
        super()._forget_run()
        self._trainer: Any = None
        self._patches, self._step_patches = ExitStack(), ExitStack()
        self._edits: list[EditedLogits] = []
        self._figures, self._was_restored = Figures(), False
        self._siblings: list[LabelShiftCallback] = []
        vars(self).pop("_host", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy made in the middle of a run takes nothing of the run along."""
        idle = object.__new__(type(self))
        vars(idle).update(vars(self))
        idle._forget_run()
        return {**vars(idle), "_validation": ValidationData(), "_wired": None}

    @property
    def state_key(self) -> str:
        return self._state_key

    @property
    def reweighter(self) -> Reweighter:
        """The engine, which holds the state."""
        if self._trainer is None and (state := self._worker_state.read()) is not None:
            Adapter.load_state_dict(self, state)
        return self._engine

    def state_dict(self) -> State:
        if (training := self._training) is not None:
            owed = training.has_trained_since_validation and validation_is_due(self._trainer)
            self._notes.validation_owed = owed
        return super().state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._worker_state.read()
        super().load_state_dict(state_dict)
        self._was_restored = True

    def _source(self) -> tuple[Any, int | None] | None:
        index, found = self._source_index, self._validation.of(self._trainer, self._host.device)
        if found.loaders and not 0 <= index < len(found.loaders):
            raise ValueError(
                f"source_loader is {index}, but there are {len(found.loaders)} loaders."
            )
        self._host.loader_count, self._host.combined = len(found.loaders), found.combined
        return (found.loaders[index], found.limits[index]) if found.loaders else None

    def _default_target(self) -> tuple[Any, int | float | None]:
        return default_target(self._trainer, self._engine.seed, self._host.device)

    def _progress(self) -> tuple[float, float]:
        return progress(self._trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        refuse_unsupported(self, trainer)
        skip_idle_hooks(self)
        if "dataloader_iter" in inspect.signature(pl_module.validation_step).parameters:
            raise ValueError("LabelShiftCallback needs a validation_step that takes a batch.")
        engine, self._trainer = self.reweighter, trainer
        self._siblings = [
            other for other in trainer.callbacks if isinstance(other, LabelShiftCallback)
        ]
        place = self._siblings.index(self)
        self._state_key = f"LabelShiftCallback-{place + 1}" if place else "LabelShiftCallback"
        engine.share_between_ranks(trainer.world_size > 1)
        self._host = LightningHost(trainer, self._source_index)
        self._passes = Passes(engine, self._host, self._hints)
        if stage == "validate":
            self._join_skipped_validations(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._worker_state.in_worker and trainer.local_rank == 0:
            self._worker_state.write(self.state_dict())
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.state_dict()  # notes whether a validation is owed, for a checkpoint that may follow
        self._release()

    def _release(self) -> None:
        self._step_patches.close()
        self._patches.close()
        self._forget_run()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        resumed = self._was_restored and trainer.global_step > 0
        owed = resumed and self._notes.validation_owed
        batches = finite(trainer.num_training_batches)
        self._start_training(resumed, trainer.train_dataloader, batches, loss_finder(pl_module))
        training: Any = self._training
        if owed:  # Lightning skips that run on resuming, or runs only part of it
            self._engine.note_last_batch(trainer.is_last_batch)
            self._validate_alone()
        for logger in trainer.loggers:
            logger.log_metrics(self._engine.metrics(), step=trainer.global_step)

        def on_train_end(hook: Callable[[], None]) -> None:  # after every callback's, as SWA's
            self._end_training()
            self._figures.send(trainer, self._engine, final=True)
            hook()

        self._patches.enter_context(wrapped(trainer.strategy, "training_step", training.step))
        self._patches.enter_context(wrapped(trainer.strategy, "on_train_end", on_train_end))
        self._join_skipped_validations(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._training is not None:
            self._training.start_epoch(
                trainer.train_dataloader, finite(trainer.num_training_batches)
            )

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training is not None:
            self._engine.note_last_batch(trainer.is_last_batch)
            self._engine.end_epoch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._edits = [] if self._training is None else [self._training.as_on_the_source()]
        if self._training is not None and self._training.has_trained:
            self._engine.note_last_batch(trainer.is_last_batch)
        # Before any step the estimate is fresh, and a resumed run may have only some batches.
        if trainer.state.fn != "fit" or (self._training and self._training.has_trained):
            self._begin_validation(self._required_source()[0])

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # The last of several callbacks acts for all, so that each reads the logits unedited.
        if self is self._siblings[-1]:
            for callback in self._siblings:
                if callback._capture is not None and dataloader_idx == callback._source_index:
                    callback._capture.before_step(batch, batch_idx, self._step_patches)
            for callback in self._siblings:
                if callback._edits and dataloader_idx == callback._source_index:
                    self._step_patches.enter_context(callback._edits[0])

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._siblings[-1]._step_patches.close()
        if self._capture is not None and dataloader_idx == self._source_index:
            self._capture.after_step(outputs)
            if self._capture.has_begun:
                self._read_target_once()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if is_real := self._capture is not None:
            self._end_validation()
        if (
            self._engine.estimate is not None
            and not trainer.barebones
            and not trainer.sanity_checking
        ):
            # Every rank holds the same values; syncing only quiets Lightning's reminder to.
            sync = is_real and trainer.world_size > 1 and all(self._engine.ranks.gathered(True))
            suffix = self._state_key.removeprefix("LabelShiftCallback")
            metrics = {k.replace("/", f"{suffix}/"): v for k, v in self._engine.metrics().items()}
            pl_module.log_dict(metrics, sync_dist=sync, add_dataloader_idx=False)
            self._figures.send(trainer, self._engine, final=trainer.state.fn == "validate")

    def _join_skipped_validations(self, trainer: Any) -> None:
        """Lightning runs no hook on a rank with no validation batch, but the others wait for it."""
        loop = validation_loop(trainer)

        def run(validate: Callable[[], Any]) -> Any:
            results = validate()
            if loop.skip and self._source() is not None:
                self.on_validation_start(trainer, None)
                if self._capture is not None:
                    self._end_validation()
                    if not trainer.barebones:
                        self._engine.ranks.gathered(False)
            return results

        if trainer.world_size > 1:
            self._patches.enter_context(wrapped(loop, "run", run))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self._corrects:
            self._prepare_edits(trainer.test_dataloaders, trainer.num_test_batches, track=False)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        if self._corrects or self._tracks:
            self._prepare_edits(
                trainer.predict_dataloaders, trainer.num_predict_batches, self._tracks
            )

    def _prepare_edits(self, given: Any, limits: list[float], track: bool) -> None:
        loaders = CombinedLoader(given).flattened
        self._edits = self._corrections(
            list(zip(loaders, map(finite, limits), strict=False)), track
        )

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._edits:
            self._step_patches.enter_context(self._edits[dataloader_idx])
            if self.tracker is not None:  # its state changes with every batch
                self._step_patches.enter_context(eager())
            self._is_correcting = self._corrects

    def on_predict_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for callback in reversed(self._siblings):
            callback._step_patches.close()
        self._is_correcting = False
        if self._edits and batch is not None:
            self._check_corrected(self._edits[dataloader_idx], f"{trainer.state.fn.value}_step")

    on_test_batch_start, on_test_batch_end = on_predict_batch_start, on_predict_batch_end
