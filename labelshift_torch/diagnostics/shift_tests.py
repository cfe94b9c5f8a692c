"""Did anything move, and did more than the class mix move?"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.inputs import Array, as_prior, in_columns_of
from ..core.numerics import plain_torch
from ..core.randomness import drawn
from ..core.rows import Rows
from .goodness_of_fit import mixture_test
from .samples import at_most, sampled_rows, sampled_source
from .two_sample import two_sample_test

LEVEL = 0.01  # a fit repeats the tests in every epoch, so false alarms must be rare
SERIOUS_DISTANCE = 0.3  # past this, reweighting was seen to cost accuracy
MOST_ROWS = 50_000  # a side
MOST_VALUES = 2**21  # a side, counting at most 100 for a row


@dataclass(frozen=True)
class ShiftTest:
    """A test's result. A small `p_value` speaks against its hypothesis."""

    p_value: float
    statistic: float  # about 1 where the hypothesis holds
    distance: float  # how far off it is, in standard deviations of one row, with noise taken out
    num_source: int  # the rows that were used
    num_target: int

    @property
    def rejects(self) -> bool:
        """Whether `p_value` is under 0.01: the one rule of the report and the callbacks."""
        return self.p_value < LEVEL

    @property
    def is_serious(self) -> bool:
        """Whether it rejects, by a `distance` at which reweighting can do harm."""
        return self.rejects and self.distance > SERIOUS_DISTANCE


def detect_shift(
    val_logits: Array,
    val_labels: Array,
    target_logits: Array,
    train_prior: Array | None = None,
    *,
    inputs: str = "logits",
    seed: int = 0,
) -> ShiftTest:
    """Test the hypothesis that the classifier's outputs are alike on source and target.

    Arguments are as for `estimate`. With `train_prior`, the source is the validation classes in
    that mix. This is a permutation test, so `p_value` is at least 1 / rows.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> detect_shift(val, [0, 1] * 50, val[:1] * 80 + val[1:2] * 20).p_value < 0.01
    True
    """
    source, target = _checked(val_logits, val_labels, target_logits, inputs, seed)
    if train_prior is not None:
        train_prior = as_prior(train_prior, "train_prior", source.num_classes, source.values.device)
    return detect_shift_in_rows(source, target, seed, train_prior)


def check_label_shift(
    val_logits: Array,
    val_labels: Array,
    target_logits: Array,
    *,
    inputs: str = "logits",
    seed: int = 0,
) -> ShiftTest:
    """Test the hypothesis that the target is some mixture of the validation classes.

    Arguments are as for `estimate`. A small `p_value` means that the inputs changed too, or that
    the target holds a new class. A change in p(y|x) alone cannot be seen without target labels.

    >>> val = [[2.0, -2.0], [-2.0, 2.0], [3.0, -3.0], [-3.0, 3.0]] * 50
    >>> check_label_shift(val, [0, 1] * 100, val[::2]).p_value > 0.05
    True
    >>> check_label_shift(val, [0, 1] * 100, [[0.1, -0.1]] * 100).p_value < 0.01
    True
    """
    source, target = _checked(val_logits, val_labels, target_logits, inputs, seed)
    return check_label_shift_in_rows(source, target, seed)


@plain_torch()
def detect_shift_in_rows(
    source: Rows, target: Rows, seed: int = 0, source_prior: Tensor | None = None
) -> ShiftTest:
    """`detect_shift` on checked log-probabilities; `source` has labels."""
    if source_prior is not None:
        source = _thinned_to(source, source_prior, seed)
    return _run(two_sample_test, source, target, seed)


@plain_torch()
def check_label_shift_in_rows(source: Rows, target: Rows, seed: int = 0) -> ShiftTest:
    """`check_label_shift` on checked log-probabilities; `source` has labels."""
    return _run(mixture_test, source, target, seed)


def _run(
    test: Callable[[Rows, Rows, int], tuple[float, float, float]],
    source: Rows,
    target: Rows,
    seed: int,
) -> ShiftTest:
    limit = min(MOST_ROWS, MOST_VALUES // min(100, source.num_classes))
    source, target = at_most(source, limit, seed), at_most(target, limit, seed + 1)
    return ShiftTest(*test(source, target, seed + 2), len(source), len(target))


@plain_torch()
def _checked(
    val_logits: Array, val_labels: Array, target_logits: Array, inputs: str, seed: int
) -> tuple[Rows, Rows]:
    source = sampled_source(val_logits, val_labels, inputs, MOST_ROWS, seed)
    device, target_logits = source.values.device, in_columns_of(val_logits, target_logits)
    target = sampled_rows(target_logits, "target_logits", inputs, MOST_ROWS, seed + 1, device)[0]
    if target.num_classes != source.num_classes:
        raise ValueError(
            f"val_logits has {source.num_classes} classes and target_logits has "
            f"{target.num_classes}; both must come from one classifier"
        )
    return source, target


def _thinned_to(source: Rows, prior: Tensor, seed: int) -> Rows:
    """A random part of `source` whose expected class mix is `prior`."""
    assert source.labels is not None
    wanted = (prior.to(source.labels.device) / source.label_counts())[source.labels]
    if wanted.max() <= 0:
        raise ValueError("train_prior is 0 for every class that has validation rows")
    chance = drawn(torch.rand, len(source), seed=seed, device=wanted.device)
    return source[chance < wanted / wanted.max()]
