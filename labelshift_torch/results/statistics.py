"""Collect source and target rows batch by batch, for any method."""

from collections.abc import Callable
from dataclasses import asdict, is_dataclass

import torch
from torch import Tensor

from ..core.classes import Classes, ClassNames
from ..core.inputs import (
    INPUTS,
    Array,
    Batch,
    as_column,
    as_prior,
    as_shaped,
    check_choice,
    counted_rows,
)
from ..core.numerics import as_result, plain_torch
from ..core.storage import State, moved
from ..estimators.base import Estimator, Evidence, Fit, KeptRows, Noise
from ..estimators.maximum_likelihood import Auto
from ..estimators.names import METHODS, as_estimator
from .collector import SIDES, Collector
from .estimate import Estimate, checked_train_prior
from .findings import Findings
from .formats import CLASSES, PLAN, STATISTICS_FORMAT
from .plan import Plan


def fitted(estimator: Estimator, evidence: Evidence) -> Fit:
    """With one known class, or a label for every target row, there is nothing to estimate."""
    prior, labelled = evidence.known_prior, evidence.target_counts
    if labelled is not None and evidence.num_target == labelled.sum():
        counts = labelled[evidence.known] + 1e-12 * prior
        prior = counts / counts.sum()
    elif len(prior) > 1:
        # `auto` weighs the labels afterwards, in a way that does not assume label shift.
        later = isinstance(estimator, Auto) and evidence.labelled
        return estimator.fit(evidence.without_labels() if later else evidence)
    return Fit(prior, True, Noise(prior, *prior.new_zeros(2, len(prior))))


