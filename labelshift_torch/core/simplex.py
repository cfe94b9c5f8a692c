"""Batched convex quadratic programs over a simplex."""

from typing import NamedTuple

import torch
from torch import Tensor

# Both are relative to the Gram matrix's trace. The ridge only breaks ties between optima.
RIDGE = 1e-13
SLACK_TOLERANCE = 1e-15
PIVOTS = 12
TINY = 1e-150


class Solution(NamedTuple):
    weights: Tensor  # [..., K]
    converged: Tensor  # [...], bool


def project_simplex(points: Tensor, pull: Tensor | float = 1.0) -> Tensor:
    """argmin Σ (q − point)² / pull over q ≥ 0, Σq = 1, along the last dimension."""
    pull = torch.ones_like(points) * pull
    order = (points / pull).argsort(descending=True)
    mass, rate = (part.gather(-1, order).cumsum(-1) for part in (points, pull))
    return (points - pull * ((mass - 1) / rate).amax(-1, keepdim=True)).clamp(min=0)


def solve_simplex(
    gram: Tensor, linear: Tensor, prior: Tensor, free: Tensor | None = None
) -> Solution:
    """argmin ½ βᵀ gram β − linearᵀβ over β ≥ 0, priorᵀβ = 1; of several optima, that nearest to 1.

    Shapes are [B, K, K], [B, K] and [B, K]. A `prior` of zeros drops the sum constraint, and `free`
    guesses which weights are positive. Block principal pivoting (Júdice and Pires 1994) solves
    almost all problems in a few factorisations; an interior-point path takes over if it cycles.
    """
    trace = gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True).clamp(min=TINY)
    gram, linear = gram / trace[..., None], linear / trace
    free = _first_guess(gram, linear, prior) if free is None else free
    weights, converged = _pivot(gram, linear, prior, free)
    if not converged.all():
        stuck = (~converged).nonzero()[:, 0]
        problem = gram[stuck], linear[stuck], prior[stuck]
        inner, free, close = _interior_point(*problem)
        polished, exact = _pivot(*problem, free)
        weights[stuck] = torch.where(exact[:, None], polished, inner)
        converged[stuck] = exact | close
    return Solution(weights, converged)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """A symmetric matrix [B, K, K] times a vector [B, K]."""
    return (vector[:, None] @ matrix)[:, 0]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _first_guess(gram: Tensor, linear: Tensor, prior: Tensor) -> Tensor:
    """Which weights are likely to be positive. Cheap steps here save costly factorisations."""
    if gram.shape[1] < 400:
        return torch.ones_like(prior, dtype=torch.bool)
    # Accelerated projected gradient steps, each class scaled by a bound on its own curvature.
    size = gram.diagonal(dim1=1, dim2=2).sqrt() + RIDGE
    curvature = _times(gram.abs(), 1 / size) * size + RIDGE
    mass, summed = prior.clamp(min=1e-12), prior.any(1, keepdim=True)
    weights = ahead = torch.ones_like(prior)
    for step in range(25):
        point = ahead - (_times(gram, ahead) - linear) / curvature
        projected = project_simplex(mass * point, mass**2 / curvature) / mass
        previous, weights = weights, torch.where(summed, projected, point.clamp(min=0))
        ahead = weights + step / (step + 3) * (weights - previous)
    return weights > 0


def _along(normal: Tensor, amount: Tensor) -> Tensor:
    return amount / _dot(normal, normal).clamp(min=TINY)


def _on_plane(factor: Tensor, pull: Tensor, prior: Tensor, total: Tensor | float) -> Tensor:
    """x with (factor factorᵀ) x = pull − ν prior, for the ν that makes priorᵀx = total."""
    half = torch.linalg.solve_triangular(factor, torch.stack([pull, prior], 1).mT, upper=False)
    free, normal = half[..., 0], half[..., 1]
    free = free - normal * _along(normal, _dot(normal, free) - total)
    return torch.linalg.solve_triangular(factor.mT, free[..., None], upper=True)[..., 0]


