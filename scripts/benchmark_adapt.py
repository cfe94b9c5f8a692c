"""What `adapt` costs beside its forward passes, and the memory that it and the callbacks need.

    python scripts/benchmark_adapt.py [--network mlp]
    python scripts/benchmark_adapt.py --large adapt --classes 10000 --rows 1000000

The first adapts a small network to 50,000 synthetic images of CIFAR-10's size, with 5,000 for
validation, and compares that with one forward pass over both loaders, by the least of a few runs.
The second prints the time and the peak memory beyond the network, whose scores are synthetic.
"""

import argparse
import logging
import time
import warnings

import torch
from benchmark_callback import (
    CLASSES,
    IMAGE,
    Classifier,
    NetworkClock,
    TinyModel,
    forward_pass,
    new_trainer,
    transformers_trainer,
)
from benchmark_scale import megabytes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelshift_torch as ls
from labelshift_torch.experiments.networks import NETWORKS

CPU = torch.device("cpu")


def beside_a_forward_pass(name: str, repeats: int) -> bool:
    patterns = 0.1 * torch.randn(CLASSES, 3, 8, 8).repeat_interleave(4, 2).repeat_interleave(4, 3)

    def images(rows, mix):
        labels = torch.multinomial(mix, rows, replacement=True)
        return torch.randn(rows, *IMAGE).add_(patterns[labels]), labels

    network, even = NETWORKS[name](IMAGE, CLASSES), torch.ones(CLASSES)
    optimizer = torch.optim.Adam(network.parameters(), 0.002)
    for x, y in (images(64, even) for _ in range(100)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    val = DataLoader(TensorDataset(*images(5000, even)), 250)
    rows = images(50_000, torch.arange(1.0, CLASSES + 1))[0]
    target, holds = DataLoader(TensorDataset(rows), 250), True
    for inputs, bar in (("unchanged", 1.1), ("changed", 2.0)):
        if inputs == "changed":
            rows.mul_(0.5).add_(torch.tensor([0.5, 0, -0.5])[:, None, None])
        plain, ours = [], []
        for _ in range(repeats):
            start = time.process_time()
            forward_pass(network, (batch[:1] for loader in (val, target) for batch in loader))
            plain.append(time.process_time() - start)
            verdict = ls.adapt(network, val, target).estimate.verdict
            ours.append(time.process_time() - start - plain[-1])
        ratio = min(ours) / min(plain)
        holds &= ratio <= bar
        print(f"Inputs {inputs}: {ratio:.2f} times {min(plain):.1f} s, bar {bar}; {verdict}")
    return holds


class NoisyScores(nn.Module):
    """Stands for a classifier: logits from class indices, right in about seven rows of ten."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.separation = 0.9 + (1.3 * torch.tensor(classes).log()).sqrt().item()
        self.noise = nn.Parameter(torch.randn(1009, classes) * self.separation)

    def forward(self, x):
        logits = self.noise[x[:, 1] % len(self.noise)]
        return logits.scatter_add_(1, x[:, :1], logits.new_full((len(x), 1), self.separation**2))


class Indices(torch.utils.data.Dataset):
    """Rows of a class and a random number, fetched a batch at a time."""

    def __init__(self, labels: torch.Tensor, keys: tuple[str, str] | None) -> None:
        self.rows, self.keys = torch.stack([labels, torch.randint_like(labels, 2**30)], 1), keys

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index):
        batch = self.rows[index], self.rows[index, 0]
        return dict(zip(self.keys, batch, strict=True)) if self.keys else batch

    __getitems__ = __getitem__


def large(way: str, classes: int, rows: int) -> None:
    network, labels = NoisyScores(classes), torch.arange(100_000) % classes
    drawn = torch.multinomial(torch.empty(classes).exponential_(), rows, replacement=True)
    keys = ("pixel_values", "labels") if way == "transformers" else None
    val, target = (
        DataLoader(Indices(y, keys), 250, collate_fn=lambda b: b) for y in (labels, drawn)
    )
    clock = NetworkClock(CPU, network)
    if way == "lightning":
        found = ls.LabelShiftCallback(target)
        trainer = new_trainer(CPU, found)
    elif way == "transformers":
        trainer = transformers_trainer(clock, TinyModel(network), 250, None, val.dataset, False)
        trainer.data_collator, trainer.args.remove_unused_columns = val.collate_fn, False
        trainer.add_callback(found := ls.TransformersCallback(trainer, target))
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak (Linux)
    before, start = megabytes("VmRSS"), clock.read()
    if way == "lightning":
        trainer.validate(Classifier(network), val, verbose=False)
    elif way == "transformers":
        trainer.evaluate()
    else:
        found = ls.adapt(network, val, target)
    (seconds, in_network), added = clock.since(start), megabytes("VmHWM") - before
    truth, estimate = drawn.bincount(minlength=classes) / rows, found.estimate
    errors = [(q - truth).abs().sum() / 2 for q in (estimate.target_prior, estimate.source_prior)]
    print(f"{way}, {estimate.method}: {seconds - in_network:.0f} s and {added:.0f} MB")
    print("total variation from the true mix {:.3f}; the source mix has {:.3f}".format(*errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", choices=NETWORKS, default="cnn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large", choices=["adapt", "lightning", "transformers"])
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the target")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if options.large:
        large(options.large, options.classes, options.rows)
    else:
        raise SystemExit(not beside_a_forward_pass(options.network, options.repeats))


if __name__ == "__main__":
    main()
