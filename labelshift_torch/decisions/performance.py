"""How well a classifier does on target rows whose labels are not known.

A row counts for each class by its corrected probability. Labelled rows then show how far such sums
are off, and that residual is added, as in doubly robust and prediction-powered estimates. *Counts*
are shares of rows [2, K]: those of each class that are predicted right, and all of each class.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.counts import class_counts
from ..diagnostics.output_features import distinct_target_rows, pooled
from ..estimators.base import COVARIANCE_CLASSES
from .delta_method import Spread, label_variances, ranking_variances
from .metrics import Performance
from .posteriors import Beliefs, Posteriors
from .ranking import Ranking

# The validation residual is unbiased but noisy. On 21 real classifiers, half of it did better than
# none or all. More is taken where it stands out of its noise.
LEAST_VALIDATION_SHARE = 0.5
REPEAT_ROWS = 8192  # of a side, that are searched for repeats
TINY = 1e-12


class _Check(NamedTuple):
    """Labelled rows, and the weight of a row of each class."""

    rows: Posteriors
    weights: Tensor


def expected_performance(beliefs: Beliefs) -> tuple[list[Performance], Tensor | None]:
    """Of the model's own predictions and of the corrected ones, and for two classes the curve."""
    mix, (source_effect, target_effect) = beliefs.mix, beliefs.design_effects
    sizes = beliefs.validation.rows.label_counts()
    checks = [_Check(beliefs.validation, mix / sizes.clamp(min=1))]
    # Rows that a sample stands for add their scatter, for which the labels' noise stands in.
    sides = pooled(beliefs.validation.rows[:REPEAT_ROWS], beliefs.target.rows[:REPEAT_ROWS])
    first = min(REPEAT_ROWS, len(beliefs.validation))
    repeats = (len(sides) - first) / distinct_target_rows(sides, first)  # which share one label
    noise = source_effect * checks[0].weights + max(target_effect, repeats) / len(beliefs.target)
    spreads = [Spread(noise, beliefs.mix_variance)]
    if beliefs.labelled:
        rows = len(beliefs.labelled)
        checks.append(_Check(beliefs.labelled, torch.full_like(mix, 1 / rows)))
        noise = torch.full_like(mix, target_effect * max(0, 1 / rows - 1 / beliefs.num_target))
        spreads.append(Spread(noise, torch.zeros_like(mix)))

    results, ranking = [], None
    areas, area_variances = mix.new_full((2,), torch.nan), mix.new_zeros(len(spreads), 2)
    residuals = [_residuals(check) for check in checks]
    for rule, (predicted, counts, confusion) in enumerate(_expected_counts(beliefs.target)):
        own = [(residual[rule], scatter[rule]) for residual, scatter in residuals]
        shares = [max(LEAST_VALIDATION_SHARE, _signal_share(own[0][0][0].sum(), own[0][1]))]
        values, gradients = _figures(predicted, _feasible(predicted, counts), sizes > 0)
        variances = [label_variances(beliefs.target, bool(rule), gradients, s) for s in spreads]
        variances[0] += beliefs.misfit**2 * 4 * values * (1 - values)
        if beliefs.labelled:
            gap = own[1][0] - shares[0] * own[0][0]
            share = _labelled_share(gap, own[1][1], float(variances[0][0]), float(variances[1][0]))
            shares = [shares[0] * (1 - share), share]
        counts = counts + sum(s * residual for s, (residual, _) in zip(shares, own, strict=True))
        counts = _feasible(predicted, counts)
        if len(mix) == 2 and ranking is None:
            ranking, chances = _ranking(beliefs.target, checks, shares)
            areas, slopes = ranking.areas()
            area_variances = torch.stack([ranking_variances(chances, slopes, s) for s in spreads])
            area_variances[0] += beliefs.misfit**2 * 4 * areas * (1 - areas)
        values = _figures(predicted, counts, sizes > 0)[0]
        values = torch.cat([values[:3], areas, values[3:]])
        model, *labelled = (
            torch.cat([v[:3], a, v[3:]]) for v, a in zip(variances, area_variances, strict=True)
        )
        if labelled:
            blend = (1 - shares[1]) ** 2 * model + shares[1] ** 2 * labelled[0]
            model = blend.maximum(shares[1] * labelled[0])
        confusion = None if confusion is None else _fitted(confusion, predicted, counts)
        results.append(Performance(torch.stack([values, model.clamp(min=0)]), confusion))
    return results, None if ranking is None else ranking.curve()


