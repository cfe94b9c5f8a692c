"""Refuse settings that are out of range, and those that would silently do nothing."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from .settings import DataSettings, Phase, Study

Faults = Iterator[tuple[str, str]]  # a key, and what is wrong with it

POSITIVE = (
    "workers",
    *(f"data.{key}" for key in ("image_size", "source_rows", "target_rows")),
    *(f"train.{key}" for key in ("epochs", "batch_size", "learning_rate")),
    *(f"finetune.{key}" for key in ("epochs", "batch_size", "learning_rate")),
    *(f"stream.{key}" for key in ("steps", "batch_size", "period", "alpha")),
)
NOT_NEGATIVE = (
    "data.noise",
    "train.momentum",
    "train.weight_decay",
    "finetune.momentum",
    "finetune.weight_decay",
)
OPTIMIZER_KEYS = ("optimizer", "learning_rate", "momentum", "weight_decay", "schedule")


def check_limits(study: Study) -> None:
    for faults in (_out_of_range, _bad_lists, _without_effect):
        for key, problem in faults(study):
            raise ValueError(f"{key}: {problem}")


def _out_of_range(study: Study) -> Faults:
    for key in POSITIVE + NOT_NEGATIVE:
        value = attrgetter(key)(study)
        if value is not None and not (0 < value < math.inf or (value == 0 and key in NOT_NEGATIVE)):
            yield key, f"must be {'above' if key in POSITIVE else 'at least'} 0, but is {value}"
    if not 0 < study.data.validation_share < 1:
        yield "data.validation_share", "must be between 0 and 1"
    if not all(0 <= seed < 2**32 for seed in study.seed_list()):
        yield "seeds", "must be from 0 to 2**32 - 1"


def _bad_lists(study: Study) -> Faults:
    for side, sweeps in (("source", study.source), ("target", study.target)):
        for sweep in sweeps:
            if bool(sweep.values) == (sweep.kind == "none"):
                yield side, f"{sweep.kind} {'takes no' if sweep.values else 'needs'} values"
            if sweep.label is not None and sweep.kind not in ("tweak-one", "knock-out"):
                yield side, f"{sweep.kind} takes no label"
    lists: dict[str, list[Any]] = {
        "seeds": study.seed_list(),
        "estimators": study.estimators or ["default"],
        "corrections": study.corrections,
        "changes": study.changes,
        "source": [(shift.kind, shift.value) for shift in study.sources()],
        "target": [
            *((shift.kind, shift.value) for shift in study.targets()),
            *study.stream.patterns,
        ],
    }
    for key, items in lists.items():
        if not items:
            yield key, "needs at least one entry"
        if len(set(items)) < len(items):
            yield key, "repeats an entry"


def _without_effect(study: Study) -> Faults:
    if study.data.noise and study.data.name != "digits":
        yield "data.noise", "applies only to digits"
    if study.changes != ["none"] and not study.target:
        yield "changes", "apply only to the shifts under target"
    if study.data.image_size and study.data.name != "folder":
        yield "data.image_size", "applies only to folder"
    if study.datamodule and study.data.name != DataSettings.name:
        yield "data.name", "cannot be given with datamodule"
    if study.module and study.network != Study.network:
        yield "network", "cannot be given with module"
    for name, phase in (("train", study.train), ("finetune", study.finetune)):
        if phase.init_args and not study.module:
            yield f"{name}.init_args", "applies only with module"
        if phase.momentum and phase.optimizer != "sgd":
            yield f"{name}.momentum", "applies only to sgd"
        for key in OPTIMIZER_KEYS:
            if study.module and getattr(phase, key) != getattr(Phase, key):
                yield f"{name}.{key}", f"does not reach your module; use {name}.init_args"
