"""Estimate many sites or months at once, from one calibration."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..alignment.explanation import verdict_of
from ..core.audit import BadRowError
from ..core.counts import class_counts
from ..core.inputs import as_column, as_shaped, counted_rows, logs_of
from ..core.numerics import piece_rows, plain_torch
from ..core.rows import Rows, RowSample
from ..core.samples import evenly
from ..decisions.group_mixes import GroupedRows, Information, group_mixes
from ..decisions.group_tests import label_shift_tests, shift_tests
from ..decisions.posteriors import Posteriors
from ..estimators.base import Evidence, Fit, Noise, Posterior
from ..estimators.maximum_likelihood import Auto
from .estimate import Estimate
from .findings import Findings
from .groups import MISSING, Groups, distinct_groups, group_name, reading_order
from .plan import ALL_ROWS, ALL_VALUES
from .statistics import fitted

MOST_CELLS = 2**24  # groups × classes
VALIDATION_ROWS = 5000  # behind a group's performance and sets, which each read them all


@plain_torch()
def estimate_groups(found: Estimate, batches: Iterable[tuple[Any, ...]]) -> Estimate:
    """Add each group's own estimate to `found`, from target rows that come in batches.

    This is what `estimate(..., groups=)` does for arrays. Groups borrow from each other as far as
    they are alike. They are estimated by `auto`, whatever the method of `found`.

    Args:
        found: an estimate on all the target rows, which has kept rows of class scores.
        batches: those rows again, as (scores [n, K], groups [n]) or (scores, groups, mask). A row
            whose group is missing is in none.

    Returns:
        A copy of `found` whose `groups` maps each key to an `Estimate`.

    Raises:
        ValueError: `found` holds no rows, a row is bad, or groups × classes is over 16 million.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> north, south = val[:1] * 100, val
    >>> found = ls.estimate(val, [0, 1] * 50, north + south)
    >>> found = estimate_groups(found, [(north, ["north"] * 100), (south, ["south"] * 100)])
    >>> [round(float(group.target_prior[0]), 1) for group in found.groups.values()]
    [1.0, 0.5]
    """
    evidence = found.evidence
    if evidence is None or not evidence.source or found.inputs == "features":
        raise ValueError(
            "groups need validation rows of class scores, and this estimate was loaded from a "
            "file, made from features, or collected without keep_rows=True"
        )
    keys, sizes, rows = _collected(found, evidence.source, batches)
    solved = _Solved(found, rows, sizes)
    odd = torch.tensor([test.rejects for test in solved.checks], device=sizes.device)
    if solved.base.verdict in ("input_shift", "unexplained") and 0 < odd.sum() < len(odd):
        # The other groups must not inherit what only these have suffered.
        others = _estimated(found, rows[~odd[rows.labels]], int(sizes[~odd].sum()))
        solved = _Solved(others, rows, sizes)
    return replace(found, groups=Groups(keys, solved.estimate))


def _collected(
    found: Estimate, source: Rows, batches: Iterable[tuple[Any, ...]]
) -> tuple[list[Any], Tensor, Rows]:
    """The keys in order, each group's rows [G], and a sample whose labels are the groups."""
    device, classes = source.values.device, source.num_classes
    sample = RowSample(min(ALL_ROWS, ALL_VALUES // source.values.shape[1]), 0)
    places: dict[str, int] = {}
    keys: list[Any] = []
    seen = 0
    sizes, ranks = torch.zeros(0, dtype=torch.float64, device=device), None
    for values, groups, *mask in batches:
        scores = as_shaped(values, "target_logits", found.classes)
        distinct, index = distinct_groups(groups, scores.shape[:-1])
        for key in distinct:
            if (name := group_name(key)) not in places and name not in MISSING:
                places[name] = len(keys)
                keys.append(key)
        if len(keys) * classes > MOST_CELLS:
            raise ValueError(
                f"{len(keys):,} groups of {classes:,} classes are too many: their product may be "
                f"at most {MOST_CELLS:,}"
            )
        codes = np.array([places.get(group_name(key), -1) for key in distinct], int)[index]
        labels = torch.from_numpy(codes).to(scores.device)
        given = mask[0] if mask else None
        given = (
            None if given is None else as_column(given, "mask", scores.shape[:-1], scores.device)
        )
        counted = counted_rows(scores, None, given)
        kept = (labels >= 0 if counted is None else (labels >= 0) & counted).nonzero()[:, 0]
        sizes = torch.nn.functional.pad(sizes, (0, len(keys) - len(sizes)))
        sizes += class_counts(labels[kept], len(keys)).to(device)
        for chunk in kept.split(max(256, piece_rows(classes, device))) if len(kept) else ():
            log_probs = logs_of(scores.flatten(0, -2)[chunk].to(device), found.inputs).float()
            if log_probs[:, 0].isnan().any():
                raise BadRowError(
                    "target_logits", seen + int(chunk[log_probs[:, 0].isnan()][0]), "not_finite"
                )
            sample.add(Rows.of(log_probs, source.top, labels[chunk].to(device)), None)
        seen += len(labels)
        if getattr(getattr(groups, "dtype", None), "ordered", False):
            ranks = {group_name(key): k for k, key in enumerate(groups.dtype.categories)}  # type: ignore[union-attr]
    rows, names = sample.rows(), list(places)
    if rows is None or rows.labels is None:
        raise ValueError("groups has no key for any target row")
    order = reading_order(names)
    if ranks:
        order.sort(key=lambda place: ranks.get(names[place], -1))
    order = [place for place, size in zip(order, sizes[order].tolist(), strict=True) if size]
    renumbered = rows.labels.new_zeros(len(keys))
    renumbered[order] = torch.arange(len(order), device=device)
    return [keys[k] for k in order], sizes[order], replace(rows, labels=renumbered[rows.labels])


def _evidence_for(found: Estimate, rows: Rows, size: int) -> Evidence:
    """That of `found`, with these `rows` of `size` in all as its target."""
    evidence, rows = found.evidence, replace(rows, labels=None)
    assert evidence is not None
    soft = evidence.soft
    if soft is not None:
        sums = rows.column_sums(rows.values.exp(), rows.values.new_ones(len(rows))).double()
        soft = replace(soft, target=sums * size / max(1, len(rows)))
    own = replace(evidence, num_target=size, soft=soft, rows=(evidence.source, rows))
    return replace(own, target_counts=None, labelled=None, hard=None)


def _with_fit(found: Estimate, evidence: Evidence, fit: Fit, check: bool) -> Estimate:
    own = replace(found, method=Auto.name, num_target=evidence.num_target, converged=fit.converged)
    return replace(own, findings=Findings(evidence, fit, check), groups=Groups())


def _estimated(found: Estimate, rows: Rows, size: int) -> Estimate:
    evidence = _evidence_for(found, rows, size)
    return _with_fit(found, evidence, fitted(Auto(), evidence), check=True)


class _Solved:
    """The mixes and tests of all groups, around the estimate `base`."""

    def __init__(self, base: Estimate, rows: Rows, sizes: Tensor) -> None:
        self.base, self._rows, self._sizes = base, rows, sizes.long().tolist()
        beliefs, evidence = base.outlook.beliefs, base.evidence
        assert evidence is not None
        unknown = evidence.counts == 0

        def among_known(rows: Rows, side: Posteriors) -> Posteriors:
            def correct(log_probs: Tensor) -> Tensor:
                return side.correct(log_probs).masked_fill(unknown, -torch.inf).log_softmax(1)

            return Posteriors(rows, correct if unknown.any() else side.correct, evidence.seed, True)

        target = among_known(rows, beliefs.target)
        validation = among_known(beliefs.validation.rows, beliefs.validation)
        grouped, effects = GroupedRows.of(target, len(sizes)), evidence.design_effects
        self._mixes = group_mixes(grouped, Information.of(target), beliefs.mix, effects[1])
        self.checks = label_shift_tests(grouped, target, validation, self._mixes, effects)
        self._tests = shift_tests(grouped, validation, evidence.source_prior, effects)
        limit = max(VALIDATION_ROWS, 20 * rows.num_classes)
        self._validation = evenly(validation.rows, limit, evidence.seed)
        # The validation rows' noise is a group's own where its mix is unlike the pooled one.
        from_validation = (self._mixes.population**2 / evidence.effective_counts.clamp(min=1)).sum(
            1
        )
        ratio = (from_validation * grouped.sizes / effects[1]).clamp(max=1)[:, None]
        self._validation_variance = (ratio * self._mixes.variance).maximum(beliefs.mix_variance)

    @cached_property
    def _members(self) -> tuple[Tensor, ...]:
        labels = self._rows.labels
        assert labels is not None
        counts = class_counts(labels, len(self._sizes)).long().tolist()
        return labels.argsort(stable=True).split(counts)

    @plain_torch()
    def estimate(self, place: int) -> Estimate:
        base, rows, size = self.base, self._rows[self._members[place]], self._sizes[place]
        if self.checks[place].rejects:  # it is unlike the others, so it has nothing to borrow
            return _estimated(base, rows, size)
        evidence = _evidence_for(base, rows, size)
        evidence = replace(evidence, rows=(self._validation, evidence.target))
        own, mix, variance = (part[place, evidence.known] for part in self._mixes)
        own, mix = own / own.sum(), mix / mix.sum()
        noise = Noise(own, self._validation_variance[place, evidence.known], variance)
        chance = mix * (1 - mix) / evidence.effective_target_rows
        posterior = Posterior(mix, mix, noise.covariance + chance)
        group = _with_fit(base, evidence, Fit(own, base.converged, noise, None, posterior), False)
        shift, check = self._tests[place], self.checks[place]
        verdict = verdict_of(shift, check)
        if base.verdict in ("input_shift", "unexplained"):
            verdict, check = base.verdict, base.label_shift_test or check
        group.findings.borrow(base.findings, shift, check, verdict)
        return group
