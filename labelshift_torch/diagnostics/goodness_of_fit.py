"""A test of whether the target is any mixture of the source classes.

The mean probabilities f fix the mix, so they always fit. A few further features g must then fit
too. Take from g the linear map of f that has the same class means: what is left, r, has mean 0 in
every class, and so in every mixture. This is a χ² test of r's mean over the target.

Its noise is Cov(r) (1/m + Σ q(y)² / n(y)). The share q(y) is the larger of two estimates and Cov(r)
leans on the target, so the test stays valid when a class with few validation rows fills the target.
Past 128 classes, half of the target sorts them into groups, and the other half is tested.
"""

import torch
from torch import Tensor

from ..core.counts import class_counts
from ..core.numerics import row_centred
from ..core.rows import Rows
from ..core.samples import halves
from ..solvers.likelihood import Likelihood
from ..solvers.mixture import Mixture
from .output_features import (
    class_sums,
    confidence,
    distinct_target_rows,
    mean_output,
    pooled,
    squashed,
    whitener,
)

# These three keep false alarms at their level in scripts/benchmark_shift_tests.py, at little cost.
MOST_GROUPS = 128
COMPONENTS = 10
EM_STEPS = 10
UNLUCKY_ROWS = 5  # a class can miss validation by chance with a share of up to this many rows


def mixture_test(
    source: Rows, target: Rows, seed: int, design_effects: tuple[float, float] = (1.0, 1.0)
) -> tuple[float, float, float]:
    """The p-value, the statistic over its mean under the hypothesis, and the distance."""
    assert source.labels is not None
    labels, groups, unevenness = source.labels, None, 0.0
    source_effect, target_effect = design_effects
    if source.num_classes > MOST_GROUPS:
        guide, target = halves(target, seed)
        groups, unevenness = _groups(source, guide)
        labels = groups[labels]
    rows, n = pooled(source, target), len(source)
    probs = rows.values.exp()
    extra = squashed(torch.cat([confidence(rows, probs), _components(rows)], 1))
    if groups is not None:
        probs = class_sums(rows, probs, groups, probs.new_ones(len(groups)), int(groups.max()) + 1)
    absent = source.label_counts() == 0 if groups is None else ~torch.isin(groups, labels)
    chance_share = UNLUCKY_ROWS * int(absent.sum()) * source_effect / n
    distinct = min(distinct_target_rows(rows, n), len(target) / target_effect)
    return _test(probs.double(), extra, labels, source_effect, distinct, unevenness, chance_share)


def _test(
    f: Tensor,
    g: Tensor,
    labels: Tensor,
    source_effect: float,
    distinct: float,
    unevenness: float,
    chance_share: float,
) -> tuple[float, float, float]:
    """`f` and `g` hold the labelled source rows first, then the target rows."""
    n = len(labels)
    counts = class_counts(labels, f.shape[1])
    known = counts > 0
    unseen = f[:, ~known].sum(1)
    if not known.all():
        f, g = f[:, known], torch.cat([g, unseen[:, None]], 1)
        f /= f.sum(1, keepdim=True)
        labels, counts = (known.cumsum(0) - 1)[labels], counts[known]
    both, classes = torch.cat([f, g], 1), len(counts)
    means = both.new_zeros(classes, both.shape[1]).index_add_(0, labels, both[:n]) / counts[:, None]
    mix, leverage = _rough_mix(f[n:], counts @ means[:, :classes] / n, counts)

    # The noise of the class means is measured on the target, which is rich in just those classes
    # that matter. A class's own few validation rows would understate it.
    target_mean = both[n:].mean(0)
    fitted = mix @ means
    source, centred = both[:n].sub_(fitted), both[n:].sub_(target_mean)
    gap, means = target_mean - fitted, means - fitted
    leverage = leverage * source_effect
    weights = leverage * (mix**2 / counts).sum() + 1 / len(centred) / distinct
    mix_variance = (mix + 1 / classes) ** 2  # a wide prior on the mix, for classes that look alike
    noise = (centred.mT[:classes] * weights) @ centred
    residual, remix = _regress(means, mix_variance, noise)
    source_r, target_r, mean_r = (x @ residual for x in (source, centred, means))

    # Each class counts with the larger of two estimates of its share: either may be too low.
    mix = mix.maximum((mix + gap[:classes] @ remix).abs())
    weights = leverage * (mix**2 / counts).sum() + (1 / distinct + unevenness) / len(centred)
    in_target, own = _covariance(target_r, weights, (distinct - 1) / len(centred))
    in_source, lent = _source_covariance(source_r, labels, counts, mix)
    # Only the target shows its own rare, far rows.
    lent = min(lent / source_effect, max(own, 3 * g.shape[1]))
    freedom = own + lent
    covariance = weights.sum() * in_target.lerp(in_source, lent / max(freedom, 1))
    covariance += (mean_r.mT * mix_variance) @ mean_r
    miss = gap @ residual
    if not known.all():
        # The rows of classes that validation lacks may pull the mean their way, up to a point.
        stray = (
            unseen[n:]
            @ (target_r + miss)
            / (unseen[n:].sum() / chance_share).clamp(min=len(centred))
        )
        covariance += 2 * stray.outer(stray)
    p_value, statistic, excess = _chi_square(miss, covariance, freedom)
    return p_value, statistic, (excess * float(weights.sum())) ** 0.5


