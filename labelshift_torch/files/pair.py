"""A validation file and a target file of one model, read with the same classes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..core.audit import BadRowError
from ..results.estimate import Estimate
from ..results.grouping import estimate_groups
from ..results.statistics import ShiftStatistics
from .columns.choice import choose_reading
from .columns.preview import Sample, labelled_sample, unlabelled_sample
from .columns.target_columns import Origin, matching_reading
from .columns.vocabulary import LABEL_NAMES, TRUTH_NAMES
from .formats import STANDARD_INPUT, open_table
from .formats.numpy_files import ArrayTable, StoredArray
from .outputs import SavedOutputs
from .read_ahead import in_turns
from .spelling import listed
from .table import Table

MOST_GROUPS = 5000  # more are ids or times, and would take minutes


@dataclass(frozen=True)
class ReadOptions:
    """The command's options of the same names."""

    inputs: str = "logits"
    label: str | None = None
    target_label: str | None = None
    scores: Sequence[str] = ()
    classes: Sequence[str] = ()
    ids: Sequence[str] = ()
    encoding: str = "utf-8"
    by: str | None = None


@dataclass(frozen=True)
class FilePair:
    validation: SavedOutputs
    target: SavedOutputs
    inputs: str

    @property
    def classes(self) -> list[str]:
        return self.target.reading.classes

    def statistics(self, method: str, seed: int) -> ShiftStatistics:
        """One pass over both files. Ask for estimates within `located_errors`."""
        statistics = ShiftStatistics(len(self.classes), method, self.inputs, True, seed)
        statistics.names.update(source="validation", target="target")
        keys: set[str | None] = set()
        with closing(in_turns(self.validation.chunks(), self.target.chunks())) as turns:
            for is_target, chunk in turns:
                if is_target:
                    statistics.update_target(chunk.scores, labels=chunk.labels)
                else:
                    statistics.update_source(chunk.scores, chunk.labels)
                keys.update(() if chunk.groups is None else chunk.groups)
                if len(keys) > MOST_GROUPS:
                    raise self.target.table.fault(
                        f"{self.target.by!r} holds over {MOST_GROUPS:,} groups. Name a coarser "
                        "column with --by, such as the month in place of the time"
                    )
        if keys == {None}:
            raise self.target.table.fault(f"{self.target.by!r}, named by --by, is empty")
        return statistics

    def estimate(self, method: str, seed: int, train_prior: Sequence[float] | None) -> Estimate:
        """With the groups' own, and the score columns' names, by which new rows are read."""
        statistics = self.statistics(method, seed)
        found = statistics.estimate(train_prior=train_prior, class_names=self.classes)
        if len(columns := self.target.reading.group.columns) > 1:
            found = replace(found, classes=replace(found.classes, columns=columns))
        if self.target.by is None:
            return found
        return estimate_groups(found, ((c.scores, c.groups) for c in self.target.chunks()))

    @contextmanager
    def located_errors(self) -> Iterator[None]:
        """Words the library's bad rows in terms of the files and the command's options."""
        try:
            yield
        except BadRowError as error:
            file = self.validation if error.argument == "validation" else self.target
            raise file.bad_row(error, error.row) from error


@contextmanager
def open_pair(validation: Path, target: Path, options: ReadOptions) -> Iterator[FilePair]:
    """Finds the scores, classes and labels of both files, from a sample of their rows."""
    if validation == target == STANDARD_INPUT:
        raise ValueError("only one of --validation and --target can be standard input")
    hints = [*LABEL_NAMES, *TRUTH_NAMES, *filter(None, (options.label, options.target_label))]
    with ExitStack() as cleanup:
        tables = [open_table(p, cleanup, options.encoding, hints) for p in (validation, target)]
        yield _pair_of(tables[0], tables[1], options)


def _pair_of(validation: Table, target: Table, options: ReadOptions) -> FilePair:
    label = _label_column(validation, options.label, "--label")
    target_label = options.target_label and _label_column(
        target, options.target_label, "--target-label"
    )
    for name in options.ids:
        if target.find(name) is None:
            validation.require(name, "--id")
    by = group_column(target, options.by)
    named = [named_scores(table, options.scores, by) for table in (validation, target)]
    if options.scores and not any(named):
        validation.require(options.scores[0], "--scores")
    skipped = [*options.ids, label, target_label or label, by or label, *LABEL_NAMES]
    sample = sample_of(validation, named[0], skipped, label)
    target_sample = sample_of(target, named[1], skipped)
    source = choose_reading(validation, sample, options.inputs, bool(named[0]), options.classes)
    origin = Origin(validation.file, validation.header, validation.entries)
    matched = matching_reading(
        target, target_sample, options.inputs, bool(named[1]), source, origin
    )
    return FilePair(
        SavedOutputs(validation, replace(source, classes=matched.classes), label),
        SavedOutputs(target, matched, target_label or None, partly_labelled=True, by=by),
        options.inputs,
    )


def group_column(table: Table, name: str | None) -> str | None:
    return None if name is None else table.require(name, "--by")


def sample_of(
    table: Table, named: Sequence[str], skipped: Sequence[str], label: str | None = None
) -> Sample:
    """Of the `named` score columns, or else of all that are not `skipped`."""
    left_out = {table.find(name) for name in skipped}
    names = named or [name for name in table.header if name not in left_out]
    sample = (
        unlabelled_sample(table, names) if label is None else labelled_sample(table, names, label)
    )
    if others := [name for name in named if name not in sample.columns]:
        raise table.fault(f"--scores names {listed(others)}, which holds no numbers")
    if len(named) > 1 and any(values.ndim > 1 for values in sample.columns.values()):
        raise table.fault("--scores must name one column for each class, or one column of lists")
    return sample


def _label_column(table: Table, name: str | None, option: str) -> str:
    if name is not None:
        if isinstance(table, ArrayTable) and name.lower().endswith(".npy"):
            table.attach(name, StoredArray(Path(name), name))
            return name
        return table.require(name, option)
    found = [column for name in (*LABEL_NAMES, *TRUTH_NAMES) if (column := table.find(name))]
    if len(found) > 1:
        raise table.fault(f"the true class could be in {listed(found)}; name it with {option}")
    if not found and isinstance(table, ArrayTable):
        raise table.fault(
            f"needs an array named 'labels', but holds {listed(table.header)}. "
            f"Name another, or an .npy file of labels, with {option}"
        )
    if not found:
        raise table.fault(
            "needs a column headed 'label', with each row's true class; "
            f"or name one of {listed(table.header, 12)} with {option}"
        )
    return found[0]


def named_scores(table: Table, patterns: Sequence[str], by: str | None) -> list[str]:
    """The columns that --scores names. A file that has none of them is matched to the other."""
    header, exact = [name for name in table.header if name != by], set(table.header)
    matches = [[p] if p in exact else [n for n in header if fnmatchcase(n, p)] for p in patterns]
    if not any(matches) and not any(map(table.find, patterns)):
        return []
    columns = [
        name
        for pattern, names in zip(patterns, matches, strict=True)
        for name in names or [table.require(pattern, "--scores")]
    ]
    if by in columns:
        raise ValueError(f"{by!r} is named by both --scores and --by")
    if len(set(columns)) < len(columns):
        raise ValueError(f"--scores names {max(columns, key=columns.count)!r} twice")
    return columns
