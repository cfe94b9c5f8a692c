"""What `estimate` and `apply` share: the options on each target row, and their outcome in words."""

import argparse
import textwrap
from collections import deque
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .options import check_output, encoding, fraction

if TYPE_CHECKING:
    from ..files.costs import Costs
    from ..files.decider import Decider
    from ..files.outputs import SavedOutputs
    from ..results.estimate import Estimate

CORRECTED_ENDINGS = (".csv", ".parquet", ".npz")
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
FORMATS = (
    "CSV or JSON Lines (perhaps compressed), Parquet, a folder of parts, .xlsx, .npz, .npy, "
    "or - for standard input"
)


def add_target_options(files: Any, columns: Any) -> None:
    add = files.add_argument
    add("--target", type=Path, required=True, metavar="FILE", help="scores of the target rows")
    add("--encoding", type=encoding, default="utf-8", help="of text files (default: utf-8)")
    add("--by", metavar="COLUMN", help="each target row's site, month or other group")
    add = columns.add_argument
    add("--scores", **SEVERAL, metavar="COLUMN", help="the score columns; * matches anything")
    add("--id", **SEVERAL, dest="ids", metavar="COLUMN", help="columns that are no class")


def add_decision_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decisions", "each adds a column to --corrected")
    group.add_argument(
        "--costs",
        type=Path,
        metavar="FILE",
        help="choose by least cost; a table with a row per true class and a column per choice",
    )
    aims = group.add_mutually_exclusive_group()
    for aim in ("precision", "recall"):
        text = f"of two classes, flag the second with this {aim}"
        aims.add_argument(f"--{aim}", type=fraction, metavar="AIM", help=text)
    text = "give each row a set that holds its class with this chance"
    group.add_argument("--sets", type=fraction, metavar="LEVEL", help=text)
    group.add_argument("--each-class", action="store_true", help="hold --sets within every class")


def check_decisions(options: argparse.Namespace, inputs: list[Path | None]) -> None:
    from ..decisions.sets import LEVELS

    check_output(options.corrected, "--corrected", CORRECTED_ENDINGS, inputs)
    if options.corrected and options.corrected.suffix.lower() != ".npz":
        import_module("pyarrow")
    if options.each_class and not options.sets:
        raise ValueError("--each-class needs a level, as in --sets 0.9")
    if options.sets and options.sets > LEVELS[-1]:
        raise ValueError(f"--sets can be at most {LEVELS[-1]}")


def _aim(options: argparse.Namespace) -> dict[str, float]:
    return {name: value for name in ("precision", "recall") if (value := getattr(options, name))}


def checked_costs(target: "SavedOutputs", options: argparse.Namespace) -> "Costs | None":
    """The checks that need the classes, but none of the work."""
    from ..files.costs import read_costs

    if _aim(options) and (count := len(target.reading.classes)) != 2:
        raise ValueError(
            f"--precision and --recall are for two classes, and there are {count}. Use --costs"
        )
    return read_costs(options.costs, target.reading, options.encoding) if options.costs else None


def decide(
    found: "Estimate", target: "SavedOutputs", costs: "Costs | None", options: argparse.Namespace
) -> "Decider":
    """One more pass over the target, if --corrected or a decision needs it."""
    from ..files.corrected import write_corrected
    from ..files.decider import Decider

    decider = Decider(found, costs, _aim(options), options.sets, options.each_class)
    if options.corrected:
        write_corrected(options.corrected, target, decider.predictions(target, carry=True))
    elif costs or decider.aim or options.sets:
        deque(decider.predictions(target, carry=False), maxlen=0)
    return decider


def in_words(decider: "Decider", target: "SavedOutputs", pooled_rows: int) -> list[str]:
    """A paragraph for each decision, and one on the rows that are in no known group."""
    from ..results.report import LINE_WIDTH

    summary, texts = decider.summary(), []
    if pooled_rows:
        cause = "without --by" if target.by is None else "as they are in no known group"
        texts.append(f"{pooled_rows:,} rows take the pooled mix, {cause}.")
    if costs := summary.get("costs"):
        texts.append(
            f"Least cost: {_most_chosen(costs['rows'])}. A row should cost "
            f"{costs['expected_cost']:.3g}, against {costs['expected_cost_as_is']:.3g} with the "
            "model's own predictions."
        )
    if threshold := summary.get("threshold"):
        texts.append(_threshold(threshold, _score_name(target, decider.found.inputs)))
    if sets := summary.get("prediction_sets"):
        within = " within each class" if sets["each_class"] else ""
        texts.append(
            f"Prediction sets at {sets['level'] * 100:g}%{within}: {sets['mean_size']:.2f} classes "
            f"a row on average, and {sets['empty']:,} empty sets."
        )
    return [textwrap.fill(text, LINE_WIDTH) for text in texts]


def _most_chosen(rows: dict[str, int]) -> str:
    from ..results.report import MOST_NAMES
    from ..results.summary import printable

    counts = sorted(((n, name) for name, n in rows.items() if n), reverse=True)
    rest = sum(n for n, _ in counts[MOST_NAMES:])
    parts = [f"{n:,} rows to {printable(name)}" for n, name in counts[:MOST_NAMES]]
    return ", ".join(parts + [f"{rest:,} to others"] * bool(rest))


def _score_name(target: "SavedOutputs", inputs: str) -> str:
    group = target.reading.group
    names = [
        repr(h) if group.vector is None else f"{group.vector!r}[{h!r}]" for h in group.headings
    ]
    return " - ".join(names[::-1]) if inputs == "logits" else names[-1]


def _threshold(threshold: dict[str, Any], score: str) -> str:
    from ..files.spelling import listed

    rule = (
        f"{score} >= {threshold['cut']:.7g}, for an expected precision of "
        f"{threshold['precision']:.1%} and recall of {threshold['recall']:.1%}"
    )
    start = f"Threshold: {threshold['flagged']:,} rows are flagged as {threshold['class']!r}"
    if not threshold["groups"]:
        return f"{start} by {rule}."
    text = f"{start} by each group's own cut, which --json lists. One cut for all would be {rule}."
    if without := [name for name, own in threshold["groups"].items() if own["cut"] is None]:
        text += f" No cut meets the aim in {listed(without)}, so no row there is flagged."
    return text
