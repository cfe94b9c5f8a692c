"""A record of the module calls and losses in one step."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from .interception import Intercepting
from .isolation import Replaced, eager, fingerprint
from .losses import LossCall

_INNER_CALLS_KEPT = (
    6  # logits come from the last few layers; keeping all would hold every activation
)


@dataclass(eq=False)
class ModuleCall:
    name: str
    occurrence: int  # how many calls of this module came before
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parent: "ModuleCall | None"
    losses_before: int
    same_model: bool  # False if the step had swapped parameters or switched modes
    same_precision: bool
    output: Any = None

    def is_inside(self, other: "ModuleCall") -> bool:
        return self.parent is not None and (self.parent is other or self.parent.is_inside(other))


class Trace:
    """`calls` holds, in the order that they ended, the outermost calls and their last layers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.calls: list[ModuleCall] = []
        self.losses: list[LossCall] = []
        self._recent: list[ModuleCall] = []
        self._open: ModuleCall | None = None
        self._occurrences: Counter[str] = Counter()

    def record(self, step: Callable[[], Any], autocast: bool) -> Any:
        """Run `step`. `autocast` is whether the Trainer runs steps under autocast."""
        self._model, self._autocast = self._model_state(), autocast
        with ExitStack() as stack:
            for name, part in self.module.named_modules():
                stack.enter_context(Replaced(part, "forward", self._watching(name, part.forward)))
            with eager(), Intercepting(self._on_loss):
                return step()

    def _model_state(self) -> tuple[float, list[bool]]:
        return fingerprint(self.module), [part.training for part in self.module.modules()]

    def _watching(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def watching(*args: Any, **kwargs: Any) -> Any:
            parent = self._open
            device = getattr(self.module, "device", torch.device("cpu"))
            call = self._open = ModuleCall(
                name,
                self._occurrences[name],
                args,
                kwargs,
                parent,
                len(self.losses),
                parent.same_model if parent else self._model_state() == self._model,
                torch.is_autocast_enabled(device.type) == self._autocast,
            )
            self._occurrences[name] += 1
            try:
                call.output = forward(*args, **kwargs)
            finally:
                self._open = parent
            self._recent = [*self._recent[-_INNER_CALLS_KEPT:], call]
            if parent is None:
                self._keep_recent()
            return call.output

        return watching

    def _keep_recent(self) -> None:
        self.calls += self._recent
        self._recent = []

    def _on_loss(self, call: LossCall) -> Tensor:
        self._keep_recent()
        self.losses.append(call)
        return call.run()
