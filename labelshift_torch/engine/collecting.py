"""The rows of the next estimate, from all ranks."""

from typing import Any

import torch
from torch import Tensor

from ..core.classes import ClassNames
from ..core.inputs import Array, as_tensor
from ..core.rows import Rows
from ..estimators.base import Estimator
from ..results.estimate import Estimate
from ..results.findings import label_shift_test_of
from ..results.statistics import ShiftStatistics
from .context import CLEAR, MOST_EXAMPLES, InContext, Response, example_sums, response_of, tempered
from .default_method import default_method
from .ranks import Ranks


def as_given(rows: Rows, inputs: str) -> tuple[Tensor, Any]:
    """Kept rows as scores of the kind `inputs`, and their labels."""
    return rows.dense() if inputs == "logits" else rows.dense().exp(), rows.labels


class Collection:
    """This rank's rows since they were last taken. A `method` of None suits the classes."""

    def __init__(self, method: Estimator | None, class_names: ClassNames | None, seed: int) -> None:
        self._method, self._class_names, self._seed = method, class_names, seed
        self._device = torch.device("cpu")
        self._merged_examples: Tensor | None = None  # of the latest validation rows
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_statistics": None, "_examples": []}

    def clear(self) -> None:
        self._statistics: ShiftStatistics | None = None
        self._examples: list[Tensor] = []
        self._num_examples = 0

    def forget_validation(self) -> None:
        """The validation rows that serve from now on are not those that were last taken."""
        self._merged_examples = None

    def add(self, side: str, logits: Array, labels: Any, mask: Array | None, inputs: str) -> None:
        if self._statistics is None:
            scores = as_tensor(logits, "logits")
            classes = max(2, scores.shape[-1]) if scores.ndim > 1 else 2
            self._device, self._statistics = scores.device, self._new(classes, inputs)
        batch = self._statistics.update(side, logits, labels, mask)
        shape: Any = getattr(logits, "shape", ())
        if side == "source" and len(shape) > 2 and shape[0] and self._num_examples < MOST_EXAMPLES:
            scores = batch.scores.unflatten(0, (shape[0], -1))
            sums = example_sums(scores, batch.labels, batch.mask, inputs)  # type: ignore[arg-type]
            self._examples += [] if sums is None else [sums]
            self._num_examples += shape[0]

    def _new(self, classes: int, inputs: str) -> ShiftStatistics:
        method = self._method or default_method(classes)
        statistics = ShiftStatistics(
            classes, method, inputs, True, self._seed, class_names=self._class_names
        )
        statistics.names.update(source="the validation logits", target="the target logits")
        statistics.label_names.update(source="the validation labels")
        return statistics

    def taken(self, ranks: Ranks, source: ShiftStatistics | Rows | None) -> ShiftStatistics:
        """All ranks' rows. The validation rows of `source` serve if they have none."""
        merged, examples = self._statistics, self._examples
        self.clear()
        if ranks.count > 1:
            own: Any = merged and merged.state_dict(), [part.cpu() for part in examples]
            merged, examples = None, []
            for state, their_examples in ranks.gathered(own):
                if state is not None:
                    part = ShiftStatistics.from_state_dict(state, self._method, self._device)
                    merged = part if merged is None else merged.merge(part)
                    examples += their_examples
        if merged is None:
            raise ValueError("there are no rows in the target or in validation; add some first")
        if isinstance(source, ShiftStatistics):
            source.reset_target()
            return source.merge(merged)
        if merged.source_count:
            self._merged_examples = torch.cat(examples) if examples else None
        elif source is not None:
            for start in range(0, len(source), 1024):
                merged.update_source(*as_given(source[start : start + 1024], merged.plan.inputs))
        return merged

    def _response(self, statistics: ShiftStatistics) -> Response | None:
        examples = self._merged_examples
        return None if examples is None else response_of(examples, statistics.evidence())

    def misfit_is_context(self, statistics: ShiftStatistics) -> bool:
        """Whether the neighbours of tokens or pixels account for all that the check may find."""
        response = self._response(statistics)
        return response is not None and response.explains(
            label_shift_test_of(statistics.evidence())
        )

    def estimate(
        self,
        statistics: ShiftStatistics,
        method: Any = None,
        check: bool = False,
        **settings: Any,
    ) -> Estimate:
        """As `statistics.estimate`, but it allows for the neighbours of tokens and pixels."""
        if (response := self._response(statistics)) is None:
            return statistics.estimate(method, check=check, **settings)
        if response.exceeds_one(CLEAR):
            method = InContext(method or statistics.estimator, response)
        return tempered(statistics.estimate(method, check=check, **settings), response)
