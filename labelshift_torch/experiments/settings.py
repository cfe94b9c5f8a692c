"""What a config file may say."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from . import shifts

Correction = Literal[
    "unweighted",
    "extra-epochs",
    "reweighted",
    "corrected",
    "adapted",
    "retrained",
    "true-weights",
    "commonest",
]
Change = Literal["none", "noise", "blur", "contrast", "jpeg", "tint"]
# The corrections that estimate, with the method that each starts from.
DEFAULT_ESTIMATORS = {
    "reweighted": "bbse",
    "corrected": "auto",
    "adapted": "auto",
    "retrained": "auto",
}
USUAL_CORRECTIONS: tuple[Correction, ...] = (
    "unweighted", "extra-epochs", "reweighted", "corrected", "true-weights", "commonest",
)  # fmt: skip
ClassPath = dict[str, Any]  # {"class_path": ..., "init_args": {...}}


@dataclass
class DataSettings:
    """The data set and its splits.

    Args:
        name: A built-in data set, or `folder` for images in `root`.
        root: Where the files are, or are downloaded to.
        download: Whether torchvision may download.
        image_size: For `folder`: crop to a square and resize to this side.
        noise: For `digits`: the deviation of added noise, with pixels from 0 to 1.
        source_rows: At most this many training and validation rows together.
        validation_share: The share of the source rows kept for validation.
        target_rows: Rows of each target. Null takes as many as there are without repeats.
    """

    name: Literal["digits", "cifar10", "cifar100", "mnist", "fashion-mnist", "folder"] = "digits"
    root: str = "data"
    download: bool = True
    image_size: int | None = None
    noise: float = 0.0
    source_rows: int | None = None
    validation_share: float = 0.2
    target_rows: int | None = None


@dataclass
class Phase:
    """One run of `Trainer.fit`.

    Args:
        schedule: `decay` falls linearly to 0; `one-cycle` first rises for a fifth of the steps.
        momentum: For `sgd`.
        augment: Shift and mirror the images at random.
        init_args: For your own `module`: its arguments that differ in this phase.
    """

    epochs: int = 2
    batch_size: int = 128
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 0.003
    momentum: float = 0.0
    weight_decay: float = 0.0
    schedule: Literal["decay", "one-cycle", "constant"] = "decay"
    augment: bool = False
    init_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Shift:
    """One kind of shift at one strength."""

    kind: str = "none"
    value: float | None = None
    label: int | None = None

    def mix(self, num_classes: int, seed: int, side: Literal["source", "target"]) -> Tensor | None:
        """The class mix for this seed, or None where the rows keep the mix they have."""
        if self.value is None:
            return None
        label = seed % num_classes if self.label is None else self.label
        if self.kind == "tweak-one":
            return shifts.tweak_one(num_classes, self.value, label)
        if self.kind == "knock-out":
            return shifts.knock_out(num_classes, self.value, label)
        if self.kind == "long-tail":
            return shifts.long_tail(num_classes, self.value)
        rng = np.random.default_rng([seed, 1 if side == "source" else 2])
        return shifts.dirichlet(num_classes, self.value, rng)


@dataclass
class Sweep:
    """One kind of shift at several strengths.

    Args:
        values: rho for tweak-one, alpha for dirichlet, the fraction for knock-out, and the ratio
            for long-tail.
        label: The class of tweak-one and knock-out. Null takes the classes in turn, by seed.
    """

    kind: Literal["none", "tweak-one", "dirichlet", "knock-out", "long-tail"]
    values: list[float] = field(default_factory=list)
    label: int | None = None

    def shifts(self) -> list[Shift]:
        return [Shift(self.kind, value, self.label) for value in self.values] or [Shift()]


@dataclass
class Reweighting:
    """How fine-tuning uses the weights; see `LabelShiftCallback`.

    Args:
        loss: Weight each row's loss, or train with the logit-adjusted loss.
        shrink: Shrink estimated weights toward 1 by their own noise.
    """

    loss: Literal["weighted", "logits"] = "weighted"
    shrink: bool = True

    @property
    def reweight(self) -> bool | str:
        return self.loss == "weighted" or self.loss


@dataclass
class Stream:
    """Batches whose mix moves between Dirichlet draws, for `PriorTracker` to follow.

    Args:
        patterns: `drift` glides from each mix to the next, and `jumps` switches at once.
        period: Steps from one mix to the next.
    """

    patterns: list[Literal["drift", "jumps"]] = field(default_factory=list)
    steps: int = 1000
    batch_size: int = 10
    period: int = 250
    alpha: float = 1.0


@dataclass
class Study:
    """A whole study.

    Args:
        network: The built-in network, unless `module` is given.
        source: Shifts of the training and validation rows. Each trains its own base model.
        target: Shifts of the target rows.
        changes: Changes of the target's images. Each meets each target.
        estimators: Names that `method=` takes. With none, each correction uses its default.
        seeds: How many seeds, counting from 0, or a list of them.
        output: The folder for results. Null means results/NAME for NAME.yaml.
        workers: Processes that run trials side by side.
    """

    data: DataSettings = field(default_factory=DataSettings)
    network: Literal["mlp", "cnn", "resnet"] = "mlp"
    train: Phase = field(default_factory=Phase)
    finetune: Phase = field(default_factory=Phase)
    reweighting: Reweighting = field(default_factory=Reweighting)
    source: list[Sweep] = field(default_factory=list)
    target: list[Sweep] = field(default_factory=list)
    changes: list[Change] = field(default_factory=lambda: ["none"])
    stream: Stream = field(default_factory=Stream)
    estimators: list[str] = field(default_factory=list)
    corrections: list[Correction] = field(default_factory=lambda: list(USUAL_CORRECTIONS))
    seeds: int | list[int] = 3
    output: str | None = None
    workers: int = 1
    module: ClassPath | None = None
    datamodule: ClassPath | None = None
    trainer: dict[str, Any] = field(default_factory=dict)

    def seed_list(self) -> list[int]:
        return list(range(self.seeds)) if isinstance(self.seeds, int) else self.seeds

    def sources(self) -> list[Shift]:
        return [shift for sweep in self.source for shift in sweep.shifts()] or [Shift()]

    def targets(self) -> list[Shift]:
        return [shift for sweep in self.target for shift in sweep.shifts()]

    def methods(self, correction: str) -> Sequence[str | None]:
        if correction not in DEFAULT_ESTIMATORS:
            return [None]
        return self.estimators or [DEFAULT_ESTIMATORS[correction]]