class ShiftStatistics:
    """What `method` needs to know of the source and target rows, in bounded memory.

    Scores stay on their device. Updates never wait for it, so `estimate` reports a bad row.

    Args:
        num_classes: K.
        method: a method's name, or an estimator object. It decides what is collected.
        inputs: "logits", "probabilities" or "features".
        keep_rows: also keep a random sample of rows for the methods that need only sums.
            Calibration, the two tests and decisions use it.
        seed: fixes every random choice.
        hard: also count predicted classes, so that `estimate("bbse-hard")` can follow.
        class_names: [K] names in the order of the columns, or a mapping such as `id2label`. By
            default they are the first data frame's columns.

    Raises:
        ValueError: the method cannot take such inputs, or so many classes.

    >>> statistics = ShiftStatistics(2)
    >>> statistics.update_source([[2.0, -2.0], [-2.0, 2.0]], [0, 1])
    >>> statistics.update_target([[2.0, -2.0]] * 3 + [[-2.0, 2.0]])
    >>> statistics.estimate().weights
    tensor([1.5000, 0.5000], dtype=torch.float64)
    """

    def __init__(
        self,
        num_classes: int,
        method: str | Estimator = "bbse",
        inputs: str = "logits",
        keep_rows: bool = False,
        seed: int = 0,
        *,
        hard: bool = False,
        class_names: ClassNames | None = None,
    ) -> None:
        check_choice(inputs, "inputs", INPUTS)
        self.estimator = as_estimator(method)
        self.plan = Plan.for_estimator(self.estimator, num_classes, inputs, keep_rows, hard, seed)
        self.classes = Classes(self.plan.num_classes, features=inputs == "features").named(
            class_names
        )
        self.names = {side: f"the {side} scores" for side in SIDES}  # as errors call them
        self.label_names = {side: f"the {side} labels" for side in SIDES}
        self.late_rows: Callable[[], KeptRows] | None = None  # stands in for kept rows
        self._collector: Collector | None = None

    @property
    def num_classes(self) -> int:
        """K."""
        return self.plan.num_classes

    def update_source(self, scores: Array, labels: Array, mask: Array | None = None) -> None:
        """Add held-out source rows.

        Args:
            scores: [n, K], [n] for two classes, or [n, ..., K] for the tokens or pixels of n
                examples, which then count for only as much as they are independent.
            labels: [n] or [n, ...] their classes, by index or name. Rows with -100 are left out.
            mask: [n] or [n, ...] the rows that count.

        Raises:
            ValueError: shapes or names do not match.
        """
        self.update("source", scores, labels, mask)

    def update_target(
        self, scores: Array, mask: Array | None = None, *, labels: Array | None = None
    ) -> None:
        """Add target rows. Arguments and errors are as for `update_source`.

        `labels` are for a randomly chosen few, with -1 for all others. `auto` and `mlls` use
        them; with `keep_rows`, so do the intervals and corrections of the methods that need sums.
        """
        self.update("target", scores, labels, mask)

    def update(
        self,
        side: str,
        scores: Array,
        labels: Array | None,
        mask: Array | None,
        device: torch.device | None = None,
    ) -> Batch:
        """Add rows to the "source" or the "target", and return them as flat tensors."""
        name, label_name = self.names[side], self.label_names[side]
        if labels is None and side == "source":
            raise ValueError(f"{label_name} must be class indices or names; got None")
        takes_labels = self.estimator.needs == "scores" or self.plan.rows == "sample"
        if labels is not None and side == "target" and not takes_labels:
            raise ValueError(
                f"method {self.estimator.name!r} cannot use target labels; use 'auto' or 'mlls'"
            )
        classes, collector = self.classes.with_columns(scores, name), self._collector
        shaped = as_shaped(scores, name, classes, collector.device if collector else device)
        table, shape, device = shaped.flatten(0, -2), shaped.shape[:-1], shaped.device
        column, seen = None, collector.seen(side) if collector else 0
        if labels is not None:
            if side == "source" and not seen:
                classes = classes.with_labels(labels, table, self.plan.inputs)
            column = as_column(classes.indices(labels, label_name, seen), label_name, shape, device)
        given = None if mask is None else as_column(mask, "mask", shape, device)
        batch = Batch(table, column, counted_rows(shaped, column, given))
        if len(table):
            collector = self._collector_on(device)
            collector.check_width(table.shape[1], name)
            if len(shape) > 1:
                collector.add_examples(side, batch, shape[0])
            collector.add(side, batch)
            self.classes = classes
        return batch

    def _collector_on(self, device: torch.device) -> Collector:
        if self._collector is None:
            self._collector = Collector(self.plan, device)
        return self._collector

    def merge(self, other: "ShiftStatistics") -> "ShiftStatistics":
        """Add the rows of `other`, which stays as it is, and return `self`.

        Raises:
            ValueError: the two differ in what they collect, or in the order of their classes.
        """
        if not self.plan.collects_like(other.plan):
            raise ValueError(
                "only statistics with the same num_classes, method, inputs, keep_rows and hard can "
                f"merge; got {self.plan} and {other.plan}"
            )
        self.classes = self.classes.merged(other.classes)
        if other._collector is not None:
            self._collector_on(other._collector.device).merge(other._collector)
        return self

    def reset_target(self) -> None:
        """Drop the target rows and keep the source's, to go on to another target."""
        if self._collector is not None:
            self._collector.drop_target()

    def _count(self, side: str) -> int:
        return 0 if self._collector is None else self._collector.rows(side)

    @property
    def source_count(self) -> int:
        """The source rows that count, so far."""
        return self._count("source")

    @property
    def target_count(self) -> int:
        """The target rows that count, so far."""
        return self._count("target")

    def _mean(self, side: str, kind: str) -> Tensor:
        rows = self._count(side)
        if self._collector is None or rows == 0:
            raise ValueError(f"no {side} rows have been added")
        if kind not in self._collector.sums:
            raise ValueError(f"these statistics keep no {kind} sums: {self.plan}")
        sums = self._collector.sums[kind]
        total = sums.target if side == "target" else sums.first[:-1].mT
        return as_result(total / rows, self._collector.device)

    @property
    def confusion(self) -> Tensor:
        """C [K, K]: C[i, j] estimates p(ŷ=i, y=j) from softmax vectors."""
        return self._mean("source", "soft")

    @property
    def hard_confusion(self) -> Tensor:
        """C [K, K] from predicted classes; needs `hard=True`."""
        return self._mean("source", "hard")

    @property
    def target_mean(self) -> Tensor:
        """μ [K]: the target's mean softmax vector."""
        return self._mean("target", "soft")

    @plain_torch()
    def estimate(
        self,
        method: str | Estimator | None = None,
        train_prior: Array | None = None,
        *,
        applied_weights: Array | None = None,
        class_names: ClassNames | None = None,
        check: bool = True,
    ) -> Estimate:
        """Estimate the target's class mix from the rows so far; more can be added afterwards.

        Args:
            method: another method that the collected data serves.
            train_prior: [K] the mix that the weights are relative to; by default the validation's.
            applied_weights: [K] class weights that the model has already been trained with.
            class_names: [K] names for the classes, in their order.
            check: False takes label shift for granted, so nothing is aligned or falls back.

        Raises:
            BadRowError: a row held NaN, contradicted `inputs`, or had a label that is no class.
            ValueError: a side has no rows, or what `method` needs was not collected.
        """
        estimator = self.estimator if method is None else as_estimator(method)
        self.plan.check_serves(estimator)
        classes, collector = self.classes.named(class_names), self._checked_collector(*SIDES)
        evidence = self._evidence(collector, classes, train_prior, applied_weights)
        fit = fitted(estimator, evidence)
        if not fit.prior.isfinite().all():
            raise ValueError(
                f"method {estimator.name!r} found no finite mix for these scores; try method='bbse'"
            )
        return Estimate(
            estimator.name,
            self.plan.inputs,
            as_result(evidence.source_prior, collector.device),
            evidence.num_target,
            fit.converged,
            evidence.prior_is_sampled,
            classes,
            Findings(evidence, fit, check),
        )

    @plain_torch()
    def evidence(self) -> Evidence:
        """The checked data so far, as an estimator gets it."""
        return self._evidence(self._checked_collector(*SIDES), self.classes, None, None)

    @plain_torch()
    def source_evidence(self, train_prior: Array | None) -> Evidence:
        """The checked data so far, which need not have target rows."""
        return self._evidence(self._checked_collector("source"), self.classes, train_prior, None)

    def _evidence(
        self,
        collector: Collector,
        classes: Classes,
        train_prior: Array | None,
        applied_weights: Array | None,
    ) -> Evidence:
        counts = collector.counts("source")
        if applied_weights is not None:
            applied_weights = as_prior(applied_weights, "applied_weights", classes, counts.device)
        return Evidence(
            counts,
            collector.rows("target"),
            counts / counts.sum()
            if train_prior is None
            else checked_train_prior(train_prior, counts, classes),
            self.plan.inputs,
            self.plan.seed,
            *collector.lend_sums(),
            self.late_rows or collector.kept_rows(),
            collector.counts("target"),
            applied_weights,
            train_prior is None,
            collector.design_effects(),
            collector.labelled_rows(),
        )

    def _checked_collector(self, *sides: str) -> Collector:
        for side in sides:
            if self._collector is not None:
                names = self.names[side], self.num_classes, self.label_names[side]
                self._collector.audit(side).raise_faults(*names)
            if self._count(side) == 0:
                raise ValueError(f"there are no rows in {self.names[side]}; at least one is needed")
        assert self._collector is not None
        return self._collector

    def state_dict(self) -> State:
        """CPU tensors and builtins, for `from_state_dict`."""
        estimator = self.estimator
        return STATISTICS_FORMAT.write(
            {
                "method": estimator.name,
                "settings": asdict(estimator) if is_dataclass(estimator) else {},
                "classes": CLASSES.write(self.classes),
                "plan": PLAN.write(self.plan),
                "collected": None if self._collector is None else self._collector.state(),
            },
        )

    @classmethod
    def from_state_dict(
        cls,
        state: State,
        method: str | Estimator | None = None,
        device: torch.device | str | None = None,
    ) -> "ShiftStatistics":
        """Rebuild statistics on `device`. An estimator of your own must be given as `method`."""
        state = STATISTICS_FORMAT.read(state)
        if method is None:
            kind = METHODS.get(state["method"])
            method = state["method"] if kind is None else kind(**state["settings"])
        plan = Plan(**PLAN.read(state["plan"]))
        statistics = cls(plan.num_classes, method, plan.inputs)
        statistics.plan, statistics.classes = plan, Classes(**CLASSES.read(state["classes"]))
        if state["collected"] is not None:
            collector = statistics._collector_on(torch.device(device or "cpu"))
            collector.load(moved(state["collected"], collector.working_device))
        return statistics
