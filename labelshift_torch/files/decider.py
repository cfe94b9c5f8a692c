"""Correct each row of a file and decide on it, and sum up what was decided."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.audit import BadRowError
from ..decisions.costs import cheapest
from ..decisions.ranking import Threshold
from ..results.estimate import Estimate
from .costs import Costs
from .outputs import SavedOutputs, SavedRows
from .writers import Predictions


class Decider:
    """`aim` is a precision or a recall by its name, and `level` that of prediction sets."""

    def __init__(
        self,
        found: Estimate,
        costs: Costs | None,
        aim: dict[str, float],
        level: float | None,
        each_class: bool,
    ) -> None:
        self.found, self.costs, self.aim = found, costs, aim
        self.level, self.each_class = level, each_class
        self.cut = found.threshold(**aim) if aim else None
        self.group_cuts: dict[str, Threshold | None] = {}
        self.rows = self.pooled_rows = 0
        self._sums: dict[str, Any] = defaultdict(int)

    def predictions(self, target: SavedOutputs, carry: bool) -> Iterator[Predictions]:
        """A pass over the rows, after which `summary` can be asked for."""
        known = set(self.found.groups.names)
        for chunk in target.chunks(carry):
            try:
                log_probs = self.found.correct(chunk.scores, chunk.groups)
            except BadRowError as error:
                position = None if error.row is None else self.rows + error.row
                raise target.bad_row(error, position) from error
            decided = {}
            if self.costs:
                decided["decision"] = self._cheapest(self.costs, chunk, log_probs)
            if self.aim:
                decided["flagged"] = self._flagged(chunk)
            if self.level:
                decided["prediction_set"] = self._sets(self.level, chunk)
            self.rows += len(log_probs)
            if chunk.groups is not None:
                self.pooled_rows += sum(key not in known for key in chunk.groups)
            yield Predictions(chunk.carried, log_probs.exp().float().numpy(), decided)

    def _cheapest(self, costs: Costs, chunk: SavedRows, log_probs: Tensor) -> np.ndarray:
        choices = cheapest(log_probs, torch.from_numpy(costs.matrix)).numpy()
        one_score = chunk.scores.shape[1] == 1
        middle = 0.5 if self.found.inputs == "probabilities" else 0
        own = (chunk.scores[:, 0] > middle).astype(int) if one_score else chunk.scores.argmax(1)
        for name, picked in (("cost", choices), ("cost as is", own)):
            self._sums[name] += (log_probs.exp().numpy() * costs.matrix.T[picked]).sum()
        self._sums["choices"] += np.bincount(choices, minlength=len(costs.choices))
        return np.array(costs.choices)[choices]

    def _flagged(self, chunk: SavedRows) -> np.ndarray:
        scores = chunk.scores.astype(float)
        is_difference = scores.shape[1] == 2 and self.found.inputs == "logits"
        score = scores[:, 1] - scores[:, 0] if is_difference else scores[:, -1]
        keys = [None] if chunk.groups is None else chunk.groups
        cuts = {key: self._cut_of(key) for key in set(keys)}
        flagged = score >= np.array([cuts[key] for key in keys], float)  # None becomes NaN
        self._sums["flagged"] += int(flagged.sum())
        return flagged

    def _cut_of(self, key: Any) -> Threshold | None:
        """Precision follows the mix, so each group needs a cut of its own, and may have none."""
        if key not in self.found.groups:
            return self.cut
        if key not in self.group_cuts:
            try:
                self.group_cuts[key] = self.found.groups[key].threshold(**self.aim)
            except ValueError:
                self.group_cuts[key] = None
        return self.group_cuts[key]

    def _sets(self, level: float, chunk: SavedRows) -> np.ndarray:
        sets = self.found.prediction_sets(
            chunk.scores, level, each_class=self.each_class, groups=chunk.groups
        ).numpy()
        self._sums["set size"] += int(sets.sum())
        self._sums["empty sets"] += int((~sets.any(1)).sum())
        return sets

    def summary(self) -> dict[str, Any]:
        """What was asked for, under the keys of the command's JSON."""
        sums, summary = self._sums, dict[str, Any]()
        if self.costs:
            summary["costs"] = {
                "rows": dict(zip(self.costs.choices, sums["choices"].tolist(), strict=True)),
                "expected_cost": float(sums["cost"]) / self.rows,
                "expected_cost_as_is": float(sums["cost as is"]) / self.rows,
            }
        if self.aim:
            names = [name for name in self.found.groups.names if name in self.group_cuts]
            summary["threshold"] = {
                "class": self.found.class_names[1],
                "aim": self.aim,
                **_cut_fields(self.cut),
                "flagged": sums["flagged"],
                "groups": {name: _cut_fields(self.group_cuts[name]) for name in names},
            }
        if self.level:
            summary["prediction_sets"] = {
                "level": self.level,
                "each_class": self.each_class,
                "mean_size": sums["set size"] / self.rows,
                "empty": sums["empty sets"],
            }
        return summary


def _cut_fields(cut: Threshold | None) -> dict[str, float | None]:
    values = (None,) * 3 if cut is None else (float(cut), cut.precision, cut.recall)
    return dict(zip(("cut", "precision", "recall"), values, strict=True))
