"""Seeded draws that are the same on every device, and leave the global generator alone."""

from collections.abc import Callable

import torch
from torch import Tensor


def drawn(draw: Callable[..., Tensor], *size: int, seed: int, device: torch.device | str) -> Tensor:
    """`draw`, such as `torch.rand` or `torch.randperm`, made on the CPU and moved to `device`."""
    return draw(*size, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)
