"""Read a study from YAML and overrides with jsonargparse, the library behind LightningCLI."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from .limits import check_limits
from .settings import (
    ClassPath,
    DataSettings,
    Phase,
    Reweighting,
    Stream,
    Study,
    Sweep,
)

TRAINER_DEFAULTS = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def read_study(path: str | Path, overrides: Sequence[str] = ()) -> Study:
    """The checked study in a YAML file. `overrides` are as in `["--train.epochs", "3"]`."""
    if not Path(path).is_file():
        raise ValueError(f"{path}: no such config file")
    parser = _parser()
    try:
        parsed = parser.parse_args(["--config", str(path), *overrides])
    except ArgumentError as error:
        raise ValueError(f"{path}: {error}") from None
    values = yaml.safe_load(parser.dump(parsed, skip_unset=False))
    for key, kind in (
        ("data", DataSettings),
        ("train", Phase),
        ("finetune", Phase),
        ("reweighting", Reweighting),
        ("stream", Stream),
    ):
        values[key] = kind(**values[key])
    for key in ("source", "target"):
        values[key] = [Sweep(**sweep) for sweep in values[key]]
    values["output"] = values["output"] or str(Path("results", Path(path).stem))
    study = Study(**values)
    check_limits(study)
    return study


def dump_study(study: Study) -> str:
    """YAML with every default filled in, which `read_study` reads back."""
    return yaml.safe_dump(asdict(study), sort_keys=False)


def describe_keys() -> str:
    return _parser().format_help()


def instantiate(base: type, spec: ClassPath, **init_args: Any) -> Any:
    """Build the subclass of `base` that `spec` names, with `init_args` laid over its own."""
    spec = {**spec, "init_args": {**spec.get("init_args", {}), **init_args}}
    parser = _class_parser(base)
    try:
        return parser.instantiate(parser.parse_object({"it": spec})).it
    except ArgumentError as error:
        raise ValueError(f"{spec['class_path']}: {error}") from None


def build_trainer(settings: dict[str, Any], epochs: int) -> Trainer:
    settings = {**TRAINER_DEFAULTS, **settings, "max_epochs": epochs}
    if any(isinstance(value, dict | list) for value in settings.values()):  # may hold class paths
        return instantiate(Trainer, {"class_path": "lightning.pytorch.Trainer"}, **settings)
    return Trainer(**settings)


@cache
def _class_parser(base: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("it", type=base)
    return parser


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="labelshift run", usage="%(prog)s CONFIG [--KEY VALUE ...]", exit_on_error=False
    )
    parser.add_argument("--config", action="config", help="A further file, laid over the first.")
    parser.add_class_arguments(Study, skip={"module", "datamodule", "trainer"})
    parser.add_argument("--module", type=LightningModule | None, help="Your own module.")
    parser.add_argument("--datamodule", type=LightningDataModule | None, help="Your own data.")
    parser.add_class_arguments(Trainer, "trainer", skip={"max_epochs"})
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    return parser
