"""The class mix of greatest likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import squares
from .likelihood import Likelihood
from .simplex import solve_simplex

WARM_UP_CYCLES, MOST_CYCLES, MOST_NEWTON_STEPS = 6, 200, 100
NEAR = 1e-4  # after an EM step this small, one Newton step is mostly enough


@dataclass(frozen=True)
class Mixture:
    """max Σ_i row_weights[i] log Σ_k L[i, k] q[k] + Σ_k counts[k] log q[k] over the simplex.

    `counts` are rows whose class is known. Classes with no share in the start stay at zero.
    """

    likelihood: Likelihood
    counts: Tensor
    row_weights: Tensor | float = 1.0
    # Of Newton steps. It outweighs float32 rounding, and holds still what the rows cannot see.
    damping: float = 4e-6

    def em_step(self, mix: Tensor) -> Tensor:
        inverse = self.row_weights / self.likelihood.marginal(mix)
        expected = torch.addcmul(
            self.counts, mix, self.likelihood.column_sums(inverse).clamp_(min=0)
        )
        return expected / expected.sum()

    def approach(self, mix: Tensor, cycles: int, tolerance: float) -> tuple[Tensor, bool]:
        """EM with squared extrapolation (Varadhan and Roland 2008), until a step is small."""
        return _extrapolate(self.em_step, mix, cycles, tolerance)

    def maximise(self, start: Tensor) -> tuple[Tensor, bool]:
        """EM, then Newton steps where K × K is affordable, since EM crawls near the optimum."""
        if self.likelihood.rows.top is not None:
            return self.approach(start, MOST_CYCLES, 2e-6)
        mix, live = self.approach(start, WARM_UP_CYCLES, NEAR)[0], start.nonzero()[:, 0]
        marginal, free = self.likelihood.marginal(mix), None
        for _ in range(MOST_NEWTON_STEPS):
            goal, gain = self._newton_goal(mix, marginal, start, live, free)
            if gain < 1e-8:
                return goal, True
            mix, marginal = self._toward(goal, mix, marginal)
            free = goal[live] > 0
        return mix, False

    def _newton_goal(
        self, mix: Tensor, marginal: Tensor, start: Tensor, live: Tensor, free: Tensor | None
    ) -> tuple[Tensor, float]:
        """The optimum of the quadratic model at `mix`, and the gain a row that it promises."""
        inverse_mix = 1 / mix.clamp(min=1e-100)
        gradient = (
            self.likelihood.column_sums(self.row_weights / marginal) + self.counts * inverse_mix
        )
        hessian = self.likelihood.gram(self.row_weights**0.5 / marginal)
        damping = self.damping * hessian.diagonal()
        hessian.diagonal().add_(damping + self.counts * inverse_mix**2)
        gram, linear, base = hessian, gradient + hessian @ mix, start
        if len(live) < len(mix):
            gram, linear, base = squares.restricted(gram, live), linear[live], start[live]
        weights = solve_simplex(
            squares.scaled(base, gram, base)[None],
            (linear * base)[None],
            base[None],
            None if free is None else free[None],
        ).weights[0]
        goal = torch.zeros_like(mix).index_copy_(0, live, weights * base)
        step = goal - mix
        return goal, float(step @ hessian @ step / (gradient @ mix))

    def _toward(self, goal: Tensor, mix: Tensor, marginal: Tensor) -> tuple[Tensor, Tensor]:
        """The longest step that leaves every row a good part of its likelihood, and goes uphill."""
        ahead = self.likelihood.marginal(goal)
        change, counted = ahead / marginal - 1, ((goal - mix) / mix).where(self.counts > 0, 0)
        length = 0.9 / max(0.9, -float(torch.minimum(change.min(), counted.min())))
        while length > 1e-3:
            gain = (self.row_weights * (length * change).log1p_()).sum(dtype=torch.float64)
            if gain + self.counts @ (length * counted).log1p() >= 0:
                break
            length /= 2
        return mix.lerp(goal, length), marginal.lerp(ahead, length)


def _extrapolate(
    step: Callable[[Tensor], Tensor], mix: Tensor, cycles: int, tolerance: float
) -> tuple[Tensor, bool]:
    for cycle in range(cycles):
        first = step(mix)
        second = step(first)
        move, turn = first - mix, second - 2 * first + mix
        if move.abs().sum() < tolerance:
            return second, True
        length = (move.norm() / turn.norm().clamp(min=1e-300)).clamp(1, 2.0 ** min(cycle + 2, 6))
        # A share that the leap would wipe out could never return.
        mix = step((mix + 2 * length * move + length**2 * turn).maximum(second / 10))
    return mix, False
