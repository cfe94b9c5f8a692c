"""How often do 90% intervals hold the target population's mix, and how wide and fast are they?

Each classifier is tried on the shifts of the accuracy grid. Coverage is the share of (draw, class)
pairs whose interval holds the mix that the target was drawn from; "rare" counts only classes with a
share above zero but under a fifth of an even one. --peer adds QuaPy's bootstrap around its BBSE.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from benchmark_accuracy import SHIFTS, TARGET_ROWS, shifted_prior, validation_sizes
from saved_outputs import Outputs, load_all, seeded
from scipy.special import softmax

import labelshift_torch as ls

LEVEL = 0.9


def ours(method):
    def run(val, labels, target, prior):
        found = ls.estimate(val, labels, target, method=method, train_prior=prior)
        return [bound.numpy() for bound in found.interval(LEVEL)]

    return run


def quapy_bootstrap(val, labels, target, _prior):
    """Resamples both sides, 25 times the validation rows and 20 times the target for each."""
    from quapy.classification.methods import MockClassifierFromPosteriors
    from quapy.method.aggregative import BBSEsoft
    from quapy.method.confidence import AggregativeBootstrap

    classifier = MockClassifierFromPosteriors().fit(None, np.arange(val.shape[1]))
    base = BBSEsoft(classifier, fit_classifier=False, val_split=None)
    rng, samples = np.random.default_rng(0), []
    for seed in range(25):  # its own resampling of validation rows fails in 0.2.3
        rows = np.concatenate([rng.choice(len(val), len(val)), np.unique(labels, True)[1]])
        peer = AggregativeBootstrap(base, 1, 20, LEVEL, "intervals", random_state=seed)
        peer.fit(softmax(val[rows], 1), labels[rows])
        samples.extend(peer.aggregate_conf(softmax(target, 1))[1].samples)
    return np.quantile(samples, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)


def measure(data: Outputs, rows: int, interval, draws: int) -> str:
    covered, rare, widths, seconds = [], [], [], []
    for shift in SHIFTS:
        for draw in range(draws):
            rng = seeded("intervals", data.name, rows, shift, draw)
            val, pool = data.split(rng, rows)
            truth = shifted_prior(rng, shift, data.train_prior)
            target = data.draw(rng, pool, truth, TARGET_ROWS)
            problem = data.logits[val], data.labels[val], data.logits[target], data.train_prior
            start = time.perf_counter()
            low, high = interval(*problem)
            seconds.append(time.perf_counter() - start)
            covered.append((low <= truth) & (truth <= high))
            rare.append((truth > 0) & (truth < 0.2 / data.num_classes))
            widths.append(high - low)
    hits = np.array(covered)
    return (
        f"covers {hits.mean():4.0%} rare {hits[np.array(rare)].mean():4.0%} "
        f"width {np.mean(widths):.4f} {np.median(seconds) * 1e3:6.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of saved outputs")
    parser.add_argument("--methods", nargs="+", default=["bbse", "mlls", "auto"])
    parser.add_argument("--only", default="", help="classifiers whose name holds this")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--peer", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    intervals = {method: ours(method) for method in args.methods}
    if args.peer:
        intervals["quapy"] = quapy_bootstrap
    for data in (data for data in load_all(args.folder) if args.only in data.name):
        draws = max(1, args.draws * 10 // max(10, min(50, data.num_classes)))
        for rows in validation_sizes(data.num_classes).values():
            cells = (
                f"{name}: {measure(data, rows, run, draws)}" for name, run in intervals.items()
            )
            print(f"{data.name:17}{rows:5}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
