"""What an estimator is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol, runtime_checkable

from torch import Tensor

from ..core.calibration import Calibration
from ..core.rows import Rows
from ..core.sums import Sums

MATRIX_CLASSES = 12_000  # the most for methods that hold K × K matrices, each then 1.2 GB
COVARIANCE_CLASSES = 2_000  # past this, noise is taken as independent between classes


@dataclass(frozen=True)
class Evidence:
    """Checked data of one estimate. All but the rows are float64 on one device."""

    counts: Tensor  # [K] validation rows of each class
    num_target: int
    source_prior: Tensor  # [K]
    inputs: str = "logits"
    seed: int = 0
    soft: Sums | None = None
    hard: Sums | None = None
    source: Rows | None = None
    target: Rows | None = None
    labelled_target: Rows | None = None
    applied_weights: Tensor | None = None  # [K] the β that the model was trained with

    @cached_property
    def known(self) -> Tensor:
        """Indices of the classes that have validation rows; only these can be estimated."""
        return self.counts.nonzero()[:, 0]

    def widen(self, values: Tensor) -> Tensor:
        """Values for the known classes as [K], with zeros for the others."""
        return values.new_zeros(len(self.counts)).index_copy_(0, self.known, values)

    @property
    def known_prior(self) -> Tensor:
        """The source mix within the known classes."""
        prior = self.source_prior[self.known]
        return prior / prior.sum()


@dataclass(frozen=True)
class Noise:
    """A normal approximation to an estimate of the known classes' mix, before any constraint.

    Each covariance is [k, k], or only its diagonal [k] for very many classes.
    """

    centre: Tensor
    from_validation: Tensor
    from_target: Tensor

    @property
    def covariance(self) -> Tensor:
        return self.from_validation + self.from_target


@dataclass(frozen=True)
class Fit:
    """An estimator's answer for the known classes."""

    prior: Tensor  # [k], sums to 1
    converged: bool
    noise: Callable[[], Noise]  # worked out only when asked for
    calibration: Calibration | None = None


@runtime_checkable
class Estimator(Protocol):
    name: ClassVar[str]
    needs: ClassVar[str]  # "soft" or "hard" sums, "scores" of rows, or any "features" of rows
    max_classes: ClassVar[int | None]

    def fit(self, evidence: Evidence) -> Fit: ...


def diagonal(covariance: Tensor) -> Tensor:
    return covariance if covariance.ndim == 1 else covariance.diagonal()
