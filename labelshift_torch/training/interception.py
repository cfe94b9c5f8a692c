"""Hands the classification losses that a step computes to a handler.

The four functions are swapped in `torch.nn.functional`, where the loss modules look them up too.
That costs nothing for any other torch call. Code that holds its own reference to one of them
(`from torch.nn.functional import cross_entropy`) is reached by `Rerouting`, which does see every
torch call and so is used only where it is needed.
"""

import inspect
from collections.abc import Callable, Iterable
from operator import itemgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .batches import tensors
from .internals import is_fake, keep_compiler_tables_clean
from .losses import LossCall

Handler = Callable[[LossCall], Tensor]
LOSS_NAMES = (
    "cross_entropy",
    "nll_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_FIRST_ONLY = (Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as, Tensor.__getitem__)


class _Current:
    """Shared by all threads, since a backward pass recomputes checkpointed code on its own."""

    handler: Handler | None = None
    busy = False


current = _Current()


def _stand_in(name: str) -> Callable[..., Tensor]:
    # A copy, since a compiled graph would call the original by name, and so reach the stand-in.
    named = getattr(functional, name)
    original = FunctionType(named.__code__, named.__globals__, name, named.__defaults__)
    original.__kwdefaults__ = named.__kwdefaults__
    parameters = tuple(inspect.signature(original).parameters)

    def loss(*args: Any, **kwargs: Any) -> Tensor:
        if current.handler is None or current.busy:
            return original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and args and is_fake(args[0]):
            # Dynamo writes a CrossEntropyLoss that is made inside compiled code, as Hugging Face
            # models do, straight into its graph. Reading a value makes it leave this call out.
            torch.equal(args[0], args[0])
        current.busy = True
        try:
            arguments = dict(zip(parameters, args, strict=False), **kwargs)
            return current.handler(LossCall(name, original, arguments))
        finally:
            current.busy = False

    return loss


_NAMESPACE, _in_place = vars(functional), itemgetter(*LOSS_NAMES)
_ORIGINALS = {name: getattr(functional, name) for name in LOSS_NAMES}
_USUAL = _in_place(_NAMESPACE)
_STAND_INS = {name: _stand_in(name) for name in LOSS_NAMES}


class Intercepting:
    """Within a `with`, `handler` computes the classification losses. Instances may be nested."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __enter__(self) -> None:
        self._outer = current.handler
        if self._outer is None:
            keep_compiler_tables_clean()
            found = _in_place(_NAMESPACE)
            self._functions = (
                _ORIGINALS if found == _USUAL else dict(zip(LOSS_NAMES, found, strict=True))
            )
            _NAMESPACE.update(_STAND_INS)
        current.handler = self._handler

    def __exit__(self, *_: object) -> None:
        current.handler = self._outer
        if self._outer is None:
            _NAMESPACE.update(self._functions)


class Rerouting(TorchFunctionMode):
    """Sends calls of the original loss functions to the handler too, and notes that it had to."""

    needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not current.busy:
            # torch names a function here by its global, which is the stand-in while that is in.
            for name in LOSS_NAMES:
                if func is _STAND_INS[name] or func is _ORIGINALS[name]:
                    self.needed = True
                    return _STAND_INS[name](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Provenance(Rerouting):
    """Also follows which tensors are computed from the values of `roots`."""

    SHAPE_ONLY = (torch.ones_like, torch.zeros_like, torch.full_like, torch.empty_like)

    def __init__(self, roots: Iterable[Tensor]) -> None:
        super().__init__()
        self._derived = {id(root): root for root in roots}  # held, so that no id is reused

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._derived

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if self._derived and not current.busy and func not in self.SHAPE_ONLY:
            sources = value_sources(func, args, kwargs)
            if any(source in self for source in sources):
                written = args[0] if func is Tensor.__setitem__ else result
                self._derived.update({id(part): part for part in _tensors_among([written])})
        return result


def value_sources(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments whose values go into the result of a torch call."""
    sources = _tensors_among([*args, *(kwargs or {}).values()])
    return sources[:1] if func in _FIRST_ONLY and not _is_lookup(func, args) else sources


def _is_lookup(func: Any, args: Any) -> bool:
    """`table[labels]` depends on the labels; `other[labels == 0]` only selects by them."""
    indices = tensors(args[1]).values() if func is Tensor.__getitem__ else ()
    return any(index.dtype != torch.bool for index in indices)


def _tensors_among(values: list[Any]) -> list[Tensor]:
    parts = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for part in parts for item in part if isinstance(item, Tensor)]
