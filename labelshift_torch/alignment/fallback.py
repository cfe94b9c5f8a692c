"""The answer when the check rejects label shift: align, and say less the more misfit is left."""

import math
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from ..core.rows import DENSE_CLASSES, Rows
from ..core.samples import at_most, evenly
from ..diagnostics.shift_tests import LEVEL, ShiftTest
from ..estimators.base import Evidence, Posterior
from .explanation import Explanation
from .joint_fit import JointFit, fit_jointly
from .scoring import Affine, MeanPosterior, Scorer

# Distances are in standard deviations of one row within its class. Both constants were chosen on
# the sites and the changed images of scripts/benchmark_real_shifts.py.
TOLERATED = 0.07  # the squared misfit, over the squared distance explained, that halves the trust
FARTHEST = 2.0  # explaining more than this distance excuses little further misfit
DECADES_PER_ERROR = 10.0  # from the false alarms in scripts/benchmark_accuracy.py
FIT_ROWS, FIT_VALUES, CLASS_ROWS = 20_000, 2**19, 20  # the joint fit's rows of each side
KEPT_VARIANCE = 0.25  # 90% intervals then covered 79 to 98% on changed images, by network

Distance = TypeVar("Distance", float, Tensor)


def explain_aligned(
    found: Explanation, unaligned: Posterior, of_maps: Tensor | float
) -> Explanation:
    """For outputs of a network whose channels were matched at the mix that is being estimated.

    Those outputs agree with that mix too readily, so some of the doubt from before is kept.
    """
    variance = found.posterior.variance + KEPT_VARIANCE * unaligned.variance + of_maps
    posterior = replace(found.posterior, variance=variance)
    return replace(found, posterior=posterior, verdict="input_shift")


def explain_rejected(
    scorer: Scorer,
    source: Rows,
    target: Rows,
    rejected: Explanation,
    test: ShiftTest,
    undone: float = 0.0,
) -> Explanation:
    """`rejected` is the answer under label shift, and `test` the check that it failed.

    `undone` is the check's distance before the network's own channels were aligned.
    """
    prior, identity, unaligned = scorer.evidence.known_prior, rejected.aligning, rejected.posterior
    fit = _aligned(scorer, source, target, unaligned, test)
    seen = scorer.moments(target, identity.under(prior))
    expected = scorer.moments(source, identity.under(scorer.evidence.counts[scorer.evidence.known]))
    explained = _squared_distance(seen, expected, prior) + max(0, test.distance**2 - fit.misfit**2)
    trust = trust_in(fit.misfit**2, explained + max(0, undone**2 - test.distance**2))

    # With no trust, the mix lies between the source's, which holds if only the inputs changed, and
    # the calibrated model's mean, which holds if the inputs cause the label.
    fitted, resort = fit.posterior, (prior + seen.mean) / 2
    estimate = resort.lerp(fitted.rows_mix, trust)
    between = trust * (fitted.rows_mix - resort) ** 2 + (seen.mean - resort) ** 2
    variance = fitted.variance + (1 - trust) * between

    doubt = _belief_in_rejection(test, unaligned.rows_mix, scorer.evidence)
    kept = 1 - doubt * (1 - trust)
    return Explanation(
        rejected.estimate.lerp(estimate, doubt),
        Posterior(
            unaligned.rows_mix.lerp(prior.lerp(fitted.rows_mix, trust), doubt),
            unaligned.population.lerp(prior.lerp(fitted.population, trust), doubt),
            unaligned.variance.lerp(variance, doubt).maximum(unaligned.variance),
        ),
        identity.toward(fit.aligning, trust * doubt),
        "input_shift" if kept >= 0.5 else "unexplained",
        kept,
    )


def _belief_in_rejection(test: ShiftTest, mix: Tensor, evidence: Evidence) -> float:
    """A rejection by a hair is often a false alarm, so the answer leaves label shift's gradually.

    It takes a p-value ten times under the level, and far more where a class with a few validation
    rows fills the target, since the check's normal approximation then has too light a tail.
    """
    error = float((mix**2 / evidence.effective_counts[evidence.known]).sum().sqrt())
    decades = math.log10(LEVEL / max(test.p_value, 1e-300))
    return min(1.0, decades / (1 + DECADES_PER_ERROR * error)) ** 2


def trust_in(squared_misfit: Distance, squared_explained: Distance) -> Distance:
    """The share of a correction to keep, from the distances that it leaves and that it explains."""
    ratio = squared_misfit * (1 / (squared_explained + 1e-12) + 1 / FARTHEST**2)
    return 1 / (1 + (ratio / TOLERATED) ** 2)


def _squared_distance(seen: MeanPosterior, expected: MeanPosterior, prior: Tensor) -> float:
    """Between the target's mean probabilities and the source mix, less its noise."""
    total = (seen.variance + expected.variance) / 2 + 1e-12
    # Of a calibrated probability's variance, this part lies within the classes.
    within = expected.label_variance / (expected.label_variance + expected.variance + 1e-12)
    gaps = (seen.mean - prior) ** 2 / total - 1 / seen.rows - 1 / expected.rows
    gaps = gaps / within.clamp(min=0.01)
    return max(0.0, float(gaps.mean()) * (len(gaps) - 1))


def _aligned(
    scorer: Scorer, source: Rows, target: Rows, unaligned: Posterior, test: ShiftTest
) -> JointFit:
    if source.top is not None or source.num_classes > DENSE_CLASSES:
        # Top scores alone do not show how a class's scores have moved in all other rows.
        return JointFit(Affine.identity(unaligned.rows_mix), unaligned, test.distance)
    evidence, classes = scorer.evidence, source.num_classes
    limit = max(CLASS_ROWS * classes, min(FIT_ROWS, FIT_VALUES // classes))
    source, target = evenly(source, limit, evidence.seed), at_most(target, limit, evidence.seed)
    tables = scorer.table(source), scorer.labels(source), scorer.table(target)
    return fit_jointly(*tables, unaligned.rows_mix, evidence)
