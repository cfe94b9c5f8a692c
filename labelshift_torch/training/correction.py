"""Correcting a module's outputs, during `test` and `predict` or as an exported model."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from .isolation import Replaced, eager, wrapped
from .scores import ScoreForm

NO_OUTLET = (
    "The logits are not the direct output of the module or of one of its submodules, so they "
    "cannot be corrected in place. Return them from forward, or call callback.correct(logits) "
    "on what {source} gives."
)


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


def outermost(module: nn.Module, outlets: dict[str, ScoreForm]) -> tuple[nn.Module, ScoreForm]:
    name, form = next(iter(outlets.items()))
    parts = {_uncompiled(name): part for name, part in module.named_modules()}
    if _uncompiled(name) not in parts:
        raise ValueError(f"model has no submodule {name!r}; pass the module that was validated.")
    return parts[_uncompiled(name)], form
