"""An exact permutation test of whether source and target outputs have one distribution.

Three statistics of the difference in means are used: the Mahalanobis length over the probabilities,
for many classes that moved; the largest standardised difference, for one; and the Mahalanobis
length over four measures of confidence. The harmonic mean of their p-values is ranked among the
permutations. Past 128 classes, half of the rows name the direction that the other half tests.
"""

import torch
from torch import Tensor

from ..core.rows import Rows
from ..core.samples import halves, random_order
from . import output_features as features

SKETCH_WIDTH = 128
TIE = 1 - 1e-4  # equal statistics must stay equal after the FFT's rounding


def two_sample_test(
    source: Rows, target: Rows, seed: int, design_effects: tuple[float, float] = (1.0, 1.0)
) -> tuple[float, float, float]:
    """The p-value, the largest statistic over its mean under the hypothesis, and the distance."""
    suspected = None
    if source.num_classes > SKETCH_WIDTH:
        # A sketch blurs small changes to many classes, so half of the rows point them out first.
        counts = source.label_counts()
        (before, source), (after, target) = halves(source, seed), halves(target, seed + 1)
        old, new = features.mean_output(before), features.mean_output(after)
        if counts.var() < counts.mean() / 2:  # even by design, so a half's unevenness is no sign
            weights = (counts / before.label_counts())[before.labels].to(before.values)
            old = before.column_sums(before.values.exp(), weights / weights.sum())
        suspected = ((new - old) / (new + old + 2 / (len(before) + 1))).float()
    rows, n, m = features.pooled(source, target), len(source), len(target)
    probs = rows.values.exp()
    outputs = _standardised(probs if suspected is None else _sketch(rows, probs, suspected, seed))
    sureness = features.squashed(features.confidence(rows, probs)).float()
    sureness -= sureness.mean(0)
    sums = _permuted_sums(torch.cat([outputs.mT, sureness.mT]).mT, n, seed + 2)
    by_class, by_confidence = sums.split([outputs.shape[1], sureness.shape[1]])
    if suspected is not None:
        # The halves of a stratified set err in opposite ways, so only the suspected way counts.
        by_class[-1].clamp_(max=0)
    statistics = torch.stack(
        [
            _mahalanobis(by_class, outputs),  # many classes moved
            by_class.square().amax(0),  # one did
            _mahalanobis(by_confidence, sureness),
        ]
    ).double()
    statistics = statistics.clamp(min=1e-6 * min(n, m))  # below this lies only rounding
    # Permutations take rows as independent, so the true split is scaled to what they are worth.
    distinct = min(features.distinct_target_rows(rows, n), m / design_effects[1])
    inflation = (design_effects[0] / n + 1 / distinct) / (1 / n + 1 / m)
    statistics[:, 0] /= inflation
    rarity = _as_large(statistics).reciprocal().sum(0)
    p_value = (rarity >= rarity[0] * (1 - 1e-12)).double().mean()
    found, typical = statistics[:, 0], statistics.mean(1)
    distance = (found - typical).max().clamp(min=0).mul(inflation).sqrt() * (1 / n + 1 / m)
    return float(p_value), float((found / typical).max()), float(distance)


def _as_large(statistics: Tensor) -> Tensor:
    """How many in its row are as large as each of these positive `statistics`."""
    # Such floats are ordered as their bits are, and a CPU sorts integers many times sooner.
    order = torch.stack([row.argsort() for row in statistics.float().view(torch.int32)])
    rising = statistics.gather(1, order).cummax(1).values
    counts = statistics.shape[1] - torch.searchsorted(rising, rising * TIE)
    return torch.empty_like(statistics).scatter_(1, order, counts.double())


def _sketch(rows: Rows, probs: Tensor, suspected: Tensor, seed: int) -> Tensor:
    """Sums of the probabilities with random signs, and one along the `suspected` change."""
    order = random_order(rows.num_classes, seed, probs.device)
    signs = 1 - order // SKETCH_WIDTH % 2 * 2
    scale = signs / (features.mean_output(rows) + 1 / len(rows)).sqrt()
    sums = features.class_sums(rows, probs, order % SKETCH_WIDTH, scale, SKETCH_WIDTH)
    along = rows.times(probs, suspected) * (rows.num_classes / SKETCH_WIDTH) ** 0.5
    return torch.cat([sums, along[:, None]], 1)


def _standardised(probs: Tensor) -> Tensor:
    centred = probs - probs.mean(0)
    variances = centred.square().mean(0)
    # A class that is hardly ever predicted must not be blown up by its few rows.
    return centred.div_((variances + 0.01 * variances.mean() + 1e-12).sqrt())


def _permuted_sums(columns: Tensor, num_source: int, seed: int) -> Tensor:
    """[F, N]: column j sums the rows that count as source after j turns of one random cycle.

    The N turns form a group, so the test is exact, and their sums are one circular correlation.
    Column 0 is the true split.
    """
    total = len(columns)
    order = random_order(total, seed, columns.device)
    spectrum = torch.fft.rfft(columns.mT.contiguous().index_select(1, order))
    mask = (order < num_source).to(columns.dtype) - num_source / total
    return torch.fft.irfft(spectrum.mul_(torch.fft.rfft(mask).conj()), total)


def _mahalanobis(sums: Tensor, columns: Tensor) -> Tensor:
    covariance = (columns.mT @ columns).double() / len(columns)
    return (features.whitener(covariance, 0.02).mT.float() @ sums).square_().sum(0)