def _expected_counts(target: Posteriors) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """For each way to predict: the share predicted as each class, the counts and the confusion."""
    classes, like = target.rows.num_classes, target.sample[0].posterior
    totals = like.new_zeros(2, 3, classes)
    confusions = like.new_zeros(2, classes, classes) if classes <= COVARIANCE_CLASSES else None
    for chunk in target:
        totals[:, 2] += chunk.posterior.sum(0)
        for rule, predicted in enumerate(chunk.predicted):
            totals[rule, 0] += class_counts(predicted, classes)
            totals[rule, 1] += class_counts(predicted, classes, chunk.chance_of(predicted))
            if confusions is not None:
                confusions[rule].index_add_(0, predicted, chunk.posterior)
    return [
        (total[0], total[1:], None if confusions is None else confusions[rule] / len(target))
        for rule, total in enumerate(totals / len(target))
    ]


def _residuals(check: _Check) -> tuple[Tensor, Tensor]:
    """For each way to predict: real less expected counts, and the variance of the right ones'."""
    classes = len(check.weights)
    residuals, scatter = check.weights.new_zeros(2, 2, classes), check.weights.new_zeros(2)
    for chunk in check.rows:
        weights = check.weights[chunk.labels]
        if not check.weights.all():  # validation has no row of some class, so none is expected
            posterior = chunk.posterior * (check.weights > 0) + TINY
            chunk = chunk._replace(posterior=posterior / posterior.sum(1, keepdim=True))
        residuals[:, 1] += class_counts(chunk.labels, classes, weights) - weights @ chunk.posterior
        for rule, predicted in enumerate(chunk.predicted):
            errors = weights * ((predicted == chunk.labels).double() - chunk.chance_of(predicted))
            residuals[rule, 0] += class_counts(predicted, classes, errors)
            scatter[rule] += errors @ errors
    return residuals, scatter


def _signal_share(residual: Tensor, variance: Tensor) -> float:
    """James and Stein's share of a residual that is no noise."""
    return float(1 - variance / residual.square().sum().clamp(min=TINY))


def _labelled_share(gap: Tensor, scatter: Tensor, model: float, labelled: float) -> float:
    """By inverse variances, or more if the labels contradict the accuracy or the class shares."""
    by_variance = (model + TINY) / (model + labelled + TINY)
    return max(
        by_variance, _signal_share(gap[0].sum(), scatter), _signal_share(gap[1], 2 * scatter)
    )


def _feasible(predicted: Tensor, counts: Tensor) -> Tensor:
    actual = counts[1].clamp(min=0)
    actual = actual / actual.sum()
    least = (predicted + actual - 1).clamp(min=0)
    return torch.stack([counts[0].clamp(least, predicted.minimum(actual).maximum(least)), actual])


def _figures(predicted: Tensor, counts: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Accuracy, balanced accuracy, macro F1, precisions and recalls, and gradients [5, 2, K]."""
    right, actual, mean = counts[0], counts[1].clamp(min=TINY), known.double() / known.sum()
    sizes, one, zero = predicted + actual, torch.ones_like(right), torch.zeros_like(right)
    per_predicted = (1 / predicted).where(predicted > 0, 0)
    recall, f1 = right / actual, 2 * right / sizes
    overall = torch.stack([right.sum(), mean @ recall, mean @ f1])
    of_recall = torch.stack([one, -recall]) / actual
    gradients = [
        torch.stack([one, zero]),
        mean * of_recall,
        mean * torch.stack([2 * one, -f1]) / sizes,
        torch.stack([per_predicted, zero]),
        of_recall,
    ]
    return torch.cat([overall, right * per_predicted, recall]).clamp(0, 1), torch.stack(gradients)


def _fitted(confusion: Tensor, predicted: Tensor, counts: Tensor) -> Tensor:
    """The confusion with its errors scaled to agree with the counts, by proportional fitting."""
    errors, right = (confusion + TINY * predicted[:, None]).fill_diagonal_(0), counts[0]
    rows = torch.ones_like(right)
    for _ in range(20):
        columns = (counts[1] - right) / (rows @ errors).clamp(min=1e-100)
        rows = (predicted - right).clamp(min=0) / (errors @ columns).clamp(min=1e-100)
    return rows[:, None] * errors * columns + right.diag()


def _ranking(
    target: Posteriors, checks: list[_Check], shares: list[float]
) -> tuple[Ranking, Tensor]:
    """The ranking of the target rows, and their chances of being of the second class."""
    scores = torch.cat([chunk.scores[:, 1] - chunk.scores[:, 0] for chunk in target]).double()
    chances = torch.cat([chunk.posterior[:, 1] for chunk in target])
    others, residuals = [], []
    for (rows, weights), share in zip(checks, shares, strict=True):
        for chunk in rows:
            others.append(rows.correct(chunk.scores)[:, 1].double().exp())  # not held out
            residuals.append(share * weights[chunk.labels] * (chunk.labels - chunk.posterior[:, 1]))
    return Ranking.of(scores, chances, torch.cat(others), torch.cat(residuals)), chances
