"""A small table of costs: a row for each true class, and a column for each choice."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .columns.readings import Reading
from .formats import open_table
from .formats.numpy_files import ArrayTable
from .spelling import clean, label_text
from .table import FileError, Table


class Costs(NamedTuple):
    choices: list[str]  # the classes, and then any further choices
    matrix: np.ndarray  # [K, choices]


def read_costs(path: Path, reading: Reading, encoding: str) -> Costs:
    """The first column names the true class. One other column is the cost of missing each."""
    with ExitStack() as cleanup:
        table = open_table(path, cleanup, encoding)
        first, *headings = table.header
        if isinstance(table, ArrayTable) or not headings or _holds_vectors(table, first):
            raise table.fault(
                "--costs needs a table with a column of true classes, and then a column of costs "
                "for each choice"
            )
        names, parts = [], []
        for batch in table.batches():
            distinct, codes = table.coded(batch, first)
            names += [label_text(distinct[code]) for code in codes]
            if len(names) > 2 * len(reading.classes):
                raise table.fault("has more rows than classes; --costs takes one for each")
            parts.append(table.scores(batch, headings))
    rows = reading.order_of(names, f"{table.file}: the first column, of true classes,")
    matrix = np.concatenate(parts).astype(float)[rows]
    if not np.isfinite(matrix).all():
        raise FileError(table.file, "costs must be finite; give a forbidden choice a large cost")
    places = reading.places(headings)
    if len(headings) == 1 and places[0] < 0:
        return Costs(reading.classes, matrix * (1 - np.eye(len(rows))))
    known, further = (places >= 0).nonzero()[0], (places < 0).nonzero()[0]
    named = headings if len(known) < len(rows) else [headings[place] for place in known]
    columns = known[reading.order_of(named, f"{table.file}: the header")]
    choices = [*reading.classes, *(clean(headings[place]) for place in further)]
    return Costs(choices, matrix[:, [*columns, *further]])


def _holds_vectors(table: Table, name: str) -> bool:
    return any(values.ndim > 1 for values in table.numbers_in(table.head, [name]).values())
