"""Turns validation and target batches into rows of scores, through one and the same function."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.inputs import as_tensor
from ..tracing.batch_rows import batch_rows, is_table, rows_of
from ..tracing.internals import torch_loss
from ..tracing.isolation import eager, own_randomness, side_effects_undone
from ..tracing.loss_call import LossCall
from ..tracing.nested import Path, copied, fetch, label_candidates, spelled, tensors
from ..tracing.wrapping import submodules, wrapped
from .evidence import USE_LABELS_FN, USE_LOGITS_FN
from .host import Hints, Host
from .observation import TORCH_LOSS, Observation
from .positions import paddings_in
from .unlabelled import first_difference, like_validation
from .wiring import Wiring, discover

_FEW_ROWS = 8  # show whether labels reach the logits, at a fraction of two more batches' cost


class ScoredRows(NamedTuple):
    """[n, K] or [examples, positions, K], with K = 1 for one logit a row; the rest without K."""

    scores: Tensor
    labels: Tensor | None
    mask: Tensor | None  # False for rows that do not count, as far as the inputs show


class _LogitsSeen(BaseException):
    """Ends a step once its logits exist; no `except Exception` in the step can swallow it."""


class _BeforeLosses(TorchFunctionMode):
    """Within a `with`, `note` gets the input of each of torch's classification losses."""

    def __init__(self, note: Callable[[list[Tensor]], Any]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "reduction" in (kwargs := kwargs or {}) and (loss := torch_loss(func)) is not None:
            self._note([(call := LossCall(loss, args, kwargs)).input])
            return call.run()
        return func(*args, **kwargs)


class Reader:
    wiring: Wiring
    example: Any  # a validation batch as its loader yields it

    def __init__(self, host: Host, hints: Hints, seed: int) -> None:
        self.host, self.hints, self.seed = host, hints, seed
        self.is_wired = False

    def adopt(self, wiring: Wiring, example: Any) -> None:
        self.wiring, self.example, self.is_wired = wiring, example, True
        if wiring.site != TORCH_LOSS:
            self._site = submodules(self.host.module)[wiring.site or ""]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For a pass of our own, which leaves no trace."""
        with ExitStack() as stack:
            stack.enter_context(own_randomness(self.seed, self.host.device))
            if not self.is_wired or self.wiring.arguments is None:  # the step itself will run
                stack.enter_context(side_effects_undone(self.host.module))
            with self.host.evaluating(), torch.no_grad(), eager():
                yield

    def observation(self, batch: Any) -> Observation:
        host = self.host
        with host.precision():
            autocast = torch.is_autocast_enabled(host.device.type)
        return Observation(host.module, batch, host.device, autocast)

    def _observed(self, function: Callable[[Any], Any], batch: Any) -> Observation:
        seen = self.observation(batch)
        with seen.recording(), self.host.precision():
            seen.result = function(batch)
        return seen

    def learn_alone(self, example: Any) -> Tensor:
        """Work out the wiring by running the step on a validation batch. Call in `evaluating`."""
        host, failure = self.host, None
        batch = host.prepared(copied(example, clone=True))
        before, seen = copied(batch, clone=True), self.observation(batch)
        if self.hints.logits_fn is None or self.hints.labels_fn is None:
            try:
                with seen.recording(), host.precision():
                    seen.result = host.step(batch, 0)
            except Exception as error:  # outside a validation run, its bookkeeping may not exist
                failure = error
        if failure is not None and not seen.calls and self.hints.logits_fn is None:
            raise ValueError(
                f"{host.step_name} failed on a validation batch. {USE_LOGITS_FN}"
            ) from failure
        try:
            return self.learn(seen, before, example)
        except ValueError as error:
            raise error from failure

    def learn(self, seen: Observation, batch: Any, example: Any) -> Tensor:
        """Work out the wiring from a step that was `seen` on a copy of `batch`; get its scores."""
        given = None
        with self.evaluating():
            if self.hints.logits_fn is not None:
                given = self._observed(self._by_logits_fn, copied(batch, clone=True))
            elif not seen.calls:  # a step that does nothing
                with suppress(NotImplementedError):
                    seen = self._observed(self.host.forward, copied(batch, clone=True))
            wiring, scores = discover(seen, given, self._label_candidates(seen, batch), self.hints)
            self.adopt(wiring, example)
            if wiring.sees_labels:
                self._check_that_labels_do_not_matter()
            labels = self.labels(batch)
            shape = wiring.form.positions(scores) if labels.shape == scores.shape else labels.shape
            if shape[1:].numel() > 1:
                self.wiring = replace(wiring, example_dim=0)
        return scores

    def learn_positions(self, examples: Iterable[Any], batch_size: int | None) -> None:
        """From more validation batches: what marks unlabelled positions, and the examples' axis."""
        wiring = self.wiring
        batches = ((batch, self.labels(batch)) for batch in map(self.host.prepared, examples))
        paddings = (
            () if self.hints.mask_fn else paddings_in(batches, wiring.label_path, wiring.ignored)
        )
        shape = self.labels(self.host.prepared(copied(self.example, clone=True))).shape
        is_time_first = len(shape) == 2 and shape[0] != batch_size == shape[1]
        self.wiring = replace(wiring, paddings=paddings, example_dim=int(is_time_first))

    def capturing(self, scores: list[Tensor], stop: bool = False) -> AbstractContextManager[Any]:
        """Within a `with`, a step's scores are added to `scores`."""
        wiring, calls = self.wiring, []  # type: ignore[var-annotated]

        def note(output: Any) -> Any:
            calls.append(None)
            if len(calls) == wiring.occurrence + 1:
                scores.append(wiring.form.scores(output).clone())  # the step may change them
                if stop:
                    raise _LogitsSeen
            return output

        def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not wiring.reads_input:
                return note(forward(*args, **kwargs))
            note([*args, kwargs])
            return forward(*args, **kwargs)

        if wiring.site == TORCH_LOSS:
            return _BeforeLosses(note)
        return wrapped(self._site, "forward", around)

    def source_rows(self, batch: Any, batch_idx: int) -> ScoredRows:
        """Of a prepared batch."""
        return self.rows(self._scores(batch, batch_idx), batch)

    def target_rows(self, raw_batch: Any, batch_idx: int) -> ScoredRows:
        shaped = like_validation(raw_batch, self.example, self._raw_label_path())
        try:
            batch = self.host.prepared(shaped)
            return self.rows(self._scores(batch, batch_idx), batch, is_target=True)
        except (RuntimeError, IndexError) as error:
            difference = first_difference(shaped, self.example)
            if difference is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"The model failed on a batch of the target ({error}). {difference}. Pass as "
                "target the inputs alone, or batches with the layout and dtypes of validation's."
            ) from error

    def labels(self, batch: Any) -> Tensor:
        if self.hints.labels_fn is not None:
            return as_tensor(self.hints.labels_fn(batch), "labels_fn's result", self.host.device)
        found = fetch(batch, self.wiring.label_path or ())
        return found.as_subclass(Tensor) if isinstance(found, Tensor) else found

    def rows(self, scores: Tensor, batch: Any, is_target: bool = False) -> ScoredRows:
        wiring, form = self.wiring, self.wiring.form
        rows = form.rows(scores.detach())
        rows = rows[:, None] if rows.ndim == 1 else rows
        shape, labels = form.positions(scores), None
        if not is_target:
            labels = self.labels(batch)
            if labels.ndim and labels.numel() > len(rows) and len(labels) > len(scores):
                labels = labels[: len(scores)]  # the model has kept only its seed nodes
            labels = form.label_rows(labels, scores)
        parts = [rows, labels, self._mask(batch, scores, len(rows), is_target)]
        parts = [p if p is None else p.as_subclass(Tensor) for p in parts]  # such as MONAI's
        if wiring.example_dim is not None:
            if len(shape) == 1 and isinstance(
                given := fetch(batch, wiring.label_path or ()), Tensor
            ):
                shape = given.shape if given.numel() == len(rows) else shape  # flattened tokens
            parts = [p if p is None else p.unflatten(0, (shape[0], -1)) for p in parts]
            parts = [p if p is None else p.movedim(wiring.example_dim, 0) for p in parts]
        return ScoredRows(*parts)  # type: ignore[arg-type]

    def _mask(self, batch: Any, scores: Tensor, rows: int, is_target: bool) -> Tensor | None:
        if self.hints.mask_fn is not None:
            mask = as_tensor(self.hints.mask_fn(batch), "mask_fn's result", scores.device)
            return mask.reshape(-1).bool()
        masks = [padding.counted(batch) for padding in self.wiring.paddings]
        if self.wiring.selection is not None:
            kept = self.wiring.selection.counted(batch, len(scores), is_target, scores.device)
            masks.append(None if kept is None else kept.repeat_interleave(rows // len(scores)))
        found = [mask for mask in masks if mask is not None and len(mask) == rows]
        return torch.stack(found).all(0) if found else None

    def _raw_label_path(self) -> Path | None:
        """Where the labels are before the transfer hooks, which may rearrange a batch."""
        path = self.wiring.label_path
        if path is None or isinstance(fetch(self.example, path), Tensor):
            return path
        return next(iter(label_candidates(self.example)), None)

    def _label_candidates(self, seen: Observation, batch: Any) -> dict[Path | None, Tensor]:
        paths = label_candidates(batch)
        if self.hints.labels_fn is None:
            if not paths:
                raise ValueError(f"No labels were found in a validation batch. {USE_LABELS_FN}")
            return {path: seen.parts[path] for path in paths}
        given = self._observed(self.labels, batch)
        parts = given.origins(given.result).parts
        return {next((path for path in paths if path in parts), None): given.result}

    def _scores(self, batch: Any, batch_idx: int) -> Tensor:
        wiring, batch = self.wiring, copied(batch, clone=False)
        with self.host.precision():
            if wiring.site is None:
                return wiring.form.scores(self._by_logits_fn(batch))
            if wiring.arguments is not None:
                args = [_argument(batch, value) for value in wiring.arguments[0]]
                named = {name: _argument(batch, v) for name, v in wiring.arguments[1].items()}
                return wiring.form.scores(self._site(*args, **named))
            scores: list[Tensor] = []
            with self.capturing(scores, stop=True), suppress(_LogitsSeen):
                self.host.step(batch, batch_idx)
        if not scores:
            raise ValueError(
                f"{self.host.step_name} computed no logits for a batch. {USE_LOGITS_FN}"
            )
        return scores[0]

    def _by_logits_fn(self, batch: Any) -> Any:
        output = self.hints.logits_fn(self.host.module, batch)  # type: ignore[misc]
        if not tensors(output):
            raise ValueError(f"logits_fn must return a tensor; got {type(output).__name__}")
        return output

    def _check_that_labels_do_not_matter(self) -> None:
        if (rows := batch_rows(self.example)) > _FEW_ROWS and is_table(self.example, rows):
            few = torch.arange(_FEW_ROWS, device="cpu") * rows // _FEW_ROWS
            with suppress(Exception):  # as where a model takes only full batches
                if not self._labels_matter(rows_of(self.example, few)):
                    return
        if self._labels_matter(self.example):
            raise ValueError(
                f"The logits in {self.host.step_name} depend on the labels, which the target does "
                f"not have. {USE_LOGITS_FN}"
            )

    def _labels_matter(self, example: Any) -> bool:
        labelled = copied(example, clone=True)
        labels = fetch(labelled, self._raw_label_path() or ())
        if isinstance(labels, Tensor) and not labels.any():  # as zeros stand in for target labels
            labels.fill_(1)
        with own_randomness(self.seed, self.host.device):
            real = self.source_rows(self.host.prepared(labelled), 0).scores
        with own_randomness(self.seed, self.host.device):
            blind = self.target_rows(copied(example, clone=True), 0).scores
        return real.shape != blind.shape or not real.allclose(blind, 1e-2, 1e-3, equal_nan=True)


def _argument(batch: Any, argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return argument
    if (value := fetch(batch, argument)) is None:
        raise ValueError(
            f"The step gives the model {spelled(argument)}, which a target batch lacks. Give "
            "target batches the same inputs."
        )
    return value
