"""Keeps the networks of a compiled model compiled while the step around them runs eagerly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..tracing.internals import compiler_of
from ..tracing.wrapping import submodules


def compiled_forwards(module: nn.Module, compiler: Any) -> dict[str, Callable[..., Any]]:
    """Each submodule's forward, compiled as the user asked; empty if nothing is compiled.

    `compiler` is given where a framework has compiled `module` from outside.
    """
    parts = submodules(module)
    compilers: dict[str, Any] = {"": compiler}
    for name, part in parts.items():  # parents come first
        compilers[name] = compiler_of(part) or compilers.get(name.rpartition(".")[0])
    if not any(compilers.values()):
        return {}
    return {name: _compiled(part.forward, compilers[name]) for name, part in parts.items()}


def _compiled(forward: Callable[..., Any], compiler: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps only a few graphs for each code object
    return torch.compiler.set_stance("default")(call if compiler is None else compiler(call))
