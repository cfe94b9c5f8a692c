"""Least squares on the simplex by gradient steps, which for many classes beat factorising."""

import torch
from torch import Tensor

from .simplex import project_simplex

MOST_STEPS, PATIENCE = 80, 20


def descend(joint: Tensor, mean: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Projected gradient steps of Barzilai and Borwein's length on ‖mean − joint β‖².

    Shapes are [B, F, K], [B, F] and [B, K]. Returns β, and whether each problem is solved. Two
    paths must end at one point for that, since otherwise there may be several optima.
    """
    hessian = torch.linalg.vector_norm(joint, dim=1).square()[:, None]
    hessian = hessian.clamp(min=1e-12 * float(hessian.max()) + 1e-150)
    mass = prior.clamp(min=1e-12)[:, None]
    pull = mass**2 / hessian

    def projected(points: Tensor) -> Tensor:
        return project_simplex(mass * points, pull) / mass

    def gradient_at(weights: Tensor) -> Tensor:
        return (weights @ joint.mT - mean[:, None]) @ joint

    offsets = torch.arange(prior.shape[1], device=prior.device).square().double().sin()
    weights = projected(
        torch.stack([torch.ones_like(offsets), 1 + offsets / 2]) * (prior[:, None] > 0)
    )
    gradient, length = gradient_at(weights), torch.ones_like(weights[..., :1])
    for step in range(1, MOST_STEPS + 1):
        move = projected(weights - length * gradient / hessian) - weights
        size = (move.abs() / length).amax((1, 2))
        if step % 4 == 0 and (size.max() < 1e-9 or (step >= PATIENCE and size.min() > 1e-3)):
            break
        weights, earlier = weights + move, gradient
        gradient = gradient_at(weights)
        rise = (move * (gradient - earlier)).sum(2, keepdim=True)
        length = ((move**2 * hessian).sum(2, keepdim=True) / rise).where(rise > 0, 1).clamp(max=1e4)
    apart = (weights[:, 0] - weights[:, 1]).abs().amax(1)
    return weights[:, 0].clamp(min=0).where(prior > 0, 1), (size < 1e-9) & (apart < 1e-6)
