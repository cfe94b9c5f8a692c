"""An alarm that stays valid however often it is read, by betting against "no shift".

Validation gives an upper bound on how often the classifier predicts a class in S, for all sets S
at once. Before each batch a set is chosen that has lately been predicted too often, and bets are
placed on it. While the bounds hold, the wealth is a supermartingale, so by Ville's inequality it
reaches 1 / α with probability at most α.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.counts import class_counts
from .chunks import doubling_chunks

MEMORIES = (30.0, 300.0, 3000.0, 30000.0)  # rows over which "lately" is judged
STAKES = (0.05, 0.15, 0.4, 1.0, 2.5)  # each is a guess at the rise in the set's log-odds
CHOOSE_EVERY = 16  # rows
FIRST_CHUNK = 32


@dataclass
class Alarm:
    level: float
    expected: Tensor  # [K], the share of source rows that are predicted as each class
    unknown: float  # the share of source rows that validation says nothing about
    slack: Tensor  # [K − 1], for sets of 1, 2... classes: log(1 / error chance) / validation rows
    memories: Tensor  # [M, 1]
    stakes: Tensor  # [S]
    recent: Tensor  # [M, K]
    sets: Tensor  # [M, K], 1 for a member
    log_normaliser: Tensor  # [M, S], log E exp(stake × membership) at the set's bound
    wealth: Tensor  # [M, S], as logarithms
    raised_at: Tensor  # the rows seen by then, or 0
    rows: int = 0

    @classmethod
    def start(
        cls, predicted: Tensor, labels: Tensor, counts: Tensor, prior: Tensor, level: float
    ) -> "Alarm":
        """From the validation rows' `predicted` and true classes, and the source mix `prior`."""
        penalty = _set_penalties(len(prior), prior.device) - math.log(level / 2)
        weights = _row_weights(counts, prior, float(penalty.max()))
        known = float(weights @ counts)
        expected = class_counts(predicted, len(prior), weights[labels] / known)
        memories, stakes = prior.new_tensor(MEMORIES)[:, None], prior.new_tensor(STAKES)
        recent, zeros = expected.repeat(len(MEMORIES), 1), 0 * memories * stakes
        return cls(
            level=level,
            expected=expected,
            unknown=max(0.0, 1 - known),
            slack=penalty * weights.max() / known,
            memories=memories,
            stakes=stakes,
            recent=recent,
            sets=0 * recent,
            log_normaliser=zeros,
            wealth=zeros - math.inf,
            raised_at=labels.new_zeros(()),
        )

    def update(self, predicted: Tensor, counted: Tensor) -> None:
        """Take in a batch's predicted classes [n]; `counted` [n] is 1, or 0 for a bad row."""
        for classes, weights in zip(
            doubling_chunks(predicted, FIRST_CHUNK),
            doubling_chunks(counted, FIRST_CHUNK),
            strict=True,
        ):
            before, self.rows = self.rows, self.rows + len(classes)
            counts, rows = class_counts(classes, len(self.expected), weights), weights.sum()
            # Capital is paid in over time, so that a late shift finds some left to bet with.
            paid = math.log((_unpaid(before) - _unpaid(self.rows)) / self.wealth.numel())
            won = (self.sets @ counts).outer(self.stakes) - rows * self.log_normaliser
            self.wealth = self.wealth.logaddexp(torch.full_like(won, paid)) + won
            rich = self.wealth.logsumexp((0, 1)) >= math.log(2 / self.level)
            self.raised_at = self.raised_at + (rich & (self.raised_at == 0)) * self.rows

            step = len(classes) / (self.memories.clamp(max=before) + len(classes))
            self.recent = self.recent.lerp(counts / len(classes), step)
            if before // CHOOSE_EVERY != self.rows // CHOOSE_EVERY:
                self._choose_sets()

    def _choose_sets(self) -> None:
        excess = (self.recent - self.expected) / (self.expected + self.slack[0]).sqrt()
        order = excess.argsort(dim=1, descending=True, stable=True)
        leading = order[:, :-1]
        bounds = _upper_bound(self.expected[leading].cumsum(1), self.slack)
        bounds = (bounds + self.unknown * (1 - bounds)).clamp(max=1)
        lead = self.recent.gather(1, leading).cumsum(1) - bounds
        last = (lead / (bounds * (1 - bounds) + 1e-12).sqrt()).where(bounds < 1, -1e9)
        last = last.argmax(1, keepdim=True)
        self.sets = (order.argsort(1) <= last).to(self.sets.dtype)
        self.log_normaliser = (bounds.gather(1, last) * self.stakes.expm1()).log1p()


def _unpaid(rows: int) -> float:
    """Falls from 1 to 0, slowly: each tenfold span of time gets a fair part of the capital."""
    return 1 / (1 + math.log1p(rows / 100) / 4)


def _upper_bound(share: Tensor, slack: Tensor) -> Tensor:
    """The larger root u of Bernstein's (u − share)² = 2 slack u (1 − u + (u − share) / 3)."""
    square, half = 1 + 4 / 3 * slack, share + slack * (1 - share / 3)
    return (half + (half**2 - square * share**2).clamp(min=0).sqrt()) / square


def _set_penalties(classes: int, device: torch.device) -> Tensor:
    """−log of each set's part of the error chance, by size. Very small and large sets get most."""
    sizes = torch.arange(1, classes, dtype=torch.float64, device=device)
    sets = math.lgamma(classes + 1) - (sizes + 1).lgamma() - (classes - sizes + 1).lgamma()
    return sets - (-sizes.minimum(classes - sizes).log()).log_softmax(0)


def _row_weights(counts: Tensor, prior: Tensor, penalty: float) -> Tensor:
    """For each class, the weight of a validation row that turns their mix into `prior`.

    The heaviest row sets the bounds' width. So a class with very few rows gets weight 0 and counts
    as unknown, where that costs less.
    """
    weights = (prior / counts).where(counts > 0, 0)
    ranked, order = weights.sort(descending=True)
    given_up = prior[order].cumsum(0) - prior[order]
    width = (given_up + (penalty * ranked / 2).sqrt()).where(ranked > 0, math.inf)
    return weights.where(weights <= ranked[width.argmin()], 0)
