"""A record of the module calls and losses in one step."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Path, copied, tensors, walk
from .interception import Intercepting
from .isolation import Replaced, eager, fingerprint, same_model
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
        self._model, self._modes, self._autocast = fingerprint(self.module), self._mode(), autocast
        with ExitStack() as stack:
            for name, part in self.module.named_modules():
                stack.enter_context(Replaced(part, "forward", self._watching(name, part.forward)))
            with eager(), Intercepting(self._on_loss):
                return step()

    def _mode(self) -> list[bool]:
        return [part.training for part in self.module.modules()]

    def _model_is_as_it_was(self) -> bool:
        now = fingerprint(self.module)
        materialised = now.shape != self._model.shape  # lazy layers, in an earlier call
        return (materialised or same_model(now, self._model)) and self._mode() == self._modes

    def _watching(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward, updated=())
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
                parent.same_model if parent else self._model_is_as_it_was(),
                torch.is_autocast_enabled(device.type) == self._autocast,
            )
            self._occurrences[name] += 1
            try:
                call.output = output = forward(*args, **kwargs)
            finally:
                self._open = parent
            self._recent = [*self._recent[-_INNER_CALLS_KEPT:], call]
            if parent is None:
                self._keep_recent()
            return output

        return watching

    def _keep_recent(self) -> None:
        for call in self._recent:  # the step may go on to change its logits in place
            call.output = copied(call.output, clone=True)
        self.calls += self._recent
        self._recent = []

    def _on_loss(self, call: LossCall) -> Tensor:
        self._keep_recent()
        self.losses.append(call)
        return call.run()


class Snapshot:
    """A batch as it was before a step could change it."""

    def __init__(self, batch: Any) -> None:
        self.nodes = dict(walk(batch))
        self.tensors = tensors(batch)
        self._values = {path: part.clone() for path, part in self.tensors.items()}

    def path_of(self, value: Any) -> Path | None:
        """Where `value` was in the batch, if it is still as it was."""
        for path, node in self.nodes.items():
            if node is value and (parts := tensors(value)):
                before = {
                    p[len(path) :]: t for p, t in self._values.items() if p[: len(path)] == path
                }
                if parts.keys() == before.keys() and all(_same(parts[p], before[p]) for p in parts):
                    return path
            elif node is value and isinstance(value, list | tuple):
                return path
        return None


def _same(one: Tensor, other: Tensor) -> bool:
    if one.layout != torch.strided:
        return True
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())
