"""What a method needs collected, and how much of it."""

from dataclasses import dataclass, replace
from numbers import Integral

from ..core.rows import DENSE_CLASSES, TOP_SCORES
from ..estimators.base import COVARIANCE_CLASSES, Estimator

MAX_CLASSES = 1_000_000
# How many numbers of each side's rows are kept: for a method that estimates from rows, and for the
# side sample of one that does not.
ALL_VALUES, SAMPLE_VALUES = 2**26, 2**21
ALL_ROWS, SAMPLE_ROWS = 2**20, 50_000


@dataclass(frozen=True)
class Plan:
    """What to collect."""

    num_classes: int
    inputs: str
    soft: bool
    hard: bool
    rows: str  # "all", "sample" or "none"
    top: int | None
    seed: int

    @classmethod
    def for_estimator(
        cls, estimator: Estimator, classes: int, inputs: str, keep_rows: bool, hard: bool, seed: int
    ) -> "Plan":
        if not isinstance(classes, Integral) or not 2 <= classes <= MAX_CLASSES:
            raise ValueError(
                f"the number of classes must be a whole number from 2 to {MAX_CLASSES:,}; "
                f"got {classes!r}"
            )
        from_sums, scores = estimator.needs in ("soft", "hard"), inputs != "features"
        top_k = scores and classes > DENSE_CLASSES
        plan = cls(
            int(classes),
            inputs,
            soft=scores and (from_sums or classes <= COVARIANCE_CLASSES),
            hard=scores and (hard or estimator.needs == "hard"),
            rows="all" if not from_sums else "sample" if keep_rows else "none",
            top=getattr(estimator, "top_scores", TOP_SCORES) if top_k else None,
            seed=int(seed),
        )
        plan.check_serves(estimator)
        return plan

    def check_serves(self, estimator: Estimator) -> None:
        name, limit = estimator.name, estimator.max_classes
        if limit is not None and self.num_classes > limit:
            raise ValueError(
                f"method {name!r} holds a classes × classes matrix and takes at most {limit:,} "
                f"classes; got {self.num_classes:,}. Use method='auto' or 'mlls'."
            )
        if self.inputs == "features" and estimator.needs != "features":
            raise ValueError(
                f'method {name!r} needs class scores, but inputs="features". '
                "Use method='mmd', 'adversarial' or 'classifier'."
            )
        if not {"soft": self.soft, "hard": self.hard}.get(estimator.needs, self.rows == "all"):
            raise ValueError(
                f"these statistics did not collect what {name!r} needs. "
                f"Create them as ShiftStatistics(..., method={name!r})."
            )

    def collects_like(self, other: "Plan") -> bool:
        return self == replace(other, seed=self.seed)

    def for_rows(self, rows: str) -> "Plan":
        """The plan that keeps such `rows`, and no sums."""
        return replace(self, soft=False, hard=False, rows=rows)

    @property
    def row_width(self) -> int:
        return self.num_classes if self.top is None else self.top + 1

    def capacity(self, width: int) -> int:
        if self.rows == "all":
            return min(ALL_ROWS, ALL_VALUES // width)
        return min(SAMPLE_ROWS, SAMPLE_VALUES // width)
