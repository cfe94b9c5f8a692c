"""Each group's class mix, borrowing from the others as far as the groups are seen to be alike.

A group's mix is a Dirichlet draw around the pooled one. Its concentration is one of a grid, with
odds that are fitted to all groups (empirical Bayes), so one odd site among many stays odd.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.counts import class_counts
from ..core.numerics import piece_rows
from ..core.rows import DENSE_CLASSES
from .posteriors import Posteriors

CONCENTRATIONS = tuple(3.0**k for k in range(-1, 10))
TABLE_VALUES = 2**24  # past this, a row keeps only its likeliest classes
MOST_ROUNDS, TOLERANCE = 30, 0.02  # of a share's standard error, for one round's step
TINY = 1e-12


@dataclass(frozen=True)
class GroupedRows:
    """The target rows' posteriors at the pooled mix, for their likeliest classes."""

    values: Tensor  # [m, w]
    cells: Tensor  # [m, w] each value's place in a table [G, K]
    sizes: Tensor  # [G]
    num_classes: int

    @classmethod
    def of(cls, target: Posteriors, num_groups: int) -> "GroupedRows":
        """From posteriors whose labels are their groups."""
        classes, values, cells = target.rows.num_classes, [], []
        width = max(16, TABLE_VALUES // len(target))
        for chunk in target:
            posterior, places = chunk.posterior, torch.arange(classes, device=chunk.labels.device)
            if classes > width:
                posterior, places = posterior.topk(width, sorted=False)
            values.append(posterior.float().clamp(min=1e-20))
            cells.append((places + classes * chunk.labels[:, None]).int())
        assert target.rows.labels is not None
        sizes = class_counts(target.rows.labels, num_groups)
        return cls(torch.cat(values), torch.cat(cells), sizes, classes)

    def sums(self, ratios: Tensor, power: int = 1) -> Tensor:
        """[G, K] of the posteriors, where each group's mix is `ratios` [G, K] times the pooled."""
        ratios = ratios.float().clamp(min=1e-15).flatten()
        sums, step = (
            self.sizes.new_zeros(len(ratios)),
            piece_rows(self.values.shape[1], ratios.device),
        )
        for values, cells in zip(self.values.split(step), self.cells.split(step), strict=True):
            joint = ratios.index_select(0, cells.flatten()).view_as(values).mul_(values)
            posteriors = joint.div_(joint.sum(1, keepdim=True)).pow_(power)
            sums.index_add_(0, cells.flatten(), posteriors.flatten().double())
        return sums.view(-1, self.num_classes)

    @cached_property
    def pooled_sums(self) -> Tensor:
        return self.sums(self.sizes.new_ones(len(self.sizes), self.num_classes))


class GroupMixes(NamedTuple):
    """All are [G, K]."""

    rows_mix: Tensor  # of each group's own rows
    population: Tensor  # that they were drawn from
    variance: Tensor  # of the former


class Information(NamedTuple):
    """How much of a labelled row's information a row holds, along each way that a mix can move."""

    efficiency: Tensor  # [D]
    axes: Tensor | None  # [K, D], for shares over their square roots; None for the classes' own

    @classmethod
    def of(cls, target: Posteriors) -> "Information":
        posterior = torch.cat([chunk.posterior for chunk in target.sample])
        mix = posterior.mean(0)
        scaled = (posterior - mix) / (mix.clamp(min=TINY) * len(posterior)).sqrt()
        if len(mix) > DENSE_CLASSES:
            return cls(scaled.square().sum(0).clamp(1e-4, 1), None)
        values, axes = torch.linalg.eigh(scaled.mT @ scaled)
        return cls(values[1:].clamp(1e-4, 1), axes[:, 1:])  # the first would change the sum

    def along(self, moves: Tensor, mix: Tensor) -> Tensor:
        scaled = moves / mix.sqrt()
        return scaled if self.axes is None else scaled @ self.axes

    def inflation(self, rows: Tensor, concentration: Tensor) -> Tensor | float:
        """[G, K]: a share's variance, over what it would be were the other shares known."""
        if self.axes is None:
            return 1.0
        loadings = self.axes**2 / (self.axes**2).sum(1, keepdim=True).clamp(min=TINY)
        variances = (rows * self.efficiency + concentration).reciprocal() @ loadings.mT
        return (variances * (rows * (loadings @ self.efficiency) + concentration)).clamp(min=1)


def group_mixes(
    rows: GroupedRows, information: Information, pooled: Tensor, design_effect: float
) -> GroupMixes:
    """The posterior of each group's mix around `pooled` [K], at which `rows` were corrected."""
    pooled, sizes = pooled.clamp(min=TINY), rows.sizes[:, None]
    worth = sizes / design_effect
    concentration = _concentrations(rows, information, worth)
    # The calibration's slight misfit is taken out, so that groups that are alike get `pooled`.
    offset = _anchor(rows, pooled) / pooled

    def counts(mixes: Tensor) -> Tensor:
        return rows.sums(mixes * offset) / design_effect

    def step(mixes: Tensor) -> Tensor:
        return (counts(mixes) + concentration * pooled) / (worth + concentration)

    mixes = step(pooled.expand(len(sizes), -1))
    for _ in range(MOST_ROUNDS):  # of EM, extrapolated by SQUAREM (Varadhan and Roland 2008)
        once = step(mixes)
        twice = step(once)
        first, second = once - mixes, twice - 2 * once + mixes
        length = (first.norm(dim=1) / second.norm(dim=1).clamp(min=TINY)).clamp(1, 100)[:, None]
        leap = (mixes + 2 * length * first + length**2 * second).maximum(twice / 4)
        before, mixes = mixes, step(leap / leap.sum(1, keepdim=True))
        if ((mixes - before).abs() * (worth / (mixes + 1 / (worth + 1))).sqrt()).max() < TOLERANCE:
            break

    # A class that seems absent has the variance of one with half a row.
    padded = (mixes * (worth + concentration) + 0.5) / (worth + concentration + 1)
    mean, square = (rows.sums(padded * offset, power) / sizes.clamp(min=1) for power in (1, 2))
    labelled = padded * (1 - padded)
    efficiency = ((square - mean**2) / labelled).clamp(0, 1)
    efficiency = efficiency.maximum(_own_efficiency(information) / (1 + 2 * worth * padded))
    variance = labelled / (worth * efficiency + concentration + 1)
    variance = variance * information.inflation(worth, concentration + 1)
    own = (variance - labelled / (worth + concentration + 1)).clamp(min=0)
    rows_mix = (counts(mixes) / worth).where(sizes > 0, pooled)
    return GroupMixes(rows_mix / rows_mix.sum(1, keepdim=True), mixes, own)


def _own_efficiency(information: Information) -> Tensor:
    efficiency, axes = information
    return efficiency if axes is None else axes**2 @ efficiency


def _anchor(rows: GroupedRows, pooled: Tensor) -> Tensor:
    """The ratios [K] at which the mean posterior of all rows is `pooled`."""
    ratios, sums = torch.ones_like(pooled), rows.pooled_sums
    for _ in range(2):
        ratios = ratios * pooled / (sums.sum(0) / rows.sizes.sum()).clamp(min=TINY)
        sums = rows.sums(ratios.expand_as(sums))
    return ratios.clamp(0.5, 2)


def _concentrations(rows: GroupedRows, information: Information, worth: Tensor) -> Tensor:
    """[G, 1], from how far each group's mean posterior lies from that of all rows."""
    sums, sizes = rows.pooled_sums, rows.sizes[:, None]
    mix = (sums.sum(0) / sizes.sum()).clamp(min=TINY)
    moves = information.along(sums / sizes.clamp(min=1) - mix, mix) ** 2
    spreads = 1 / (mix.new_tensor(CONCENTRATIONS) + 1)
    others = (1 - sizes / sizes.sum()).clamp(min=TINY)  # a group is part of the mean itself
    efficiency, fits = information.efficiency, []
    for spread in spreads:
        variance = others * (efficiency / worth.clamp(min=TINY) + spread * efficiency**2)
        fits.append(-(moves / variance + variance.log()).sum(1) / 2)
    evidence, odds = torch.stack(fits, 1), torch.ones_like(spreads)
    for _ in range(30):
        beliefs = (evidence + odds.log()).softmax(1)
        odds = beliefs.sum(0) + 2 / len(spreads)
    return (1 / (beliefs @ spreads) - 1)[:, None]
