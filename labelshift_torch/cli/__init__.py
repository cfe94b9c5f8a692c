"""The `labelshift` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from . import apply_command, estimate_command
from .options import PLOT_ENDINGS, check_output, seed

EXTRAS = {
    "matplotlib": "plots",
    "openpyxl": "tables",
    "pyarrow": "tables",
    **dict.fromkeys(
        ("joblib", "jsonargparse", "pandas", "PIL", "sklearn", "torchvision"), "experiments"
    ),
}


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
        extra = "experiments" if options.command in (_demo, _run) else EXTRAS[package]
        return _fail(f'{package} is missing: pip install "labelshift-torch[{extra}]"')
    except (ValueError, OSError) as error:
        if options.traceback:
            raise
        if isinstance(error, OSError) and error.filename and error.strerror:
            return _fail(f"{error.filename}: {error.strerror}")
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print("labelshift:", " ".join(message.split()), file=sys.stderr)
    return 1


def _demo(options: argparse.Namespace) -> None:
    check_output(options.plot, "--plot", PLOT_ENDINGS)
    from ..experiments.demo import run_demo

    run_demo(options.seed, options.plot)


def _run(options: argparse.Namespace) -> None:
    from ..experiments.config import describe_keys, read_study

    if options.keys:
        print(describe_keys())
        return
    if options.config is None:
        raise ValueError("run needs a config file, as in: labelshift run configs/digits.yaml")
    from ..experiments.runner import run_study
    from ..experiments.summary import summarise

    sys.path.append(os.getcwd())  # so that a class path finds the user's own files
    study = read_study(options.config, options.overrides)
    print(summarise(run_study(study)))
    print(f"Results and figures are in {study.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("labelshift", description="Estimate and correct label shift.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="a new mix and a new camera, on handwritten digits")
    demo.set_defaults(command=_demo)
    demo.add_argument(
        "--seed", type=seed, default=0, help="also picks the common digit (default: 0)"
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

    estimate_command.add_options(
        commands.add_parser("estimate", help="estimate the class mix from saved outputs")
    )
    apply_command.add_options(
        commands.add_parser("apply", help="correct new rows by a saved estimate")
    )
    return parser
