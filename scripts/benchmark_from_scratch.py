"""Does training from scratch ever end worse with the weights than without?

    python scripts/benchmark_from_scratch.py [--seeds N]

Target accuracy without and with a `Reweighter`, from the same random start. In the token tasks a
label depends on another token, so an underfit model's estimates are far off. The parity tasks are
learnt late and have no noise, so weights can only slow them. The noisy tasks have much to gain.
"""

import argparse
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import labelshift_torch as ls


class Tagger(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.head, self.embed = nn.Linear(32, classes), nn.Embedding(classes, 32)
        self.place = nn.Parameter(0.1 * torch.randn(4, 32))
        self.mixer = nn.TransformerEncoderLayer(32, 1, 32, 0.0, batch_first=True)

    def forward(self, tokens):
        return self.head(self.mixer(self.embed(tokens) + self.place))


def mlp(classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2 * classes, 32), nn.ReLU(), nn.Linear(32, classes))


def tokens(y, classes):
    return y.view(-1, 4).roll(2, 1), y.view(-1, 4)


def parity(y, classes):
    key = torch.randint(classes, y.shape)
    pair = torch.cat([one_hot(key, classes), one_hot((key + y) % classes, classes)], 1)
    return pair + 0.15 * torch.randn(pair.shape), y


def noisy(y, classes):
    return 1.2 * one_hot(y, 2 * classes) + torch.randn(len(y), 2 * classes), y


# name: inputs, network, target mix, epochs
TASKS = {
    "tokens, 3 classes": (tokens, Tagger, [0.6, 0.2, 0.2], 12),
    "tokens, 2 classes": (tokens, Tagger, [0.85, 0.15], 8),
    "parity, cut short": (parity, mlp, [0.5] + [0.1] * 5, 5),
    "parity, to the end": (parity, mlp, [0.5] + [0.1] * 5, 10),
    "noisy, 1 epoch": (noisy, mlp, [0.5] + [0.1] * 5, 1),
    "noisy, 3 epochs": (noisy, mlp, [0.5] + [0.1] * 5, 3),
    "noisy, 8 epochs": (noisy, mlp, [0.5] + [0.1] * 5, 8),
}


def target_accuracy(task, seed: int, weighted: bool) -> float:
    inputs, network, mix, epochs = task
    torch.manual_seed(seed)
    draw, classes = partial(torch.multinomial, num_samples=1800, replacement=True), len(mix)
    train, val, target = (
        inputs(draw(shares), classes) for shares in (*torch.ones(2, classes), torch.tensor(mix))
    )
    batches = list(zip(*(part.split(50) for part in train), strict=True))
    model, reweighter = network(classes), ls.Reweighter(epochs=epochs)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(epochs):
        if weighted:
            reweighter.update(model, [val], [target[0]], batches)
        for x, y in batches:
            logits = reweighter.weigh(model(x), y) if weighted else model(x)
            optimizer.zero_grad()
            cross_entropy(logits.flatten(0, -2), y.flatten()).backward()
            optimizer.step()
    return 100 * float((model(target[0]).argmax(-1) == target[1]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    seeds = range(parser.parse_args().seeds)
    warnings.simplefilter("ignore")
    print(f"{'':20} without    with  worst gain")
    for name, task in TASKS.items():
        found = torch.tensor([[target_accuracy(task, s, w) for w in (False, True)] for s in seeds])
        without, weighted = found.mean(0).tolist()
        print(f"{name:20} {without:7.1f} {weighted:7.1f} {found.diff().min():+11.1f}", flush=True)


if __name__ == "__main__":
    main()
