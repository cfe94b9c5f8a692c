"""What the callback adds to training and validation, as ratios within one run.

    python scripts/benchmark_callback.py [--device cuda] [--large METHOD]

Runs with and without the callback alternate, and the medians are compared. On ResNet-18 the
callback's share is smaller than the noise between two runs, so there the network's own time is
clocked inside each run and taken out before the runs are compared.

--large instead validates at 10,000 classes and a million target rows, and prints the peak memory.
"""

import argparse
import logging
import resource
import statistics
import time
import warnings
from collections.abc import Callable

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import labelshift_torch as ls

CLASSES = 10


class Classifier(L.LightningModule):
    def __init__(self, network: nn.Module, clocked: bool) -> None:
        super().__init__()
        self.network, self.clocked = network, clocked
        self.network_seconds = 0.0

    def on_the_clock(self, work: Callable, *args):
        if not self.clocked:
            return work(*args)
        start = now(self.device)
        result = work(*args)
        self.network_seconds += now(self.device) - start
        return result

    def forward(self, x):
        return self.on_the_clock(self.network, x)

    def backward(self, loss):
        self.on_the_clock(loss.backward)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Batches:
    """Ready batches, so that no loading time hides the callback's."""

    def __init__(self, rows: int, size: int, *shape: int) -> None:
        self.batches = list(random_loader(rows, size, *shape))

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class EpochClock(L.Callback):
    """Seconds, and the network's share of them, from an epoch's first batch to its last."""

    def on_train_epoch_start(self, trainer, model):
        self.start = now(model.device), model.network_seconds

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.is_last_batch:
            self.seconds = now(model.device) - self.start[0]
            self.network_seconds = model.network_seconds - self.start[1]


def now(device: torch.device) -> float:
    if device.type == "cpu" and torch.get_num_threads() == 1:
        return time.process_time()  # which other programs on the machine disturb less
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def random_loader(rows: int, size: int, *shape: int) -> DataLoader:
    return DataLoader(TensorDataset(torch.randn(rows, *shape), torch.arange(rows) % CLASSES), size)


def new_trainer(device: torch.device, *callbacks: L.Callback) -> L.Trainer:
    return L.Trainer(
        accelerator=device.type, devices=1, max_epochs=1, callbacks=list(callbacks), logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        num_sanity_val_steps=0,
    )  # fmt: skip


def overhead(run: Callable[[bool], tuple[float, float]], repeats: int) -> tuple[float, float]:
    """The seconds that the callback adds, and those of a run without it.

    `run(with_callback)` gives its seconds, and those that are left out of the comparison.
    """
    added, plain = [], []
    for _ in range(repeats + 1):
        (base, base_out), (ours, ours_out) = run(False), run(True)
        added.append((ours - ours_out) - (base - base_out))
        plain.append(base)
    return statistics.median(added[1:]), statistics.median(plain[1:])


def training(device, network, clocked, train, val) -> Callable[[bool], tuple[float, float]]:
    def run(with_callback: bool) -> tuple[float, float]:
        clock, callbacks = EpochClock(), [ls.LabelShiftCallback(val)] * with_callback
        new_trainer(device, *callbacks, clock).fit(Classifier(network, clocked), train, val)
        return clock.seconds, clock.network_seconds

    return run


def validation(device, network, val, target) -> Callable[[bool], tuple[float, float]]:
    def run(with_callback: bool) -> tuple[float, float]:
        model = Classifier(network, clocked=True)
        trainer = new_trainer(device, *[ls.LabelShiftCallback(target)] * with_callback)
        rows = []
        counting = network.register_forward_hook(lambda _, args, out: rows.append(len(out)))
        start = now(device)
        trainer.validate(model, val, verbose=False)
        seconds = now(device) - start
        counting.remove()
        # Else taking the network's time out would hide a repeated forward pass.
        assert len(rows) == len(val) + with_callback * len(target)
        return seconds, model.network_seconds

    return run


class NoisyScores(nn.Module):
    """Stands for a classifier: logits from class indices, right in about seven rows of ten."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("noise", torch.randn(1000, classes) * 4.4)

    def forward(self, x):
        logits = self.noise[torch.randint(1000, x.shape, device=x.device)]
        return logits.scatter_add_(1, x[:, None], logits.new_full((len(x), 1), 4.4**2))


def large(device: torch.device, method: str) -> None:
    classes, rows = 10_000, 1_000_000
    model, labels = Classifier(NoisyScores(classes), clocked=True), torch.arange(classes).repeat(10)
    target = torch.multinomial(torch.empty(classes).exponential_(), rows, replacement=True)
    callback = ls.LabelShiftCallback(list(target.split(250)), method)
    val = DataLoader(TensorDataset(labels, labels.clone()), 250)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, now(device)
    new_trainer(device, callback).validate(model, val, verbose=False)
    seconds = now(device) - start - model.network_seconds
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    truth = target.bincount(minlength=classes) / rows
    errors = [
        (mix.cpu() - truth).abs().sum() / 2
        for mix in (callback.estimate.target_prior, callback.estimate.source_prior)
    ]
    print(f"{method}: {seconds:.0f} s and {added:.2f} GB of host memory beyond the network")
    print("total variation from the true mix {:.3f}; the source mix has {:.3f}".format(*errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--large", metavar="METHOD")
    options = parser.parse_args()
    device = options.device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if options.large:
        return large(device, options.large)
    scale, image = (1 if device.type == "cpu" else 20), (3, 32, 32)
    mlp = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, CLASSES))
    resnet = resnet18(num_classes=CLASSES)
    few, many = Batches(100, 100, *image), Batches(5000 * scale, 128, *image)
    small = Batches(500, 100, 20)
    rows = {
        "Tiny MLP, 500 steps": (
            training(device, mlp, False, Batches(16_000, 32, 20), small), 15, 0.15
        ),
        "The same, with a DataLoader": (
            training(device, mlp, False, random_loader(16_000, 32, 20), small), 15, 0.15
        ),
        "ResNet-18, an epoch": (
            training(device, resnet, True, Batches(1024 * scale, 64, *image), few), 3, 0.02
        ),
        "ResNet-18, validation": (validation(device, resnet, many, many), 3, 0.02),
    }  # fmt: skip
    missed = 0
    for name, (run, repeats, bar) in rows.items():
        seconds, plain = overhead(run, repeats)
        added = seconds / plain
        missed += added > bar
        print(
            f"{name:28}{1000 * seconds:+7.0f} ms on {plain:5.2f} s {added:+7.1%}  "
            f"bar {bar:.0%}  {'holds' if added <= bar else 'MISSED'}",
            flush=True,
        )
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
