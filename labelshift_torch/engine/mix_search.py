"""Which mix to match the channels at, where their moments themselves show the class.

In a table, or wherever a class lies in the inputs' means, matching them at some mix makes the
outputs name that very mix. The rounds then stay near their start, right or wrong. So they are run
from several starts, the check says which ends fit, and the intervals reach all of those.
"""

import math
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor

from ..alignment.channels import ChannelMaps
from ..diagnostics.shift_tests import ShiftTest
from ..results.estimate import Estimate

MOST_ROUNDS = 4
SETTLED = 0.015  # total variation between two rounds' mixes; about the noise of 1,000 rows
# These were chosen on Gaussian tables of 2 to 8 classes whose columns were shifted and scaled.
LEAST_ECHO, MOST_ECHO = 0.3, 0.6  # the part of a move of the start that the outputs repeat
TILT, TILTS = 0.7, 3  # the further starts give so much to each of so many groups of classes
GOOD_FIT = 0.3  # a p-value, past which no end fits better than another
AS_GOOD = 3.0  # under the best end's log p-value
PRIOR_ROWS = 2.0  # of the source's mix; any target can be squeezed into one class's moments
REACH = 2.0  # standard deviations at which the farthest of the fitting ends lies


def mix_of(estimate: Estimate) -> Tensor:
    """The best guess. The mix to correct with falls back to the source's, and would stay there."""
    counts, (centre, *_) = estimate.findings.counts, estimate.findings.spread
    return counts.double().masked_scatter(counts > 0, centre).cpu()


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().sum() / 2)


def settled(one: Tensor, other: Tensor) -> bool:
    return _distance(one, other) < SETTLED


class Round:
    """The maps that were fitted at some mix, and the estimate from the outputs under them."""

    def __init__(self, maps: ChannelMaps, estimate: Estimate, unaligned: Estimate) -> None:
        self.maps, self._estimate, self._unaligned = maps, estimate, unaligned

    @cached_property
    def mix(self) -> Tensor:
        """With what the maps have left undone allowed for, which takes a fit of its own."""
        return mix_of(self._estimate.after_alignment(self._unaligned))

    @cached_property
    def plain_mix(self) -> Tensor:
        return self._estimate.target_prior.cpu().double()

    @property
    def variance(self) -> Tensor:
        counts, (_, variance, _) = self._estimate.findings.counts, self._estimate.findings.spread
        return counts.double().masked_scatter(counts > 0, variance).cpu()

    @property
    def test(self) -> ShiftTest:
        return self._estimate.label_shift_test  # type: ignore[return-value]


Matching = Callable[[Tensor], Round | None]  # one pass, with maps that are fitted at a mix


def refined(
    matched: Matching, last: Round, read: Callable[[Round], Tensor] = attrgetter("mix")
) -> Round:
    """Further rounds, each at the mix that is `read` from the one before."""
    for _ in range(MOST_ROUNDS - 1):
        mix, last = read(last), matched(read(last)) or last
        if settled(mix, read(last)):
            break
    return last


def searched(
    matched: Matching, start: Tensor, first: Round, prior: Tensor
) -> tuple[Round, Tensor] | None:
    """The likeliest end and the variance [K] that its choice adds, or None if there is no echo.

    `first` is what `matched` gave for `start`, and `prior` is the source's mix.
    """
    starts = sorted(_tilted(prior), key=lambda mix: -_distance(mix, start))
    other = matched(starts[0]) or first
    echo = _distance(other.plain_mix, first.plain_mix) / max(_distance(starts[0], start), SETTLED)
    if echo < LEAST_ECHO:
        return None
    begun = [first, other, *filter(None, map(matched, [*starts[1:], prior]))]
    ends = [refined(matched, part, attrgetter("plain_mix")) for part in begun]
    # Where no end fits, the check overstates how much better one is than another.
    excess = max(1.0, min(end.test.statistic for end in ends))
    fits = prior.new_tensor([_log_fit(end.test) for end in ends]) / excess
    mixes = torch.stack([end.plain_mix for end in ends])
    log_priors = PRIOR_ROWS * (mixes.lerp(prior, 0.03) + 1e-12).log() @ prior
    chosen = ends[int((fits + log_priors).argmax())]
    gaps = (mixes[fits >= fits.max() - AS_GOOD] - chosen.plain_mix).abs().amax(0)
    # The rounds feed the outputs' own noise back, as a geometric series.
    echoed = chosen.variance * ((1 - min(echo, MOST_ECHO)) ** -2 - 1)
    return chosen, echoed.maximum((gaps / REACH) ** 2)


def _log_fit(test: ShiftTest) -> float:
    """The statistic only orders the ends whose p-values have underflowed."""
    return math.log(min(test.p_value, GOOD_FIT) + 1e-300) - 1e-3 * test.statistic


def _tilted(prior: Tensor) -> list[Tensor]:
    groups = (prior > 0).cumsum(0) % min(TILTS, int(prior.count_nonzero()))
    parts = [prior * (groups == group) for group in range(int(groups.max()) + 1)]
    return [prior.lerp(part / part.sum(), TILT) for part in parts]
