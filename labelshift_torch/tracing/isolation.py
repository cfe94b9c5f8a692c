"""Ways to run the user's code for our own purposes, and leave their objects as they were."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset

# Objects of these packages belong to the run, not to the user's module.
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "torch.", "accelerate.", "logging", "threading")
_FINGERPRINT_VALUES = 61  # of each tensor; a prime, so that they fall in different columns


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
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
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
def generators_kept(owners: Iterable[object]) -> Iterator[None]:
    """Rewind the random generators that loaders, samplers or data sets hold as attributes."""
    with ExitStack() as stack:
        for owner in owners:
            for value in getattr(owner, "__dict__", {}).values():
                _rewind_on_exit(value, stack)
        yield


def _rewind_on_exit(value: object, stack: ExitStack) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())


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
def side_effects_undone(module: nn.Module, parameters: bool = False) -> Iterator[None]:
    """Undo what happens to all that `module` holds: counters, containers, metrics and buffers.

    Parameters are copied only on request, as a step leaves them alone.
    """
    with ExitStack() as stack:
        pending: list[Any] = [module]
        seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if (
                not isinstance(value, (int, float, str))
                and value is not None
                and id(value) not in seen
            ):
                seen[id(value)] = value
                if parameters or not isinstance(value, nn.Parameter):
                    pending += _restore_on_exit(value, stack)
        yield


def _restore_on_exit(value: Any, stack: ExitStack) -> Iterable[Any]:
    """Returns what `value` holds."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not nn.parameter.is_lazy(value):
            stack.callback(_restore_tensor, value, value.detach(), value.detach().clone())
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not isinstance(value, np.memmap):
            stack.callback(np.copyto, value, value.copy())
    elif isinstance(value, dict):
        stack.callback(_refill, value, value.update, dict(value))
        return value.values()
    elif isinstance(value, (list, deque, set)):
        fill = value.update if isinstance(value, set) else value.extend
        stack.callback(_refill, value, fill, list(value))
        return value
    elif isinstance(value, tuple):
        return value
    else:
        _rewind_on_exit(value, stack)
        foreign = f"{type(value).__module__}.".startswith(_FRAMEWORKS) or inspect.isroutine(value)
        is_data = isinstance(value, (Dataset, DataLoader, ModuleType, type))
        if isinstance(value, LazyModuleMixin):  # it must stay materialised
            return ()
        if isinstance(value, nn.Module) or not (foreign or is_data or hasattr(value, "strategy")):
            return [getattr(value, "__dict__", None)]
    return ()


def _refill(container: Any, fill: Any, items: Any) -> None:
    container.clear()
    fill(items)


def _restore_tensor(tensor: Tensor, memory: Tensor, saved: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
            tensor.data = memory
        if not torch.equal(tensor, saved):
            tensor.copy_(saved)


def fingerprint(values: Iterable[Tensor]) -> Tensor:
    """A few numbers of each tensor: enough to notice that a model has changed."""
    samples = [
        part.detach().flatten()[:: max(1, part.numel() // _FINGERPRINT_VALUES)].float()
        for part in values
        if not nn.parameter.is_lazy(part) and part.layout == torch.strided
    ] or [torch.zeros(0)]
    return torch.cat([sample.to(samples[0].device) for sample in samples]).cpu()


def same_fingerprint(one: Tensor, other: Tensor) -> bool:
    """Whether they agree but for a cast to half precision."""
    return one.shape == other.shape and torch.allclose(one, other, 2**-8, 1e-7, equal_nan=True)
