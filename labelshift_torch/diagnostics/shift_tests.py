"""Did anything move, and did more than the class mix move?"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.numerics import many_small_steps, plain_torch
from ..core.randomness import drawn
from ..core.rows import Rows
from ..core.samples import at_most
from ..estimators.base import thinned
from .goodness_of_fit import mixture_test
from .two_sample import two_sample_test

LEVEL = 0.01  # a fit repeats the tests in every epoch, so false alarms must be rare
MOST_ROWS = 50_000  # a side
MOST_VALUES = 2**21  # a side, counting at most 100 for a row


@dataclass(frozen=True)
class ShiftTest:
    """A test's result. A small `p_value` speaks against its hypothesis.

    Attributes:
        p_value: the chance of so large a statistic where the hypothesis holds.
        statistic: over its mean under the hypothesis, so about 1 where that holds.
        distance: the size of the departure, in standard deviations of one row, with sampling
            noise taken out. Unlike `p_value`, it does not move with more rows.
        num_source: the validation rows that were used.
        num_target: the target rows that were used.
    """

    p_value: float
    statistic: float
    distance: float
    num_source: int
    num_target: int

    @property
    def rejects(self) -> bool:
        """Whether `p_value` is under 0.01: the one rule of the report and the callbacks."""
        return self.p_value < LEVEL


@plain_torch()
def detect_shift_in_rows(
    source: Rows,
    target: Rows,
    seed: int = 0,
    source_prior: Tensor | None = None,
    design_effects: tuple[float, float] = (1.0, 1.0),
) -> ShiftTest:
    """`detect_shift` on checked log-probabilities; `source` has labels."""
    if source_prior is not None:
        whole, source = len(source), _thinned_to(source, source_prior, seed)
        design_effects = thinned(design_effects[0], len(source) / whole), design_effects[1]
    return _run(two_sample_test, source, target, seed, design_effects)


@plain_torch()
def check_label_shift_in_rows(
    source: Rows, target: Rows, seed: int = 0, design_effects: tuple[float, float] = (1.0, 1.0)
) -> ShiftTest:
    """`check_label_shift` on checked log-probabilities; `source` has labels."""
    return _run(mixture_test, source, target, seed, design_effects)


@many_small_steps
def _run(
    test: Callable[[Rows, Rows, int, tuple[float, float]], tuple[float, float, float]],
    source: Rows,
    target: Rows,
    seed: int,
    design_effects: tuple[float, float],
) -> ShiftTest:
    limit = min(MOST_ROWS, MOST_VALUES // min(100, source.num_classes))
    effects = (
        thinned(design_effects[0], min(1, limit / len(source))),
        thinned(design_effects[1], min(1, limit / len(target))),
    )
    source, target = at_most(source, limit, seed), at_most(target, limit, seed + 1)
    return ShiftTest(*test(source, target, seed + 2, effects), len(source), len(target))


def _thinned_to(source: Rows, prior: Tensor, seed: int) -> Rows:
    """A random part of `source` whose expected class mix is `prior`."""
    assert source.labels is not None
    wanted = (prior.to(source.labels.device) / source.label_counts())[source.labels]
    if wanted.max() <= 0:
        raise ValueError("train_prior is 0 for every class that has validation rows")
    chance = drawn(torch.rand, len(source), seed=seed, device=wanted.device)
    return source[chance < wanted / wanted.max()]
