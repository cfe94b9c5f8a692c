"""`labelshift estimate`: read two files, estimate, and write what was asked for."""

import argparse
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from . import deciding
from .deciding import SEVERAL
from .options import PLOT_ENDINGS, check_output, seed, share

if TYPE_CHECKING:
    from ..files.decider import Decider
    from ..files.pair import FilePair
    from ..results.estimate import Estimate


def run(options: argparse.Namespace) -> None:
    from ..files.pair import ReadOptions, open_pair

    _check_outputs(options)
    reading = ReadOptions(**{key: getattr(options, key) for key in ReadOptions.__annotations__})
    with open_pair(options.validation, options.target, reading) as pair, pair.located_errors():
        costs = deciding.checked_costs(pair.target, options)
        train_prior = _train_prior(options.train_prior, pair) if options.train_prior else None
        found = pair.estimate(options.method, options.seed, train_prior)
        text = _printed(pair, deciding.decide(found, pair.target, costs, options), options.json)
    if options.plot:
        _plot(found, options.plot)
    if options.report:
        found.to_html(options.report)
    if options.save:
        found.save(options.save)
    print(text)


def _check_outputs(options: argparse.Namespace) -> None:
    inputs = [options.validation, options.target, options.costs]
    inputs += [Path(options.label)] if options.label else []  # it may be an .npy file
    deciding.check_decisions(options, inputs)
    check_output(options.plot, "--plot", PLOT_ENDINGS, inputs)
    check_output(options.report, "--report", (".html", ".htm"), inputs)
    check_output(options.save, "--save", (".pt",), inputs)
    if options.plot:
        import_module("matplotlib.figure")


def _train_prior(shares: Sequence[tuple[str | None, float]], pair: "FilePair") -> list[float]:
    from ..core.inputs import as_prior

    names = [name for name, _ in shares if name is not None]
    values = [value for _, value in shares]
    if 0 < len(names) < len(shares):
        raise ValueError("--train-prior must name the class of every share, or of none")
    if names:
        values = [values[place] for place in pair.target.reading.order_of(names, "--train-prior")]
    as_prior(values, "--train-prior", len(pair.classes))
    return values


def _printed(pair: "FilePair", decider: "Decider", as_json: bool) -> str:
    from ..files.json_output import json_object

    found = decider.found
    grouped = sum(group.num_target for group in found.groups.values())
    pooled = found.num_target - grouped if found.groups else 0
    if as_json:
        whole = json_object(pair, found) | {"num_pooled": pooled} | decider.summary()
        return json.dumps(whole, allow_nan=False)
    return "\n\n".join([found.report(), *deciding.in_words(decider, pair.target, pooled)])


def _plot(found: "Estimate", path: Path) -> None:
    from ..plots import new_figure, plot_groups, plot_mix, save_figure

    rows = 2 if found.groups else 1
    figure = new_figure(height=4.0 * rows)
    plot_mix(found, ax=figure.add_subplot(rows, 1, 1))
    if found.groups:
        plot_groups(found, ax=figure.add_subplot(rows, 1, 2))
    save_figure(figure, path)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
    files = parser.add_argument_group("files", deciding.FORMATS)
    columns = parser.add_argument_group("columns", "needed only where the files leave doubt")
    files.add_argument(
        "--validation",
        type=Path,
        required=True,
        metavar="FILE",
        help="scores and labels of held-out source rows",
    )
    deciding.add_target_options(files, columns)
    files.add_argument(
        "--inputs",
        choices=("logits", "probabilities"),
        default="logits",
        help="what the scores are (default: logits, which includes log-probabilities)",
    )
    add = columns.add_argument
    add("--label", metavar="COLUMN", help="the validation rows' true class (default: label)")
    add("--classes", **SEVERAL, metavar="NAME", help="each score's class, in order")

    add = parser.add_argument_group("estimate").add_argument
    add(
        "--method",
        default="auto",
        help="auto (default), bbse, bbse-hard, rlls, kl, mlls, mmd, adversarial or classifier",
    )
    add(
        "--train-prior",
        **SEVERAL,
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

    deciding.add_decision_options(parser)

    add = parser.add_argument_group("outputs").add_argument
    add("--json", action="store_true", help="print a JSON object in place of the report")
    add(
        "--corrected",
        type=Path,
        metavar="FILE",
        help="write corrected predictions: .csv, .parquet or .npz",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the mixes: .png, .svg or .pdf")
    add("--report", type=Path, metavar="FILE", help="write the report as one page: .html")
    add("--save", type=Path, metavar="FILE", help="keep the estimate for labelshift apply: .pt")
