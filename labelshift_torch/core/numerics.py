"""Where and in what precision the maths runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

NARROW = 32  # rows shorter than this do not fill vector registers, so work runs down the columns


def result_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def working_device(device: torch.device) -> torch.device:
    """`device`, or the CPU where it has no float64."""
    return device if result_dtype(device) == torch.float64 else torch.device("cpu")


def as_result(values: Tensor, device: torch.device) -> Tensor:
    return values.to(result_dtype(device)).to(device)


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def piece_rows(width: int, device: torch.device) -> int:
    """Rows to work on at once: what fits a CPU's cache, or hides a GPU's launch cost."""
    return max(1, (2**18 if device.type == "cpu" else 2**25) // width)


def exp_in_place(table: Tensor) -> Tensor:
    """exp2 is several times faster than exp on some CPUs."""
    return table.mul_(1 / math.log(2)).exp2_()


def row_centred(table: Tensor) -> Tensor:
    """Each row of `table` [n, K] less its own mean."""
    return table - table.mean(1, keepdim=True)


def top_two(table: Tensor) -> tuple[Tensor, Tensor]:
    """The two largest of each row of finite `table` [n, K]. On a CPU, `topk` is far slower."""
    best = table.amax(1, keepdim=True)
    is_best = (table - best).sign_().add_(1)
    others = table.sub(is_best, alpha=1e30).amax(1)
    return best[:, 0], others.where(is_best.sum(1) == 1, best[:, 0])


def stacked_rows(tables: Sequence[Tensor]) -> Tensor:
    """`cat`, with narrow rows on a CPU laid out column by column."""
    if tables[0].shape[1] < NARROW and tables[0].is_cpu:
        return torch.cat([table.mT for table in tables], 1).mT
    return torch.cat(list(tables))


def row_softmax(scores: Tensor, log: bool = False) -> Tensor:
    """The softmax, or its logarithm, of each row of `scores` [n, K]."""
    function = torch.log_softmax if log else torch.softmax
    if scores.shape[1] < NARROW and scores.device.type == "cpu":
        return function(scores.mT, 0).mT
    return function(scores, 1)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Undo the caller's autocast and inference mode, whose tensors would fail in training."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch.is_grad_enabled():
            stack.enter_context(torch.set_grad_enabled(False))
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def many_small_steps(function: Callable[P, R]) -> Callable[P, R]:
    """Skips autograd's bookkeeping, a tenth of the time of small operations.

    What `function` returns is for reading only, and must not reach a user as it is.
    """
    return torch.inference_mode()(function)


def _float32_products_are_exact() -> bool:
    if matmul := getattr(torch.backends.mkldnn, "matmul", None):  # from torch 2.9
        return matmul.fp32_precision in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "highest"


def as_working_table(values: Tensor, passes: int = 1) -> Tensor:
    """A copy of `values` [n, m] in the precision and layout that repeated passes like best.

    Large tables on a CPU use float32, unless the user has made float32 products inexact. A table
    counts as `passes` times its size.
    """
    large = values.device.type == "cpu" and values.numel() * passes > 2**18
    exact = large and _float32_products_are_exact()
    dtype = torch.float32 if exact else torch.float64
    if values.shape[1] < NARROW:
        return values.new_empty(values.shape[::-1], dtype=dtype).mT.copy_(values)
    return values.to(dtype, copy=True)
