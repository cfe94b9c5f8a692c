"""What an estimator is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol, TypeAlias, runtime_checkable

from torch import Tensor

from ..calibration.fit import Calibration
from ..core.rows import Rows
from ..core.sums import Sums

MATRIX_CLASSES = 12_000  # the most for methods that hold K × K matrices, each then 1.2 GB
COVARIANCE_CLASSES = 2_000  # past this, noise is taken as independent between classes

KeptRows: TypeAlias = tuple[Rows | None, Rows | None]  # source, target


def thinned(design_effect: float, fraction: float) -> float:
    """The design effect of a random `fraction` of the rows, which has fewer of each example."""
    return 1 + (design_effect - 1) * fraction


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
    rows: KeptRows | Callable[[], KeptRows] = (None, None)  # or how to get them, if asked for
    target_counts: Tensor | None = None  # [K] target rows with a label, which `target` leaves out
    applied_weights: Tensor | None = None  # [K] the β that the model was trained with
    prior_is_sampled: bool = False  # whether `source_prior` is only the validation mix
    # Kish's design effect of each side: how many tokens or pixels are worth one independent row.
    design_effects: tuple[float, float] = (1.0, 1.0)

    @cached_property
    def _rows(self) -> KeptRows:
        return self.rows() if callable(self.rows) else self.rows

    @property
    def source(self) -> Rows | None:
        return self._rows[0]

    @property
    def target(self) -> Rows | None:
        return self._rows[1]

    @cached_property
    def known(self) -> Tensor:
        """Indices of the classes that have validation rows; only these can be estimated."""
        return self.counts.nonzero()[:, 0]

    @property
    def effective_counts(self) -> Tensor:
        """How many independent validation rows each class is worth: [K]."""
        return self.counts / self.design_effects[0]

    @property
    def effective_target_rows(self) -> float:
        """How many independent rows the target is worth."""
        return self.num_target / self.design_effects[1]

    @property
    def kept_design_effects(self) -> tuple[float, float]:
        """Those of `source` and `target`, which may be samples of the rows."""
        totals = float(self.counts.sum()), self.num_target
        source, target = (
            thinned(effect, len(rows or ()) / max(total, 1))
            for effect, rows, total in zip(self.design_effects, self._rows, totals, strict=True)
        )
        return source, target

    def widen(self, values: Tensor) -> Tensor:
        """Values for the known classes as [K], with zeros for the others."""
        return values.new_zeros(len(self.counts)).index_copy_(0, self.known, values)

    @cached_property
    def known_prior(self) -> Tensor:
        """The source mix within the known classes."""
        prior = self.source_prior[self.known]
        return prior / prior.sum()


@dataclass(frozen=True)
class Noise:
    """A normal approximation to an estimate of the target rows' own mix of the known classes.

    `centre` sums to 1 but may be negative. Each covariance is [k, k], or for very many classes only
    its diagonal [k]. Neither counts how the rows' mix differs by chance from the population's.
    """

    centre: Tensor
    from_validation: Tensor
    from_target: Tensor
    at: Tensor | None = None
    own_part: Tensor | None = None

    @property
    def covariance(self) -> Tensor:
        return self.from_validation + self.from_target


@dataclass(frozen=True)
class Posterior:
    """Beliefs about the known classes [k], after shrinking an estimate by its noise."""

    rows_mix: Tensor  # the target rows' own mix
    population: Tensor  # the mix that they were drawn from
    variance: Tensor  # of the latter
    converged: bool = True


@dataclass(frozen=True)
class Fit:
    """An estimator's answer for the known classes."""

    prior: Tensor  # [k], sums to 1
    converged: bool
    noise: Noise | Callable[[], Noise]  # or how to work it out, if it is asked for
    calibration: Calibration | None = None
    posterior: Posterior | None = None  # if `prior` is already shrunk


@runtime_checkable
class Estimator(Protocol):
    name: ClassVar[str]
    needs: ClassVar[str]  # "soft" or "hard" sums, "scores" of rows, or any "features" of rows
    max_classes: ClassVar[int | None]

    def fit(self, evidence: Evidence) -> Fit: ...
