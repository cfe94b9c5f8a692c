"""The `labelshift` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import codecs
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__

EXTRAS = {
    "matplotlib": "plots",
    "pyarrow": "tables",
    **dict.fromkeys(
        ("joblib", "jsonargparse", "pandas", "PIL", "sklearn", "torchvision"), "experiments"
    ),
}
PLOT_ENDINGS = (".png", ".svg", ".pdf")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may not take every class name
    try:
        options.command(options)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRAS:
            raise
        extra = EXTRAS[package] if options.command is _estimate else "experiments"
        return _fail(f'{package} is missing: pip install "labelshift-torch[{extra}]"')
    except (ValueError, OSError) as error:
        if options.traceback:
            raise
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print("labelshift:", " ".join(message.split()), file=sys.stderr)
    return 1


def _demo(options: argparse.Namespace) -> None:
    _check_output(options.plot, "--plot", PLOT_ENDINGS)
    from .experiments.demo import run_demo

    run_demo(options.seed, options.plot)


def _run(options: argparse.Namespace) -> None:
    from .experiments.config import describe_keys, read_study

    if options.keys:
        print(describe_keys())
        return
    if options.config is None:
        raise ValueError("run needs a config file, as in: labelshift run configs/digits.yaml")
    from .experiments.runner import run_study
    from .experiments.summary import summarise

    sys.path.append(os.getcwd())  # so that a class path finds the user's own files
    study = read_study(options.config, options.overrides)
    print(summarise(run_study(study)))
    print(f"Results and figures are in {study.output}")


def _estimate(options: argparse.Namespace) -> None:
    from .files.corrected import ENDINGS, write_corrected
    from .files.pair import FilePair, open_outputs

    paths = (options.validation, options.target)
    _check_output(options.corrected, "--corrected", ENDINGS, paths)
    _check_output(options.plot, "--plot", PLOT_ENDINGS)
    if options.plot:
        from .plots import new_figure, plot_mix, save_figure

        figure = new_figure()  # before the reading, in case matplotlib is missing
    validation, target = (open_outputs(path, options.id, options.encoding) for path in paths)
    pair = FilePair(validation, target, options.inputs)
    # The report's tests and the calibration need a sample of rows; the weights alone may not.
    keep_rows = bool(options.corrected) or not options.json
    found = pair.estimate(options.method, options.train_prior, options.seed, keep_rows)
    if options.corrected:
        write_corrected(options.corrected, pair, found)
    if options.plot:
        plot_mix(found, ax=figure.subplots())
        save_figure(figure, options.plot)
    if not options.json:
        print(found.report())
        return
    vectors = {
        key: getattr(found, key).tolist() for key in ("weights", "target_prior", "source_prior")
    }
    details = {key: getattr(found, key) for key in ("method", "num_source", "num_target")}
    unestimated = [pair.classes[index] for index in found.unestimated]
    print(
        json.dumps(
            {
                "version": 1,
                "classes": pair.classes,
                **vectors,
                "unestimated": unestimated,
                **details,
            }
        )
    )


def _check_output(
    path: Path | None, option: str, endings: Sequence[str], inputs: Sequence[Path] = ()
) -> None:
    if path is None:
        return
    if path.suffix.lower() not in endings:
        raise ValueError(f"{option} {path}: the name must end in one of {', '.join(endings)}")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise ValueError(f"{option} {path} would overwrite an input file; choose another name")


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 0 to 2**32 - 1; got {text!r}"
        )
    return int(text)


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("labelshift", description="Estimate and correct label shift.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="fine-tune under label shift on handwritten digits")
    demo.set_defaults(command=_demo)
    demo.add_argument(
        "--seed", type=_seed, default=0, help="also picks the common digit (default: 0)"
    )
    demo.add_argument(
        "--plot",
        type=Path,
        default=Path("labelshift-demo.png"),
        metavar="FILE",
        help="default: %(default)s",
    )

    run = commands.add_parser("run", help="run the study in a YAML config")
    run.set_defaults(command=_run)
    run.add_argument("--keys", action="store_true", help="list every key that a config may hold")
    run.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a YAML file")
    run.add_argument(
        "overrides", nargs=argparse.REMAINDER, help="such as --seeds 5 --train.epochs 3"
    )

    estimate = commands.add_parser("estimate", help="estimate the class mix from saved outputs")
    estimate.set_defaults(command=_estimate)
    add = estimate.add_argument
    add(
        "--validation",
        type=Path,
        required=True,
        metavar="FILE",
        help="scores and labels of held-out source rows: .npz, .csv or .parquet",
    )
    add("--target", type=Path, required=True, metavar="FILE", help="scores of the target rows")
    add(
        "--method",
        default="auto",
        help="auto (default), bbse, bbse-hard, rlls, kl, mlls, mmd, adversarial or classifier",
    )
    add(
        "--inputs",
        choices=("logits", "probabilities"),
        default="logits",
        help="what the scores are (default: logits, which includes log-probabilities)",
    )
    add(
        "--train-prior",
        type=float,
        nargs="+",
        metavar="SHARE",
        help="the training mix, in the classes' order (default: the validation mix)",
    )
    add("--json", action="store_true", help="print a JSON object in place of the report")
    add(
        "--corrected",
        type=Path,
        metavar="FILE",
        help="write corrected predictions: .csv, .parquet or .npz",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the two mixes: .png, .svg or .pdf")
    add(
        "--id",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column that is no class, to carry through; may be repeated",
    )
    add("--encoding", type=_encoding, default="utf-8", help="of CSV files (default: utf-8)")
    add("--seed", type=_seed, default=0, help="default: 0")
    return parser
