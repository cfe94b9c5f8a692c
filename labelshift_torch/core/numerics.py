"""Where and in what precision the maths runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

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


@contextmanager
def plain_torch() -> Iterator[None]:
    """Undo the caller's autocast and inference mode, whose tensors would fail in training."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
    ):
        yield


def as_working_table(values: Tensor) -> Tensor:
    """A copy of `values` [n, m] in the precision and layout that repeated passes like best.

    Large tables on a CPU use float32, unless the user has made float32 products inexact.
    """
    large = values.device.type == "cpu" and values.numel() > 2**18
    exact = large and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    dtype = torch.float32 if exact else torch.float64
    if values.shape[1] < NARROW:
        return values.new_empty(values.shape[::-1], dtype=dtype).mT.copy_(values)
    return values.to(dtype, copy=True)
