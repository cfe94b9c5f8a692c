"""False alarms and power of `detect_shift` and `check_label_shift`, at level 0.05.

--outputs FOLDER: saved classifier outputs. False alarms of `detect_shift` are counted with no
shift, and of `check_label_shift` in turn with none, two Dirichlet shifts and one heavy class.

--images FOLDER: a small CNN is trained without the last class. Its target images are made noisy or
blurred, or joined by that class.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmark_accuracy import shifted_prior
from saved_outputs import Outputs, load_all, seeded
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur

import labelshift_torch as ls
from labelshift_torch.experiments.datasets import load_folder
from labelshift_torch.experiments.networks import cnn

SIZES = ((300, 3000), (2000, 2000))
SHIFTS = ("none", "dirichlet-1", "dirichlet-0.1", "tweak-one")
LEVEL, MOST_FALSE_ALARMS = 0.05, 0.07
NEW_CLASS = {"new class 10%": 0.1, "new class 20%": 0.2, "new class 40%": 0.4}


def rejections(
    test: Callable, data: Outputs, size: tuple[int, int], shifts: tuple[str, ...], draws: int
) -> float:
    logits, rejected = torch.from_numpy(data.logits).float(), 0
    for draw in range(draws):
        rng = seeded(data.name, size, shifts, draw)
        val, pool = data.split(rng, size[0])
        prior = shifted_prior(rng, shifts[draw % len(shifts)], data.train_prior)
        target = data.draw(rng, pool, prior, size[1])
        rejected += test(logits[val], data.labels[val], logits[target], seed=draw).p_value <= LEVEL
    return rejected / draws


def on_outputs(folder: Path, draws: int) -> bool:
    columns = {
        "detect, false": (ls.detect_shift, ("none",), draws),
        "check, false": (ls.check_label_shift, SHIFTS, draws),
        "detect, Dir(30)": (ls.detect_shift, ("dirichlet-30",), draws // 10),
        "detect, Dir(3)": (ls.detect_shift, ("dirichlet-3",), draws // 10),
    }
    print(f"{'share rejected':30}", *(f"{name:>16}" for name in columns))
    false_alarms = []
    for data in load_all(folder):
        for size in SIZES:
            row = [rejections(test, data, size, *rest) for test, *rest in columns.values()]
            false_alarms += row[:2]
            print(f"{data.name:18}{size!s:12}", *(f"{x:16.3f}" for x in row), flush=True)
    print(f"false alarms: mean {np.mean(false_alarms):.3f}, most {max(false_alarms):.3f}")
    return max(false_alarms) <= MOST_FALSE_ALARMS


def corruptions() -> dict[str, Callable[[Tensor], Tensor]]:
    def noisy(images: Tensor, sigma: float) -> Tensor:
        return (images + sigma * torch.randn_like(images)).clamp(0, 1)

    return {
        "clean": lambda images: images,
        **{f"noise {s}": partial(noisy, sigma=s) for s in (0.02, 0.03, 0.05, 0.1)},
        **{f"blur {s}": partial(gaussian_blur, kernel_size=5, sigma=s) for s in (0.4, 0.5, 0.7, 1)},
    }


def train_and_embed(folder: Path) -> dict:
    """The CNN's last layer, and its inputs for each kind of held-out images."""
    torch.manual_seed(0)
    data = load_folder(folder)
    images, labels = torch.from_numpy(data.inputs), torch.from_numpy(data.labels)
    train, held = torch.randperm(len(labels)).tensor_split([len(labels) * 2 // 3])
    train = train[labels[train] < data.num_classes - 1]
    network = cnn(images.shape[1:], data.num_classes - 1)
    batches = [b for _ in range(5) for b in train[torch.randperm(len(train))].split(128)]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=len(batches))
    for batch in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[batch] / 255 - 0.5), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    *layers, head = network.eval().requires_grad_(False).children()

    def embed(rows: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        body = nn.Sequential(*layers)
        return torch.cat([body(change(images[part] / 255) - 0.5) for part in rows.split(256)])

    changes = corruptions()
    return {
        "head": (head.weight.data, head.bias.data),
        "held": {name: embed(held, change) for name, change in changes.items()},
        "labels": labels[held],
    }


def on_images(saved: dict, draws: int) -> None:
    labels, classes = saved["labels"].numpy(), len(saved["head"][1])
    logits = {name: nn.functional.linear(x, *saved["head"]) for name, x in saved["held"].items()}
    even = np.full(classes, 1 / classes)
    outputs = Outputs("cnn", logits["clean"].numpy(), labels, np.append(even, 0))

    def sample(change: str, shift: str, size: tuple[int, int], draw: int) -> tuple:
        """The tests' arguments."""
        rng, new = seeded(change, shift, size, draw), NEW_CLASS.get(change, 0)
        val, pool = outputs.split(rng, size[0])
        val = val[labels[val] < classes]
        rows = outputs.draw(
            rng, pool, np.append(shifted_prior(rng, shift, even) * (1 - new), new), size[1]
        )
        kind = "clean" if new else change
        return logits["clean"][val], labels[val], logits[kind][rows]

    changes = [*logits, *NEW_CLASS]
    print(
        f"\n{'share rejected':16}", *(f"{t} {s!s:12}" for t in ("detect", " check") for s in SIZES)
    )
    for change in changes:
        row = [
            np.mean([test(*sample(change, shift, size, d)).p_value <= LEVEL for d in range(draws)])
            for test, shift in ((ls.detect_shift, "none"), (ls.check_label_shift, "dirichlet-1"))
            for size in SIZES
        ]
        print(f"{change:16}", *(f"{share:19.2f}" for share in row), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--outputs", type=Path, help="a folder of .npz files")
    parser.add_argument("--images", type=Path, help="a folder of {train,test}/CLASS/ images")
    parser.add_argument("--cache", type=Path, help="a file that keeps the CNN's features")
    parser.add_argument(
        "--draws", type=int, default=1000, help="for false alarms; power takes 10%%"
    )
    args = parser.parse_args()
    if not (args.outputs or args.images) or args.draws < 10:
        parser.error("give --outputs or --images, and at least 10 draws")
    held = not args.outputs or on_outputs(args.outputs, args.draws)
    if args.images:
        cached = args.cache and args.cache.exists()
        saved = (
            torch.load(args.cache, weights_only=True) if cached else train_and_embed(args.images)
        )
        if args.cache and not cached:
            torch.save(saved, args.cache)
        on_images(saved, args.draws // 10)
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
