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
    free = torch.ones_like(prior, dtype=torch.bool) if free is None else free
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
    return (left * right).sum(1, True)


def _on_plane(factor: Tensor, pull: Tensor, prior: Tensor, total: Tensor | float) -> Tensor:
    """x with (factor factorᵀ) x = pull − ν prior, for the ν that makes priorᵀx = total."""

    def lower(vector: Tensor) -> Tensor:  # one vector at a time is a GPU's fast case
        return torch.linalg.solve_triangular(factor, vector[..., None], upper=False)

    free, normal = lower(pull), lower(prior)
    level = (_dot(normal, free)[..., 0] - total) / _dot(normal, normal)[..., 0].clamp(min=TINY)
    free.addcmul_(normal, level[..., None], value=-1)
    return torch.linalg.solve_triangular(factor.mT, free, upper=True)[..., 0]


def _solve_face(gram: Tensor, linear: Tensor, prior: Tensor, mask: Tensor | None) -> Tensor:
    """The optimum with weights held at zero where `mask` is 0, and the rest of any sign."""
    if mask is None:
        system, mask = gram.clone(), torch.ones_like(prior)
    elif len(mask) == 1 and mask.shape[1] > 200:  # large and alone, it can drop its held classes
        kept = mask[0].nonzero()[:, 0]
        smaller = gram.index_select(1, kept).index_select(2, kept)
        weights = _solve_face(smaller, linear[:, kept], prior[:, kept], None)
        return torch.zeros_like(prior).index_copy_(1, kept, weights)
    else:
        system = (gram * mask[:, None]).mul_(mask[..., None])
    system.diagonal(dim1=1, dim2=2).add_(1 - mask + RIDGE)
    factor = torch.linalg.cholesky_ex(system.mT).L
    prior = prior * mask
    weights = _on_plane(factor, (linear + RIDGE) * mask, prior, 1.0)
    if float(factor.diagonal(dim1=1, dim2=2).min()) < 1e-4:  # rounding drowns the ridge's choice
        for _ in range(2):
            pull = _downhill(gram, linear, prior, weights, mask) * mask
            weights = weights + _on_plane(factor, pull, prior, 1 - _dot(prior, weights))
    return weights


def _downhill(gram: Tensor, linear: Tensor, prior: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """Minus the Lagrangian's gradient, with the multiplier that suits the classes in `mask`."""
    pull, normal = linear - _times(gram, weights), prior * mask
    normal = normal / _dot(normal, normal).clamp(min=TINY)
    # The ridge's tiny part is added last, so that rounding does not swallow it.
    pull = pull.addcmul_(prior, _dot(normal, pull), value=-1).add_(1 - weights, alpha=RIDGE)
    return pull.addcmul_(prior, _dot(normal, pull), value=-1)


def _pivot(
    gram: Tensor, linear: Tensor, prior: Tensor, free: Tensor, tries: int = PIVOTS
) -> Solution:
    """Flip every wrong guess in `free`, and go on with the problems that had any."""
    mask = None if free.all() else free.to(gram.dtype)
    weights = _solve_face(gram, linear, prior, mask)
    wrong = ~(weights >= -1e-12)  # NaN counts
    if mask is not None:
        wrong = wrong.where(free, _downhill(gram, linear, prior, weights, mask) > SLACK_TOLERANCE)
    unsolved = wrong.any(1)
    left, problem = unsolved.nonzero()[:, 0], (gram, linear, prior, free ^ wrong)
    if tries > 1 and len(left) == len(free):
        return _pivot(*problem, tries - 1)
    found = Solution(weights.clamp(min=0), ~unsolved)
    if tries > 1 and len(left):
        gram, linear, prior, free = (part.index_select(0, left) for part in problem)
        found.weights[left], found.converged[left] = _pivot(gram, linear, prior, free, tries - 1)
    return found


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
