"""The ways in which a file's labels can account for some of its columns as class scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property, partial

import numpy as np

from ..spelling import clean, find_names, listed, whole_number
from . import value_checks as checks
from .affixes import ScoreGroup
from .preview import Sample
from .vocabulary import names_no_class, opposites_among, score_likeness

ORDER_ADVICE = "give each score's class, in order, with --classes"
MANY_CLASSES = 20


class Basis(IntEnum):
    """What ties a label to its score, from the weakest to the strongest."""

    VALUES = 0  # nothing but the scores of the label's rows
    POSITION = 1
    NUMBER = 2
    NAME = 3


@dataclass(frozen=True)
class Reading:
    group: ScoreGroup  # one score for each class, in order; or the second class's score alone
    classes: list[str]
    labels: list[str]  # how the label column spells each class
    basis: Basis
    doubt: str | None = None  # why it should not be used without the user's word

    def places(self, labels: Sequence[str]) -> np.ndarray:
        """Each label's class, or -1."""
        if new := [label for label in labels if label not in self._places]:
            spelled, named = find_names(new, self.labels), find_names(new, self.classes)
            for label, place, by_name in zip(new, spelled, named, strict=True):
                # A number may not pass as a class's name, since the two may differ by one.
                if place is None and whole_number(label) is None:
                    place = by_name
                self._places[label] = -1 if place is None else place
        return np.array([self._places[label] for label in labels], np.int64)

    def order_of(self, names: Sequence[str], what: str) -> list[int]:
        """Where each class stands in `names`, which must name every class once."""
        places = self.places(names).tolist()
        unknown = [name for name, place in zip(names, places, strict=True) if place < 0]
        if unknown or sorted(places) != list(range(len(self.classes))):
            raise ValueError(
                f"{what} must name each of {listed(self.classes)} once; "
                f"got {listed(unknown or names)}"
            )
        return sorted(range(len(places)), key=places.__getitem__)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {}


def undecided(names: Sequence[str]) -> str:
    return (
        f"no label says whether {listed(names)} holds a class's scores. If not, pass "
        f"--id {names[0]!r}; if so, name every score column with --scores"
    )


def readings_of(group: ScoreGroup, sample: Sample) -> Iterator[Reading]:
    """Those readings of the group that place the labels of most rows."""
    labels = list(sample.labels)
    if 2 * len(group) < len(labels) and len(labels) > 8:  # a small file's typos are named by row
        return
    numeric = 2 * sum(
        n for text, n in sample.labels.items() if whole_number(text) is not None
    ) > sum(sample.labels.values())
    found = [_by_name(group, labels, numeric), *_by_position(group, sample, numeric)]
    for reading in found:
        if reading is not None:
            placed = reading.places(labels) >= 0
            rows = np.array(list(sample.labels.values()))
            if placed.sum() >= min(2, len(labels)) and 2 * rows[placed].sum() > rows.sum():
                yield reading


def _by_name(group: ScoreGroup, labels: list[str], numeric: bool) -> Reading | None:
    numbers = [whole_number(name) for name in group.names]
    if numeric and not group.is_bare:  # LABEL_10 comes after LABEL_2, and logit_max is no class
        numbered = [place for place, number in enumerate(numbers) if number is not None]
        if group.closed and len(numbered) < len(group):
            return None
        group = group[sorted(numbered, key=lambda place: numbers[place] or 0)]
    spelled = dict(zip(find_names(labels, group.names), labels, strict=True))
    labelled = np.array([place in spelled for place in range(len(group))], bool)
    if len(group) < 2 or not labelled.any():
        return None
    # Numbered columns belong together, whether or not each number is some row's label.
    certain = labelled | np.array([numeric and whole_number(n) is not None for n in group.names])
    kept, doubtful = _classes_among(group, certain)
    if len(kept) < 2:
        return None
    plain = numeric or group.is_bare
    names = [spelled.get(place, group.names[place]) for place in kept]
    return Reading(
        group[kept],
        [clean(group.headings[place]) for place in kept] if plain else names,
        [group.names[place] for place in kept],
        Basis.NUMBER if numeric else Basis.NAME,
        undecided([group.headings[place] for place in doubtful]) if doubtful else None,
    )


def _classes_among(group: ScoreGroup, labelled: np.ndarray) -> tuple[list[int], list[int]]:
    """Places of the classes, which may have no validation row, and of those still in doubt."""
    if group.closed or labelled.all():
        return list(range(len(group))), []
    others = ~labelled & ~np.array(list(map(names_no_class, group.names)))
    prefixed = score_likeness(group.affix) > 0
    distribution = checks.distribution_among(group.values)
    if distribution is not None and distribution[labelled].all():
        idle = np.nan_to_num(group.values).max(0) == 0  # a column of zeros fits in any sum
        return (labelled | (distribution & (prefixed | ~idle))).nonzero()[0].tolist(), []
    scores = group.values[:, labelled]
    others &= ~checks.mostly_highest(group.values, scores)
    alike = checks.resembling(group.values, scores) | checks.are_fractions(group.values)
    # A score's prefix and a score's values make a class, and just one of the two makes doubt.
    others &= alike | prefixed
    doubtful = others & ~(alike & prefixed)
    return (labelled | others).nonzero()[0].tolist(), doubtful.nonzero()[0].tolist()


