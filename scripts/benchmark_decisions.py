"""Expected performance, prediction sets, thresholds and groups, on a folder of saved outputs.

Targets are 2,000 rows in Dirichlet mixes. The peers are calibrated confidence (the method of
NannyML's CBPE), thresholded confidence (ATC, Garg et al. 2022), class-conditional conformal sets,
and a loop over `estimate`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from saved_outputs import Outputs, load_all, seeded
from scipy.special import softmax
from sklearn import metrics
from sklearn.isotonic import IsotonicRegression
from timing import synthetic_outputs

import labelshift_torch as ls

ROWS, LEVEL = 2000, 0.9


def macro_f1(predicted, probabilities):
    joint = np.eye(probabilities.shape[1])[predicted].T @ probabilities
    return np.mean(2 * joint.diagonal() / np.maximum(joint.sum(0) + joint.sum(1), 1e-9))


def covers(interval, truth):
    return (np.asarray(interval[0]) - 1e-9 <= truth) & (truth <= np.asarray(interval[1]) + 1e-9)


def interval_coverage(expected, predicted, truth, classes) -> dict[str, float]:
    right = np.bincount(truth[predicted == truth], minlength=classes)
    actual, called = (np.bincount(part, minlength=classes) for part in (truth, predicted))
    real = {
        "accuracy": right.sum() / len(truth),
        "macro_f1": macro_f1(predicted, np.eye(classes)[truth]),
        "balanced_accuracy": (right / actual.clip(1)).mean(),
    }
    found = {name: float(covers(expected.interval(name), value)) for name, value in real.items()}
    for name, sizes in (("recall", actual), ("precision", called)):
        found[name] = covers(expected.interval(name), right / sizes.clip(1))[sizes >= 10].mean()
    return found


def two_classes(found, scores, truth) -> dict[str, float]:
    expected, cut = found.performance(), found.threshold(recall=0.8)
    auroc, average = (
        f(truth, scores) for f in (metrics.roc_auc_score, metrics.average_precision_score)
    )
    return {
        "covers auroc": float(covers(expected.interval("auroc"), auroc)),
        "covers average_precision": float(covers(expected.interval("average_precision"), average)),
        "recall at the cut for 0.8": (scores >= cut)[truth == 1].mean(),
        "its precision is off by": abs(truth[scores >= cut].mean() - cut.precision),
    }


def decisions(data: Outputs, draw: int) -> dict[str, float]:
    k, rng = data.num_classes, seeded(data.name, "decisions", draw)
    val, pool = data.split(rng, max(1000, 20 * k))
    rows = data.draw(rng, pool, rng.dirichlet([3 if draw % 2 else 1] * k), ROWS)
    logits, truth, labels = data.logits[rows], data.labels[rows], data.labels[val]
    seen, target, every = softmax(data.logits[val], 1), softmax(logits, 1), np.arange(ROWS)
    found = ls.estimate(data.logits[val], labels, logits, train_prior=data.train_prior)

    fits = (IsotonicRegression(out_of_bounds="clip").fit(seen[:, c], labels == c) for c in range(k))
    calibrated = (
        np.stack([fit.predict(p) for fit, p in zip(fits, target.T, strict=True)], 1) + 1e-12
    )
    calibrated /= calibrated.sum(1, keepdims=True)
    sure = np.quantile(seen.max(1), (seen.argmax(1) != labels).mean())
    predicted, expected = target.argmax(1), found.performance()
    accuracy, f1 = (predicted == truth).mean(), macro_f1(predicted, np.eye(k)[truth])
    own = [np.sort(np.append(seen[labels == c, c], 0)) for c in range(k)]
    sets = found.prediction_sets(logits, LEVEL).numpy()
    figures = {
        "accuracy error": abs(expected.accuracy - accuracy),
        "CBPE accuracy error": abs(calibrated[every, predicted].mean() - accuracy),
        "ATC accuracy error": abs((target.max(1) > sure).mean() - accuracy),
        "F1 error": abs(expected.macro_f1 - f1),
        "CBPE F1 error": abs(macro_f1(predicted, calibrated) - f1),
        "sets cover": sets[every, truth].mean(),
        "set size": sets.sum(1).mean(),
        "class-conditional size": (target >= [s[len(s) // 10] for s in own]).sum(1).mean(),
    }
    for name, value in interval_coverage(expected, predicted, truth, k).items():
        figures[f"covers {name}"] = value
    corrected = (found.correct(logits).argmax(1).numpy() == truth).mean()
    figures["covers corrected accuracy"] = float(
        covers(found.performance(True).interval(), corrected)
    )
    if k == 2 and 0 < truth.mean() < 1:
        figures |= two_classes(found, logits[:, 1] - logits[:, 0], truth)
    return figures


def groups(data: Outputs, draw: int, count: int = 40, size: int = 200, alone: int = 6):
    """Sites that are alike, differ a little or differ much, by turns."""
    k, rng = data.num_classes, seeded(data.name, "groups", draw)
    val, pool = data.split(rng, max(1000, 20 * k))
    mixes = rng.dirichlet(rng.dirichlet([5] * k) * k * (1000, 10, 1)[draw % 3], count)
    rows = np.stack([data.draw(rng, pool, mix, size) for mix in mixes])
    source = data.logits[val], data.labels[val]
    sites, options = np.arange(count).repeat(size), {"train_prior": data.train_prior}
    found = ls.estimate(*source, data.logits[rows.ravel()], groups=sites, **options).groups

    def error(estimate, site):
        truth = np.bincount(data.labels[rows[site]], minlength=k) / size
        return np.abs(estimate.target_prior.numpy() - truth).sum() / 2

    own = [ls.estimate(*source, data.logits[rows[site]], **options) for site in range(alone)]
    return {
        "group error": np.mean([error(found[site], site) for site in range(alone)]),
        "error alone": np.mean([error(estimate, site) for site, estimate in enumerate(own)]),
        "covers mix": np.mean([covers(found[s].interval(), mixes[s]) for s in range(count)]),
        "false alarms": np.mean(
            [g.verdict in ("input_shift", "unexplained") for g in found.values()]
        ),
    }


def group_speed(classes: int = 10, count: int = 1000, size: int = 200, timed: int = 20) -> str:
    val, labels, target = synthetic_outputs(classes, count * size)
    source, seconds = (val[:5000], labels[:5000]), []
    for work in (
        lambda: ls.estimate(*source, target, groups=np.arange(count).repeat(size)).groups.values(),
        lambda: [ls.estimate(*source, rows) for rows in target.split(size)[:timed]],
    ):
        start = time.process_time()
        for found in work():
            found.target_prior, found.interval(), found.verdict
        seconds.append(time.process_time() - start)
    loop = seconds[1] * count / timed
    return f"{count:,} groups of {size} rows: {seconds[0]:.1f} s, and {loop:.0f} s in a loop"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=12)
    parser.add_argument("--groups", action="store_true", help="measure groups instead")
    args = parser.parse_args()
    trial, table = groups if args.groups else decisions, {}
    for data in load_all(args.folder):
        trials = [trial(data, draw) for draw in range(args.draws)]
        for name in trials[0]:
            table.setdefault(name, {})[data.name] = np.mean([t[name] for t in trials if name in t])
    for name, figures in table.items():
        values = np.array(list(figures.values()))
        mean = np.exp(np.log(values).mean()) if "error" in name or "size" in name else values.mean()
        print(f"{name:28}{mean:8.4f}   each:", *(f"{value:.3f}" for value in values))
    if args.groups:
        print(group_speed())


if __name__ == "__main__":
    main()
