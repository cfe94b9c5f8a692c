"""The method where the user names none: a confusion-matrix solve, but never a harmful one.

An overconfident model's probabilities are nearly all 0 or 1, so the solve reads only its
predictions and misses what the logits' sizes say. Its noise can then reach zero for a class that is
common, and the weights would train that class away. The calibrated likelihood knows better.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.rows import Rows
from ..estimators.base import COVARIANCE_CLASSES
from ..estimators.maximum_likelihood import Auto
from ..results.estimate import Estimate
from ..results.statistics import ShiftStatistics

EXCESS = 0.02  # of the mean top probability over the accuracy; about a calibrated model's noise
NEAR_ZERO = 2.0  # standard deviations
CONTRADICTED = 0.99  # the level of the likelihood's intervals that the solve must lie in
ERASED, SMALL_SHARE = 3.0, 0.03  # nor may it name so many times less of a class that is not small


def default_method(classes: int) -> str:
    """With thousands of classes, the matrix takes gigabytes and has few rows for each column."""
    return "bbse" if classes <= COVARIANCE_CLASSES else "auto"


@dataclass(frozen=True)
class _AutoOnKeptRows(Auto):
    needs: ClassVar[str] = "soft"  # so it is given the sample of rows that is kept beside the sums


def _is_overconfident(rows: Rows) -> bool:
    top = rows.values.amax(1)
    return float(top.exp().mean() - (rows.at_labels(rows.values) >= top).float().mean()) > EXCESS


def cross_checked(
    solved: Estimate, statistics: ShiftStatistics, estimate: Callable[..., Estimate]
) -> Estimate:
    """`solved`; or `auto`'s answer where that contradicts it, the model is overconfident, and some
    share cannot be told from zero."""
    evidence: Any = solved.evidence
    rows = len(evidence.source or ()), len(evidence.target or ())
    has_rows = rows[0] == solved.num_source and rows[1] >= min(solved.num_target, solved.num_source)
    if solved.method != "bbse" or not has_rows or not _is_overconfident(evidence.source):
        return solved
    centre, variance, chance = solved.findings.spread
    if (centre >= NEAR_ZERO * (variance + chance * centre.clamp(min=0)).sqrt()).all():
        return solved
    likeliest = estimate(statistics, _AutoOnKeptRows())
    low, high = likeliest.interval(CONTRADICTED)
    low = low.maximum((likeliest.target_prior - SMALL_SHARE) / ERASED)
    agrees = ((low <= solved.target_prior) & (solved.target_prior <= high)).all()
    return solved if agrees else likeliest
