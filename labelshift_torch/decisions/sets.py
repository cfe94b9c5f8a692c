"""Conformal prediction sets under label shift (Podkopaev and Ramdas 2021).

A set holds the classes whose corrected probability reaches a threshold. The threshold is a quantile
of the validation rows' probabilities for their own classes, each row weighted by q(y) / n_y.
"""

import bisect

import torch
from torch import Tensor

from ..core.counts import class_counts
from .posteriors import Beliefs, Posteriors

# Thresholds are kept for these, so that they can be saved. Any other level takes the next above.
LEVELS = (*(k / 20 for k in range(1, 16)), *(k / 100 for k in range(80, 98)), 0.975, 0.98, 0.99)
LEVELS += (0.995, 0.999)
ROUNDING = 1e-4  # rows are kept in float32, and a tie with one of them must stay in its set
MIX_MARGIN = 1.0  # standard deviations; chosen with scripts/benchmark_decisions.py


def level_place(level: float) -> int:
    if not 0 < level <= LEVELS[-1]:
        raise ValueError(f"level must be above 0 and at most {LEVELS[-1]}; got {level!r}")
    return bisect.bisect_left(LEVELS, level - 1e-9)


def set_thresholds(beliefs: Beliefs) -> Tensor:
    """Log-probabilities [K + 1, levels] for coverage of each class, and in the last row of all."""
    mix = beliefs.mix
    scores, labels = _own_scores(beliefs.validation)
    misses = 1 - mix.new_tensor(LEVELS)
    counts = class_counts(labels, len(mix))
    padded = torch.cat([scores.new_full((1,), -torch.inf), scores])

    weights = (mix / counts)[labels]
    weights = weights / weights.sum()
    # The new row counts as one more miss, with the weight that a target row has on average.
    new_row = weights @ weights
    allowed = misses * (1 + new_row) - new_row
    lighter = weights.cumsum(0) - weights
    missed = torch.searchsorted(lighter, allowed, right=True)
    # The classes are missed at different rates, so an error in the mix moves the coverage.
    between = labels.tensor_split((missed - 1).clamp(min=0).flip(0).tolist())[:-1]
    rates = torch.stack([class_counts(part, len(mix)) for part in between]).cumsum(0).flip(0)
    rates = rates / counts.clamp(min=1)
    deviation = ((rates - (rates @ mix)[:, None]) ** 2 @ beliefs.mix_variance).sqrt()
    deviation = deviation + beliefs.misfit * 2 * (misses * (1 - misses)).sqrt()
    allowed = (allowed - MIX_MARGIN * deviation).maximum(allowed / 2)
    overall = padded[torch.searchsorted(lighter, allowed, right=True)].cummin(0).values
    if beliefs.labelled and beliefs.misfit:  # these rows' quantile holds under any shift
        own = _own_scores(beliefs.labelled)[0]
        ranks = (misses * (len(own) + 1) + 1e-9).floor().long()
        overall = overall.minimum(torch.cat([padded[:1], own])[ranks])

    by_class = torch.cat([padded[:1], scores[labels.argsort(stable=True)]])
    ranks = (misses * (counts[:, None] + 1) + 1e-9).floor()
    places = ((counts.cumsum(0) - counts)[:, None] + ranks).where(ranks > 0, 0).long()
    return torch.cat([by_class[places], overall[None]]).float() - ROUNDING


def _own_scores(rows: Posteriors) -> tuple[Tensor, Tensor]:
    """Each row's log q(y|x) for its own label, in rising order, and those labels."""
    scores, order = torch.cat([chunk.chance_of(chunk.labels) for chunk in rows]).log().sort()
    assert rows.rows.labels is not None
    return scores, rows.rows.labels[order]
