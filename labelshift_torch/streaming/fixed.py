"""Ways to follow a mix with a fixed memory. All match moments: Σ_y q(y) E[output | y] = μ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.rows import Rows
from ..solvers.least_squares import match_moments
from ..solvers.simplex import project_simplex
from .reader import LikelihoodReader, dense_chunks

LARGEST_TABLE = 2**29  # values: 4 GiB


@dataclass
class MomentMatcher(ABC):
    class_means: Tensor  # [K, classes with validation rows]
    start: Tensor  # the mix before the first row
    memory: int
    kept: Tensor  # what the mode remembers of the stream

    @classmethod
    def of(
        cls, source: Rows, reader: LikelihoodReader, start: Tensor, memory: int
    ) -> "MomentMatcher":
        if len(start) * source.num_classes > LARGEST_TABLE:
            raise ValueError(
                f"{source.num_classes} classes are too many for a mode that keeps a confusion "
                'matrix. Use mode="adaptive".'
            )
        counts = source.label_counts()
        means, place = counts.new_zeros(len(start), len(counts)), (counts > 0).cumsum(0) - 1
        for log_probs, labels in dense_chunks(source):
            means.index_add_(0, place[labels], reader.outputs(log_probs))
        self = cls(means.div_(counts[counts > 0, None]).mT, start, memory, start)
        self._begin()
        return self

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def update(self, outputs: Tensor) -> None:
        """Take in probabilities [n, K]; a row of zeros does not count."""

    @property
    @abstractmethod
    def mix(self) -> Tensor: ...

    def _solve(self, total: Tensor) -> Tensor:
        if not total.any():
            return self.start
        prior = self.start.clamp(min=1e-6 / len(self.start))[None]
        joint, mean = (self.class_means * prior)[None], (total / total.sum())[None]
        return (match_moments(joint, mean, prior).weights * prior)[0]


@dataclass
class Window(MomentMatcher):
    """BBSE on the last `memory` rows."""

    rows: int = 0

    def _begin(self) -> None:
        classes = len(self.class_means)
        if self.memory * classes > LARGEST_TABLE:
            raise ValueError(
                f"a window of {self.memory} rows by {classes} classes is too large to keep. "
                'Use mode="decay", which keeps no rows.'
            )
        self.kept = self.start.new_zeros(self.memory, classes)

    def update(self, outputs: Tensor) -> None:
        self.rows += len(outputs)
        latest = outputs[-self.memory :]
        places = torch.arange(self.rows - len(latest), self.rows, device=outputs.device)
        self.kept[places % self.memory] = latest

    @property
    def mix(self) -> Tensor:
        return self._solve(self.kept.sum(0))


class Decay(MomentMatcher):
    """BBSE on all rows, each weighted by (1 − 1 / memory) to the power of its age."""

    def _begin(self) -> None:
        self.kept = self.start.new_zeros(len(self.class_means))

    def update(self, outputs: Tensor) -> None:
        keep, rows = 1 - 1 / self.memory, len(outputs)
        ages = torch.arange(rows - 1, -1, -1, dtype=outputs.dtype, device=outputs.device)
        self.kept = keep**rows * self.kept + torch.full_like(ages, keep).pow(ages) @ outputs

    @property
    def mix(self) -> Tensor:
        return self._solve(self.kept)


@dataclass
class Descent(MomentMatcher):
    """Projected SGD on ½‖μ − M q‖², one step a batch, of 1 / memory a row over `lipschitz`."""

    lipschitz: float = 1.0  # the Hessian's top eigenvalue

    def _begin(self) -> None:
        """Power iteration finds the top eigenvalue of MᵀM along the simplex."""
        vector = torch.arange(len(self.start), device=self.start.device).to(self.start).cos()
        for _ in range(20):
            vector = torch.nn.functional.normalize(vector - vector.mean(), dim=0)
            vector = (self.class_means @ vector) @ self.class_means
        self.lipschitz = max(1e-9, float((vector - vector.mean()).norm()))

    def update(self, outputs: Tensor) -> None:
        means, total = self.class_means, outputs.sum(0)
        gradient = (means @ self.kept * total.sum() - total) @ means / len(outputs)
        step = 1 - (1 - 1 / self.memory) ** len(outputs)
        self.kept = project_simplex(self.kept - step / self.lipschitz * gradient)

    @property
    def mix(self) -> Tensor:
        return self.kept
