"""Does `correct` cost accuracy or log-loss when validation has only a few rows of each class?

Validation is balanced, and `estimate` is not told the training mix. Each figure is the mean change
from the model's own outputs, on a target in the training mix or in a Dirichlet(1) mix.
"""

import argparse
from pathlib import Path

import numpy as np
from saved_outputs import Outputs, load_all, seeded
from scipy.special import log_softmax

import labelshift_torch as ls

TARGET_ROWS = 2000


def change(data: Outputs, rows: int, shifted: bool, draw: int) -> np.ndarray:
    """In points of accuracy, and in log-loss."""
    rng, classes = seeded("few rows", data.name, shifted, draw), data.num_classes
    source, pool = np.array_split(rng.permutation(len(data.labels)), 2)
    val = np.concatenate([source[data.labels[source] == k][:rows] for k in range(classes)])
    mix = rng.dirichlet(np.ones(classes)) if shifted else data.train_prior
    target = data.draw(rng, pool, mix, TARGET_ROWS)
    logits, labels = data.logits[target], data.labels[target]
    corrected = ls.estimate(data.logits[val], data.labels[val], logits).correct(logits).numpy()
    after, before = (
        [100 * (z.argmax(1) == labels).mean(), -z[np.arange(len(z)), labels].mean()]
        for z in (corrected, log_softmax(logits, 1))
    )
    return np.subtract(after, before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="of saved outputs")
    parser.add_argument("--rows", type=int, default=5, help="of each class")
    parser.add_argument("--draws", type=int, default=6)
    args = parser.parse_args()
    print(f"{'accuracy, log-loss':28}{'no shift':>15}{'Dirichlet(1)':>16}")
    table = []
    for data in (data for folder in args.folders for data in load_all(folder)):
        draws = range(args.draws if data.num_classes < 30 else 2)
        cells = [[change(data, args.rows, shift, d) for d in draws] for shift in (False, True)]
        table.append(np.mean(cells, 1).flatten())
        print(f"{data.name:28}", *(f"{figure:+7.2f}" for figure in table[-1]), flush=True)
    for name, summary in (("mean", np.mean), ("median", np.median)):
        print(f"{name:28}", *(f"{figure:+7.2f}" for figure in summary(table, 0)))


if __name__ == "__main__":
    main()
