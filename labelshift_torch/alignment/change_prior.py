"""The prior on a change of the inputs, whose size the evidence chooses."""

import torch
from torch import Tensor

# Sizes of a change, with their prior odds. At size 1 the shift is one standard deviation within a
# class, and the scale changes by a factor of e. These were chosen on the image changes and real
# sites of scripts/benchmark_real_shifts.py.
SIZES = (0.015, 0.03, 0.06, 0.12, 0.24, 0.48, 0.96)
SIZE_ODDS = (1.0, 1.0, 1.0, 1.0, 0.5, 0.1, 0.01)
MISFITS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)  # in each feature's standard deviations
MISFIT_PER_SIZE = 0.05  # no real change is exactly a shift and a scale
MIX_VARIANCES = (0.003, 0.05, 1.0)  # of a class's share, over that share


class SizeGrid:
    """For each size of the change and of the misfit, the noise of the whitened moments.

    It is floor · I + size² J Jᵀ, where the Jacobian J is for a change of size 1.
    """

    def __init__(self, jacobian: Tensor, sampling: Tensor) -> None:
        self.left, self.singular, self.right = torch.linalg.svd(jacobian, full_matrices=False)
        sizes, misfits, odds = map(jacobian.new_tensor, (SIZES, MISFITS, SIZE_ODDS))
        self.sizes, misfits = torch.cartesian_prod(sizes**2, misfits**2).mT
        self.floor = sampling + misfits + MISFIT_PER_SIZE**2 * self.sizes
        self.variances = self.floor[:, None] + self.sizes[:, None] * self.singular**2
        others = len(jacobian) - len(self.singular)
        log_determinant = self.variances.log().sum(1) + others * self.floor.log()
        self.log_prior = odds.log().repeat_interleave(len(MISFITS)) - log_determinant / 2

    def _grams(self, columns: Tensor, floor: Tensor, variances: Tensor) -> Tensor:
        along = self.left.mT @ columns
        across = columns - self.left @ along
        return across.mT @ across / floor[:, None, None] + (along.mT / variances[:, None]) @ along

    def grams(self, columns: Tensor) -> Tensor:
        """columnsᵀ noise⁻¹ columns at each point of the grid."""
        return self._grams(columns, self.floor, self.variances)

    def typical_gram(self, columns: Tensor, belief: Tensor) -> Tensor:
        """The same for the geometric mean of the noise."""
        floor, variances = ((belief[None] @ v.log()).exp() for v in (self.floor, self.variances))
        return self._grams(columns, floor, variances)[0]

    def parameters(self, residual: Tensor, belief: Tensor) -> Tensor:
        """The posterior mean of the change that `residual` shows."""
        gains = (belief * self.sizes) @ (self.singular / self.variances)
        return (gains * (residual @ self.left)) @ self.right


def log_marginals(grams: Tensor, least_variance: float) -> Tensor:
    """Of the gap, the last column of `grams`, with the move of the mix integrated out."""
    classes, found = grams.shape[1] - 1, []
    for variance in MIX_VARIANCES:
        matrix = (variance + least_variance) * grams[:, :-1, :-1]
        matrix.diagonal(0, 1, 2).add_(1)
        root = torch.linalg.cholesky(matrix)
        fitted = torch.linalg.solve_triangular(root, grams[:, :classes, -1:], upper=False)
        left = grams[:, -1, -1] - (variance + least_variance) * fitted.square().sum((1, 2))
        found.append(-left / 2 - root.diagonal(0, 1, 2).log().sum(1))
    return torch.stack(found).logsumexp(0)
