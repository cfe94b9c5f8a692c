"""A file of new rows, read with the classes of a saved estimate in place of a validation file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ..core.classes import Classes
from .columns.affixes import ScoreGroup
from .columns.readings import Basis, Reading
from .columns.target_columns import Origin, matching_reading
from .columns.vocabulary import LABEL_NAMES, TRUTH_NAMES
from .formats import open_table
from .outputs import ROW_FAULTS, SavedOutputs
from .pair import ReadOptions, group_column, named_scores, sample_of
from .table import FileError


@contextmanager
def open_new_rows(
    path: Path, classes: Classes, saved: Path, options: ReadOptions
) -> Iterator[SavedOutputs]:
    with ExitStack() as cleanup:
        table = open_table(path, cleanup, options.encoding, [*LABEL_NAMES, *TRUTH_NAMES])
        ids = [table.require(name, "--id") for name in options.ids]
        by = group_column(table, options.by)
        named = named_scores(table, options.scores, by)
        if options.scores and not named:
            table.require(options.scores[0], "--scores")
        sample = sample_of(table, named, [*ids, *filter(None, [by]), *LABEL_NAMES, *TRUTH_NAMES])
        origin, errors = Origin(str(saved), [], {}), []
        for source in _saved_readings(classes, bool(named)):
            try:
                found = matching_reading(table, sample, options.inputs, bool(named), source, origin)
                break
            except FileError as error:
                errors.append(error)
        else:
            raise errors[0]
        faults = ROW_FAULTS | {
            "not_logits": f"the scores are probabilities, but {saved} was made from logits",
            "not_probabilities": f"this row is negative or does not sum to 1, but {saved} was "
            "made from probabilities",
        }
        yield SavedOutputs(table, found, None, by=by, faults=faults)


def _saved_readings(classes: Classes, named: bool) -> Iterator[Reading]:
    """An estimate of two classes does not record whether it was made from one score or two."""
    names = classes.shown
    one_score = "score" if named else names[1]  # a column of any name passes for "score"
    for headings in [classes.columns or names] + [[one_score]] * (classes.count == 2):
        group = ScoreGroup(headings, headings, "", np.empty((0, len(headings))))
        yield Reading(group, names, names, Basis.NAME)
