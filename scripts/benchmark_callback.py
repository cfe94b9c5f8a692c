"""What the callbacks add to training and validation, as ratios within one run.

    python scripts/benchmark_callback.py [--device cuda] [--only TEXT]

Runs with and without the callback alternate, and the median difference is taken. On ResNet-18 the
callback's share is smaller than the noise between two runs, so there the network's own time is
clocked inside each run and taken out before the runs are compared. A validation run with the
callback reads the target too, and is compared with the same forward passes without it.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial

import lightning as L
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import labelshift_torch as ls

CLASSES, IMAGE = 10, (3, 32, 32)
Run = Callable[[bool], tuple[float, float]]  # with the callback? Seconds, and the network's share


def now(device: torch.device) -> float:
    if device.type == "cpu" and torch.get_num_threads() == 1:
        return time.process_time()  # which other programs on the machine disturb less
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


class NetworkClock:
    """The seconds that a network spends in its forward and backward passes, and its rows."""

    def __init__(self, device: torch.device, network: nn.Module | None = None) -> None:
        self.device, self.seconds, self.rows = device, 0.0, 0
        if network is not None:
            network.register_forward_pre_hook(self.start)
            network.register_forward_hook(self.after_forward)
            next(network.parameters()).register_post_accumulate_grad_hook(self.stop)

    def start(self, *_) -> None:
        self.started = now(self.device)

    def stop(self, *_) -> None:
        self.seconds += now(self.device) - self.started

    def after_forward(self, network, args, output) -> None:
        self.stop()
        output = getattr(output, "pooler_output", output)
        self.rows += len(output)
        if output.requires_grad:
            output.register_hook(self.start)

    def read(self) -> tuple[float, float]:
        return now(self.device), self.seconds

    def since(self, reading: tuple[float, float]) -> tuple[float, float]:
        return now(self.device) - reading[0], self.seconds - reading[1]


class Classifier(L.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Batches:
    """Ready batches, so that no loading time hides the callback's."""

    def __init__(self, rows: int, size: int, *shape: int) -> None:
        self.batches, self.rows = list(random_loader(rows, size, *shape)), rows

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def random_loader(rows: int, size: int, *shape: int) -> DataLoader:
    return DataLoader(TensorDataset(torch.randn(rows, *shape), torch.arange(rows) % CLASSES), size)


def new_trainer(device: torch.device, *callbacks: L.Callback) -> L.Trainer:
    return L.Trainer(
        accelerator=device.type, devices=1, max_epochs=1, callbacks=list(callbacks), logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        num_sanity_val_steps=0,
    )  # fmt: skip


