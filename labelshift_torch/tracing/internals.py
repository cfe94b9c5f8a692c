"""Every use of torch's private API."""

import copy
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

_LOSS_NAMES = (
    "cross_entropy",
    "nll_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "linear_cross_entropy",
)
# What these hand (input, target, weight, reduction) to, once they have parsed their options.
LOSS_KERNELS: dict[Any, Callable[..., torch.Tensor]] = {
    functional.cross_entropy: torch._C._nn.cross_entropy_loss,
    functional.nll_loss: torch._C._nn.nll_loss_nd,
}
SUM = torch.nn._reduction.get_enum("sum")
_FUNCTIONAL = vars(functional)
_innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)

# A mode's own `with` takes two more Python calls each way.
push_mode, pop_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack


def pop_if_innermost(mode: object) -> bool:
    """Leave `mode`, if it is this thread's innermost. Follow True with `push_mode`."""
    depth = torch._C._len_torch_function_stack()
    if depth and torch._C._get_function_stack_at(depth - 1) is mode:
        pop_mode()
        return True
    return False


def torch_loss(function: Any) -> Callable[..., Any] | None:
    """torch's own classification loss behind `function`, or None if it is no such loss.

    torch names a loss to a mode by its global, which may be someone's wrapper that has already run.
    """
    if getattr(function, "__globals__", None) is _FUNCTIONAL:
        return function if function.__name__ in _LOSS_NAMES else None
    name = next((name for name in _LOSS_NAMES if _FUNCTIONAL.get(name) is function), None)
    if name is None:
        return None
    frame: Any = sys._getframe()
    while frame is not None and not (
        frame.f_globals is _FUNCTIONAL and frame.f_code.co_name == name
    ):
        frame = frame.f_back
    if frame is None:
        return None
    optional = frame.f_code.co_argcount - 2  # torch passes on all but the deprecated ones
    return FunctionType(frame.f_code, _FUNCTIONAL, name, (None,) * optional)


def is_checkpointed() -> bool:
    """Whether this code may run again in the backward pass, under activation checkpointing."""
    if not torch.is_grad_enabled():  # an autograd.Function, unlike no_grad, stops forward mode too
        return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if _innermost_hooks is not None:
        hooks = _innermost_hooks(False)
        return hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"
    try:  # before torch 2.8, hooks show only by refusing to be disabled
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def compiler_of(module: nn.Module) -> Callable[[Any], Any] | None:
    """torch.compile with the settings that `module` was compiled with, if it was."""
    attributes = vars(module)
    if attributes.get("_compiler_ctx"):  # a LightningModule
        return attributes["_compiler_ctx"]["dynamo_ctx"]
    in_place = torch.compile if attributes.get("_compiled_call_impl") else None
    return attributes.get("dynamo_ctx", in_place)


def loader_over(loader: DataLoader, batches: Sequence[Any] | None) -> DataLoader:
    """A copy of `loader` with its own workers; given `batches` of indices, it yields those."""
    clone = copy.copy(loader)
    vars(clone).update(generator=None, _iterator=None)
    if batches is not None:
        vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = batches
    return clone


def unwrapped_loader(loader: Any) -> Any:
    """The DataLoader inside Fabric's or Accelerate's, without the latter's padded sharding, and
    without the record that Lightning keeps of the indices to predict."""
    loader = vars(loader).get("_dataloader", loader) if hasattr(loader, "__dict__") else loader
    if isinstance(base := getattr(loader, "base_dataloader", None), DataLoader):
        loader = loader_over(base, None)
        if type(loader.batch_sampler).__name__ == "BatchSamplerShard":
            vars(loader)["batch_sampler"] = getattr(loader.batch_sampler, "batch_sampler")  # noqa: B009
    if (
        inner := getattr(getattr(loader, "batch_sampler", None), "_batch_sampler", None)
    ) is not None:
        loader = loader_over(loader, inner)
    return loader


def uncompiled(module: nn.Module) -> nn.Module:
    """`module` without torch.compile's wrappers, whose cached graphs would miss a new hook.

    Those of its submodules are taken off in place.
    """
    module = getattr(module, "_orig_mod", module)
    for name, child in module.named_children():
        if (plain := uncompiled(child)) is not child:
            setattr(module, name, plain)
    return module


def undistributed(sampler: Any) -> Any:
    """The user's sampler, where Lightning has wrapped it to split it between ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
