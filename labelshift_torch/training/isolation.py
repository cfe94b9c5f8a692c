"""Ways to touch the user's objects for a while and leave them as they were."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ABSENT = object()
_LARGEST_SAVED_TENSOR = 1_000_000


class Replaced:
    """Within a `with`, `owner.name` is `value`.

    It writes to the instance's own dictionary, since compiled modules redirect `setattr`.
    """

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> None:
        self._before = self._attributes.get(self._name, _ABSENT)
        self._attributes[self._name] = self._value

    def __exit__(self, *_: object) -> None:
        if self._before is _ABSENT:
            self._attributes.pop(self._name, None)
        else:
            self._attributes[self._name] = self._before


def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Replaced:
    """Within a `with`, `owner.name(...)` calls `around(the original method, ...)`."""
    return Replaced(owner, name, partial(around, getattr(owner, name)))


def eager() -> AbstractContextManager[Any]:
    """Run compiled code as plain Python: all of its calls are visible and nothing recompiles."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes seconds
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and give the user's random streams back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.manual_seed(seed)
        yield


@contextmanager
def generators_kept(*owners: object) -> Iterator[None]:
    """Rewind the random generators that loaders, samplers or data sets hold as attributes."""
    with ExitStack() as stack:
        for owner in owners:
            for value in getattr(owner, "__dict__", {}).values():
                if isinstance(value, torch.Generator):
                    stack.callback(value.set_state, value.get_state())
                elif isinstance(value, np.random.Generator):
                    bits = value.bit_generator
                    stack.callback(setattr, bits, "state", bits.state)
                elif isinstance(value, np.random.RandomState):
                    stack.callback(value.set_state, value.get_state())
                elif type(value) is random.Random:
                    stack.callback(value.setstate, value.getstate())
        yield


@contextmanager
def modes_kept(module: nn.Module) -> Iterator[None]:
    """Give every submodule its own train or eval mode back, so frozen parts stay frozen."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def side_effects_undone(module: nn.Module) -> Iterator[None]:
    """Silence `self.log`, and undo what a step does to the module's counters, lists and metrics."""
    with ExitStack() as stack:
        for part in module.modules():
            if part is module or next(part.parameters(), None) is None:
                _restore_on_exit(vars(part), stack, depth=2)
        with Replaced(module, "log", lambda *args, **kwargs: None):
            yield


def _restore_on_exit(value: object, stack: ExitStack, depth: int) -> None:
    if isinstance(value, Tensor):
        if not value.requires_grad and value.numel() <= _LARGEST_SAVED_TENSOR:
            stack.callback(_restore_tensor, value, value.clone())
    elif isinstance(value, list):
        stack.callback(value.__setitem__, slice(None), list(value))
    elif isinstance(value, dict | set):
        stack.callback(value.update, dict(value) if isinstance(value, dict) else set(value))
        stack.callback(value.clear)
        if isinstance(value, dict) and depth:
            for name, item in value.items():
                if name != "_parameters":
                    _restore_on_exit(item, stack, depth - 1)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.layout == torch.strided and not torch.equal(tensor, saved):
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(saved)


def fingerprint(module: nn.Module) -> Tensor:
    """A few values of each parameter: enough to notice that the model has changed."""
    samples = [
        values.detach().flatten()[:: max(1, values.numel() // 61)].float()
        for values in module.parameters()
        if not nn.parameter.is_lazy(values)
    ] or [torch.zeros(0)]
    return torch.cat([sample.to(samples[0].device) for sample in samples]).cpu()


def same_model(one: Tensor, other: Tensor | None) -> bool:
    """Whether two fingerprints agree but for a cast to half precision."""
    return (
        other is not None
        and one.shape == other.shape
        and torch.allclose(one, other, rtol=2**-8, atol=1e-7, equal_nan=True)
    )
