"""Does reweighting by the callback ever make a model worse?

    python scripts/benchmark_safety.py FOLDER_OF_SAVED_OUTPUTS

A linear layer over each classifier's saved logits is trained by a real Trainer: with no callback,
with raw weights, with the default safe weights, and with the true weights. Each is scored on rows
that no part of the run has seen, weighted to the target mix. The shift is a Dirichlet(1) draw, or
one class at 50%. The bars: with no shift, the default is within 0.5 point of no callback; with a
shift, it is no worse than raw weights.
"""

import argparse
import logging
import warnings
from itertools import product
from pathlib import Path

import lightning as L
import numpy as np
import torch
from saved_outputs import Outputs, load_all, seeded
from torch import nn

import labelshift_torch as ls

EPOCHS, BATCH_ROWS, TRAIN_ROWS, TARGET_ROWS = 5, 500, 8000, 5000
ALLOWED_LOSS = 0.5  # points of accuracy, with no shift


class Head(L.LightningModule):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = nn.Linear(layer.in_features, layer.out_features)
        self.layer.load_state_dict(layer.state_dict())

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Batches:
    """Rows in memory, without a DataLoader's cost for each row."""

    def __init__(self, size: int, *tensors: torch.Tensor) -> None:
        self.batches = list(zip(*(tensor.split(size) for tensor in tensors), strict=True))

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Trial:
    """Disjoint training, validation, target and test rows of one classifier's outputs."""

    def __init__(self, outputs: Outputs, rows_a_class: int, seed: int) -> None:
        self.outputs, self.seed, classes = outputs, seed, outputs.num_classes
        logits = torch.tensor(outputs.logits).float().log_softmax(1).clamp(min=-30)
        logits -= logits.mean(1, keepdim=True)
        self.x, self.y = (logits - logits.mean(0)) / logits.std(), torch.tensor(outputs.labels)
        order = seeded(outputs.name, rows_a_class, seed).permutation(len(self.y))
        val = np.concatenate(
            [order[outputs.labels[order] == k][:rows_a_class] for k in range(classes)]
        )
        rest = order[~np.isin(order, val)]
        size = min(TRAIN_ROWS, len(rest) // 2)
        train, (self.pool, self.test) = rest[:size], np.array_split(rest[size:], 2)
        self.train = Batches(BATCH_ROWS, self.x[train], self.y[train])
        self.val = Batches(TARGET_ROWS, self.x[val], self.y[val])
        self.source_prior = np.bincount(outputs.labels[train], minlength=classes) / size
        torch.manual_seed(seed)
        self.starts = {"scratch": nn.Linear(classes, classes)}
        self.starts["trained"] = self.fit("scratch", None)

    def target_prior(self, shift: str) -> np.ndarray:
        rng, classes = seeded(self.outputs.name, shift, self.seed), self.outputs.num_classes
        if shift == "dirichlet":
            return rng.dirichlet(np.ones(classes))
        if shift == "none":
            return self.source_prior
        share = 0.5 if classes > 2 else 0.9
        return np.where(
            np.arange(classes) == rng.integers(classes), share, (1 - share) / (classes - 1)
        )

    def fit(self, start: str, callback: L.Callback | None) -> nn.Linear:
        head = Head(self.starts[start])
        callbacks = [] if callback is None else [callback]
        trainer = L.Trainer(
            accelerator="cpu", barebones=True, max_epochs=EPOCHS, callbacks=callbacks,
            limit_val_batches=None if isinstance(callback, ls.LabelShiftCallback) else 0,
        )  # fmt: skip
        trainer.fit(head, self.train, self.val)
        return head.layer

    def shifted(self, shift: str) -> tuple[np.ndarray, list[torch.Tensor]]:
        """The target mix, and target rows as one batch."""
        prior, rng = self.target_prior(shift), seeded(self.outputs.name, shift, self.seed, "target")
        return prior, [self.x[self.outputs.draw(rng, self.pool, prior, TARGET_ROWS)]]

    def accuracy(self, logits: torch.Tensor, prior: np.ndarray) -> float:
        labels = self.outputs.labels[self.test]
        weights = prior[labels] / np.bincount(labels)[labels]
        return 100 * np.average(logits.argmax(1).numpy() == labels, weights=weights)

    def accuracies(self, start: str, shift: str, method: str | None) -> list[float]:
        """With no callback, raw, safe and true weights."""
        prior, target = self.shifted(shift)
        callbacks = [
            None,
            ls.LabelShiftCallback(target, method, shrink=False, check="off"),
            ls.LabelShiftCallback(target, method),
            ls.FixedWeights(prior / self.source_prior),
        ]
        return [self.accuracy(self.fit(start, c)(self.x[self.test]), prior) for c in callbacks]

    def choices(self, shift: str, method: str | None) -> list[float]:
        """Unchanged, corrected; reweighted, and corrected too; logit-adjusted."""
        (prior, target), found = self.shifted(shift), []
        for reweight in (False, True, "logits"):
            callback = ls.LabelShiftCallback(target, method, reweight)
            logits = self.fit("trained", callback)(self.x[self.test])
            found += [self.accuracy(z, prior) for z in (logits, callback.correct(logits))]
        return found[:-1]


def compare_choices(chosen: list[Outputs], seeds: int, method: str | None) -> None:
    print("Accuracy under both shifts, with 50 validation rows a class")
    print(f"{'':20}  unchanged  corrected reweighted       both   adjusted")
    for outputs in chosen:
        trials = [Trial(outputs, 50, seed) for seed in range(seeds)]
        table = [t.choices(shift, method) for t in trials for shift in ("dirichlet", "one class")]
        print(f"{outputs.name:20}" + "".join(f"{mean:11.1f}" for mean in np.mean(table, 0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of .npz files with logits and labels")
    parser.add_argument("--classes", type=int, nargs="+", default=[10, 100], help="files to take")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--method", help="by default the callback's own")
    parser.add_argument("--choices", action="store_true", help="compare the ways to use β instead")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    chosen = [o for o in load_all(options.folder) if o.num_classes in options.classes]
    if not chosen:
        parser.error(f"{options.folder} has no outputs with {options.classes} classes")
    if options.choices:
        return compare_choices(chosen, options.seeds, options.method)
    print("Points of accuracy gained over no callback. ±: standard error of the bar's margin")
    print("classes  rows/class  start    shift      baseline    raw   safe   true      ±  bar")
    missed = 0
    for classes, rows_a_class in product(sorted({o.num_classes for o in chosen}), (6, 50)):
        files = [o for o in chosen if o.num_classes == classes]
        trials = [Trial(o, rows_a_class, seed) for o in files for seed in range(options.seeds)]
        for start, shift in product(("scratch", "trained"), ("none", "dirichlet", "one class")):
            table = np.array([trial.accuracies(start, shift, options.method) for trial in trials])
            baseline, raw, safe, true = table.T
            margin = safe - baseline + ALLOWED_LOSS if shift == "none" else safe - raw
            missed += margin.mean() < 0
            gains = "".join(f"{(column - baseline).mean():+7.2f}" for column in (raw, safe, true))
            error = margin.std() / len(margin) ** 0.5
            print(
                f"{classes:7}  {rows_a_class:10}  {start:8} {shift:10} {baseline.mean():8.2f}"
                f"{gains}{error:7.2f}  {'holds' if margin.mean() >= 0 else 'MISSED'}",
                flush=True,
            )
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
