"""The built-in networks. Each takes one row's shape and the number of classes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def mlp(shape: Sequence[int], num_classes: int) -> nn.Module:
    """Two hidden layers of 256, as in Lipton et al. (2018)."""
    hidden = [nn.Linear(math.prod(shape), 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, num_classes))


def cnn(shape: Sequence[int], num_classes: int) -> nn.Module:
    """Three convolutions, small enough to train on a CPU."""
    blocks = [_convolution(a, b, pool=True) for a, b in ((shape[0], 16), (16, 32), (32, 64))]
    features = 64 * math.ceil(shape[1] / 8) * math.ceil(shape[2] / 8)
    return _channels_last(*blocks, nn.Flatten(), nn.Linear(features, num_classes))


def resnet(shape: Sequence[int], num_classes: int) -> nn.Module:
    """ResNet-9, for a GPU."""
    return _channels_last(
        _convolution(shape[0], 64),
        _convolution(64, 128, pool=True),
        _Residual(_convolution(128, 128), _convolution(128, 128)),
        _convolution(128, 256, pool=True),
        _convolution(256, 512, pool=True),
        _Residual(_convolution(512, 512), _convolution(512, 512)),
        _PooledHead(512, num_classes),
    )


NETWORKS: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "resnet": resnet,
}


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _PooledHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.amax((2, 3))) / 8  # small logits allow a high learning rate


def _convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Module:
    # Pooling first leaves a quarter of the work for the normalisation and the ReLU.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _channels_last(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
