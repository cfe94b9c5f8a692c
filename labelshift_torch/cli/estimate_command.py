"""`labelshift estimate`: read two files, estimate, and write what was asked for."""

import argparse
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .options import PLOT_ENDINGS, check_output, encoding, seed, share

if TYPE_CHECKING:
    from ..files.pair import FilePair
    from ..results.estimate import Estimate

CORRECTED_ENDINGS = (".csv", ".parquet", ".npz")


def run(options: argparse.Namespace) -> None:
    from ..files.pair import ReadOptions, open_pair

    _check_outputs(options)
    reading = ReadOptions(**{key: getattr(options, key) for key in ReadOptions.__annotations__})
    with open_pair(options.validation, options.target, reading) as pair, pair.located_errors():
        found = _estimate(pair, options)
        _write_outputs(pair, found, options)


def _check_outputs(options: argparse.Namespace) -> None:
    inputs = (options.validation, options.target)
    check_output(options.corrected, "--corrected", CORRECTED_ENDINGS, inputs)
    check_output(options.plot, "--plot", PLOT_ENDINGS)
    if options.plot:
        import_module("matplotlib.figure")
    if options.corrected and options.corrected.suffix.lower() != ".npz":
        import_module("pyarrow")


def _estimate(pair: "FilePair", options: argparse.Namespace) -> "Estimate":
    train_prior = _train_prior(options.train_prior, pair) if options.train_prior else None
    statistics = pair.statistics(options.method, options.seed)
    return statistics.estimate(train_prior=train_prior, class_names=pair.classes)


def _train_prior(shares: Sequence[tuple[str | None, float]], pair: "FilePair") -> list[float]:
    from ..core.inputs import as_prior

    names = [name for name, _ in shares if name is not None]
    values = [value for _, value in shares]
    if 0 < len(names) < len(shares):
        raise ValueError("--train-prior must name the class of every share, or of none")
    if names:
        values = [values[place] for place in pair.class_order(names, "--train-prior")]
    as_prior(values, "--train-prior", len(pair.classes))
    return values


def _write_outputs(pair: "FilePair", found: "Estimate", options: argparse.Namespace) -> None:
    from ..files.corrected import write_corrected
    from ..files.json_output import json_object

    text = json.dumps(json_object(pair, found), allow_nan=False) if options.json else found.report()
    if options.corrected:
        write_corrected(options.corrected, pair, found)
    if options.plot:
        from ..plots import new_figure, plot_mix, save_figure

        figure = new_figure()
        plot_mix(found, ax=figure.subplots())
        save_figure(figure, options.plot)
    print(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    add = parser.add_argument_group(
        "files",
        "CSV or JSON Lines (perhaps compressed), Parquet, a folder of parts, .xlsx, .npz, .npy, "
        "or - for standard input",
    ).add_argument
    add(
        "--validation",
        type=Path,
        required=True,
        metavar="FILE",
        help="scores and labels of held-out source rows",
    )
    add("--target", type=Path, required=True, metavar="FILE", help="scores of the target rows")
    add(
        "--inputs",
        choices=("logits", "probabilities"),
        default="logits",
        help="what the scores are (default: logits, which includes log-probabilities)",
    )
    add("--encoding", type=encoding, default="utf-8", help="of text files (default: utf-8)")

    add = parser.add_argument_group(
        "columns", "needed only where the files leave doubt"
    ).add_argument
    add("--label", metavar="COLUMN", help="the validation rows' true class (default: label)")
    add("--scores", **several, metavar="COLUMN", help="the score columns; * matches anything")
    add("--classes", **several, metavar="NAME", help="each score's class, in order")
    add("--id", **several, dest="ids", metavar="COLUMN", help="columns that are no class")

    add = parser.add_argument_group("estimate").add_argument
    add(
        "--method",
        default="auto",
        help="auto (default), bbse, bbse-hard, rlls, kl, mlls, mmd, adversarial or classifier",
    )
    add(
        "--train-prior",
        **several,
        type=share,
        metavar="[CLASS=]SHARE",
        help="the training mix, as shares or counts (default: the validation mix)",
    )
    add(
        "--target-label",
        metavar="COLUMN",
        help="the true class of a random few target rows, and empty for the others",
    )
    add("--seed", type=seed, default=0, help="default: 0")

    add = parser.add_argument_group("outputs").add_argument
    add("--json", action="store_true", help="print a JSON object in place of the report")
    add(
        "--corrected",
        type=Path,
        metavar="FILE",
        help="write corrected predictions: .csv, .parquet or .npz",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the two mixes: .png, .svg or .pdf")
