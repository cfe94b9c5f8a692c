"""Changes of the images, as by another camera, on pixels from 0 to 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as image

from .datasets import Data

CHUNK_ROWS = 1000


def _tint(x: Tensor) -> Tensor:
    return x * torch.linspace(1.15, 0.85, x.shape[1])[:, None, None]


def _contrast(x: Tensor) -> Tensor:
    return x.mean((1, 2, 3), keepdim=True).lerp(x, 0.6)


CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "noise": lambda x: x + 0.05 * torch.randn_like(x),
    "blur": lambda x: image.gaussian_blur(x, [5, 5], [0.8, 0.8]),
    "contrast": _contrast,
    "jpeg": lambda x: image.jpeg(_as_bytes(x), 30) / 255,
    "tint": _tint,
}


def _as_bytes(x: Tensor) -> Tensor:
    return (255 * x.clamp(0, 1)).round().byte()


def changed(data: Data, change: str, rows: np.ndarray, seed: int) -> Data:
    """`data` with the images at `rows` changed."""
    if change == "none":
        return data
    if data.inputs.ndim != 4 or (change == "jpeg" and data.inputs.shape[1] not in (1, 3)):
        raise ValueError(f"{change} needs grey or colour images, [channels, height, width]")
    inputs = np.array(data.inputs)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        for chunk in np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS)):
            x = torch.from_numpy(data.inputs[chunk])
            is_bytes = x.dtype == torch.uint8
            x = CHANGES[change](x / 255 if is_bytes else x)
            inputs[chunk] = (_as_bytes(x) if is_bytes else x).numpy()
    return replace(data, inputs=inputs)
