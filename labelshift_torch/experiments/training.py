"""Fit and run a study's model on one seed's splits."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn

from ..core.inputs import as_scores
from ..engine.adapt import adapt
from ..results.estimate import Estimate
from . import datasets
from .batches import Batches
from .classifier import Classifier
from .config import build_trainer, instantiate
from .networks import NETWORKS
from .settings import Phase, Shift, Study
from .splits import Splits, class_mix, split

State = dict[str, Tensor]
Convert = Callable[[Any], Any]  # a batch, to the Trainer's precision


def load_data(study: Study) -> datasets.Data:
    settings = study.data
    if study.datamodule:
        seed_everything(0, verbose=False)  # its loaders may shuffle, and must give the same rows
        return datasets.load_datamodule(instantiate(LightningDataModule, study.datamodule))
    if settings.name == "digits":
        return datasets.load_digits(settings.noise)
    if settings.name == "folder":
        return datasets.load_folder(settings.root, settings.image_size)
    return datasets.load_torchvision(settings.name, settings.root, settings.download)


@dataclass
class Bench:
    """One seed and one source shift: the splits that a base model and all its trials share."""

    study: Study
    data: datasets.Data
    seed: int
    source: Shift

    @cached_property
    def splits(self) -> Splits:
        mix, settings = self.source.mix(self.data.num_classes, self.seed, "source"), self.study.data
        return split(self.data, self.seed, mix, settings.validation_share, settings.source_rows)

    @cached_property
    def train_prior(self) -> np.ndarray:
        return class_mix(self.data, self.splits.train)

    @cached_property
    def device(self) -> torch.device:
        with _quiet():
            return build_trainer(self.study.trainer, 1).strategy.root_device

    def fit(
        self, phase: Phase, start: State | None = None, callbacks: Sequence[Callback] = ()
    ) -> State:
        """Train from `start`, or from scratch. Runs that share a start also share their batches."""
        seed_everything(self.seed if start is None else self.seed ^ 2**31, verbose=False)
        module = self._module(phase, start)
        train = Batches(
            self.data,
            self.splits.train,
            self.device,
            phase.batch_size,
            shuffle=True,
            augment=phase.augment,
        )
        with _quiet():
            trainer = build_trainer(self.study.trainer, phase.epochs)
            trainer.callbacks.extend(callbacks)  # type: ignore[attr-defined]
            trainer.fit(module, train, Batches(self.data, self.splits.validation, self.device))
        return {key: value.cpu() for key, value in module.state_dict().items()}

    def logits(self, state: State | None, *row_sets: np.ndarray) -> list[Tensor]:
        """The model's outputs on the CPU, for each set of rows. A repeated row runs once."""
        with self._evaluating(state) as (module, convert):
            return self._outputs(module, convert, row_sets)

    def adapted(
        self, state: State, target: np.ndarray, method: str, *row_sets: np.ndarray
    ) -> tuple[Estimate, list[Tensor]]:
        """What `adapt` estimates for the `target` rows, and its outputs as `logits` gives them."""
        with self._evaluating(state) as (module, convert), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "labelshift_torch: the target is not")
            model = adapt(
                module,
                list(map(convert, Batches(self.data, self.splits.validation, self.device))),
                list(map(convert, Batches(self.data, target, self.device, labelled=False))),
                self.train_prior,
                method=method,
                seed=self.seed,
            )
            return model.estimate, self._outputs(model, convert, row_sets)

    @contextmanager
    def _evaluating(self, state: State | None) -> Iterator[tuple[nn.Module, Convert]]:
        with _quiet():
            precision = build_trainer(self.study.trainer, 1).precision_plugin
        module = (
            precision.convert_module(self._module(self.study.train, state)).to(self.device).eval()
        )
        with torch.no_grad(), precision.forward_context():
            yield module, precision.convert_input

    def _outputs(
        self, module: nn.Module, convert: Convert, row_sets: Sequence[np.ndarray]
    ) -> list[Tensor]:
        rows, inverse = np.unique(np.concatenate(row_sets), return_inverse=True)
        batches = Batches(self.data, rows, self.device, labelled=False)
        outputs = [module(convert(x)) for x in batches]
        scores = torch.cat([as_scores(output, "the module's output") for output in outputs])
        if not scores.isfinite().all():
            raise ValueError(f"training diverged for seed {self.seed}; lower the learning rate")
        return list(scores.float().cpu()[inverse].split([len(each) for each in row_sets]))

    def check(self) -> None:
        """Meet, before any training, the faults that the trainer and the module would raise."""
        with _quiet():
            try:
                processes = build_trainer(self.study.trainer, 1).world_size
            except Exception as error:  # Lightning raises several kinds, of no common base
                raise ValueError(f"trainer: {error}") from error
        if processes > 1:
            raise ValueError("trainer.devices: a trial runs on one device; raise `workers` instead")
        rows, count = self.splits.train[:2], self.data.num_classes
        if self.study.network != "mlp" and not self.study.module and self.data.inputs.ndim != 4:
            raise ValueError(
                f"network: {self.study.network} needs images, [channels, height, width]"
            )
        for phase in (self.study.train, self.study.finetune):
            self._module(phase, None)
            Batches(self.data, rows, augment=phase.augment)
        try:
            columns = self.logits(None, rows)[0].shape[1]
        except (RuntimeError, TypeError) as error:
            shape = list(self.data.inputs.shape[1:])
            raise ValueError(
                f"module: forward(x) must give logits for rows of {shape}: {error}"
            ) from error
        if columns != count:
            raise ValueError(
                f"module: it gives {columns} logits a row, but there are {count} classes"
            )

    def _module(self, phase: Phase, state: State | None) -> LightningModule:
        if self.study.module:
            module = instantiate(LightningModule, self.study.module, **phase.init_args)
        else:
            network = NETWORKS[self.study.network](
                self.data.inputs.shape[1:], self.data.num_classes
            )
            module = Classifier(network, phase)
        if state is not None:
            module.load_state_dict(state)
        return module


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the banners and tips that Lightning would print for each of hundreds of fits."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
            yield
    finally:
        logging.disable(level)
