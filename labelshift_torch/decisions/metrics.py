"""A classifier's expected figures on the target, with their variances."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.inputs import check_choice
from ..diagnostics.intervals import critical_value, score_interval

OVERALL = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "average_precision")
TITLES = ("accuracy", "balanced accuracy", "macro F1", "AUROC", "average precision")


@dataclass(frozen=True, eq=False, repr=False)
class Performance:
    """How well the model is expected to do on the target rows. `Estimate.performance` makes one.

    Attributes:
        figures: [2, 5 + 2K] the values and variances behind the properties, in their order.
        confusion: [K, K] the share of rows predicted as i and of class j; None past 2,000 classes.

    >>> val = [[2.0, -2.0]] * 900 + [[-2.0, 2.0]] * 100, [0] * 810 + [1] * 190
    >>> expected = ls.estimate(*val, val[0]).performance()
    >>> low, high = expected.interval("accuracy")
    >>> round(expected.accuracy, 1), bool(low < 0.91 < high)
    (0.9, True)
    """

    figures: Tensor
    confusion: Tensor | None

    def _part(self, name: str) -> Tensor:
        check_choice(name, "name", (*OVERALL, "precision", "recall"))
        if name in OVERALL:
            return self.figures[:, OVERALL.index(name)]
        return self.figures[:, len(OVERALL) :].chunk(2, 1)[name == "recall"]

    def _of_two_classes(self, name: str) -> float | None:
        value = self._part(name)[0]
        return None if value.isnan() else float(value)

    @property
    def accuracy(self) -> float:
        """The share of rows that are predicted right."""
        return float(self._part("accuracy")[0])

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have validation rows."""
        return float(self._part("balanced_accuracy")[0])

    @property
    def macro_f1(self) -> float:
        """The mean F1 of those classes."""
        return float(self._part("macro_f1")[0])

    @property
    def auroc(self) -> float | None:
        """The area under the ROC curve; None for more than two classes."""
        return self._of_two_classes("auroc")

    @property
    def average_precision(self) -> float | None:
        """Of the second class; None for more than two classes."""
        return self._of_two_classes("average_precision")

    @property
    def precision(self) -> Tensor:
        """[K], and 0 for a class that is never predicted."""
        return self._part("precision")[0].clone()

    @property
    def recall(self) -> Tensor:
        """[K]."""
        return self._part("recall")[0].clone()

    def interval(self, name: str = "accuracy", level: float = 0.9) -> tuple[Tensor, Tensor]:
        """(low, high) for the property of that `name`, as it would be measured on these rows.

        It is Wilson's interval, at the number of rows that would give the figure's variance.

        Args:
            name: a property, such as "macro_f1". The ends are [K] for "precision" and "recall".
            level: the chance that it holds, between 0 and 1.
        """
        value, variance = self._part(name)
        chance = variance / (value * (1 - value)).maximum(variance).clamp(min=1e-30)
        low, high = score_interval(value, torch.zeros_like(value), chance, critical_value(level))
        return low.minimum(value), high.maximum(value)

    def __repr__(self) -> str:
        figures = ((name, getattr(self, name)) for name in OVERALL)
        shown = ", ".join(f"{name}={value:.4f}" for name, value in figures if value is not None)
        return f"Performance({shown})"
