"""What one step did: its calls of submodules, and the torch calls between them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..tracing.internals import pop_if_innermost, push_mode
from ..tracing.isolation import eager, fingerprint, same_fingerprint
from ..tracing.loss_call import LossCall
from ..tracing.nested import Path, copied, tensors, walk
from ..tracing.tape import Origins, Output, Tape
from ..tracing.wrapping import Around, Wrapped, submodules

_LAST_LAYERS = 7  # logits come from the last few; keeping all would hold every activation
_CALLS_WITH_LAYERS = 4  # of one submodule; sliding windows make hundreds
TORCH_LOSS = "loss()"  # in place of a submodule's name

Argument = Path | bool | str | None  # a part of the batch, or a constant
Arguments = tuple[tuple[Argument, ...], dict[str, Argument]]


@dataclass(eq=False)
class ModuleCall:
    name: str
    occurrence: int
    nested: bool  # inside a network that was given something like labels
    arguments: Arguments | None  # None if the step prepared them
    same_model: bool  # False if the step had swapped parameters or switched modes
    returned: Any = None
    output: Any = None  # a copy, since the step may go on to change its logits in place
    last_layers: list[tuple[str, Any]] = field(default_factory=list)  # names and outputs
    took_labels: bool = False


def may_be_labels(part: Tensor) -> bool:
    """Whether `part` holds whole numbers or, along some dimension, shares of 1."""
    if part.layout != torch.strided or not part.is_floating_point():
        return part.layout == torch.strided
    return bool((part == part.round()).all()) or any(sums_to_one(part, d) for d in (1, -1))


def sums_to_one(part: Tensor, dim: int) -> bool:
    return part.ndim > 1 and bool(
        ((part.float().sum(dim) - 1).abs() < 0.02).all() & (part >= 0).all()
    )


class Observation(Tape):
    def __init__(self, module: nn.Module, batch: Any, device: torch.device, autocast: bool) -> None:
        """`autocast`: whether steps run under it, unless they say otherwise."""
        super().__init__()
        self.module, self._device, self._autocast = module, device, autocast
        self.nodes, self.parts = dict(walk(batch)), tensors(batch)
        self.label_like = {path for path, part in self.parts.items() if may_be_labels(part)}
        self.calls: list[ModuleCall] = []
        self.criteria: list[ModuleCall] = []  # losses and metrics, with what they got as `output`
        self.losses: list[tuple[LossCall, Origins, Origins]] = []  # with its input's and target's
        self.fed: set[Path | Output] = set()  # what went into a network
        self.result: Any = None
        self._occurrences: Counter[str] = Counter()
        self._layers: deque[tuple[str, Any]] = deque(maxlen=_LAST_LAYERS)
        self._model = self._model_now()
        for path, part in self.parts.items():
            self.mark(part, Origins(frozenset([path])))

    @contextmanager
    def recording(self) -> Iterator[None]:
        parts = submodules(self.module).items()
        with (
            Wrapped("forward", [(part, self._around(name, part)) for name, part in parts]),
            eager(),
            self,
        ):
            yield

    def loss(self, call: LossCall) -> Tensor:
        self.losses.append((call, self.origins(call.input), self.origins(call.target)))
        self._note_criterion(TORCH_LOSS, len(self.losses) - 1, [call.input])
        return call.run()

    def _note_criterion(self, name: str, occurrence: int, arguments: list[Any]) -> None:
        with self.paused():
            same, kept = self._is_same_model(), copied(arguments, clone=True)
        self.criteria.append(ModuleCall(name, occurrence, False, None, same, arguments, kept))

    def look_inside(self) -> None:
        """Count networks that were given labels as the step's own code, as they may pick rows."""
        self.calls = [call for call in self.calls if not call.took_labels]
        inner = {(call.name, call.occurrence) for call in self.calls}
        operations = [
            operation
            for operation in self.operations
            if operation.function or all(key[:2] in inner for key in operation.args.outputs)
        ]
        self.rewind()
        self.log += operations
        self.losses = [(c, self.origins(c.input), self.origins(c.target)) for c, *_ in self.losses]

    def _model_now(self) -> tuple[Tensor, list[bool]]:
        return fingerprint(self.module.parameters()), [m.training for m in self.module.modules()]

    def _around(self, name: str, part: nn.Module) -> Around:
        def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            occurrence = self._occurrences[name]
            self._occurrences[name] += 1
            if not pop_if_innermost(self):
                self._layers.append((name, output := forward(*args, **kwargs)))
                return output
            try:
                return self._call(name, occurrence, part, forward, args, kwargs)
            finally:
                push_mode(self)

        return around

    def _call(
        self, name: str, occurrence: int, part: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        given = [self.origins(value) for value in tensors([*args, kwargs]).values()]
        nested = self.nested
        has_labels = any(o.parts & self.label_like and not (nested and o.changed) for o in given)
        if next(part.parameters(), None) is None and (has_labels or any(o.outputs for o in given)):
            if has_labels and not nested and any(o.outputs or not o.parts for o in given):
                self._note_criterion(name, occurrence, [*args, kwargs])
            with self:  # a loss, a metric or a softmax: part of the step
                return forward(*args, **kwargs)
        self.fed.update(*(o.parts | o.outputs for o in given if not nested))
        call = ModuleCall(
            name, occurrence, nested, self._arguments(args, kwargs), nested or self._is_same_model()
        )
        if not nested:
            self._layers.clear()
        if has_labels:  # so its loss may be inside
            self.nested = call.took_labels = True
            with self:
                call.returned = forward(*args, **kwargs)
            self.nested = nested
        else:
            call.returned = forward(*args, **kwargs)
        call.output = copied(call.returned, clone=True)
        if not nested and occurrence < _CALLS_WITH_LAYERS:
            call.last_layers = [(n, copied(o, clone=True)) for n, o in reversed(self._layers)]
        self._layers.append((name, call.returned))
        self.calls.append(call)
        for path, value in tensors(call.returned).items():
            before = self.origins(value)
            if before.outputs or before.changed or not before.parts:  # else only handed on
                self.mark(value, Origins(outputs=frozenset([Output(name, occurrence, path)])))
        return call.returned

    def _is_same_model(self) -> bool:
        (before, modes_before), (now, modes) = self._model, self._model_now()
        materialised = now.shape != before.shape  # lazy layers, in an earlier call
        return (materialised or same_fingerprint(now, before)) and modes == modes_before

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        if self.nested or torch.is_autocast_enabled(self._device.type) != self._autocast:
            return None
        found: list[Argument] = []
        for value in [*args, *kwargs.values()]:
            is_constant = value is None or isinstance(value, (bool, str))
            if not is_constant and (value := self._path_of(value)) is None:
                return None
            found.append(value)
        return tuple(found[: len(args)]), dict(zip(kwargs, found[len(args) :], strict=True))

    def _path_of(self, value: Any) -> Path | None:
        """Where `value` was in the batch, if it is still as it was."""
        for path, node in self.nodes.items():
            if node is value and not isinstance(value, (int, float)):
                before = {p: t for p, t in self.parts.items() if p[: len(path)] == path}
                now = {path + p: t for p, t in tensors(value).items()}
                if now.keys() == before.keys() and all(
                    t is before[p] and not self.origins(t).changed for p, t in now.items()
                ):
                    return path
        return None
