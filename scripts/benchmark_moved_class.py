"""One class moves and the rest keep their ratios, as in an outbreak. Is that class seen?

An average over all classes hides the one that matters, so each case scores that class alone: how
often the 90% intervals of its share and of its weight hold, the first one's mean width, and the
median part of its change that the estimate finds. No method is told the training mix.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from saved_outputs import Outputs, seeded
from scipy.special import logsumexp

import labelshift_torch as ls

# classifier, class, its source share against all the rest (None: as trained), factor, rows a side
CASES = [
    ("cifar10-resnet", 3, None, 2, (2000, 2000)),
    ("cifar10-resnet", 5, None, 0.5, (2000, 2000)),
    ("cifar10-mlp", 8, None, 2, (2000, 2000)),
    ("cifar10-longtail", 4, None, 5, (2000, 5000)),
    ("imdb", 1, 0.01, 5, (1000, 5000)),
    ("imdb", 1, 0.002, 5, (5000, 10000)),
    ("cifar10-mlp", 3, 0.05, 2, (2000, 2000)),
    ("cifar100-resnet", 40, None, 3, (4000, 4000)),
]


def against_the_rest(data: Outputs, moved: int, share: float) -> Outputs:
    """A binary model trained where the class has that share."""
    odds = data.logits[:, moved] - logsumexp(np.delete(data.logits, moved, 1), 1)
    odds += np.log(share / (1 - share) * (1 - data.train_prior[moved]) / data.train_prior[moved])
    logits, labels = np.stack([0 * odds, odds], 1), (data.labels == moved).astype(np.int64)
    return replace(data, logits=logits, labels=labels, train_prior=np.array([1 - share, share]))


def figures(data: Outputs, moved: int, factor: float, rows, method: str, draws: int) -> str:
    prior = data.train_prior * np.where(np.arange(data.num_classes) == moved, factor, 1)
    prior /= prior.sum()
    before, after, results = data.train_prior[moved], prior[moved], []
    for draw in range(draws):
        rng = seeded(data.name, moved, factor, draw)
        val, pool = data.split(rng, rows[0])
        target = data.draw(rng, pool, prior, rows[1])
        found = ls.estimate(data.logits[val], data.labels[val], data.logits[target], method=method)
        low, high, least, most = (
            float(bound[moved]) for of in ("prior", "weights") for bound in found.interval(0.9, of)
        )
        change = (float(found.target_prior[moved]) - before) / (after - before)
        results.append((low <= after <= high, least <= after / before <= most, high - low, change))
    share, weight, width, change = np.array(results).T
    covered = f"{share.mean():4.0%} {weight.mean():4.0%}"
    return f"{method} {covered} {width.mean():.3f} {np.median(change):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of saved outputs")
    parser.add_argument("--methods", nargs="+", default=["auto", "mlls"])
    parser.add_argument("--draws", type=int, default=80)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("coverage of the share and of the weight, width, change found")
    for name, moved, share, factor, rows in CASES:
        data = Outputs.load(args.folder / f"{name}.npz")
        if share is not None:
            data, moved = against_the_rest(data, moved, share), 1
        cells = (figures(data, moved, factor, rows, method, args.draws) for method in args.methods)
        label = f"{name}, {data.train_prior[moved]:.1%} times {factor}"
        print(f"{label:36}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