def _rough_mix(probs: Tensor, source_mean: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The target's mix by a few EM steps, and each row's part in the class means' noise.

    It uses no class's own validation rows, so one odd row cannot hide that its class is heavy.
    """
    likelihood = Likelihood(Rows(probs, len(counts)), probs, 1 / source_mean)
    mixture, mix = Mixture(likelihood, 1e-9 * len(probs) * source_mean), source_mean
    for _ in range(EM_STEPS):
        mix = mixture.em_step(mix)
    weights = mix / source_mean
    mix = weights * counts / (weights @ counts)
    leverage = probs @ (weights * mix / counts) / (probs @ weights)
    return mix, leverage / leverage.sum()


def _regress(means: Tensor, mix_variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The best linear maps from [f, g] to r, and from a gap in f to a change in the mix."""
    classes, weighted = len(means), means.mT * mix_variance
    moments = weighted[:classes] @ means + noise
    gram = moments[:, :classes]
    gram.diagonal().add_(1e-6 * gram.diagonal().mean() + 1e-12)
    solved = torch.linalg.solve(gram, torch.cat([moments[:, classes:], weighted[:classes]], 1))
    coefficients, remix = solved.tensor_split([-classes], 1)
    return torch.cat(
        [-coefficients, torch.diag(coefficients.new_ones(coefficients.shape[1]))]
    ), remix


def _covariance(rows: Tensor, weights: Tensor, independent: float) -> tuple[Tensor, float]:
    """The weighted mean of r rᵀ, and its degrees of freedom if only a share of rows counts."""
    weights = weights / weights.sum()
    return (rows.mT * weights) @ rows, independent / float(weights @ weights)


def _source_covariance(
    residuals: Tensor, labels: Tensor, counts: Tensor, mix: Tensor
) -> tuple[Tensor, float]:
    """Each class spends one degree of freedom on its mean, so an only row tells nothing."""
    unbiased = residuals * (counts / (counts - 1).clamp(min=1)).sqrt()[labels, None]
    weights = (mix**2 * (counts - 1) / counts**3 + 1e-30)[labels]
    return _covariance(unbiased, weights, 1 - len(counts) / len(labels))


def _chi_square(miss: Tensor, covariance: Tensor, freedom: float) -> tuple[float, float, float]:
    """Hotelling's statistic as a scaled χ²: its p-value, and it over and less its mean."""
    covariance.diagonal().add_(1e-10)
    whiten = whitener(covariance, 1e-3)
    shares = (whiten * (covariance @ whiten)).sum(0)
    size = float(shares.sum())
    if freedom <= 2 * size + 3:
        return 1.0, 0.0, 0.0
    mean = size * freedom / (freedom - size - 1)
    degrees = size**2 / float(shares.square().sum()) * (freedom - size - 3) / (freedom - 1)
    ratio = (miss @ whiten).square().sum() / mean
    p_value = torch.special.gammaincc(torch.full_like(ratio, degrees / 2), ratio * degrees / 2)
    return float(p_value), float(ratio), max(0.0, float(ratio) - 1) * mean


def _components(rows: Rows) -> Tensor:
    """The logits' first principal components; none where rows keep only their top scores."""
    if rows.classes is not None:
        return rows.values[:, :0]
    logits = row_centred(rows.values)
    logits -= logits.mean(0)
    axes = torch.linalg.eigh((logits.mT @ logits).double()).eigenvectors
    return logits @ axes[:, -min(COMPONENTS, rows.num_classes - 1) :].float()


def _groups(source: Rows, guide: Rows) -> tuple[Tensor, float]:
    """Each class's group, and an allowance for Σ (error in a class's share within its group)².

    Label shift holds for a group whose classes have the same weight, so like weights go together.
    """
    counts = source.label_counts().clamp(min=1)  # a class with no row joins those that have one
    shares, prior = mean_output(guide).double(), counts / counts.sum()
    order = (shares / prior).argsort(descending=True, stable=True)
    mass = ((shares + prior) / 2)[order]
    places = ((mass.cumsum(0) - mass / 2) * MOST_GROUPS).long()
    groups = places.unique(return_inverse=True)[1][order.argsort()]
    within = prior / torch.zeros_like(prior).index_add_(0, groups, prior)[groups]
    return groups, float(shares.square() @ (1 - within))
