"""The callback for Hugging Face's Trainer.

That Trainer has no hook before it evaluates or predicts, and none around a step. So `train`,
`evaluate` and `predict` of the one Trainer are wrapped, and its steps while those run.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..core.storage import save_state
from ..discovery.host import Hints, Host
from ..engine.adapter import Adapter
from ..engine.formats import CALLBACK
from ..engine.passes import Passes
from ..engine.reweighter import Reweighter
from ..tracing.internals import unwrapped_loader
from ..tracing.wrapping import wrapped

STATE_FILE = "label_shift.pt"


def _loader(trainer: Any, rows: Any) -> Any:
    return rows if isinstance(rows, DataLoader) else trainer.get_test_dataloader(rows)


class TransformersHost(Host):
    step_name = "compute_loss"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model)
        self._trainer, args = trainer, trainer.args
        if args.torch_compile:
            self.compiler = partial(
                torch.compile, backend=args.torch_compile_backend, mode=args.torch_compile_mode
            )

    def step(self, batch: Any, batch_idx: int) -> Any:
        return self._trainer.compute_loss(self.module, batch, return_outputs=True)

    def precision(self) -> AbstractContextManager[Any]:
        return self._trainer.accelerator.autocast()


class TransformersCallback(Adapter, TrainerCallback):
    """Estimates the target's class mix for a `transformers.Trainer`, and trains or predicts for it.

    The Trainer's `eval_dataset` holds the labelled source rows. The mix is estimated before
    training and in each evaluation or, if the Trainer makes none, after each epoch.

    Args:
        trainer: The Trainer that this callback is then added to.
        target: An unlabelled data set, prepared like `eval_dataset`, or a loader. It may be left
            out with `reweight=False`: each `predict` is then corrected for its own rows' mix.
        source: The key of the source rows, if `eval_dataset` is a dict. By default the first.
        class_names: Names [K] for the report; by default the model's `id2label`.

    The other arguments are as for `LabelShiftCallback`. `evaluate()` estimates too, and adds the
    `label_shift/` figures to its metrics.

    Raises:
        ValueError: For a bad argument, a sharded model, or no `eval_dataset`.

    Example:
        >>> trainer.add_callback(TransformersCallback(trainer, target=unlabelled))  # doctest: +SKIP
        >>> trainer.train()  # doctest: +SKIP
    """

    _how_to_validate = "Give the Trainer an eval_dataset, and run trainer.evaluate() first."

    def __init__(
        self,
        trainer: Any,
        target: Any = None,
        method: Any = None,
        reweight: bool | str = True,
        correct: bool = False,
        *,
        shrink: bool = True,
        check: str = "hold",
        every: int | None = 1,
        max_target_rows: int | None = None,
        source: str | None = None,
        train_prior: Any = None,
        labelled_target: Any = None,
        logits_fn: Callable[[Any, Any], Any] | None = None,
        labels_fn: Callable[[Any], Any] | None = None,
        mask_fn: Callable[[Any], Any] | None = None,
        class_names: Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1:
            raise ValueError(
                "TransformersCallback needs a whole model in each process, so not FSDP, DeepSpeed "
                "or DataParallel. Start one process a GPU, with torchrun or accelerate launch."
            )
        if target is None and reweight:
            raise ValueError("Pass target=your_unlabelled_dataset, or reweight=False.")
        engine = Reweighter(
            method,
            reweight,
            shrink=shrink,
            check=check,
            train_prior=train_prior,
            labelled_target=None if labelled_target is None else _loader(trainer, labelled_target),
            class_names=Host(trainer.model).class_names if class_names is None else class_names,
            seed=seed,
        )
        hints = Hints(logits_fn, labels_fn, mask_fn)
        Adapter.__init__(self, target, engine, hints, correct, False, every, max_target_rows)
        self._trainer, self._source_key = trainer, source
        self._resume: Any = None
        self._patches = ExitStack()
        for name, around in (
            ("train", self._train),
            ("evaluate", self._evaluate),
            ("predict", self._predict),
        ):
            wrapped(trainer, name, partial(self._if_added, around)).__enter__()

    def _if_added(
        self, around: Callable[..., Any], method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run `around` within a run of ours, which an evaluation in mid-training is in already."""
        if self not in self._trainer.callback_handler.callbacks:
            return method(*args, **kwargs)
        if hasattr(self, "_passes"):
            return around(method, *args, **kwargs)
        self._passes = Passes(self._engine, TransformersHost(self._trainer), self._hints)
        try:
            with self._patches:
                return around(method, *args, **kwargs)
        finally:
            self._forget_run()

    def _source_name(self) -> str | None:
        sets = self._trainer.eval_dataset
        return self._source_key or next(iter(sets)) if isinstance(sets, Mapping) else None

    def _source(self) -> tuple[Any, int | None] | None:
        if self._trainer.eval_dataset is None:
            return None
        return unwrapped_loader(self._trainer.get_eval_dataloader(self._source_name())), None

    def _progress(self) -> tuple[float, float]:
        state = self._trainer.state
        is_training = self._trainer.is_in_train and state.max_steps > 0
        return (
            (state.global_step / state.max_steps, state.num_train_epochs) if is_training else (0, 0)
        )

    def _as_target(self, rows: Any, limit: int | float | None) -> Any:
        return super()._as_target(_loader(self._trainer, rows), limit)

    def _train(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._resume = resume_from_checkpoint
        return train(resume_from_checkpoint, *args, **kwargs)

    def _checkpoint(self) -> Path:
        return Path(
            self._trainer.args.output_dir,
            f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}",
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._given_target is None:
            return
        # `model_init` may have made a new model.
        self._passes = Passes(self._engine, TransformersHost(self._trainer), self._hints)
        folder = self._checkpoint() if self._resume is True else Path(self._resume or "")
        if resumed := bool(self._resume) and (folder / STATE_FILE).exists():
            self.load_state_dict(CALLBACK.load(folder / STATE_FILE))
        self._start_training(resumed, kwargs["train_dataloader"], None, loss_of=lambda _: None)
        if resumed and self._notes.validation_owed:
            self._validate_alone()
        self._trainer.log(self._engine.metrics())
        training: Any = self._training

        def training_step(
            step: Callable[..., Any], model: Any, inputs: Any, *rest: Any, **named: Any
        ) -> Any:
            self._engine.note_last_batch(self._trainer.accelerator.gradient_state.end_of_dataloader)
            return training.step(partial(step, model, **named), inputs, *rest)

        self._patches.enter_context(wrapped(self._trainer, "training_step", training_step))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.start_epoch(kwargs["train_dataloader"], None)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._engine.end_epoch()
            if args.eval_strategy == "no" and self._training.has_trained_since_validation:
                self._validate_alone()
                self._log()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None and args.should_save and self._checkpoint().is_dir():
            ends_epoch = args.eval_strategy != "steps" and float(state.epoch).is_integer()
            self._notes.validation_owed = ends_epoch and self._training.has_trained_since_validation
            save_state(self._checkpoint() / STATE_FILE, self.state_dict())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._end_training()

    def _log(self) -> dict[str, float]:
        metrics, control = self._engine.metrics(), self._trainer.control
        should_log = control.should_log  # logging clears it, and the Trainer's own would be lost
        self._trainer.log(dict(metrics))
        self._trainer.control.should_log = should_log
        return metrics

    def _evaluate(
        self, evaluate: Callable[..., Any], eval_dataset: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        run, own = partial(evaluate, eval_dataset, *args, **kwargs), self._trainer.eval_dataset
        given = own if eval_dataset is None else eval_dataset
        if isinstance(given, Mapping):  # the Trainer calls again for each
            return run()
        name = self._source_name()
        is_source = (
            given == name
            if isinstance(given, str)
            else given is (own if name is None else own[name])
        )
        if not is_source and self._training is None:
            return self._corrected(run, own[given] if isinstance(given, str) else given)
        estimates = is_source and self._given_target is not None
        if estimates and self._engine.ranks.count == 1:  # Accelerate pads the ranks' last batches
            self._begin_validation(self._required_source()[0])
        with wrapped(
            self._trainer,
            "prediction_step",
            partial(
                self._evaluation_step,
                self._training.as_on_the_source() if self._training and is_source else None,
            ),
        ):
            metrics = run()
        if estimates:
            if self._capture is None:
                self._validate_alone()
            else:
                self._end_validation()
            metrics.update({f"eval_{key}": value for key, value in self._log().items()})
        return metrics

    def _evaluation_step(
        self,
        edit: Any,
        step: Callable[..., Any],
        model: Any,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with ExitStack() as patches:
            if self._capture is not None:
                self._capture.before_step(inputs, 0, patches)
            if edit is not None:
                patches.enter_context(edit)
            result = step(model, inputs, *args, **kwargs)
        if self._capture is not None:
            self._capture.after_step(result)
        return result

    def _predict(
        self, predict: Callable[..., Any], test_dataset: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._corrected(partial(predict, test_dataset, *args, **kwargs), test_dataset)

    def _corrected(self, run: Callable[[], Any], dataset: Any) -> Any:
        if not self._corrects:
            return run()
        loader = self._trainer.get_test_dataloader(dataset)
        (edit,) = self._corrections([(loader, None)], track=False)
        with wrapped(self._trainer, "prediction_step", partial(self._evaluation_step, edit)):
            result = run()
        self._check_corrected(edit, "prediction_step")
        return result
