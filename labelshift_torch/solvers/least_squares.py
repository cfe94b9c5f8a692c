"""Class weights from a confusion matrix, by least squares on the simplex."""

import torch
from torch import Tensor

from ..core.inputs import Array, as_tensor
from ..core.numerics import as_result, plain_torch, working_device
from .descent import descend
from .simplex import Solution, solve_simplex

MANY_CLASSES = 400  # a GPU factorises so fast that small steps pay only at five times this


def match_moments(joint: Tensor, mean: Tensor, prior: Tensor) -> Solution:
    """argmin ‖mean − joint β‖² over β ≥ 0, priorᵀβ = 1, for [B, F, K], [B, F] and [B, K]."""
    free = None
    if joint.shape[2] >= MANY_CLASSES * (1 if joint.is_cpu else 5) and len(joint):
        weights, solved = descend(joint, mean, prior)
        if solved.all():
            return Solution(weights, solved)
        free = weights != 0
    return solve_simplex(gram_of(joint), (mean[:, None] @ joint)[:, 0], prior, free)


def gram_of(joint: Tensor) -> Tensor:
    """jointᵀ joint; for many classes on a CPU, each pair of blocks is multiplied only once."""
    classes = joint.shape[2]
    if classes < MANY_CLASSES or not joint.is_cpu:
        return joint.mT @ joint
    gram, width = joint.new_empty(len(joint), classes, classes), -(-classes // 4)
    for start in range(0, classes, width):
        block = slice(start, start + width)
        product = joint[..., block].mT @ joint[..., start:]
        gram[:, block, start:], gram[:, start:, block] = product, product.mT
    return gram


def solve_weights(confusion: Array, target_mean: Array, *, constrained: bool = True) -> Tensor:
    """argmin ‖μ − Cβ‖² over β ≥ 0, Σβp = 1, where p holds C's column sums.

    Args:
        confusion: C [..., K, K], with C[i, j] = p(ŷ=i, y=j). Leading dimensions broadcast.
        target_mean: μ [..., K], the target's mean prediction.
        constrained: False gives the plain C⁻¹μ.

    Returns:
        β [..., K] in float64. Where several β are optimal, the one nearest to 1.

    Raises:
        ValueError: a shape is wrong, the values are not shares, or an unconstrained C is singular.
        RuntimeError: the solver did not converge; `solve_weights_with_status` reports that instead.

    >>> solve_weights([[0.4, 0.1], [0.1, 0.4]], [0.65, 0.35])
    tensor([1.5000, 0.5000], dtype=torch.float64)
    """
    weights, converged = solve_weights_with_status(confusion, target_mean, constrained=constrained)
    if converged.all():
        return weights
    where = f" at index {(~converged).nonzero()[0].tolist()}" if converged.ndim else ""
    if constrained:
        raise RuntimeError(f"the solver did not converge{where}; see solve_weights_with_status")
    raise ValueError(f"confusion is singular{where}, so it has no inverse. Use constrained=True.")


@plain_torch()
def solve_weights_with_status(
    confusion: Array, target_mean: Array, *, constrained: bool = True
) -> Solution:
    """As `solve_weights`, but a problem that cannot be solved is reported and raises nothing.

    Args:
        confusion: C [..., K, K], with C[i, j] = p(ŷ=i, y=j). Leading dimensions broadcast.
        target_mean: μ [..., K], the target's mean prediction.
        constrained: False gives the plain C⁻¹μ.

    Returns:
        A named tuple of `weights` [..., K] and `converged` [...].

    Raises:
        ValueError: a shape is wrong, or the values are not shares.

    >>> singular = [[0.25, 0.25], [0.25, 0.25]]
    >>> solve_weights_with_status(singular, [0.6, 0.4], constrained=False).converged
    tensor(False)
    """
    joint, mean = as_tensor(confusion, "confusion"), as_tensor(target_mean, "target_mean")
    device = joint.device if isinstance(confusion, Tensor) else mean.device
    joint, mean = (part.to(working_device(device)).double() for part in (joint, mean))
    batch, classes = _batch_shape(joint, mean), mean.shape[-1]
    joint = joint.expand(*batch, -1, -1).reshape(-1, classes, classes)
    mean = mean.expand(*batch, -1).reshape(-1, classes)
    prior = joint.sum(1)
    if len(joint):
        _check_values(joint, mean, prior)
    if constrained and len(joint):
        weights, converged = match_moments(joint, mean, prior)
    else:
        weights = torch.linalg.solve_ex(joint, mean[..., None]).result[..., 0]
        converged = (weights * prior).abs().amax(1) < 1e12  # past this it is rounding alone
    return Solution(
        as_result(weights, device).reshape(*batch, classes), converged.to(device).reshape(batch)
    )


def _batch_shape(joint: Tensor, mean: Tensor) -> torch.Size:
    shapes = f"got {list(joint.shape)} and {list(mean.shape)}"
    if mean.ndim < 1 or mean.shape[-1] == 0 or joint.shape[-2:] != mean.shape[-1:] * 2:
        raise ValueError(f"confusion must be [..., K, K] and target_mean [..., K]; {shapes}")
    try:
        return torch.broadcast_tensors(joint[..., 0], mean)[0].shape[:-1]
    except RuntimeError as error:
        raise ValueError(
            f"the leading dimensions of confusion and target_mean must broadcast; {shapes}"
        ) from error


def _check_values(joint: Tensor, mean: Tensor, prior: Tensor) -> None:
    for name, values, totals in (
        ("confusion", joint, prior.sum(1)),
        ("target_mean", mean, mean.sum(1)),
    ):
        lowest, off = torch.stack([values.min(), (totals - 1).abs().max()]).tolist()
        if not (lowest >= 0 and off < float("inf")):
            raise ValueError(f"{name} must be finite and not negative")
        if off > 0.5:
            raise ValueError(
                f"{name} must hold shares of all rows, which sum to 1; a sum is off by {off:.3g}. "
                "Divide counts by the number of rows, and do not normalise each class."
            )
