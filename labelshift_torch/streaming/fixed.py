"""Ways to follow a mix with a fixed memory. All match moments: Σ_y q(y) E[output | y] = μ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.least_squares import match_moments
from ..core.simplex import project_simplex


@dataclass
class MomentMatcher:
    class_means: Tensor  # [K, classes with validation rows]
    start: Tensor  # the mix before the first row
    memory: int
    rows: int = 0

    def _solve(self, mean: Tensor) -> Tensor:
        if self.rows == 0:
            return self.start
        prior = self.start.clamp(min=1e-6 / len(self.start))
        weights = match_moments((self.class_means * prior)[None], mean[None], prior[None]).weights
        return weights[0] * prior


@dataclass
class Window(MomentMatcher):
    """BBSE on the last `memory` rows."""

    ring: Tensor | None = None

    def update(self, outputs: Tensor) -> None:
        if self.ring is None:
            self.ring = outputs.new_zeros(self.memory, outputs.shape[1])
        self.rows += len(outputs)
        latest = outputs[-self.memory :]
        places = torch.arange(self.rows - len(latest), self.rows, device=outputs.device)
        self.ring[places % self.memory] = latest

    @property
    def mix(self) -> Tensor:
        if self.ring is None:
            return self.start
        total = self.ring.sum(0)
        return self._solve(total / total.sum()) if total.any() else self.start


@dataclass
class Decay(MomentMatcher):
    """BBSE on all rows, each weighted by (1 − 1 / memory) to the power of its age."""

    total: Tensor | None = None

    def update(self, outputs: Tensor) -> None:
        keep, rows = 1 - 1 / self.memory, len(outputs)
        ages = torch.arange(rows - 1, -1, -1, dtype=outputs.dtype, device=outputs.device)
        added = torch.full_like(ages, keep).pow(ages) @ outputs
        self.total = added if self.total is None else added + keep**rows * self.total
        self.rows += rows

    @property
    def mix(self) -> Tensor:
        if self.total is None or not self.total.any():
            return self.start
        return self._solve(self.total / self.total.sum())


@dataclass
class Descent(MomentMatcher):
    """Projected SGD on ½‖μ − M q‖², one step a batch, of 1 / memory a row over the curvature."""

    current: Tensor | None = None
    curvature: Tensor | None = None

    def update(self, outputs: Tensor) -> None:
        means, total = self.class_means, outputs.sum(0)
        if self.curvature is None:
            self.curvature = _largest_curvature(means)
        gradient = (means @ self.mix * total.sum() - total) @ means / len(outputs)
        step = 1 - (1 - 1 / self.memory) ** len(outputs)
        self.current = project_simplex(self.mix - step * gradient / self.curvature)
        self.rows += len(outputs)

    @property
    def mix(self) -> Tensor:
        return self.start if self.current is None else self.current


def _largest_curvature(means: Tensor) -> Tensor:
    """The top eigenvalue of MᵀM along the simplex, by power iteration."""
    vector = torch.arange(means.shape[1], dtype=means.dtype, device=means.device).cos()
    for _ in range(20):
        vector = torch.nn.functional.normalize(vector - vector.mean(), dim=0)
        vector = (means @ vector) @ means
    return (vector - vector.mean()).norm().clamp(min=1e-9)
