"""Tiny images whose camera has changed along with their class mix, and networks for them."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from .helpers import SHIFTED, UNIFORM

PATTERNS = 0.3 * torch.randn(3, 2, 4, 4, generator=torch.Generator().manual_seed(0))
GAIN, OFFSET = torch.tensor([0.3, 2.5])[:, None, None], torch.tensor([2.0, -1.5])[:, None, None]


def images(count, prior=UNIFORM, seed=0):
    """In exactly the mix `prior`, sorted by class."""
    y = torch.arange(3).repeat_interleave(torch.tensor([round(count * q) for q in prior]))
    noise = torch.randn(len(y), 2, 4, 4, generator=torch.Generator().manual_seed(seed))
    return PATTERNS[y] + 0.7 * noise, y


VAL, (CLEAN, LABELS) = images(900, seed=1), images(800, SHIFTED, seed=2)
CHANGED = GAIN * CLEAN + OFFSET


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(2, 8, 2, 2), nn.Linear(32, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.patches(x).flatten(2).mT).flatten(1))


def _convolutional(norm):
    return nn.Sequential(nn.Conv2d(2, 8, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))


NETWORKS = {
    "batch norm": lambda: _convolutional(nn.BatchNorm2d(8)),
    "group norm": lambda: _convolutional(nn.GroupNorm(2, 8)),
    "layer norm": Transformer,
    "none": lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 3)),
}


@cache
def trained(kind="batch norm"):
    """The one network of its kind; copy it before changing it."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network, (x, y) = NETWORKS[kind](), images(3000, seed=3)
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for batch in torch.randperm(3000).split(60):
            optimizer.zero_grad()
            F.cross_entropy(network(x[batch]), y[batch]).backward()
            optimizer.step()
    return network.eval()


def accuracy(log_probs):
    return float((log_probs.argmax(1) == LABELS).float().mean())


@torch.no_grad()
def best_accuracy(network):
    """By Bayes' rule with the true mix, on the images before they changed."""
    return accuracy(network(CLEAN) + torch.tensor(SHIFTED).log())