def _solve_face(gram: Tensor, linear: Tensor, prior: Tensor, free: Tensor) -> Tensor:
    """The optimum with all weights outside `free` held at zero, and the rest of any sign."""
    if len(free) == 1 and not free.all():  # alone, a problem can drop its held classes
        kept = free[0].nonzero()[:, 0]
        smaller = gram.index_select(1, kept).index_select(2, kept)
        weights = _solve_face(smaller, linear[:, kept], prior[:, kept], free[:, kept])
        return torch.zeros_like(prior).index_copy_(1, kept, weights)
    mask = free.to(gram.dtype)
    system = gram.clone() if free.all() else (gram * mask[:, None]).mul_(mask[..., None])
    system.diagonal(dim1=1, dim2=2).add_(1 - mask + RIDGE)
    factor = torch.linalg.cholesky_ex(system.mT).L
    prior = prior * mask
    weights = _on_plane(factor, (linear + RIDGE) * mask, prior, 1.0)
    if factor.diagonal(dim1=1, dim2=2).min() < 1e-4:  # rounding would drown the ridge's choice
        for _ in range(2):
            pull = _downhill(gram, linear, prior, weights, mask) * mask
            weights = weights + _on_plane(factor, pull, prior, 1 - _dot(prior, weights))
    return weights


def _downhill(gram: Tensor, linear: Tensor, prior: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """Minus the Lagrangian's gradient, with the multiplier that suits the classes in `mask`."""
    pull, normal = linear - _times(gram, weights), prior * mask
    pull = pull - prior * _along(normal, _dot(normal, pull))
    pull = pull + RIDGE * (1 - weights)
    return pull - prior * _along(normal, _dot(normal, pull))


def _pivot(gram: Tensor, linear: Tensor, prior: Tensor, free: Tensor) -> Solution:
    found = torch.ones_like(prior)
    converged = torch.zeros(len(prior), dtype=torch.bool, device=prior.device)
    index = torch.arange(len(prior), device=prior.device)
    for _ in range(PIVOTS):
        weights = _solve_face(gram, linear, prior, free)
        wrong = ~(weights >= -1e-12)  # NaN counts
        if not free.all():
            pull = _downhill(gram, linear, prior, weights, free.to(gram.dtype))
            wrong |= ~free & (pull > SLACK_TOLERANCE)
        unsolved = wrong.any(1)
        found[index], converged[index] = weights.clamp(min=0), ~unsolved
        free, left = free ^ wrong, unsolved.nonzero()[:, 0]
        if len(left) == 0:
            break
        if len(left) < len(index):
            gram, linear, prior, free, index = (
                part.index_select(0, left) for part in (gram, linear, prior, free, index)
            )
    return Solution(found, converged)


def _interior_point(gram: Tensor, linear: Tensor, prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Primal-dual path following: the weights, which of them are positive, and convergence."""
    weights = torch.ones_like(prior)
    slack = (_times(gram, weights) - linear).abs().amax(1, keepdim=True).expand_as(prior) + 1e-6
    for _ in range(100):
        gap = (weights * slack).mean(1, keepdim=True)
        moving = gap > 1e-21
        if not moving.any():
            break
        factor = torch.linalg.cholesky_ex(gram + torch.diag_embed(slack / weights + RIDGE)).L
        barrier = 0.1 * gap / weights
        pull = _downhill(gram, linear, prior, weights, weights.clamp(max=1)) + barrier
        step = _on_plane(factor, pull, prior, 1 - _dot(prior, weights))
        slack_step = barrier - slack - slack / weights * step
        steepest = torch.cat([-step / weights, -slack_step / slack], 1).amax(1, keepdim=True)
        length = 0.99 / steepest.clamp(min=0.99)
        moving &= length.isfinite()
        weights = torch.where(moving, weights + length * step, weights)
        slack = torch.where(moving, slack + length * slack_step, slack)
    return weights, weights * RIDGE**0.5 * 1e-3 > slack, _dot(weights, slack)[:, 0] < 1e-14
