"""A record of a step's own torch calls, and of what each tensor was computed from.

The record is a `TorchFunctionMode`, so it sees one thread only. It is paused inside the networks,
which therefore run as they always do. Recording only appends; origins are worked out on demand.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .internals import pop_if_innermost, push_mode, torch_loss
from .loss_call import LossCall
from .nested import Path

# Calls by name, so that a function and the method of that name count alike.
_SHAPE_ONLY = {
    *("ones_like", "zeros_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new_ones", "new_zeros", "new_full", "new_empty"),
}
_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_PERMUTING = {"flip", "flipud", "roll", "index_select", "__getitem__"}
_MOVING = {
    *(_FIRST_ONLY | _PERMUTING),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach"),
    *("transpose", "permute", "movedim", "t", "cat", "stack", "repeat", "masked_select"),
    *("long", "int", "float", "double", "half", "type", "cpu", "cuda", "__get__", "as_subclass"),
}
_NORMALISING = {"softmax", "log_softmax", "sigmoid", "log"}  # scores stay the same scores


class Output(NamedTuple):
    """One tensor of one call of a submodule."""

    site: str
    occurrence: int  # how many calls of this submodule came before
    path: Path


class Origins(NamedTuple):
    """What a tensor was computed from, and what happened on the way."""

    parts: frozenset[Path] = frozenset()  # of the batch
    outputs: frozenset[Output] = frozenset()
    changed: bool = False  # by more than moving values about
    permuted: bool = False  # as mixup pairs rows


class Operation(NamedTuple):
    """A torch call or, with no `function`, the note that `result` has the origins in `args`."""

    function: Callable[..., Any] | None
    args: Any
    kwargs: dict[str, Any]
    result: Any
    nested: bool = False  # inside a network that was given labels

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def written(self) -> list[Tensor]:
        return tensors_among([self.args[0] if self.name == "__setitem__" else self.result])

    def permutes(self) -> bool:
        if self.name not in _PERMUTING or self.result.shape != self.args[0].shape:
            return False
        return self.name != "__getitem__" or bool(_lookups(self.args[1]))


class Meeting(NamedTuple):
    """A call that brings a model's outputs together with a part of the batch."""

    operation: Operation
    scores: Tensor
    of_scores: Origins
    labels: Tensor
    of_labels: Origins


_UNKNOWN = Origins()


def tensors_among(values: Any) -> list[Tensor]:
    parts = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [item for part in parts for item in part if isinstance(item, Tensor)]


def _lookups(index: Any) -> list[Tensor]:
    """`table[labels]` depends on the labels; `other[labels == 0]` only selects by them."""
    return [part for part in tensors_among([index]) if part.dtype != torch.bool]


class Tape(TorchFunctionMode):
    """Within a `with`, records torch calls. Subclasses may compute classification losses."""

    def __init__(self) -> None:
        super().__init__()
        self.rewind()

    def rewind(self) -> None:
        # The fields of each `Operation`. They hold their tensors, so no id is reused.
        self.log: list[tuple[Any, ...]] = []
        self.nested = False
        self._origins: dict[int, Origins] = {}
        self._meetings: list[Meeting] = []
        self._followed = 0

    @property
    def operations(self) -> list[Operation]:
        return [Operation(*fields) for fields in self.log]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return self.compiled_call(func, args, kwargs)
        if "reduction" in kwargs and (loss := torch_loss(func)) is not None:
            func, result = loss, self.loss(LossCall(loss, args, kwargs))
        else:
            result = self.call(func, args, kwargs)
        if isinstance(result, (Tensor, tuple, list)) or func is Tensor.__setitem__:
            self.log.append((func, args, kwargs, result, self.nested))
        return result

    def loss(self, call: LossCall) -> Tensor:
        return call.run()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    compiled_call = call

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_recording = pop_if_innermost(self)
        try:
            yield
        finally:
            if was_recording:
                push_mode(self)

    def mark(self, tensor: Tensor, origins: Origins) -> None:
        self.log.append((None, origins, {}, tensor))

    def origins(self, tensor: Tensor) -> Origins:
        self._catch_up()
        return self._origins.get(id(tensor), _UNKNOWN)

    def meetings(self) -> list[Meeting]:
        self._catch_up()
        return self._meetings

    def _catch_up(self) -> None:
        pending, self._followed = self.log[self._followed :], len(self.log)
        for fields in pending:
            if fields[0] is None:
                self._origins[id(fields[3])] = fields[1]
            elif fields[0] is Tensor.to and fields[3] is fields[1][0]:
                continue  # it was there already
            elif (operation := Operation(*fields)).name not in _SHAPE_ONLY:
                self._follow(operation)

    def _follow(self, operation: Operation) -> None:
        name, known = operation.name, self._origins
        sources = tensors_among([*operation.args, *operation.kwargs.values()])
        first = known.get(id(sources[0]), _UNKNOWN) if sources else _UNKNOWN
        if name in _FIRST_ONLY or (name in _PERMUTING and first.parts and not first.outputs):
            sources = sources[:1]
        elif name == "__getitem__":
            sources = sources[:1] + _lookups(operation.args[1])
        given = [(source, known[id(source)]) for source in sources if id(source) in known]
        if not given:
            return
        self._meetings += [
            Meeting(operation, scores, of_scores, labels, of_labels)
            for scores, of_scores in given
            for labels, of_labels in given
            if of_scores.outputs and not of_labels.outputs
        ]
        parts, outputs, changed, permuted = zip(*(origins for _, origins in given), strict=True)
        kept = name in _MOVING or (name in _NORMALISING and bool(first.outputs))
        origins = Origins(
            frozenset().union(*parts),
            frozenset().union(*outputs),
            any(changed) or not kept or first is _UNKNOWN,
            any(permuted) or (bool(first.parts) and not first.outputs and operation.permutes()),
        )
        known.update((id(part), origins) for part in operation.written)

    def replayed(self, replacements: dict[int, Tensor], unmixed: bool = False) -> dict[int, Any]:
        """What each tensor, by id, would have been with the given ones replaced.

        No code of the user's runs, and nothing of theirs is written to. With `unmixed`, parts of
        the batch are not permuted.
        """
        values: dict[int, Any] = {}

        def swapped(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(swapped, value))
            return values.get(id(value), value)

        for operation in self.operations:
            function, args, kwargs, result, _ = operation
            if function is None:
                if id(result) in replacements:
                    values[id(result)] = replacements[id(result)]
            elif unmixed and operation.permutes() and not self.origins(result).outputs:
                values[id(result)] = swapped(args[0])
            elif any(id(part) in values for part in tensors_among([*args, *kwargs.values()])):
                args, written = list(swapped(args)), operation.written
                if args and written and written[0] is operation.args[0]:  # in place
                    args[0] = args[0].clone()
                named = {key: swapped(value) for key, value in kwargs.items() if key != "out"}
                again = operation._replace(args=args, result=function(*args, **named))
                values.update(zip(map(id, written), again.written, strict=True))
        return values
