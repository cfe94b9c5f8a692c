"""Turns validation and target batches into rows of scores, through one and the same function."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.inputs import as_tensor
from .batches import (
    Path,
    copied,
    fetch,
    first_difference,
    label_candidates,
    like_validation,
    spelled,
    tensors,
)
from .interception import Provenance
from .internals import before_batch_transfer
from .isolation import Replaced, eager, modes_kept, own_randomness, side_effects_undone
from .rivals import USE_LABELS_FN, USE_LOGITS_FN
from .settings import Settings
from .trace import Snapshot, Trace
from .usage import Usage, usage_of
from .wiring import Wiring, discover, is_padding


class ScoredRows(NamedTuple):
    scores: Tensor  # [n, K], or [n] for one logit a row
    labels: Tensor | None
    present: Tensor | None  # False for padded positions


class _LogitsSeen(BaseException):
    """Ends a step once its logits exist; no `except Exception` in the step can swallow it."""


class Reader:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self.module = trainer.lightning_module
        self.wiring: Wiring | None = None
        self.example: Any = None  # a validation batch as its loader yields it
        self.loader_count = 1
        self._site: nn.Module = self.module
        self._usage: Usage | None = None

    def adopt(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self._site = dict(self.module.named_modules())[wiring.site or ""]

    def prepared(self, batch: Any) -> Any:
        """`batch` as Lightning would hand it to a step: converted, and through the hooks."""
        index = self._settings.source_loader
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = before_batch_transfer(self.module, batch, index)
        return self._trainer.strategy.batch_to_device(batch, dataloader_idx=index)

    @contextmanager
    def evaluating(self, always_undo: bool = False) -> Iterator[None]:
        """The state of a validation run, for a pass of our own that leaves no trace."""
        state = self._trainer.state
        with ExitStack() as stack:
            stack.enter_context(own_randomness(self._settings.seed, self.module.device))
            stack.enter_context(modes_kept(self._trainer.model))
            if not self._trainer.validating:
                stack.callback(setattr, state, "stage", state.stage)
                self._trainer.validating = True
                self.module.on_validation_model_eval()
                stack.callback(self.module.on_validation_model_train)
            wiring = self.wiring
            if always_undo or wiring is None or (wiring.site is not None and not wiring.arguments):
                stack.enter_context(side_effects_undone(self.module))
            with torch.no_grad(), eager():
                yield

    def learn(self, batch: Any, step: Callable[[], Any] | None) -> tuple[Any, ScoredRows]:
        """Work out the wiring from Lightning's `step` on `batch`, or with None from our own.

        Returns the step's output and the batch's rows.
        """
        settings, before = self._settings, copied(batch, clone=False)
        snapshot, labels = Snapshot(batch), self._label_candidates(batch)
        trace, output, given, failure = Trace(self.module), None, None, None
        with self._step_context():
            autocast = torch.is_autocast_enabled(self.module.device.type)
        if settings.logits_fn is not None:
            with self.evaluating():
                given = trace.record(lambda: self._by_logits_fn(before), autocast)
            steps = Trace(self.module)
            output = None if step is None else steps.record(step, autocast)
            trace.losses = steps.losses
        elif step is not None:
            output = trace.record(step, autocast)
        else:
            try:
                trace.record(lambda: self._validation_step(batch, 0), autocast)
            except Exception as error:  # outside a validation run, its bookkeeping may not exist
                failure = error
        if given is None and not trace.calls and self._has_forward():
            if failure is not None:
                raise ValueError(f"validation_step failed on its own. {USE_LOGITS_FN}") from failure
            inputs = [p for p in snapshot.tensors.values() if p is not next(iter(labels.values()))]
            with self.evaluating(), self._step_context():
                trace.record(lambda: self.module(*inputs[:1]), autocast)
        try:
            wiring, logits = discover(
                trace,
                snapshot,
                labels,
                settings.inputs,
                settings.labels_fn is not None,
                self._step_usage,
                given,
            )
        except ValueError as error:
            raise error from failure
        is_new = wiring != self.wiring
        self.adopt(wiring)
        if is_new and wiring.sees_labels:
            self._check_that_labels_do_not_matter()
        return output, self._rows(wiring.form.scores(logits), before, labels[wiring.label_path])

    def _step_usage(self) -> Usage:
        """From one more step of our own, as watching every operation can change the kernels run."""
        if self._usage is None:
            with self.evaluating(always_undo=True):
                batch = self.prepared(copied(self.example, clone=True))
                self._usage = usage_of(self.module, batch, lambda: self._validation_step(batch, 0))
        return self._usage

    def watch(self, batch: Any, step: Callable[[], Any]) -> tuple[Any, ScoredRows]:
        """Run Lightning's `step`, and take the batch's logits from it."""
        assert self.wiring is not None
        before = copied(batch, clone=False)
        outputs: list[Any] = []
        if self.wiring.site is None:
            output = step()
        else:
            with self._capturing(outputs, stop=False):
                output = step()
        if len(outputs) > self.wiring.occurrence:
            return output, self._rows(outputs[self.wiring.occurrence], before, self.labels(before))
        with self.evaluating():
            return output, self.source_rows(before, 0)

    def source_rows(self, batch: Any, batch_idx: int) -> ScoredRows:
        return self._rows(self._forward(batch, batch_idx), batch, self.labels(batch))

    def target_rows(self, raw_batch: Any, batch_idx: int) -> ScoredRows:
        assert self.wiring is not None
        shaped = like_validation(raw_batch, self.example, self._raw_label_path())
        try:
            batch = self.prepared(shaped)
            return self._rows(self._forward(batch, batch_idx), batch, None)
        except (RuntimeError, IndexError) as error:
            difference = first_difference(shaped, self.example)
            if difference is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"The model failed on a batch of the target ({error}). {difference}. Pass as "
                "target the inputs alone, or batches with the layout and dtypes of validation's."
            ) from error

    def labels(self, batch: Any) -> Tensor:
        if self._settings.labels_fn is not None:
            return as_tensor(
                self._settings.labels_fn(batch), "labels_fn's result", self.module.device
            )
        assert self.wiring is not None and self.wiring.label_path is not None
        return fetch(batch, self.wiring.label_path)

    def _raw_label_path(self) -> Path | None:
        """Where the labels are before the transfer hooks, which may rearrange a batch."""
        assert self.wiring is not None
        path = self.wiring.label_path
        if path is None or isinstance(fetch(self.example, path), Tensor):
            return path
        return next(iter(label_candidates(self.example)), None)

    def _label_candidates(self, batch: Any) -> dict[Path | None, Tensor]:
        paths = label_candidates(batch)
        if self._settings.labels_fn is None:
            if not paths:
                raise ValueError(f"No labels were found in a validation batch. {USE_LABELS_FN}")
            return {path: fetch(batch, path) for path in paths}
        for path in paths:
            with Provenance([fetch(batch, path)]) as provenance:
                labels = self._settings.labels_fn(batch)
            if labels in provenance:
                return {path: labels}
        return {None: self.labels(batch)}

    def _rows(self, scores: Tensor, batch: Any, labels: Tensor | None) -> ScoredRows:
        assert self.wiring is not None
        form, present = self.wiring.form, None
        rows = form.rows(scores.detach())
        if self._settings.mask_fn is not None:
            present = as_tensor(self._settings.mask_fn(batch), "mask_fn's result", rows.device)
            present = present.reshape(-1).bool()
        elif self.wiring.padding is not None:
            path, value = self.wiring.padding
            if (part := fetch(batch, path)) is not None:
                present = ~is_padding(part, value, len(rows))
        return ScoredRows(
            rows, None if labels is None else form.label_rows(labels, scores), present
        )

    def _forward(self, batch: Any, batch_idx: int) -> Tensor:
        wiring = self.wiring
        assert wiring is not None
        if wiring.site is None:
            return wiring.form.scores(self._by_logits_fn(batch))
        outputs: list[Any] = []
        if wiring.arguments is None:
            with self._capturing(outputs, stop=True), suppress(_LogitsSeen):
                self._validation_step(copied(batch, clone=False), batch_idx)
            if len(outputs) <= wiring.occurrence:
                raise ValueError(f"validation_step computed no logits for a batch. {USE_LOGITS_FN}")
            return outputs[wiring.occurrence]
        args = [self._argument(batch, argument) for argument in wiring.arguments[0]]
        kwargs = {name: self._argument(batch, value) for name, value in wiring.arguments[1].items()}
        with self._step_context():
            return wiring.form.scores(self._site(*args, **kwargs))

    @staticmethod
    def _argument(batch: Any, argument: Any) -> Any:
        if not isinstance(argument, tuple):
            return argument
        value = fetch(batch, argument)
        if value is None:
            raise ValueError(
                f"validation_step gives the model {spelled(argument)}, "
                "which a target batch lacks. Give target batches the same inputs."
            )
        return value

    def _capturing(self, outputs: list[Any], stop: bool) -> Replaced:
        assert self.wiring is not None
        forward, occurrence, form = self._site.forward, self.wiring.occurrence, self.wiring.form

        @wraps(forward, updated=())
        def capturing(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            # Copied, as the step may go on to change its logits in place.
            outputs.append(form.scores(output).clone() if len(outputs) == occurrence else None)
            if stop and len(outputs) > occurrence:
                raise _LogitsSeen
            return output

        return Replaced(self._site, "forward", capturing)

    def _by_logits_fn(self, batch: Any) -> Any:
        assert self._settings.logits_fn is not None
        with self._step_context():
            output = self._settings.logits_fn(self.module, copied(batch, clone=False))
        if not tensors(output):
            raise ValueError(f"logits_fn must return a tensor; got {type(output).__name__}")
        return output

    def _validation_step(self, batch: Any, batch_idx: int) -> Any:
        parameters = inspect.signature(self.module.validation_step).parameters.values()
        names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
        args = [batch, batch_idx][: 1 + (len(names) > 1 and names[1] != "dataloader_idx")]
        if self.loader_count > 1:
            args.append(self._settings.source_loader)
        with self._step_context():
            return self.module.validation_step(*args)

    def _step_context(self) -> Any:
        return self._trainer.precision_plugin.val_step_context()

    def _has_forward(self) -> bool:
        return type(self.module).forward.__qualname__ != "LightningModule.forward"

    def _check_that_labels_do_not_matter(self) -> None:
        labelled = copied(self.example, clone=True)
        labels = fetch(labelled, self._raw_label_path() or ())
        if isinstance(labels, Tensor) and not labels.any():  # as zeros stand in for target labels
            labels.fill_(1)
        with self.evaluating():
            real = self.source_rows(self.prepared(labelled), 0).scores
        with self.evaluating():
            blind = self.target_rows(copied(self.example, clone=True), 0).scores
        if real.shape != blind.shape or not torch.allclose(real, blind, 1e-2, 1e-3, equal_nan=True):
            raise ValueError(
                "The logits in validation_step depend on the labels, which the target does not "
                f"have. {USE_LOGITS_FN}"
            )
