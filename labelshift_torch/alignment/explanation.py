"""What is taken to have happened to the target, and the answer that follows."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import Tensor

from ..diagnostics.shift_tests import ShiftTest
from ..estimators.base import Posterior
from .scoring import Affine

Verdict: TypeAlias = Literal["untested", "no_shift", "label_shift", "input_shift", "unexplained"]


def verdict_of(shift_test: ShiftTest | None, label_shift_test: ShiftTest | None) -> Verdict:
    """What the two tests say alone, with nothing aligned."""
    if shift_test is None or label_shift_test is None:
        return "untested"
    if label_shift_test.rejects:
        return "unexplained"
    return "label_shift" if shift_test.rejects else "no_shift"


@dataclass(frozen=True)
class Explanation:
    """Vectors are over the known classes."""

    estimate: Tensor  # of the target rows' mix
    posterior: Posterior  # the mixes to correct and to train with, and the estimate's variance
    aligning: Affine  # applied to the target's log-likelihoods before Bayes' rule
    verdict: Verdict | None = None  # None while nothing speaks against label shift
    trust: float = 1.0  # 0 where the answer has fallen back all the way to the calibrated model

    @property
    def logits(self) -> Affine:
        """The corrected model."""
        return self.aligning.under(self.posterior.rows_mix)
