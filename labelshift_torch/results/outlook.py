"""What an estimate's rows say about decisions on the target, in a form that outlives the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..calibration.correction import Corrector
from ..core.numerics import plain_torch
from ..core.randomness import drawn
from ..core.rows import Rows, joined
from ..core.storage import State
from ..decisions.metrics import Performance
from ..decisions.performance import expected_performance
from ..decisions.posteriors import Beliefs, HeldOut, Posteriors
from ..decisions.sets import set_thresholds
from ..diagnostics.shift_tests import ShiftTest
from ..estimators.base import Evidence, Posterior
from .formats import PERFORMANCE

# The standard error of an accuracy near one half, for each unit of the check's distance, where the
# change was undone and where it was not. Chosen so that 90% intervals about cover on real sites and
# on changed images.
ALIGNED_ERROR, UNEXPLAINED_ERROR = 0.06, 0.1
FARTHEST = 1.5


def misfit_of(check: ShiftTest | None, trust: float) -> float:
    if check is None or not check.rejects:
        return 0.0
    return min(check.distance, FARTHEST) * (trust * ALIGNED_ERROR + (1 - trust) * UNEXPLAINED_ERROR)


def beliefs_of(
    evidence: Evidence, posterior: Posterior, target: Corrector, misfit: float
) -> Beliefs:
    """`target` corrects the target's rows. The validation rows need no alignment."""
    assert evidence.source is not None
    mix, seed = evidence.widen(posterior.rows_mix), evidence.seed
    labelled, source = evidence.labelled, Corrector(target.calibration, mix, evidence.source_prior)
    rows = [replace(part, labels=None) for part in (evidence.target, labelled) if part]
    rows = rows or [_drawn_in(mix, evidence.source, seed)]
    size = evidence.num_target or len(rows[0])
    chance = mix * (1 - mix) * evidence.design_effects[1] / size
    return Beliefs(
        Posteriors(joined(rows), target.from_log_probabilities, seed),
        size,
        HeldOut(evidence.source, source.from_log_probabilities, seed, mix),
        Posteriors(labelled, target.from_log_probabilities, seed) if labelled else None,
        mix,
        (evidence.widen(posterior.variance) - chance).clamp(min=0),
        evidence.design_effects,
        misfit,
    )


def _drawn_in(mix: Tensor, source: Rows, seed: int) -> Rows:
    """Validation rows in `mix` stand for the target of a model that has changed since."""
    ends = (mix / source.label_counts().clamp(min=1))[source.labels].cumsum(0)
    marks = ends[-1] * drawn(torch.rand, len(source), seed=seed, device=ends.device).double()
    return source[torch.searchsorted(ends, marks)]


class Outlook:
    """Each part is worked out when first asked for. A loaded one has every part, and no beliefs."""

    def __init__(self, make_beliefs: Callable[[], Beliefs]) -> None:
        self._make_beliefs = make_beliefs

    @property
    def beliefs(self) -> Beliefs:
        """Not kept, since every group would hold its own copy of the validation rows."""
        return self._make_beliefs()

    @cached_property
    @plain_torch()
    def expected(self) -> tuple[list[Performance], Tensor | None]:
        """The performance as it is and corrected, and for two classes the curve of cuts."""
        return expected_performance(self.beliefs)

    @cached_property
    @plain_torch()
    def set_thresholds(self) -> Tensor:
        return set_thresholds(self.beliefs)

    def state(self) -> State:
        performances, curve = self.expected
        return {
            "performances": [PERFORMANCE.write(performance) for performance in performances],
            "curve": curve,
            "set_thresholds": self.set_thresholds,
        }

    @classmethod
    def from_state(cls, state: State) -> "Outlook":
        outlook = cls.__new__(cls)
        performances = [Performance(**PERFORMANCE.read(part)) for part in state["performances"]]
        outlook.expected = performances, state["curve"]
        outlook.set_thresholds = state["set_thresholds"]
        return outlook
