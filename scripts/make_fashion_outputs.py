"""Train small, varied classifiers on Fashion-MNIST and save their outputs for the benchmarks.

Each file holds `logits` and `labels` of rows that its classifier never saw, and its `train_prior`.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from torch import nn

HELD_OUT = 30_000
NETWORKS = {
    "mlp": {},
    "mixup": {"mixup": True},
    "smoothed": {"smoothing": 0.2},
    "overfit": {"rows": 1000, "epochs": 80},
    "3-tops": {"classes": [0, 2, 6], "rows": 3000},
    "2-rare": {"classes": [0, 6], "rows": 4000, "tail": 0.12},
    "class-weighted": {"tail": 0.05, "balance": True},
}


def read(folder: Path, kind: str, header: int) -> torch.Tensor:
    files = (folder / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k"))
    data = b"".join(gzip.decompress(file.read_bytes())[header:] for file in files)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def network(
    images,
    labels,
    classes=range(10),
    rows=10_000,
    epochs=5,
    tail=1.0,
    mixup=False,
    smoothing=0.0,
    balance=False,
):
    torch.manual_seed(0)
    chosen, labels = (labels[:, None] == torch.tensor(classes)).max(1)
    images, labels, count = images[chosen], labels[chosen], len(classes)
    kept = (torch.rand(rows) < tail ** (labels[:rows] / (count - 1))).nonzero()[:, 0]
    prior = labels[kept].bincount() / len(kept)
    loss = nn.CrossEntropyLoss(1 / prior / count if balance else None, label_smoothing=smoothing)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, count))
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for batch in kept[torch.randperm(len(kept))].split(128):
            share = float(torch.rand(())) if mixup else 0.0
            pair = images[batch], torch.eye(count)[labels[batch]]
            inputs, targets = (part.lerp(part.roll(1, 0), share) for part in pair)
            optimiser.zero_grad()
            loss(model(inputs), targets).backward()
            optimiser.step()
    unseen = slice(rows, rows + HELD_OUT)
    return model(images[unseen]).detach(), labels[unseen], prior


def classic(images, labels, model, rows=5000):
    points, unseen = (
        PCA(30, random_state=0).fit(images[:rows]).transform(images),
        slice(rows, rows + HELD_OUT),
    )
    probabilities = model.fit(points[:rows], labels[:rows]).predict_proba(points[unseen])
    return np.log(np.maximum(probabilities, 1e-30)), labels[unseen], labels[:rows].bincount() / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the four *-ubyte.gz files")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    images = read(args.data, "images-idx3", 16).view(-1, 784) / 255 - 0.3
    labels = read(args.data, "labels-idx1", 8).long()
    outputs = {name: network(images, labels, **options) for name, options in NETWORKS.items()}
    outputs["bayes"] = classic(images, labels, GaussianNB())
    outputs["forest"] = classic(images, labels, RandomForestClassifier(30, random_state=0))
    args.output.mkdir(parents=True, exist_ok=True)
    for name, (logits, truth, prior) in outputs.items():
        np.savez(
            args.output / f"fashion-{name}.npz", logits=logits, labels=truth, train_prior=prior
        )


if __name__ == "__main__":
    main()
