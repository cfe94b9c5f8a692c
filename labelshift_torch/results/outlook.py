"""What an estimate's rows say about decisions on the target, in a form that outlives the rows."""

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
from ..decisions.posteriors import Beliefs, Posteriors
from ..decisions.sets import set_thresholds
from ..estimators.base import Evidence, Posterior
from .formats import PERFORMANCE


def beliefs_of(
    evidence: Evidence, posterior: Posterior, source: Corrector, target: Corrector, misfit: float
) -> Beliefs:
    """`source` and `target` take each side's rows to their posteriors under the target's mix."""
    assert evidence.source is not None
    mix, seed = evidence.widen(posterior.rows_mix), evidence.seed
    labelled = getattr(evidence, "labelled", None)
    rows = [replace(part, labels=None) for part in (evidence.target, labelled) if part]
    rows = rows or [_drawn_in(mix, evidence.source, seed)]
    size = evidence.num_target or len(rows[0])
    chance = mix * (1 - mix) * evidence.design_effects[1] / size
    return Beliefs(
        Posteriors(joined(rows), target.from_log_probabilities, seed),
        size,
        Posteriors(evidence.source, source.from_log_probabilities, seed),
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

    def __init__(self, beliefs: Beliefs) -> None:
        self._beliefs = beliefs

    @cached_property
    @plain_torch()
    def expected(self) -> tuple[list[Performance], Tensor | None]:
        """The performance as it is and corrected, and for two classes the curve of cuts."""
        return expected_performance(self._beliefs)

    @cached_property
    @plain_torch()
    def set_thresholds(self) -> Tensor:
        return set_thresholds(self._beliefs)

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
