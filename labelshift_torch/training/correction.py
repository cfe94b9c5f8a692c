"""Correcting a module's outputs, during `test` and `predict` or as an exported model."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.correction import Corrector
from ..core.inputs import Array
from .isolation import Replaced, eager, fingerprint, same_model, wrapped
from .memory import Memory
from .scores import ScoreForm


def corrector(memory: Memory) -> Corrector:
    """For the target's mix; while the label-shift check holds the weights, for the source's."""
    return memory.required_estimate().corrector(shifted=not memory.held)


def corrected(memory: Memory, logits: Array) -> Tensor:
    estimate = memory.required_estimate()
    log_probs = estimate.correct(logits)
    if not memory.held:
        return log_probs
    undone = corrector(memory).log_prior - estimate.corrector().log_prior
    return (log_probs + undone.to(log_probs)).log_softmax(1)


def as_inputs(rows: Tensor, kind: str, wanted: str) -> Tensor:
    """Rows of logits as probabilities, or the reverse."""
    if kind == wanted:
        return rows
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if wanted == "probabilities":
        return rows.sigmoid() if rows.ndim == 1 else rows.softmax(-1)
    return rows.logit() if rows.ndim == 1 else rows.log()


class CorrectedModel(nn.Module):
    """`network` with its logits corrected for the target, in the shape that they had."""

    def __init__(self, network: nn.Module, corrector: nn.Module, form: ScoreForm, inputs: str):
        super().__init__()
        self.network, self.corrector, self.form, self.inputs = network, corrector, form, inputs

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        form = self.form
        scores = form.scores(self.network(*args, **kwargs))
        rows = as_inputs(form.rows(scores), form.inputs, self.inputs)
        return form.shaped_like(scores, self.corrector(rows))


class StepCorrection:
    """Passes the logits of each step through `correct`: rows of `inputs` to log-probabilities.

    A step may call the whole module or only a part of it; the outermost call is corrected.
    With `correct` returning None, the logits are only looked at.
    """

    def __init__(
        self,
        module: nn.Module,
        outlets: dict[str, ScoreForm],
        correct: Callable[[Tensor], Tensor | None],
        inputs: str,
        compilable: bool,
    ) -> None:
        parts = {_uncompiled(name): part for name, part in reversed(list(module.named_modules()))}
        self._correct, self._inputs = correct, inputs
        self._context: Callable[[], Any] = nullcontext if compilable else eager
        self._outlets = [
            (parts[name], form)
            for name, form in {_uncompiled(name): form for name, form in outlets.items()}.items()
            if name in parts
        ]
        self._inside = self._corrected = self.in_step = False

    def install(self, strategy: Any, step: str, patches: ExitStack) -> None:
        patches.enter_context(wrapped(strategy, step, self._step))
        self._name = step

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._inside = self._corrected = False
        with ExitStack() as stack, self._context():
            for part, form in self._outlets:
                stack.enter_context(Replaced(part, "forward", self._around(part.forward, form)))
            stack.enter_context(Replaced(self, "in_step", True))
            output = step(*args, **kwargs)
        if not self._corrected:
            raise RuntimeError(
                f"{self._name} did not compute its logits with the submodule that validation_step "
                "uses, so nothing was corrected. Leave correct=False, "
                "and call callback.correct(logits) there."
            )
        return output

    def _around(self, forward: Callable[..., Any], form: ScoreForm) -> Callable[..., Any]:
        @wraps(forward, updated=())
        def correcting(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return forward(*args, **kwargs)
            self._inside = True
            output = forward(*args, **kwargs)
            self._inside, self._corrected = False, True
            rows = form.rows(form.scores(output))
            with torch.autocast(rows.device.type, enabled=False):
                log_probs = self._correct(as_inputs(rows, form.inputs, self._inputs))
            return output if log_probs is None else form.replaced(output, log_probs)

        return correcting


def _uncompiled(name: str) -> str:
    """A submodule's name, whether or not torch.compile has wrapped it or a parent."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def exported(memory: Memory, model: nn.Module) -> CorrectedModel:
    estimate = memory.required_estimate()
    name, form = next(iter(memory.required_outlets().items()))
    parts = {_uncompiled(name): part for name, part in model.named_modules()}
    if _uncompiled(name) not in parts or not same_model(fingerprint(model), memory.model):
        raise ValueError(
            "The correction was calibrated on other parameters than this model's. "
            "Run trainer.validate(model, val_loader) with this callback first."
        )
    device = next(model.parameters(), estimate.target_prior).device
    network = copy.deepcopy(parts[_uncompiled(name)])
    return CorrectedModel(network, corrector(memory).to(device), form, estimate.inputs).eval()
