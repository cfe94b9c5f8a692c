"""A validation file and a target file of one model, read with the same classes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..core.audit import BadRowError
from ..results.statistics import ShiftStatistics
from .columns.choice import choose_reading
from .columns.preview import Sample, labelled_sample, unlabelled_sample
from .columns.target_columns import matching_reading
from .columns.vocabulary import LABEL_NAMES, TRUTH_NAMES
from .formats import STANDARD_INPUT, open_table
from .formats.numpy_files import ArrayTable, StoredArray
from .outputs import SavedOutputs
from .spelling import listed
from .table import Table

ROW_FAULTS = {
    "not_finite": "this row holds NaN or infinity. Drop it, or mend what produced it",
    "not_probabilities": "this row is negative or does not sum to 1, but --inputs is probabilities."
    " Pass --inputs logits for logits or log-probabilities, and save probabilities with more "
    "decimals. Multi-label scores need an estimate for each label, with --scores and --label",
    "not_logits": "the scores are probabilities, not logits. Pass --inputs probabilities",
}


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


@dataclass(frozen=True)
class FilePair:
    validation: SavedOutputs
    target: SavedOutputs
    inputs: str

    @property
    def classes(self) -> list[str]:
        return self.target.reading.classes

    def class_order(self, names: Sequence[str], option: str) -> list[int]:
        """Where each class stands in `names`, which must name every class once."""
        places = self.target.reading.places(names).tolist()
        unknown = [name for name, place in zip(names, places, strict=True) if place < 0]
        if unknown or sorted(places) != list(range(len(self.classes))):
            raise ValueError(
                f"{option} must name each of {listed(self.classes)} once; "
                f"got {listed(unknown or names)}"
            )
        return sorted(range(len(places)), key=places.__getitem__)

    def statistics(self, method: str, seed: int) -> ShiftStatistics:
        """One pass over both files. Ask for estimates within `located_errors`."""
        statistics = ShiftStatistics(len(self.classes), method, self.inputs, True, seed)
        statistics.names.update(source="validation", target="target")
        for chunk in self.validation.chunks():
            statistics.update_source(chunk.scores, chunk.labels)
        for chunk in self.target.chunks():
            statistics.update_target(chunk.scores, labels=chunk.labels)
        return statistics

    @contextmanager
    def located_errors(self) -> Iterator[None]:
        """Words the library's bad rows in terms of the files and the command's options."""
        try:
            yield
        except BadRowError as error:
            file = self.validation if error.argument == "validation" else self.target
            raise file.fault(ROW_FAULTS.get(error.kind, str(error)), error.row) from error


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
    named = [_named_scores(table, options.scores) for table in (validation, target)]
    if options.scores and not any(named):
        validation.require(options.scores[0], "--scores")
    skipped = [*options.ids, label, target_label or label, *LABEL_NAMES]
    names = [
        scores or _without(table, skipped)
        for table, scores in zip((validation, target), named, strict=True)
    ]
    sample = _all_numeric(labelled_sample(validation, names[0], label), validation, named[0])
    target_sample = _all_numeric(unlabelled_sample(target, names[1]), target, named[1])
    source = choose_reading(validation, sample, options.inputs, bool(named[0]), options.classes)
    matched = matching_reading(
        target, target_sample, options.inputs, bool(named[1]), source, validation
    )
    return FilePair(
        SavedOutputs(validation, replace(source, classes=matched.classes), label),
        SavedOutputs(target, matched, target_label or None, partly_labelled=True),
        options.inputs,
    )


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


def _named_scores(table: Table, patterns: Sequence[str]) -> list[str]:
    """The columns that --scores names. A file that has none of them is matched to the other."""
    header, exact = table.header, set(table.header)
    matches = [[p] if p in exact else [n for n in header if fnmatchcase(n, p)] for p in patterns]
    if not any(matches) and not any(map(table.find, patterns)):
        return []
    columns = [
        name
        for pattern, names in zip(patterns, matches, strict=True)
        for name in names or [table.require(pattern, "--scores")]
    ]
    if len(set(columns)) < len(columns):
        raise ValueError(f"--scores names {max(columns, key=columns.count)!r} twice")
    return columns


def _without(table: Table, names: Sequence[str]) -> list[str]:
    skipped = {table.find(name) for name in names}
    return [name for name in table.header if name not in skipped]


def _all_numeric(sample: Sample, table: Table, named: Sequence[str]) -> Sample:
    if others := [name for name in named if name not in sample.columns]:
        raise table.fault(f"--scores names {listed(others)}, which holds no numbers")
    if len(named) > 1 and any(values.ndim > 1 for values in sample.columns.values()):
        raise table.fault("--scores must name one column for each class, or one column of lists")
    return sample
