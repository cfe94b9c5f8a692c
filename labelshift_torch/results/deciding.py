"""The methods by which an `Estimate` answers what the mix was wanted for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..calibration.correction import Corrector
from ..core.classes import Classes
from ..core.inputs import Array, as_shaped, check_scores, logs_of
from ..core.numerics import as_result, piece_rows, plain_torch, result_dtype, working_device
from ..decisions.costs import cheapest, cost_matrix
from ..decisions.metrics import Performance
from ..decisions.ranking import Threshold, threshold_for
from ..decisions.sets import level_place
from .groups import Groups
from .outlook import Outlook


class Deciding(ABC):
    inputs: str
    source_prior: Tensor
    classes: Classes
    groups: Groups

    @abstractmethod
    def _corrector(self) -> Corrector: ...

    @property
    @abstractmethod
    def outlook(self) -> Outlook: ...

    def _for_each_row(
        self,
        logits: Array,
        groups: Array | None,
        rule: Callable[["Deciding", Tensor], Tensor],
        precision: torch.dtype = torch.float64,
    ) -> Tensor:
        """`rule` of the rows' estimate and their corrected log-probabilities, chunk by chunk."""
        pooled, scores = self._corrector(), as_shaped(logits, "logits", self.classes)
        table, device = scores.flatten(0, -2), pooled.log_prior.device
        check_scores(table, "logits", self.inputs)
        device, step = working_device(device), piece_rows(self.classes.count, device)
        parts: Iterable[tuple[Deciding, Iterable[Tensor | slice]]]
        if groups is None or not len(table):
            parts = [(self, (slice(at, at + step) for at in range(0, max(1, len(table)), step)))]
        else:
            keyed = self.groups.rows_of(groups, scores.shape[:-1])
            parts = ((self.groups.get(key, self), rows.split(step)) for key, rows in keyed)
        results = None
        for found, chunks in parts:
            corrector = pooled if found is self else found._corrector()
            for rows in chunks:
                log_probs = logs_of(table[rows].to(device), self.inputs).to(precision)
                result = rule(found, corrector.from_log_probabilities(log_probs))
                if result.is_floating_point():
                    result = result.to(result_dtype(table.device))
                if results is None:
                    results = table.new_empty(len(table), *result.shape[1:], dtype=result.dtype)
                results[rows] = result.to(table.device)
        assert results is not None
        return results.unflatten(0, scores.shape[:-1])

    @plain_torch()
    def correct(self, logits: Array, groups: Array | None = None) -> Tensor:
        """The target's log-probabilities, from outputs of the kind that were estimated on.

        The outputs are first calibrated on the validation rows, if those were kept. The mix used is
        shrunk by its noise, so that no class is ruled out on the word of a noisy zero. Where the
        inputs changed too, the outputs are aligned, and where nothing fits, only calibrated.

        Args:
            logits: [n, K], [n, ..., K], or [n] for two classes. A data frame is read by name.
            groups: [n] each row's group, whose own mix is then used. A group that the estimate has
                not seen gets the pooled mix.

        Returns:
            [n, K] or [n, ..., K], in the order of `class_names` and on the device of `logits`.

        Raises:
            ValueError: a row is bad, the columns are not the classes, or the estimate is from
                features.
        """
        return self._for_each_row(logits, groups, lambda _, log_probs: log_probs)

    @plain_torch()
    def performance(self, corrected: bool = False) -> Performance:
        """How well the model is expected to do on the target rows, with no need of their labels.

        Target labels are used where there are some. Intervals widen where label shift does not
        explain the target.

        Args:
            corrected: judge the predictions of `correct`, and not the model's own.

        Returns:
            A `Performance`: accuracy, macro F1, precision [K], recall [K] and more, with intervals.

        Raises:
            ValueError: no rows of class scores were kept.

        >>> val = [[2.0, -2.0]] * 90 + [[-2.0, 2.0]] * 10, [0] * 81 + [1] * 19
        >>> round(ls.estimate(*val, val[0]).performance().accuracy, 1)
        0.9
        """
        found, device = self.outlook.expected[0][corrected], self.source_prior.device
        confusion = None if found.confusion is None else as_result(found.confusion, device).clone()
        return Performance(as_result(found.figures, device), confusion)

    @plain_torch()
    def decide(self, logits: Array, costs: Array, groups: Array | None = None) -> Tensor:
        """Each row's class of least expected cost on the target.

        Args:
            logits: as for `correct`.
            costs: [K, K], where `costs[y][d]` is the cost of deciding d for a row of class y.
                Further columns are further choices, such as asking a person. [K] gives the cost of
                missing each class. Data frames and dicts are matched to the classes by name.
            groups: as for `correct`.

        Returns:
            [n] indices: the classes in the order of `class_names`, and then the further choices in
            theirs. That holds whatever the order of a data frame's columns.

        Raises:
            ValueError: as `correct` does, or `costs` has another shape or is not finite.

        >>> val = [[2.0, -2.0]] * 90 + [[-2.0, 2.0]] * 10, [0] * 81 + [1] * 19
        >>> ls.estimate(*val, val[0]).decide([[2.0, -2.0]], costs=[[0, 1], [50, 0]])
        tensor([1])
        """
        matrix = cost_matrix(costs, self.classes)
        return self._for_each_row(logits, groups, lambda _, log_probs: cheapest(log_probs, matrix))

    def threshold(
        self, *, precision: float | None = None, recall: float | None = None
    ) -> Threshold:
        """For two classes, the cut on the model's own score that meets an aim on the target.

        The score is the second class's probability or its one logit; of two logits, it is the
        second less the first. Rows with `score >= cut` are predicted as the second class.

        Args:
            precision: the aim. The cut then has the most recall.
            recall: or this aim. The cut then has the most precision.

        Returns:
            A `Threshold`: a float that also has the expected `precision` and `recall`.

        Raises:
            ValueError: no cut meets the aim, there are more classes, or no rows were kept.

        `Threshold` has an example.
        """
        if self.classes.count != 2:
            raise ValueError(
                f"a threshold is for two classes, and there are {self.classes.count}. Use decide, "
                "or estimate one class against the rest."
            )
        curve = self.outlook.expected[1]
        assert curve is not None
        return threshold_for(curve, self.inputs, precision, recall)

    @plain_torch()
    def prediction_sets(
        self,
        logits: Array,
        level: float = 0.9,
        *,
        each_class: bool = False,
        groups: Array | None = None,
    ) -> Tensor:
        """Conformal sets that hold a target row's class with chance `level`, under label shift.

        A set can be empty, where a row is less sure than the level allows for.

        Args:
            logits: as for `correct`.
            level: up to 0.999. It is rounded up to a twentieth, and above 0.75 to a hundredth.
            each_class: hold the level within every class. The sets are then larger, and a class
                with too few validation rows is in all of them.
            groups: as for `correct`. The level then holds within each group.

        Returns:
            bool [n, K], true for the classes in each row's set.

        Raises:
            ValueError: as `correct` does, or no rows of class scores were kept.

        >>> val = [[2.0, -2.0]] * 90 + [[-2.0, 2.0]] * 10, [0] * 72 + [1] * 28
        >>> ls.estimate(*val, val[0]).prediction_sets([[2.0, -2.0], [-2.0, 2.0]]).tolist()
        [[True, True], [False, True]]
        """
        place = level_place(level)

        def within(found: Deciding, log_probs: Tensor) -> Tensor:
            thresholds = found.outlook.set_thresholds[:, place].to(log_probs.device)
            return log_probs >= (thresholds[:-1] if each_class else thresholds[-1])

        return self._for_each_row(logits, groups, within, torch.float32)  # as the thresholds are
