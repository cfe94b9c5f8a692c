"""Square matrices that are held whole [K, K] or, for very many classes, as their diagonal [K]."""

import torch
from torch import Tensor


def diagonal(square: Tensor) -> Tensor:
    return square if square.ndim == 1 else square.diagonal()


def plus_diagonal(square: Tensor, values: Tensor | float) -> Tensor:
    square = square.clone()
    diagonal(square).add_(values)
    return square


def scaled(left: Tensor, square: Tensor, right: Tensor) -> Tensor:
    """diag(left) square diag(right)."""
    return (left if square.ndim == 1 else left[:, None]) * square * right


def times(square: Tensor, values: Tensor) -> Tensor:
    """square @ values, for a vector [K] or columns [K, m]."""
    if square.ndim == 2:
        return square @ values
    return square * values if values.ndim == 1 else square[:, None] * values


def sandwich(outer: Tensor, inner: Tensor) -> Tensor:
    """outer inner outerᵀ. If `outer` is whole, a vector `inner` stands for its diagonal matrix."""
    return outer * inner * outer if outer.ndim == 1 else outer @ times(inner, outer.mT)


def inverse(square: Tensor) -> Tensor:
    return 1 / square if square.ndim == 1 else torch.linalg.inv_ex(square).inverse


def solve(square: Tensor, vector: Tensor) -> Tensor:
    return vector / square if square.ndim == 1 else torch.linalg.solve_ex(square, vector).result


def restricted(square: Tensor, index: Tensor) -> Tensor:
    return square[index] if square.ndim == 1 else square[index][:, index]