def lightning_epoch(clock, network, train, val, with_callback):
    class Epoch(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            self.start = clock.read()

        def on_train_batch_end(self, trainer, *_):
            if trainer.is_last_batch:
                self.seconds = clock.since(self.start)

    epoch, callbacks = Epoch(), [ls.LabelShiftCallback(val)] * with_callback
    new_trainer(clock.device, *callbacks, epoch).fit(Classifier(network), train, val)
    return epoch.seconds


def lightning_validation(clock, network, val, with_callback):
    trainer = new_trainer(clock.device, *[ls.LabelShiftCallback(val)] * with_callback)
    start, rows = clock.read(), clock.rows
    trainer.validate(Classifier(network), val, verbose=False)
    if not with_callback:
        forward_pass(network, ((x.to(clock.device),) for x, _ in val))
    (seconds, network), read = clock.since(start), clock.rows - rows
    return seconds, network * 2 * val.rows / read  # further rows are the callback's cost


@torch.no_grad()
def forward_pass(network, batches):
    network.eval()
    for inputs in batches:
        network(*inputs)
    network.train()


def plain_epoch(clock, network, train, val, with_reweighter):
    optimizer, reweighter = torch.optim.SGD(network.parameters(), 0.01), ls.Reweighter()
    reweighter.update(network.to(clock.device), val, val, train)
    start = clock.read()
    for x, y in train:
        logits, y = network(x.to(clock.device)), y.to(clock.device)
        optimizer.zero_grad()
        cross_entropy(reweighter.weigh(logits, y) if with_reweighter else logits, y).backward()
        optimizer.step()
    return clock.since(start)


class TinyModel(nn.Module):
    """A network as Transformers' Trainer calls it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixel_values, labels=None):
        logits = self.network(pixel_values)
        return {"loss": None if labels is None else cross_entropy(logits, labels), "logits": logits}


def records(rows: int, *shape: int) -> list[dict]:
    return [
        {"pixel_values": x, "labels": i % CLASSES} for i, x in enumerate(torch.randn(rows, *shape))
    ]


def transformers_trainer(clock, model, size, train, val, with_callback):
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), per_device_train_batch_size=size, per_device_eval_batch_size=128,
        num_train_epochs=1, use_cpu=clock.device.type == "cpu", optim="sgd", save_strategy="no",
        logging_strategy="no", disable_tqdm=True, report_to=[],
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=val)
    trainer.remove_callback(transformers.PrinterCallback)
    if with_callback:
        trainer.add_callback(ls.TransformersCallback(trainer, val))
    return trainer


def transformers_epoch(clock, model, size, train, val, with_callback):
    class Epoch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            self.start = self.start if state.global_step else clock.read()

        def on_step_end(self, args, state, control, **_):
            self.seconds = clock.since(self.start)

    trainer = transformers_trainer(clock, model, size, train, val, with_callback)
    trainer.add_callback(epoch := Epoch())
    trainer.train()
    return epoch.seconds


def transformers_validation(clock, model, val, with_callback):
    trainer = transformers_trainer(clock, model, 64, None, val, with_callback)
    start, rows = clock.read(), clock.rows
    trainer.evaluate()
    if not with_callback:
        forward_pass(model, ((b["pixel_values"],) for b in trainer.get_test_dataloader(val)))
    (seconds, network), read = clock.since(start), clock.rows - rows
    return seconds, network * 2 * len(val) / read  # further rows are the callback's cost


def overhead(run: Run, repeats: int) -> tuple[float, float]:
    """The seconds that the callback adds, and those of a run without it."""
    added, plain = [], []
    for _ in range(repeats + 1):
        (base, base_network), (ours, ours_network) = run(False), run(True)
        added.append((ours - ours_network) - (base - base_network))
        plain.append(base)
    return statistics.median(added[1:]), statistics.median(plain[1:])


def cases(device: torch.device) -> dict[str, tuple[Run, int, float | None]]:
    """Each row's run, its repeats and its bar."""
    scale = 1 if device.type == "cpu" else 20
    mlp = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, CLASSES))
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": CLASSES}
    ours = resnet18(num_classes=CLASSES)
    theirs = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(layer_type="basic", **sizes)
    )
    tiny, resnet = (NetworkClock(device), mlp), (NetworkClock(device, ours), ours)
    their_resnet = NetworkClock(device, theirs.resnet), theirs
    steps, small = Batches(16_000, 32, 20), Batches(500, 100, 20)
    return {
        "Lightning, tiny MLP, 500 steps": (partial(lightning_epoch, *tiny, steps, small), 31, 0.08),
        "Lightning, tiny MLP, a DataLoader": (
            partial(lightning_epoch, *tiny, random_loader(16_000, 32, 20), small),
            31,
            0.08,
        ),
        "Transformers, tiny MLP, 500 steps": (
            partial(
                transformers_epoch,
                tiny[0],
                TinyModel(mlp),
                32,
                records(16_000, 20),
                records(500, 20),
            ),
            11,
            None,
        ),
        "Plain loop, tiny MLP, 500 steps": (partial(plain_epoch, *tiny, steps, small), 31, None),
        "Lightning, ResNet-18 epoch": (
            partial(
                lightning_epoch,
                *resnet,
                Batches(1024 * scale, 64, *IMAGE),
                Batches(100, 100, *IMAGE),
            ),
            2,
            0.02,
        ),
        "Lightning, ResNet-18 validation": (
            partial(lightning_validation, *resnet, Batches(5000 * scale, 128, *IMAGE)),
            2,
            0.02,
        ),
        "Transformers, ResNet-18 epoch": (
            partial(
                transformers_epoch,
                *their_resnet,
                64,
                records(1024 * scale, *IMAGE),
                records(100, *IMAGE),
            ),
            2,
            0.02,
        ),
        "Transformers, ResNet-18 validation": (
            partial(transformers_validation, *their_resnet, records(5000 * scale, *IMAGE)),
            2,
            0.02,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that have this text")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    missed = False
    for name, (run, repeats, bar) in cases(options.device).items():
        if options.only in name:
            seconds, plain = overhead(run, repeats)
            is_missed = bar is not None and seconds / plain > bar
            missed |= is_missed
            verdict = "" if bar is None else f"bar {bar:.0%}  {'MISSED' if is_missed else 'holds'}"
            print(
                f"{name:36}{1000 * seconds:+7.0f} ms on {plain:5.2f} s {seconds / plain:+7.1%} ",
                verdict,
                flush=True,
            )
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
