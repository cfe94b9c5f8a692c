"""Notice bad rows on the device as they pass, and report them later in one host sync."""

import math

import torch
from torch import Tensor

from .numerics import result_dtype

SUM_TOLERANCE = 0.11  # probabilities saved in bfloat16, or with few decimals, are off by this
OVERSHOOT = 1e-3  # past 0 or 1, as from 1 − Σp in float16
GLANCE = 64  # one row of real logits clears them all, so a few of each chunk are enough

NOT_FINITE, NOT_PROBABILITY, BAD_LABEL, REAL_LOGITS, LOWEST, MINUS_HIGHEST = range(6)
FAULTS = {
    "label": "is not a class index or name: labels must be {classes}",
    "not_finite": "holds NaN or infinity. Drop that row, or mend the model or input that made it.",
    "not_probabilities": 'is negative or does not sum to 1, but inputs="probabilities". Pass '
    'inputs="logits" for logits or log-probabilities, and save probabilities with more decimals. '
    "Multi-label scores need an estimate for each label, from its one column.",
    "multi_label": "are multi-label, but label shift needs one class a row. Estimate each label on "
    "its own, as two classes, from its one column of scores.",
    "not_logits": 'are probabilities, but inputs="logits". Pass inputs="probabilities" where '
    "the validation scores are given, and the same kind ever after; or give their logarithms.",
}


class BadRowError(ValueError):
    """A row of scores or labels that cannot be used.

    Attributes:
        argument: what held the row, such as "val_logits" or "the target scores".
        row: its place there, from 0 and over all batches; None if the fault is in all rows.
        kind: "label", "not_finite", "not_probabilities", "multi_label" or "not_logits".

    >>> try:
    ...     ls.estimate([[1.0, -1.0], [-1.0, 1.0]], [0, 7], [[1.0, -1.0]])
    ... except ls.BadRowError as error:
    ...     print(error.argument, error.row, error.kind)
    val_labels 1 label
    """

    def __init__(self, argument: str, row: int | None, kind: str, classes: str = "") -> None:
        super().__init__(argument, row, kind, classes)
        self.argument, self.row, self.kind = argument, row, kind

    def __str__(self) -> str:
        rows = "the rows" if self.row is None else f"row {self.row}"
        return f"{rows} of {self.argument} {FAULTS[self.kind].format(classes=self.args[3])}"


def _like_probabilities(table: Tensor) -> Tensor:
    tolerance = max(SUM_TOLERANCE, min(0.004 * table.shape[1], 0.4))  # each column is rounded
    if table.shape[1] == 1:
        return (table[:, 0] >= -OVERSHOOT) & (table[:, 0] <= 1 + OVERSHOOT)
    return (table.amin(1) >= -OVERSHOOT) & ((table.sum(1) - 1).abs() <= tolerance)


class Audit:
    """The first row of each kind of fault. Every mark is a minimum, so audits merge."""

    def __init__(self, inputs: str, device: torch.device) -> None:
        self.inputs = inputs
        self.rows = 0
        self.marks = torch.full((6,), math.inf, dtype=result_dtype(device), device=device)

    def _lower(self, mark: int, value: Tensor) -> None:
        self.marks[mark].clamp_(max=value)

    def _mark_first(self, mark: int, found: Tensor, mask: Tensor | None) -> None:
        found = found if mask is None else found & mask
        if found.is_cpu and not found.any():  # on a CPU, looking costs less than marking
            return
        any_found, first = found.max(0)
        self._lower(mark, torch.where(any_found, (first + self.rows).to(self.marks), math.inf))

    def labels(self, labels: Tensor, num_classes: int, mask: Tensor | None = None) -> Tensor:
        """Labels as indices, with `num_classes` for a masked or bad one. Call before `scores`."""
        whole = labels.long()
        if labels.is_cpu and mask is None and not labels.is_floating_point():
            lowest, highest = whole.aminmax()
            if lowest.item() >= 0 and highest.item() < num_classes:
                return whole.clone()
        good = (whole >= 0) & (whole < num_classes)
        if labels.is_floating_point():
            good &= whole == labels
        self._mark_first(BAD_LABEL, ~good, mask)
        return torch.where(good if mask is None else good & mask, whole, num_classes)

    def scores(
        self, table: Tensor, mask: Tensor | None = None, probe: Tensor | None = None
    ) -> None:
        """Check rows as given. `probe`, a column of their softmax, saves reading them again."""
        # A CPU can afford to look at the total first, and to search only if that is not finite.
        if not (table.is_cpu and (table if probe is None else probe).sum().isfinite()):
            if probe is None or table.is_cpu:
                probe = self._probe(table)
            self._mark_first(NOT_FINITE, (probe * 0).isnan(), mask)
        if self.inputs == "probabilities":
            self._mark_first(NOT_PROBABILITY, ~_like_probabilities(table), mask)
        elif self.inputs == "logits":
            self._glance(table, mask)
        self.rows += len(table)

    def _probe(self, table: Tensor) -> Tensor:
        probe = (table if self.inputs == "logits" else table.abs()).amax(1)
        return probe.sigmoid() if self.inputs == "logits" and table.shape[1] == 1 else probe

    def _glance(self, table: Tensor, mask: Tensor | None) -> None:
        if table.shape[1] > 1:
            few = min(GLANCE, len(table))
            rows = slice(few) if mask is None else mask.float().topk(few).indices
            table, mask = table[rows], None if mask is None else mask[rows]
        if table.is_cpu and mask is None and table.min() < -OVERSHOOT:
            self.marks[REAL_LOGITS] = 0
            return
        self._mark_first(REAL_LOGITS, ~_like_probabilities(table), mask)
        # The spread tells one column of probabilities from an untrained model's small logits.
        low, high = table.amin(1), table.amax(1)
        if table.shape[1] > 1:
            low, high = torch.zeros_like(low), torch.ones_like(high)
        for mark, values in ((LOWEST, low), (MINUS_HIGHEST, -high)):
            self._lower(mark, (values if mask is None else values.where(mask, math.inf)).min())

    def merge(self, rows: int, marks: Tensor) -> None:
        """Append another audit's rows."""
        marks = marks.to(self.marks.device, copy=True)
        marks[:LOWEST] += self.rows
        self.marks = torch.minimum(self.marks, marks)
        self.rows += rows

    def raise_faults(self, name: str, num_classes: int = 0, labels_name: str = "") -> None:
        marks = self.marks.tolist()
        if marks[BAD_LABEL] < math.inf:
            classes = f"whole numbers from 0 to {num_classes - 1}"
            raise BadRowError(labels_name or name, int(marks[BAD_LABEL]), "label", classes)
        for mark, kind in ((NOT_FINITE, "not_finite"), (NOT_PROBABILITY, "not_probabilities")):
            if marks[mark] < math.inf:
                raise BadRowError(name, int(marks[mark]), kind)
        if marks[REAL_LOGITS] == math.inf and -marks[MINUS_HIGHEST] - marks[LOWEST] > 0.5:
            raise BadRowError(name, None, "not_logits")
