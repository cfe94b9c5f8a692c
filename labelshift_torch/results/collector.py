"""Fold batches into sums and row samples, in chunks of the size that the device likes."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core import fused
from ..core.audit import Audit
from ..core.classes import UNLABELLED
from ..core.counts import class_counts
from ..core.design_effect import design_effect, example_moments
from ..core.inputs import Batch, both_columns, normalised_logs
from ..core.numerics import at_least_float32, piece_rows, plain_torch, working_device
from ..core.probability_vectors import ProbabilityVectors
from ..core.rows import Rows, RowSample
from ..core.storage import State, moved
from ..core.sums import Sums
from ..estimators.base import KeptRows
from .formats import SUMS
from .plan import Plan

SIDES = ("source", "target")
SAMPLES = (*SIDES, "labelled")  # the target's labelled rows are kept apart
MAX_WAITING_ROWS = 4096  # of one batch
CHECKED_ROWS = 2**16  # at once: each check has a fixed cost, and wide chunks have few rows
MAX_WAITING = 256  # batches; each costs host memory however small it is


class Collector:
    """The state behind `ShiftStatistics`. Small batches wait until they fill a chunk."""

    @plain_torch()
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.working_device = device = working_device(device)
        self.width: int | None = None  # of features
        kinds = [kind for kind in ("soft", "hard") if getattr(plan, kind)]
        self.sums = {kind: Sums.zeros(plan.num_classes, device) for kind in kinds}
        self._counts = torch.zeros(len(SIDES), plan.num_classes, dtype=torch.float64, device=device)
        self._num_target = self._counts.new_zeros((), dtype=torch.long)
        self._audits = {side: Audit(plan.inputs, device) for side in SIDES}
        self._moments: dict[str, Tensor] = {}  # of the sides whose rows came as examples' tokens
        self._samples: dict[str, RowSample] = {}
        self._waiting: dict[str, list[Batch]] = {side: [] for side in SIDES}
        self._waiting_rows = dict.fromkeys(SIDES, 0)
        self._sums_are_lent = False
        self._vectors = ProbabilityVectors(plan.inputs)

    def check_width(self, width: int, name: str) -> None:
        self.width = self.width or width
        if self.plan.inputs == "features" and width != self.width:
            raise ValueError(
                f"{name} must have one column for each of the {self.width} features; got {width}"
            )

    @plain_torch()
    def add_examples(self, side: str, batch: Batch, examples: int) -> None:
        """Note how alike the rows of each example are. They lie together, and have a mask."""
        assert batch.mask is not None
        scores, mask = (part.unflatten(0, (examples, -1)) for part in (batch.scores, batch.mask))
        labels = None if batch.labels is None or side == "target" else batch.labels.view_as(mask)
        self._add_moments(side, example_moments(scores, labels, mask, self.plan.inputs))

    def _add_moments(self, side: str, moments: Tensor) -> None:
        self._moments[side] = moments + self._moments.get(side, 0)

    def design_effects(self) -> tuple[float, float]:
        effects = {side: design_effect(moments) for side, moments in self._moments.items()}
        return effects.get("source", 1.0), effects.get("target", 1.0)

    def add(self, side: str, batch: Batch) -> None:
        table, labels, mask = batch
        size, waiting = piece_rows(table.shape[1], self.working_device), self._waiting[side]
        large = len(table) > min(size // 8, MAX_WAITING_ROWS)
        if large or (waiting and _form(waiting[0]) != _form(batch)):
            self._flush(side)
        if large:
            return self._fold(side, batch)
        # Copied, since the caller may reuse its memory.
        waiting.append(Batch(table.clone(), _copy(labels), _copy(mask)))
        self._waiting_rows[side] += len(table)
        if self._waiting_rows[side] >= size or len(waiting) >= MAX_WAITING:
            self._flush(side)

    def _flush(self, *sides: str) -> None:
        for side in sides:
            if waiting := self._waiting[side]:
                table, labels, mask = (
                    parts[0] if parts[0] is None or len(parts) == 1 else torch.cat(parts)
                    for parts in zip(*waiting, strict=True)
                )
                waiting.clear()
                self._waiting_rows[side] = 0
                self._fold(side, Batch(table, labels, mask))

    @plain_torch()
    def _fold(self, side: str, batch: Batch) -> None:
        self._own_sums()
        table, labels, mask = batch
        plan, audit = self.plan, self._audits[side]
        only_soft_sums = plan.rows == "none" and not plan.hard and plan.inputs == "logits"
        if only_soft_sums and fused.applies(table):
            classes = self._checked_labels(side, labels, mask)
            probe = fused.add_logits(self.sums["soft"], table, classes, mask)
            if probe is not None:
                self._count(side, len(table), classes, mask)
                return audit.scores(table, mask, probe)
        size = piece_rows(table.shape[1], self.working_device)
        in_place = table.device == self.working_device  # otherwise each block is a copy
        checked = size * max(1, CHECKED_ROWS // size) if in_place else size
        for start in range(0, len(table), checked):
            scores, classes, counted = _rows_of(batch, start, checked, self.working_device)
            classes = self._checked_labels(side, classes, counted)
            self._count(side, len(scores), classes, counted)
            block = Batch(scores, classes, counted)
            chunks = (
                _rows_of(block, at, size, scores.device) for at in range(0, len(scores), size)
            )
            probe = torch.cat([self._fold_chunk(side, *chunk) for chunk in chunks])
            audit.scores(scores, counted, probe)

    def _checked_labels(
        self, side: str, labels: Tensor | None, mask: Tensor | None
    ) -> Tensor | None:
        if labels is None:
            return None
        if side == "target":
            known = labels.long() != UNLABELLED
            mask = known if mask is None else mask & known
        return self._audits[side].labels(labels, self.plan.num_classes, mask)

    def _count(self, side: str, rows: int, labels: Tensor | None, mask: Tensor | None) -> None:
        if side == "target":
            self._num_target += rows if mask is None else mask.sum()
        if labels is not None:
            self._counts[SIDES.index(side)] += class_counts(labels, self.plan.num_classes)

    def _fold_chunk(
        self, side: str, table: Tensor, labels: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        """Returns a number for each row, which is finite if the row is good."""
        plan = self.plan
        scores, kept = both_columns(at_least_float32(table), plan.inputs), mask
        if side == "target" and labels is not None:
            rows = Rows.of(normalised_logs(scores, plan.inputs).float(), plan.top, labels)
            self._sample("labelled", rows).add(rows, labels != plan.num_classes)
            kept, labels = labels == plan.num_classes, None
            kept = kept if mask is None else kept & mask
        if plan.inputs == "features":
            rows = Rows(scores.to(torch.float32, copy=True), plan.num_classes, None, labels)
            self._sample(side, rows).add(rows, kept)
            return rows.values.abs().amax(1)
        sample = self._samples.get(side)
        if self.sums and sample is not None and sample.highest_key < 1:
            sample.add_lazily(len(scores), kept, partial(self._rows_at, scores, labels))
        elif plan.rows != "none":
            log_probs = normalised_logs(scores, plan.inputs)
            rows = Rows.of(log_probs.float(), plan.top, labels)
            self._sample(side, rows).add(rows, kept)
            if not self.sums:
                return log_probs[:, 0].clone()
        if plan.hard:
            self.sums["hard"].add_predictions(scores.max(1).indices, labels, mask)
        vectors = self._vectors.of(scores)
        probe = vectors[:, 0].clone()
        if plan.soft and labels is None:
            self.sums["soft"].add_target(vectors, mask)
        elif plan.soft and labels is not None:
            self.sums["soft"].add_source(vectors, labels)
        return probe

    def _rows_at(self, scores: Tensor, labels: Tensor | None, places: Tensor) -> Rows:
        log_probs = normalised_logs(scores[places], self.plan.inputs).float()
        return Rows.of(log_probs, self.plan.top, None if labels is None else labels[places])

    def _sample(self, side: str, rows: Rows) -> RowSample:
        if side not in self._samples:
            seed = len(SIDES) * self.plan.seed + SAMPLES.index(side)
            plan = self.plan if side in SIDES else replace(self.plan, rows="sample")
            self._samples[side] = RowSample(plan.capacity(rows.values.shape[1]), seed)
        return self._samples[side]

    def _own_sums(self) -> None:
        """An estimate shares the sums until they are next written to."""
        if self._sums_are_lent:
            self.sums = {kind: sums.copy() for kind, sums in self.sums.items()}
            self._sums_are_lent = False

    def counts(self, side: str) -> Tensor:
        """Labelled rows of each class [K]."""
        self._flush(side)
        return self._counts[SIDES.index(side)].clone()

    def rows(self, side: str) -> int:
        self._flush(side)
        return int(self._num_target if side == "target" else self.counts(side).sum())

    def seen(self, side: str) -> int:
        """The rows that were given, masked ones too."""
        return self._audits[side].rows + self._waiting_rows[side]

    def audit(self, side: str) -> Audit:
        self._flush(side)
        return self._audits[side]

    def lend_sums(self) -> tuple[Sums | None, Sums | None]:
        """The soft and hard sums, which later updates leave as they are."""
        self._flush(*SIDES)
        self._sums_are_lent = True
        return self.sums.get("soft"), self.sums.get("hard")

    def kept_rows(self) -> KeptRows:
        self._flush(*SIDES)
        source, target = (self._samples[s].rows() if s in self._samples else None for s in SIDES)
        return source, target

    def labelled_rows(self) -> Rows | None:
        self._flush("target")
        return self._samples["labelled"].rows() if "labelled" in self._samples else None

    def drop_target(self) -> None:
        self._flush("target")
        self._own_sums()
        for total in (self._counts[1], self._num_target, *(s.target for s in self.sums.values())):
            total.zero_()
        self._audits["target"] = Audit(self.plan.inputs, self.working_device)
        self._moments.pop("target", None)
        self._samples = {side: kept for side, kept in self._samples.items() if side == "source"}

    def merge(self, other: "Collector") -> None:
        self.load(other.state())

    def state(self) -> State:
        self._flush(*SIDES)
        samples = {}
        for side, sample in self._samples.items():
            keyed = sample.keyed()
            assert keyed is not None
            rows, keys = keyed
            samples[side] = [rows.values, rows.classes, rows.labels, keys, sample.seen]
        return {
            "width": self.width,
            "counts": self._counts,
            "num_target": self._num_target,
            "sums": {kind: SUMS.write(sums) for kind, sums in self.sums.items()},
            "audits": {side: [audit.rows, audit.marks] for side, audit in self._audits.items()},
            "samples": samples,
            "moments": self._moments,
        }

    @plain_torch()
    def load(self, state: State) -> None:
        """Add another collector's state to this one's."""
        self._flush(*SIDES)
        self._own_sums()
        device = self.working_device
        self.check_width(state["width"], "the merged rows")
        self._counts += state["counts"].to(device)
        self._num_target += state["num_target"].to(device)
        for kind, sums in state["sums"].items():
            self.sums[kind].merge(Sums(**SUMS.read(sums)))
        for side, moments in state["moments"].items():
            self._add_moments(side, moments.to(device))
        for side, (rows, marks) in state["audits"].items():
            self._audits[side].merge(rows, marks)
        for side, (*parts, keys, seen) in state["samples"].items():
            values, classes, labels = moved(parts, device)
            rows, keys = Rows(values, self.plan.num_classes, classes, labels), keys.to(device)
            self._sample(side, rows).add_keyed(rows, keys, seen)


def _rows_of(batch: Batch, start: int, size: int, device: torch.device) -> Batch:
    rows = slice(start, start + size)
    labels, mask = (None if part is None else part[rows].to(device) for part in batch[1:])
    return Batch(batch.scores[rows].to(device), labels, mask)


def _form(batch: Batch) -> tuple[object, ...]:
    """Batches of one form can be joined without changing a value."""
    table, labels, mask = batch
    return table.shape[1], table.dtype, labels is None or labels.dtype, mask is None


def _copy(part: Tensor | None) -> Tensor | None:
    return None if part is None else part.clone()