def _by_position(group: ScoreGroup, sample: Sample, numeric: bool) -> Iterator[Reading]:
    """Labels count the scores from 0 or from 1, or are the classes in sorted order."""
    numbers = [whole_number(name) for name in group.names]
    numbered = None not in numbers
    if numbered:
        order = sorted(range(len(group)), key=lambda place: numbers[place] or 0)
        if group.is_bare and order != list(range(len(group))):
            return  # bare numbers in an order of their own are names
        group = group[order]
    if not numeric:
        pair = opposites_among(list(sample.labels))
        if pair is not None and len(group) == len(sample.labels) == 2:
            classes = pair if numbered else list(map(clean, group.headings))
            yield Reading(group, classes, pair, Basis.POSITION)
        elif numbered and len(group) == len(sample.labels):
            yield _by_values(group, sample)
        return
    seen = sorted({n for n in map(whole_number, sample.labels) if n is not None})
    counted = seen[0] in (0, 1) and seen[-1] - seen[0] < len(seen)
    scores_among = cache(partial(_scores_among, group))
    for first in (0, 1, None):
        least = len(seen) if first is None else min(seen[-1] + 1 - seen[0], len(group))
        scores, doubt = scores_among(least)
        labels = seen if first is None else range(first, first + len(scores))
        if len(scores) < 2 or len(scores) != len(labels) or (first is None and counted):
            continue
        names, headings = list(map(str, labels)), list(map(clean, scores.headings))
        classes = names if numbered and scores.is_bare else headings
        reading = Reading(scores, classes, names, Basis.POSITION, doubt)
        if first is not None or is_supported(reading, sample):
            yield reading


def is_supported(reading: Reading, sample: Sample) -> bool:
    """Whether each label's rows clearly score higher for its own class, on the whole."""
    return sample.codes is not None and checks.Separation(
        reading.group.values, sample.codes
    ).supports(reading.places(list(sample.labels)))


def _scores_among(group: ScoreGroup, classes: int) -> tuple[ScoreGroup, str | None]:
    """The group without its columns that are plainly no scores."""
    if group.closed:
        return group, None
    distribution = checks.distribution_among(group.values)
    if distribution is not None and distribution.sum() >= classes:
        idle = np.nan_to_num(group.values).max(0) == 0
        surplus = distribution.sum() > classes and not group.affix
        return group[(distribution & ~(idle & surplus)).nonzero()[0]], None
    if len(group) > classes:
        group = group[[p for p, name in enumerate(group.names) if not names_no_class(name)]]
    prefixed = score_likeness(group.affix) > 0
    if prefixed and (len(group) <= classes or all(map(str.isdecimal, group.names))):
        return group, None
    # Probabilities of rare and of common classes do not resemble each other.
    if len(group) > 2 and not checks.are_fractions(group.values):
        group = group[checks.resembling(group.values, group.values).nonzero()[0]]
    if prefixed or len(group) <= classes:
        return group, None
    return group, (
        f"the labels count {classes} classes, but {listed(group.headings)} all look like scores; "
        "name the score columns, in the labels' order, with --scores"
    )


def _by_values(group: ScoreGroup, sample: Sample) -> Reading:
    """The scores have no names, and the labels no order."""
    labels, places = list(sample.labels), None
    if sample.codes is not None:
        separation = checks.Separation(group.values, sample.codes)
        places, likeliest = (separation.clear_places(len(labels), z) for z in (checks.SURE, 0))
        # scikit-learn sorts its classes, and the values would seldom pick that order by chance.
        in_order = np.argsort(labels).argsort()
        if (
            likeliest is not None
            and (likeliest == in_order).all()
            and separation.supports(in_order)
        ):
            places = in_order
    if places is None:
        doubt = f"nothing says which of {listed(sorted(labels))} each score is for; {ORDER_ADVICE}"
        return Reading(group, labels, labels, Basis.VALUES, doubt)
    classes = [labels[place] for place in places.argsort()]
    return Reading(group, classes, classes, Basis.VALUES)


def with_classes(group: ScoreGroup, classes: Sequence[str], sample: Sample) -> Reading:
    """The user's word on each score's class. Labels are those names, or else count them."""
    reading = Reading(group, list(classes), list(classes), Basis.NAME)
    numbers = {whole_number(label) for label in sample.labels}
    pair = opposites_among(list(sample.labels))
    if pair and len(classes) == 2 and (reading.places(list(sample.labels)) < 0).all():
        return replace(reading, labels=pair)
    if any(whole_number(name) is not None for name in classes) or numbers == {None}:
        return reading
    start = int(len(classes) in numbers and 0 not in numbers)
    return replace(reading, labels=[str(start + place) for place in range(len(classes))])


def checked(reading: Reading, sample: Sample, has_rivals: bool) -> Reading:
    """The reading, in doubt if it rests on a convention and the values speak against it."""
    group = reading.group
    lone_guess = len(group) == len(sample.labels) == 1 and has_rivals
    if reading.doubt or (reading.basis is Basis.NAME and not lone_guess) or sample.codes is None:
        return reading
    places, columns = reading.places(list(sample.labels)), listed(group.columns)
    separation = checks.Separation(group.values, sample.codes)
    # Among many classes a wrong order shows only as a classifier no better than chance.
    unnumbered = reading.basis is Basis.POSITION and not group.names[0].isdecimal()
    blind = unnumbered and len(group) >= MANY_CLASSES and not separation.supports(places)
    if blind or separation.contradicts(places):
        order = listed(reading.labels[-len(group) :])
        doubt = f"the values in {columns} do not fit the labels {order}; {ORDER_ADVICE}"
        return replace(reading, doubt=doubt)
    guessed = not group.closed and reading.basis is not Basis.NUMBER
    unrelated = (
        guessed
        and len(group) == 2
        and checks.Separation(group.values, sample.codes, centred=False).has_bystander(places)
    )
    unproven = has_rivals and not group.closed and score_likeness(group.affix) < 2
    if lone_guess or unrelated or (unproven and not separation.supports(places)):
        doubt = f"{columns} may not be the scores; name the score columns with --scores"
        return replace(reading, doubt=doubt)
    return reading
