"""Two classes and one score, which is the second class's."""

from dataclasses import replace

import numpy as np

from ..spelling import clean, find_names, folded, listed, whole_number
from . import value_checks as checks
from .affixes import BOUNDARY, ScoreGroup
from .preview import Sample
from .readings import ORDER_ADVICE, Basis, Reading, is_supported
from .vocabulary import OPPOSITES, names_no_class, opposites_among, score_likeness

MOST_STRAYS = 0.1  # the share of rows with a third label, up to which those are named by row
LEAST_CONFIDENCES = 30  # rows, all with a score of a half or more


def two_main_labels(counts: dict[str, int]) -> list[str] | None:
    """The labels that one score could be for, if there are no others to speak of."""
    labels = sorted(counts, key=lambda label: -counts[label])[:2]
    share = sum(counts[label] for label in labels) / sum(counts.values())
    return labels if share >= 1 - MOST_STRAYS else None


def one_score_reading(column: str, labels: list[str], sample: Sample, closed: bool) -> Reading:
    group = ScoreGroup([column], [column], column, sample.columns[column][:, None], None, closed)
    reading = _named_by_column(group, labels) or _by_convention(group, labels)
    reading = reading or _by_values(group, labels, sample)
    values = group.values[np.isfinite(group.values)]
    if not closed and len(values) >= LEAST_CONFIDENCES and 0.5 <= values.min() <= values.max() <= 1:
        doubt = (
            f"{column!r} is never under 0.5, like the confidence in a predicted class. Save every "
            f"class's score (top_k=None in a pipeline), or pass --scores {column!r} if it is one's"
        )
        return replace(reading, doubt=doubt)
    unlike = names_no_class(column) or not checks.could_be_one_score(group.values)
    if not closed and unlike and not score_likeness(column) and reading.basis is not Basis.NAME:
        doubt = f"{column!r} does not look like a score; name the score columns with --scores"
        return replace(reading, doubt=doubt)
    return reading


def _named_by_column(group: ScoreGroup, labels: list[str]) -> Reading | None:
    """As `spam`, `prob_spam` or `p1` are."""
    heading = clean(group.headings[0])
    cuts = sorted({found.start() for found in BOUNDARY.finditer(heading)})
    parts = [(start, end) for start in cuts for end in cuts if start < end]
    for start, end in sorted(parts, key=lambda part: part[0] - part[1]):
        rest = f"{heading[:start]} {heading[end:]}".strip()
        place = find_names([heading[start:end]], labels)[0]
        if place is None or (rest and score_likeness(rest) < 2) or heading[start:end] == "y":
            continue
        positive = labels[place]
        negative = labels[1 - place] if len(labels) > 1 else _opposite(positive)
        basis = Basis.NAME if whole_number(positive) is None else Basis.NUMBER
        return Reading(
            replace(group, affix=rest), [negative, positive], [negative, positive], basis
        )
    return None


def _opposite(label: str) -> str:
    others = [pair[1 - pair.index(folded(label))] for pair in OPPOSITES if folded(label) in pair]
    return others[0] if others else f"not {label}"


def _by_convention(group: ScoreGroup, labels: list[str]) -> Reading | None:
    pair, heading = opposites_among(labels), clean(group.headings[0])
    if pair is None:
        return None
    is_a_property = folded(pair[0]) in ("0", "false") and not score_likeness(heading)
    classes = [f"not {heading}", heading] if is_a_property else pair
    return Reading(group, classes, pair, Basis.POSITION)


def _by_values(group: ScoreGroup, labels: list[str], sample: Sample) -> Reading:
    for classes in (labels, labels[::-1]) if len(labels) == 2 else ():
        if is_supported(reading := Reading(group, classes, classes, Basis.VALUES), sample):
            return reading
    doubt = (
        f"nothing says which of {listed(labels)} {group.headings[0]!r} is the score of; "
        f"{ORDER_ADVICE}, the scored one last"
    )
    return Reading(group, labels, labels, Basis.VALUES, doubt)
