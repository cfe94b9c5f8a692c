"""An exact permutation test of whether source and target outputs have one distribution."""

import torch
from torch import Tensor

from ..core.rows import Rows
from .features import class_sums, confidence, distinct_target_rows, pooled, squashed, whitener
from .samples import random_order

SKETCH_WIDTH = 128
TIE = 1 - 1e-4  # equal statistics must stay equal after the FFT's rounding


def two_sample_test(source: Rows, target: Rows, seed: int) -> tuple[float, float]:
    """The p-value, and the largest of the three statistics over its typical size with no shift."""
    rows, n, m = pooled(source, target), len(source), len(target)
    probs = rows.values.exp()
    outputs = _standard_outputs(rows, probs, seed)
    sureness = squashed(confidence(rows, probs)).float()
    sums = _permuted_sums(torch.cat([outputs, sureness - sureness.mean(0)], 1), n, seed)
    by_class, by_confidence = sums.split([outputs.shape[1], sureness.shape[1]])
    statistics = torch.stack(
        [
            _mahalanobis(by_class, outputs),  # many classes moved
            by_class.square().amax(0),  # one did
            _mahalanobis(by_confidence, sureness - sureness.mean(0)),
        ]
    ).double()
    statistics = statistics.clamp(min=1e-6 * min(n, m))  # below this lies only rounding
    statistics[:, 0] *= (1 / n + 1 / m) / (1 / n + 1 / distinct_target_rows(rows, n))
    as_large = n + m - torch.searchsorted(statistics.sort().values, statistics * TIE)
    rarity = as_large.double().reciprocal().sum(0)
    p_value = (rarity >= rarity[0] * (1 - 1e-12)).double().mean()
    return float(p_value), float((statistics[:, 0] / statistics.mean(1)).max())


def _standard_outputs(rows: Rows, probs: Tensor, seed: int) -> Tensor:
    """Centred probabilities of unit variance; many classes are summed with random signs."""
    if rows.num_classes > SKETCH_WIDTH:
        shares = rows.column_sums(probs, probs.new_full((len(rows),), 1 / len(rows)))
        order = random_order(rows.num_classes, seed, probs.device)
        scale = (1 - order // SKETCH_WIDTH % 2 * 2) / (shares + 1 / len(rows)).sqrt()
        probs = class_sums(rows, probs, order % SKETCH_WIDTH, scale, SKETCH_WIDTH)
    centred = probs - probs.mean(0)
    variances = centred.square().mean(0)
    # A class that is hardly ever predicted must not be blown up by its few rows.
    return centred.div_((variances + 0.01 * variances.mean() + 1e-12).sqrt())


def _permuted_sums(features: Tensor, num_source: int, seed: int) -> Tensor:
    """[F, N]: column j sums the rows that count as source after j turns of one random cycle.

    The N turns form a group, so the test is exact, and their sums are one circular correlation.
    Column 0 is the true split.
    """
    total = len(features)
    order = random_order(total, seed, features.device)
    spectrum = torch.fft.rfft(features[order].mT.contiguous())
    mask = (order < num_source).to(features.dtype) - num_source / total
    return torch.fft.irfft(spectrum.mul_(torch.fft.rfft(mask).conj()), total)


def _mahalanobis(sums: Tensor, features: Tensor) -> Tensor:
    covariance = (features.mT @ features).double() / len(features)
    return (whitener(covariance, 0.02).mT.float() @ sums).square_().sum(0)
