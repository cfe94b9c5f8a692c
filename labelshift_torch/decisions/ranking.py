"""Two classes: what each cut on the model's own score would give on the target."""

from dataclasses import dataclass

import torch
from torch import Tensor

KEPT_CUTS = 256
TIE = 1e-6  # chances this close differ only by rounding


class Threshold(float):
    """A cut on a binary model's own score: predict the second class where `score >= cut`.

    Attributes:
        precision: what the target's is expected to be at this cut.
        recall: the same.

    >>> scores = torch.linspace(-6, 6, 400)
    >>> labels = torch.rand(400, generator=torch.Generator().manual_seed(0)) < scores.sigmoid()
    >>> cut = ls.estimate(scores, labels, scores).threshold(recall=0.9)
    >>> -2 < cut < 2, round(cut.recall, 1)
    (True, 0.9)
    """

    precision: float
    recall: float

    def __new__(cls, cut: float, precision: float = 0.0, recall: float = 0.0) -> "Threshold":
        self = super().__new__(cls, cut)
        self.precision, self.recall = precision, recall
        return self

    def __repr__(self) -> str:
        return f"Threshold({self:.6g}, precision={self.precision:.3f}, recall={self.recall:.3f})"

    __str__ = float.__repr__


@dataclass(frozen=True)
class Ranking:
    """The target rows in falling order of score, with equal scores as one step."""

    scores: Tensor  # [steps] log-odds
    step: Tensor  # [rows] the step of each row, in their first order
    flagged: Tensor  # [steps] the share of rows down to this step
    found: Tensor  # [steps] the share that are among them and positive

    @classmethod
    def of(cls, scores: Tensor, positive: Tensor, others: Tensor, residuals: Tensor) -> "Ranking":
        """From each row's log-odds and its chance to be `positive`.

        Labelled rows, whose own chances are `others`, add their `residuals` at the same rank.
        """
        distinct, step, sizes = (-scores).unique(return_inverse=True, return_counts=True)
        ranks = torch.searchsorted((-positive).sort().values, -others * (1 + TIE))
        ranks = ranks.clamp(max=len(scores) - 1)
        found = torch.zeros_like(distinct).index_add_(0, step, positive / len(scores))
        found.index_add_(0, torch.searchsorted(sizes.cumsum(0), ranks, right=True), residuals)
        flagged = sizes.cumsum(0).double() / len(scores)
        found = _rising(flagged - _rising(flagged - found.cumsum(0)))
        return cls(-distinct, step, flagged, found.clamp(min=1e-12).minimum(flagged))

    def areas(self) -> tuple[Tensor, Tensor]:
        """AUROC and average precision [2], and their gradients in each row's label [2, rows]."""
        sizes, positives = (t.diff(prepend=t.new_zeros(1)) for t in (self.flagged, self.found))
        share, below = self.found[-1], 1 - self.flagged + sizes / 2
        pairs = (share * (1 - share)).clamp(min=1e-12)
        auroc = ((positives @ below - share**2 / 2) / pairs).clamp(0, 1)
        precision = self.found / self.flagged
        average = positives @ precision / share
        later = (positives / self.flagged).flip(0).cumsum(0).flip(0)
        gradients = (below - share - auroc * (1 - 2 * share)) / pairs
        gradients = torch.stack([gradients, (precision + later - average) / share])
        return torch.stack([auroc, average]), gradients[:, self.step]

    def curve(self) -> Tensor:
        """The log-odds, precision and recall [3, cuts] of cuts that are spread along the curve."""
        precision, recall = self.found / self.flagged, self.found / self.found[-1]
        path = recall + (precision.diff(prepend=precision[:1]).abs().cumsum(0) + self.flagged) / 4
        marks = torch.linspace(0, 1, KEPT_CUTS, device=path.device).double() * path[-1]
        kept = torch.searchsorted(path, marks).clamp(max=len(path) - 1).unique()
        # Between two scores, so that rounding moves no row across.
        cuts = torch.cat([self.scores[1:], self.scores[-1:] - 2]).maximum(self.scores - 2)
        return torch.stack([(cuts + self.scores) / 2, precision, recall])[:, kept].float()


def _rising(values: Tensor) -> Tensor:
    """Midway between the nearest rising curves above and below."""
    return ((values.cummax(0).values + values.flip(0).cummin(0).values.flip(0)) / 2).clamp(min=0)


def threshold_for(
    curve: Tensor, inputs: str, precision: float | None, recall: float | None
) -> Threshold:
    """The cut of most recall that has `precision`, or of most precision that has `recall`."""
    aim = recall if precision is None else precision
    if aim is None or (precision is not None and recall is not None) or not 0 < aim <= 1:
        raise ValueError("give either precision= or recall=, above 0 and at most 1")
    cuts, precisions, recalls = curve.double()
    aimed, other = (recalls, precisions) if precision is None else (precisions, recalls)
    if aimed.max() < aim:
        best = int(precisions.argmax())
        raise ValueError(
            f"no cut reaches a precision of {aim:g} on the target. The best is "
            f"{precisions[best]:.3f}, at a recall of {recalls[best]:.3f}."
        )
    best = int(other.where(aimed >= aim, -1).argmax())
    cut = cuts[best] if inputs == "logits" else cuts[best].sigmoid()
    return Threshold(float(cut), float(precisions[best]), float(recalls[best]))
