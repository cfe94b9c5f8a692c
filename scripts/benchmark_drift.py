"""How well does `PriorTracker` follow a moving class mix, and how good is its alarm?

tracking: a stream is 1,000 batches of 10 rows, moving between two Dirichlet(1) mixes. Each method
names the mix before it sees the batch; the error is the mean squared distance to the mix that the
batch was drawn from. The baselines smooth per-batch BBSE estimates: all history and the last 100
(Wu et al. 2021), and FLH-FTL (Baby et al. 2023). The figure is the geometric mean of our error over
the best baseline's.

wider: the same with other patterns, batch sizes and class counts, and the other modes.

alarm: false alarms on streams of 10,000 updates with no shift, and the delay after a jump.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from saved_outputs import Outputs, load_all, seeded
from scipy.special import softmax

import labelshift_torch as ls
from labelshift_torch.solvers.simplex import project_simplex

VALIDATION_ROWS, BAR = 2000, 0.5
TWO_MIXES = ("constant", "linear", "sine", "square", "random-jumps")
MANY_MIXES = ("no-shift", "fresh-jumps", "peaked-jumps", "random-walk", "tour", "bursts")


@dataclass(frozen=True)
class Play:
    patterns: tuple[str, ...] = TWO_MIXES
    steps: int = 1000
    batch: int = 10
    many_classes: bool = False
    mode: str = "adaptive"


WIDER = {
    "other patterns": Play(MANY_MIXES),
    "batches of 1": Play(TWO_MIXES + MANY_MIXES, batch=1),
    "batches of 200": Play(TWO_MIXES + MANY_MIXES, steps=100, batch=200),
    "over 30 classes": Play(TWO_MIXES + MANY_MIXES, steps=400, batch=32, many_classes=True),
    **{f"mode={mode}": Play(mode=mode) for mode in ("window", "decay", "sgd")},
}


def true_mixes(
    rng: np.random.Generator, pattern: str, source: np.ndarray, steps: int
) -> np.ndarray:
    k, step = len(source), np.arange(steps)
    time = step / steps

    def jumps(count: float) -> np.ndarray:
        return np.cumsum(rng.random(steps) < count / steps)

    if pattern in TWO_MIXES:
        first, second = rng.dirichlet(np.ones(k), 2)
        share = {
            "constant": 0 * time,
            "linear": time,
            "sine": np.sin(8 * np.pi * time) ** 2,
            "square": step * 10 // steps % 2,
            "random-jumps": jumps(1000 / 32) % 2,
        }[pattern]
        return first + share[:, None] * (second - first)
    if pattern == "no-shift":
        return np.tile(source, (steps, 1))
    if pattern == "fresh-jumps":
        return rng.dirichlet(np.ones(k), steps + 1)[jumps(15)]
    if pattern == "peaked-jumps":
        return rng.dirichlet(np.full(k, 0.2), steps + 1)[jumps(6)]
    if pattern == "random-walk":
        return softmax(rng.normal(size=(steps, k)).cumsum(0) * 1.5 / steps**0.5, axis=1)
    if pattern == "tour":
        stops = rng.dirichlet(np.ones(k), 9)
        return np.stack([np.interp(8 * time, np.arange(9), share) for share in stops.T], 1)
    burst = 0.4 * (step * 40 // steps % 8 == 7)[:, None]  # of another class each time
    return source * (1 - burst) + burst * np.eye(k)[rng.integers(k, size=5)[step * 5 // steps]]


def baselines(data: Outputs, val: np.ndarray, batches: np.ndarray) -> dict[str, np.ndarray]:
    k, scores = data.num_classes, softmax(data.logits, axis=1)
    class_means = np.stack([scores[val][data.labels[val] == c].mean(0) for c in range(k)])
    per_batch = scores[batches].mean(1) @ np.linalg.inv(class_means)
    sums = np.vstack([np.zeros(k), per_batch.cumsum(0)])
    named = {name: [data.train_prior] for name in ("history", "window", "flh-ftl")}
    trust = np.ones(1)
    for t in range(1, len(batches)):
        since = (sums[t] - sums[:t]) / np.arange(t, 0, -1)[:, None]  # one expert per start step
        named["history"].append(since[0].copy())
        named["window"].append(since[max(0, t - 100)].copy())
        named["flh-ftl"].append(trust @ since)
        trust = softmax(np.log(trust + 1e-300) - ((since - per_batch[t]) ** 2).sum(1) / k)
        trust = np.append(trust * t / (t + 1), 1 / (t + 1))
    return {n: project_simplex(torch.tensor(np.array(path))).numpy() for n, path in named.items()}


def one_stream(data: Outputs, pattern: str, play: Play) -> tuple[dict[str, float], list[float]]:
    """Errors by method, and accuracy: as given, calibrated, tracked, and with the true mix."""
    rng = seeded(data.name, pattern)
    val, pool = data.split(rng, VALIDATION_ROWS)
    truth = true_mixes(rng, pattern, data.train_prior, play.steps)
    batches = np.stack([data.draw(rng, pool, mix, play.batch) for mix in truth])
    tracker = ls.PriorTracker(data.logits[val], data.labels[val], data.train_prior, mode=play.mode)
    calibrated = tracker.correct(data.logits).numpy()[batches]
    path, corrected = [], []
    for batch in data.logits[batches]:
        path.append(tracker.target_prior.numpy())
        corrected.append(tracker.correct(batch).numpy())
        tracker.update(batch)
    paths = {"ours": np.array(path), **baselines(data, val, batches)}
    oracle = calibrated + np.log(truth / data.train_prior + 1e-300)[:, None]
    scores = data.logits[batches], calibrated, np.array(corrected), oracle
    return (
        {name: ((path - truth) ** 2).sum(1).mean() for name, path in paths.items()},
        [(score.argmax(2) == data.labels[batches]).mean() for score in scores],
    )


def tracking(datasets: list[Outputs], title: str, play: Play) -> float:
    chosen = [data for data in datasets if (data.num_classes > 30) == play.many_classes]
    if not chosen:
        return np.nan
    results = [[one_stream(data, pattern, play) for pattern in play.patterns] for data in chosen]
    logs = {
        name: np.log([[errors["ours"] / errors[name] for errors, _ in row] for row in results])
        for name in ("history", "window", "flh-ftl")
    }
    best = max(logs, key=lambda name: logs[name].mean())
    figure = float(np.exp(logs[best].mean()))
    accuracy = np.mean([shares for row in results for _, shares in row], axis=0)
    print(f"{title}: error is {figure:.3f} of the best baseline's ({best})")
    print(
        " ",
        *(f"{p} {r:.2f} " for p, r in zip(play.patterns, np.exp(logs[best].mean(0)), strict=True)),
    )
    names = ("as given", "calibrated", "tracked", "true mix")
    print(
        "  accuracy:", *(f"{n} {a:.1%} " for n, a in zip(names, accuracy, strict=True)), flush=True
    )
    return figure


def alarm_row(
    data: Outputs, key: object, val_rows: int, phases: list[tuple[str, int]]
) -> int | None:
    """Validation and stream are drawn from one population, in batches of 10 rows."""
    rng, everything = seeded(data.name, key), np.arange(len(data.labels))
    val = data.draw(rng, everything, data.train_prior, val_rows)
    # The alarm is the same in every mode, and this one costs least.
    tracker = ls.PriorTracker(data.logits[val], data.labels[val], mode="decay")
    for kind, steps in phases:
        mix = data.train_prior if kind == "source" else rng.dirichlet(np.ones(data.num_classes))
        for batch in torch.from_numpy(
            data.logits[data.draw(rng, everything, mix, 10 * steps)]
        ).split(10):
            tracker.update(batch)
            if tracker.alarm:
                return tracker.alarm_row
    return None


def alarms(datasets: list[Outputs], streams: int) -> bool:
    print(f"{'':18}{'false alarms':>14}  median delay in rows (jumps found), by validation rows")
    raised, sizes = 0, (300, VALIDATION_ROWS)
    for data in datasets:
        false = sum(
            alarm_row(data, n, sizes[n % 2], [("source", 10_000)]) is not None
            for n in range(streams)
        )
        raised, cells = raised + false, []
        for size in sizes:
            rows = [alarm_row(data, n, size, [("source", 100), ("new", 500)]) for n in range(15)]
            delays = [np.inf if row is None or row <= 1000 else row - 1000 for row in rows]
            cells.append(f"{size}: {np.median(delays):5.0f} ({np.isfinite(delays).mean():4.0%})")
        print(f"{data.name:18}{false:8} of {streams}", *cells, sep="   ", flush=True)
    print(f"false alarms on {raised} of {streams * len(datasets)} streams")
    return raised <= 0.05 * streams * len(datasets)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="saved classifier outputs, as .npz files")
    parser.add_argument("--part", choices=("tracking", "wider", "alarm"), default="tracking")
    parser.add_argument("--streams", type=int, default=4, help="unshifted, for each classifier")
    args = parser.parse_args()
    datasets = load_all(args.folder)
    if not datasets:
        parser.error(f"{args.folder} holds no .npz files")
    if args.part == "alarm":
        return int(not alarms(datasets, args.streams))
    if args.part == "tracking":
        return int(tracking(datasets, "tracking", Play()) > BAR)
    for title, play in WIDER.items():
        tracking(datasets, title, play)
    return 0


if __name__ == "__main__":
    sys.exit(main())
