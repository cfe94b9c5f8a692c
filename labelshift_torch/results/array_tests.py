"""The two shift tests, from arrays."""

from dataclasses import replace

from ..core.classes import ClassNames
from ..core.inputs import Array, as_prior
from ..diagnostics.shift_tests import ShiftTest
from .arrays import sampled
from .findings import label_shift_test_of, shift_test_of


def detect_shift(
    val_logits: Array,
    val_labels: Array,
    target_logits: Array,
    train_prior: Array | None = None,
    *,
    inputs: str = "logits",
    seed: int = 0,
    class_names: ClassNames | None = None,
    target_mask: Array | None = None,
) -> ShiftTest:
    """Test the hypothesis that the classifier's outputs are alike on source and target.

    Args:
        val_logits: [n, K] outputs on held-out source rows, in any form that `estimate` takes.
        val_labels: [n] their classes.
        target_logits: [m, K] outputs on the target rows.
        train_prior: [K] makes the source the validation classes in this mix.
        inputs: "logits" or "probabilities".
        seed: fixes the permutations.
        class_names: [K] names in the order of the columns.
        target_mask: [m] the target rows that count.

    Returns:
        A `ShiftTest`. This is a permutation test, so `p_value` is at least 1 / rows.

    Raises:
        ValueError: as `estimate` does.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> detect_shift(val, [0, 1] * 50, val[:1] * 80 + val[1:2] * 20).p_value < 0.01
    True
    """
    statistics = sampled(
        val_logits, val_labels, inputs, seed, class_names, target_logits, target_mask
    )
    evidence = statistics.evidence()
    if train_prior is not None:  # which, unlike an estimate's, may leave out a class
        prior = as_prior(train_prior, "train_prior", statistics.classes, evidence.counts.device)
        evidence = replace(evidence, source_prior=prior, prior_is_sampled=False)
    return shift_test_of(evidence)


def check_label_shift(
    val_logits: Array,
    val_labels: Array,
    target_logits: Array,
    *,
    inputs: str = "logits",
    seed: int = 0,
    class_names: ClassNames | None = None,
    target_mask: Array | None = None,
) -> ShiftTest:
    """Test the hypothesis that the target is some mixture of the validation classes.

    Args:
        val_logits: [n, K] outputs on held-out source rows, in any form that `estimate` takes.
        val_labels: [n] their classes.
        target_logits: [m, K] outputs on the target rows.
        inputs: "logits" or "probabilities".
        seed: fixes every random choice.
        class_names: [K] names in the order of the columns.
        target_mask: [m] the target rows that count.

    Returns:
        A `ShiftTest`. A small `p_value` means that the inputs changed too, or that the target holds
        a new class. A change in p(y|x) alone cannot be seen without target labels.

    Raises:
        ValueError: as `estimate` does.

    >>> val = [[2.0, -2.0], [-2.0, 2.0], [3.0, -3.0], [-3.0, 3.0]] * 50
    >>> check_label_shift(val, [0, 1] * 100, val[::2]).p_value > 0.05
    True
    >>> check_label_shift(val, [0, 1] * 100, [[0.1, -0.1]] * 100).p_value < 0.01
    True
    """
    statistics = sampled(
        val_logits, val_labels, inputs, seed, class_names, target_logits, target_mask
    )
    return label_shift_test_of(statistics.evidence())
