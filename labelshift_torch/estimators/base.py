"""What an estimator is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    """What an `Estimator` is given: checked data, in float64 on one device but for the rows.

    Attributes:
        counts: [K] the validation rows of each class.
        num_target: the number of target rows.
        source_prior: [K] the mix that the weights are relative to.
        soft: `first` [K + 1, K], whose row y sums the probabilities of class y's validation rows,
            and `target` [K], which sums the target's.
        hard: the same for one-hot predictions.
        source: the kept validation rows: `values` [n, K] of log-probabilities, and `labels` [n].
        target: the kept target rows: `values` [m, K].

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> evidence = ls.estimate(val, [0, 1] * 50, val[:30]).evidence
    >>> evidence.counts.tolist(), evidence.num_target
    ([50.0, 50.0], 30)
    """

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
    labelled: Rows | None = None  # a sample of the rows that `target_counts` counts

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

    def without_labels(self) -> "Evidence":
        """As if the labelled target rows had not been given."""
        if self.target_counts is None:
            return self
        rows = self.num_target - int(self.target_counts.sum())
        return replace(self, num_target=rows, target_counts=None, labelled=None)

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

    Intervals and safe weights follow from it. The covariances are [k, k], or only their diagonals
    [k]. Neither counts how the rows' mix differs by chance from the population's.

    Args:
        centre: [k] the estimate without constraints or shrinkage. It sums to 1.
        from_validation: the covariance that the validation rows cause.
        from_target: the covariance that the target rows cause.
        at: [k] optionally, the mix at which the covariances hold, with no share at 0.
        own_part: [k] with `at`, the part of each variance from validation that the class's own
            rows cause. It is taken to grow with the class's share.

    >>> import torch
    >>> ls.Noise(torch.tensor([0.7, 0.3]), torch.full((2,), 1e-3), torch.zeros(2)).covariance
    tensor([0.0010, 0.0010])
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
    """An estimator's answer for the k classes that have validation rows (`Evidence.known`).

    Args:
        prior: [k] the target rows' mix, in float64. It sums to 1.
        converged: whether the solver met its tolerance.
        noise: a `Noise`, or a function that gives one when it is first needed.
        calibration: the map for `correct`; by default one is fitted on the validation rows.
        posterior: if `prior` is already shrunk, the beliefs behind it.

    >>> import torch
    >>> mix = torch.tensor([0.7, 0.3], dtype=torch.float64)
    >>> ls.Fit(mix, converged=True, noise=ls.Noise(mix, 0 * mix, 0 * mix)).prior
    tensor([0.7000, 0.3000], dtype=torch.float64)
    """

    prior: Tensor
    converged: bool
    noise: Noise | Callable[[], Noise]
    calibration: Calibration | None = None
    posterior: Posterior | None = None

    def computed_noise(self) -> Noise:
        """`noise`, which is worked out now if it is a function."""
        return self.noise() if callable(self.noise) else self.noise


@runtime_checkable
class Estimator(Protocol):
    """What `method=` takes besides a name: any object with these members.

    Attributes:
        name: for the report.
        needs: "soft" or "hard" sums, "scores" of rows, or any "features" of rows.
        max_classes: the most classes that it takes, or None.

    >>> class Count:
    ...     name, needs, max_classes = "count", "hard", None
    ...
    ...     def fit(self, evidence):
    ...         counts = evidence.hard.target[evidence.known]
    ...         mix = counts / counts.sum()
    ...         return ls.Fit(mix, True, ls.Noise(mix, 0 * mix, 0 * mix))
    >>> val = [[2.0, -2.0], [-2.0, 2.0]]
    >>> ls.estimate(val, [0, 1], val + val[:1] * 2, method=Count()).target_prior
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    name: ClassVar[str]
    needs: ClassVar[str]
    max_classes: ClassVar[int | None]

    def fit(self, evidence: Evidence) -> Fit:
        """Estimate the mix. At least two classes have validation rows."""
        ...
