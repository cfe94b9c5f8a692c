"""Find the validation file's classes among the target's columns."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..spelling import clean, find_names, listed, whole_number
from ..table import Table
from . import value_checks as checks
from .affixes import ScoreGroup, groups_of
from .choice import candidates, favoured, without_ids
from .preview import Sample
from .readings import Basis, Reading
from .vocabulary import names_no_class, score_likeness


class Origin(NamedTuple):
    """The validation file or saved estimate that the classes come from."""

    file: str
    header: list[str]
    entries: dict[str, list[str]]


def matching_reading(
    table: Table, sample: Sample, inputs: str, closed: bool, source: Reading, validation: Origin
) -> Reading:
    """The target's scores in the order of `source`. Only nameless scores go by position."""
    sample = (
        sample if closed else without_ids(replace(sample, labels=dict.fromkeys(source.classes, 1)))
    )
    reading = _under_same_headings(table, sample, closed, source, validation)
    reading = reading or _under_other_headings(table, sample, inputs, closed, source, validation)
    if len(reading.group) != len(source.group):
        widths = f"{len(reading.group)} scores a row, but {validation.file} has {len(source.group)}"
        raise table.fault(f"has {widths}")
    if not closed and is_nameless(reading) and checks.are_ranked(reading.group.values):
        raise table.fault(
            f"{listed(reading.group.columns)} is sorted in every row, like the scores of the top "
            "classes. Save the scores in one order of classes; if they are, name them with --scores"
        )
    return reading


def is_nameless(reading: Reading) -> bool:
    """Whether its scores are headed by nothing, or by their positions."""
    numbers = [whole_number(name) for name in reading.group.names]
    return any(numbers == list(range(start, start + len(numbers))) for start in (0, 1))


def _under_same_headings(
    table: Table, sample: Sample, closed: bool, source: Reading, validation: Origin
) -> Reading | None:
    wanted = source.group
    plain = [name for name, values in sample.columns.items() if values.ndim == 1]
    if wanted.vector is not None:
        return None
    places = find_names(wanted.headings, plain)
    missing = [name for name, place in zip(wanted.headings, places, strict=True) if place is None]
    if len(missing) == len(wanted):
        return None
    if missing or len(set(places)) < len(places):
        raise table.fault(f"has no scores for {listed(missing)}, which {validation.file} has")
    headings = [plain[place] for place in places if place is not None]
    values = np.stack([sample.columns[name] for name in headings], 1)
    named = [table.entries.get(headings[0]), validation.entries.get(wanted.headings[0])]
    if None not in named and named[0] != named[1]:
        raise table.fault(
            f"has one score a row, and other classes or another order than {validation.file}"
        )
    group = replace(wanted, headings=headings, values=values)
    others = sorted(set(plain) - set(headings))
    shared = find_names(others, validation.header)
    unknown = [name for name, place in zip(others, shared, strict=True) if place is None]
    if extra := [name for name in unknown if closed or _looks_like_class(name, sample, group)]:
        raise table.fault(
            f"has scores for {listed(extra)}, which {validation.file} lacks; "
            f"if that is no class, pass --id {extra[0]!r}"
        )
    return replace(source, group=group)


def _looks_like_class(name: str, sample: Sample, group: ScoreGroup) -> bool:
    values = sample.columns[name][:, None]
    if len(group) == 1 or names_no_class(name):
        return False
    together = np.hstack([group.values, values])
    if (distribution := checks.distribution_among(together)) is not None:
        return bool(distribution[-1] and np.nan_to_num(values).any())
    if score_likeness(group.affix):
        return all(part in clean(name).casefold() for part in group.affix.split())
    return bool(
        checks.resembling(values, group.values)[0] & ~checks.mostly_highest(values, group.values)[0]
    )


def _under_other_headings(
    table: Table, sample: Sample, inputs: str, closed: bool, source: Reading, validation: Origin
) -> Reading:
    """The target is read as if its labels were the classes' names, or else their positions."""
    count = len(source.classes)
    spellings = [source.classes, source.group.names, [str(k) for k in range(count)]]
    for names in [each for each in spellings if len(each) == count]:
        labelled = replace(sample, labels=dict.fromkeys(names, 1))
        readings = candidates(table, labelled, closed)
        how = names is spellings[-1], len(sample.columns) == 1
        found = [
            r for r in readings if (r.places(names) >= 0).all() and _may_match(r, source, *how)
        ]
        if not found and any(r.basis is Basis.NAME and r.labels == names[::-1] for r in readings):
            break  # the target's one score is the other class's
        found = [r for r in found if r.group.vector == source.group.vector is not None] or found
        best = favoured(found, labelled, inputs)
        if len(best) == 1 and not best[0].doubt:
            reading, places = best[0], best[0].places(names)
            if len(reading.classes) != count or len(reading.group) == 1:
                return replace(source, group=reading.group)
            return replace(
                source, group=reading.group[places], classes=_names(reading, source, places)
            )
        if best:
            raise table.fault(best[0].doubt or "has several sets of scores; name one with --scores")
    vectors = [g for g in groups_of(sample.columns, table.entries, True) if g.vector is not None]
    if vectors and len(vectors[0]) != len(source.group):
        return replace(source, group=vectors[0])
    plain = sum(values.ndim == 1 for values in sample.columns.values())
    if is_nameless(source) and 1 < plain != count:
        raise table.fault(f"has {plain} scores a row, but {validation.file} has {count}")
    raise table.fault(
        f"has no scores for {listed(source.group.headings)}, which {validation.file} has; "
        f"its columns are {listed(table.header)}. Rename them, or choose with --scores"
    )


def _may_match(reading: Reading, source: Reading, by_position: bool, is_only_column: bool) -> bool:
    """Two sets of names that differ are never paired off by their order."""
    if (len(reading.group) == 1) != (len(source.group) == 1):
        return False
    if len(source.group) > 1:
        if by_position:
            return is_nameless(reading) or (
                is_nameless(source) and source.basis is not Basis.VALUES
            )
        return reading.basis >= Basis.NUMBER and not is_nameless(reading)
    if not by_position:
        return reading.basis is Basis.NAME and find_names(reading.labels[1:], source.classes) == [1]
    # A heading such as "score" or "logits" names no class.
    ours, theirs = (score_likeness(each.group.headings[0]) for each in (reading, source))
    return reading.labels[1] == "1" and (ours == 2 or (theirs == 2 and is_only_column))


def _names(reading: Reading, source: Reading, places: np.ndarray) -> list[str]:
    """The target may name classes that the validation file only numbers."""
    numbers_only = source.group.vector is not None and all(map(str.isdecimal, source.classes))
    return (
        [reading.classes[place] for place in places]
        if numbers_only and not is_nameless(reading)
        else source.classes
    )
