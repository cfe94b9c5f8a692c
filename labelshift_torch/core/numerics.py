"""Where and in what precision the maths runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
