"""Choose a file's score columns, or stop with the option that would settle it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..spelling import listed
from ..table import Table
from . import value_checks as checks
from .affixes import ScoreGroup, groups_of
from .one_score import one_score_reading, two_main_labels
from .preview import Sample, is_whole
from .readings import Basis, Reading, checked, readings_of, with_classes
from .vocabulary import is_id_name, names_logits, score_likeness


def choose_reading(
    table: Table,
    sample: Sample,
    inputs: str,
    closed: bool = False,
    classes: Sequence[str] = (),
) -> Reading:
    """The one reading that the evidence favours.

    `closed` says that the sample holds just the score columns, and `classes` names them in order.
    """
    if not closed:
        sample = without_ids(sample)
    if not sample.columns:
        raise table.fault("has no column of scores; it needs one of numbers for each class")
    if classes:
        return _with_given_classes(table, sample, inputs, closed, classes)
    best = favoured(candidates(table, sample, closed), sample, inputs)
    if not best:
        raise table.fault(
            f"the labels {listed(sorted(sample.labels))} fit none of "
            f"{listed(list(sample.columns))}. Name the score columns with --scores, and their "
            "classes with --classes"
        )
    if len(best) > 1:
        either = " or ".join(listed(reading.group.columns, 3) for reading in best[:3])
        raise table.fault(f"the scores could be {either}; name their columns with --scores")
    if (best[0].places(list(sample.labels)) < 0).any():
        return best[0]  # the pass over the rows will name the first with a stray label
    others = set(sample.columns) - set(best[0].group.columns)
    reading = checked(best[0], sample, any(not is_whole(sample.columns[c]) for c in others))
    if reading.doubt:
        raise table.fault(reading.doubt)
    return reading


def without_ids(sample: Sample) -> Sample:
    columns = {
        name: values
        for name, values in sample.columns.items()
        if values.ndim == 2 or name in sample.labels or not (is_id_name(name) and is_whole(values))
    }
    return replace(sample, columns=columns)


def candidates(table: Table, sample: Sample, closed: bool) -> list[Reading]:
    """For each set of columns, the reading that places most labels on the strongest basis."""
    found = [
        r for g in groups_of(sample.columns, table.entries, closed) for r in readings_of(g, sample)
    ]
    if not closed or len(sample.columns) == 1:
        two = two_main_labels(sample.labels)
        for name, values in sample.columns.items():
            if values.ndim == 1:
                if len(named := table.entries.get(name, [])) == 2:
                    group = ScoreGroup([name], [name], name, values[:, None], None, True)
                    found.append(with_classes(group, named, sample))
                elif two:
                    found.append(one_score_reading(name, two, sample, closed))
    labels = list(sample.labels)
    best: dict[frozenset[str], Reading] = {}

    def strength(reading: Reading) -> tuple[int, ...]:
        placed = int((reading.places(labels) >= 0).sum())
        numbered = all(name.isdecimal() for name in reading.group.names)
        return (
            placed,
            reading.basis,
            numbered,
            not reading.doubt,
            score_likeness(reading.group.affix),
        )

    for reading in sorted(found, key=strength, reverse=True):
        best.setdefault(frozenset(reading.group.columns), reading)
    return list(best.values())


def favoured(readings: list[Reading], sample: Sample, inputs: str) -> list[Reading]:
    """Each preference in turn keeps the readings that meet it best."""
    labels = list(sample.labels)

    def complete(reading: Reading) -> bool:
        return bool((reading.places(labels) >= 0).all())

    preferences: list[Callable[[Reading], int]] = [
        lambda r: not np.isin(r.group.values, (0, 1)).all(),  # one-hot labels, or predictions
        lambda r: r.basis is Basis.NAME and complete(r),
        lambda r: len(r.group) > 1 and r.basis is Basis.NAME,
        lambda r: _could_be_scores(r.group),
        lambda r: _likeness(r.group),
        complete,
        lambda r: _fits_inputs(r.group, inputs),
        lambda r: not _is_part_of_another(r, readings),
    ]
    for preference in preferences:
        if len(readings) > 1:
            ranks = [preference(reading) for reading in readings]
            readings = [r for r, rank in zip(readings, ranks, strict=True) if rank == max(ranks)]
    return readings


def _could_be_scores(group: ScoreGroup) -> bool:
    if any(map(is_whole, group.values.T)) and not checks.are_probabilities(group.values):
        return group.closed
    return (
        len(group) > 2
        or all(map(checks.could_be_one_score, group.values.T))
        or bool(len(group) == 2 and checks.resembling(group.values, group.values[:, ::-1]).all())
    )


def _likeness(group: ScoreGroup) -> int:
    """Columns that sum to 1 are scores, whatever their names."""
    summing = len(group) > 1 and checks.are_probabilities(group.values)
    return 2 if summing else score_likeness(group.affix)


def _fits_inputs(group: ScoreGroup, inputs: str) -> bool:
    if inputs == "probabilities":
        return checks.are_probabilities(group.values)
    if len(group) == 1:
        return names_logits(group.affix)
    return not checks.are_probabilities(group.values)


def _is_part_of_another(reading: Reading, readings: list[Reading]) -> bool:
    columns = set(reading.group.columns)
    return any(columns < set(other.group.columns) for other in readings)


def _with_given_classes(
    table: Table, sample: Sample, inputs: str, closed: bool, classes: Sequence[str]
) -> Reading:
    """The columns are found as if the labels were the classes' positions."""
    if len(set(classes)) < len(classes):
        raise ValueError(f"--classes names {max(classes, key=classes.count)!r} twice")
    positions = replace(sample, labels={str(k): 1 for k in range(len(classes))}, codes=None)
    found = [r for r in candidates(table, positions, closed) if len(r.classes) == len(classes)]
    best = favoured(found, positions, inputs)
    if len(best) != 1 or best[0].doubt:
        raise table.fault(
            f"--classes names {len(classes)} classes; name as many of "
            f"{listed(list(sample.columns))} with --scores"
        )
    group = best[0].group
    if closed and group.vector is None:  # the user's order, not that of numbers in the names
        group = group[[group.headings.index(name) for name in sample.columns]]
    return with_classes(group, classes, sample)
