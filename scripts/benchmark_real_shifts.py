"""`auto` where more than the class mix has changed, beside EM after calibration (em+bcts).

--changed FOLDER: each .npz holds `labels`, the logits `clean` of those rows, and one more array of
logits for each change of the same inputs. Validation is clean, and the target is changed.

--sites FOLDER: each .npz holds `val_logits` and `val_labels` from one place or time, and
`target_logits`, `target_labels` and `target_group` from others. Each group is tried as it is, and
redrawn to a Dirichlet(1) mix. With --labels N, that many target rows are labelled, and the peer is
counting them.

--outputs FOLDER: saved outputs, of which one class is hidden from validation and from the scores.

Errors are total variation from the rows' mix. Points are accuracy over the unchanged model's.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmark_accuracy import shifted_prior
from peers import PEERS
from saved_outputs import Outputs, load_all, seeded

import labelshift_torch as ls

MOST_GROUPS, MOST_CLASSES = 16, 20


class Case(NamedTuple):
    line: str  # of the table
    cell: str  # whose mean counts for the worst case
    val: np.ndarray
    val_labels: np.ndarray
    target: np.ndarray
    labels: np.ndarray  # -1 for a class that the model does not know


def changed_inputs(folder: Path) -> Iterator[Case]:
    for path in sorted(folder.glob("*.npz")):
        saved = dict(np.load(path))
        labels, clean = saved.pop("labels"), saved.pop("clean")
        even = np.ones(clean.shape[1]) / clean.shape[1]
        data = Outputs(path.stem, clean, labels, even)
        for change, logits in saved.items():
            for shift in ("none", "dirichlet-1", "tweak-one"):
                rng = seeded(path.stem, change, shift)
                val, pool = data.split(rng, 2000)
                rows = data.draw(rng, pool, shifted_prior(rng, shift, even), 1000)
                yield Case(path.stem, change, clean[val], labels[val], logits[rows], labels[rows])


def other_sites(folder: Path, least_rows: int) -> Iterator[Case]:
    for path in sorted(folder.glob("*.npz")):
        saved, rng = dict(np.load(path)), seeded(path.stem)
        val = saved["val_logits"].astype(float), saved["val_labels"].astype(int)
        labels, groups = saved["target_labels"].astype(int), saved["target_group"]
        large = [g for g in rng.permutation(groups.max() + 1) if (groups == g).sum() >= least_rows]
        for group in (large * 6)[: max(6, min(MOST_GROUPS, len(large)))]:
            rows = rng.permutation(np.flatnonzero(groups == group))
            mix, own = rng.dirichlet(np.ones(val[0].shape[1])), labels[rows]
            chance = mix[own] / np.bincount(own)[own]
            redrawn = rng.choice(rows, min(len(rows), 1000), p=chance / chance.sum())
            for cell, kept in (("as it is", rows), ("redrawn", redrawn)):
                yield Case(path.stem, cell, *val, saved["target_logits"][kept], labels[kept])


def new_classes(folder: Path) -> Iterator[Case]:
    for data in (d for d in load_all(folder) if 2 < d.num_classes <= MOST_CLASSES):
        for share in (0.1, 0.25, 0.4):
            for draw, shift in enumerate(("none", "dirichlet-1") * 2):
                rng = seeded(data.name, share, draw)
                new = np.arange(data.num_classes) == rng.integers(data.num_classes)
                mix = shifted_prior(rng, shift, data.train_prior) * ~new
                val, pool = data.split(rng, 2000)
                rows = data.draw(rng, pool, mix / mix.sum() * (1 - share) + share * new, 1000)
                logits, labels = data.logits[:, ~new], np.where(new, -1, (~new).cumsum() - 1)
                labels = labels[data.labels]
                val = val[labels[val] >= 0]
                sides = logits[val], labels[val], logits[rows], labels[rows]
                yield Case(f"{share:.0%} new", data.name, *sides)


def figures(case: Case, labelled: int) -> list[float]:
    _, _, val, val_labels, target, labels = case
    source = np.bincount(val_labels) / len(val_labels)
    truth = np.bincount(labels[labels >= 0], minlength=len(source)) / (labels >= 0).sum()
    if labelled:
        given = np.where(np.arange(len(labels)) < labelled, labels, -1)
        peer = np.bincount(labels[:labelled], minlength=len(source)) / labelled
    else:
        given, peer = None, PEERS["em+bcts"](val, val_labels, target, source)
    found = ls.estimate(val, val_labels, target, target_labels=given)
    low, high = (bound.numpy() for bound in found.interval(0.9))
    after, before = (
        (z.argmax(1) == labels).mean() for z in (found.correct(target).numpy(), target)
    )
    errors = [np.abs(mix - truth).sum() / 2 for mix in (found.target_prior.numpy(), peer, source)]
    covered = ((low - 1e-3 <= truth) & (truth <= high + 1e-3)).mean()
    return [*errors, covered, (high - low).mean(), 100 * (after - before)]


def show(cases: Iterable[Case], labelled: int = 0) -> None:
    results = defaultdict(lambda: defaultdict(list))
    for case in cases:
        results[case.line][case.cell].append(figures(case, labelled))
    print(f"{'':18}   error    peer  source covered   width  points   worst")
    table = {
        line: np.array([np.mean(cell, 0) for cell in cells.values()])
        for line, cells in results.items()
    }
    table["all"] = everything = np.concatenate(list(table.values()))
    for line, cells in table.items():
        print(f"{line:18}", *(f"{x:7.3f}" for x in (*cells.mean(0), cells[:, -1].min())))
    ratio = np.exp(np.log(everything[:, 0] / everything[:, 1]).mean())
    print(f"error is {ratio:.2f} of the peer's\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("--changed", "--sites", "--outputs"):
        parser.add_argument(name, type=Path, metavar="FOLDER")
    parser.add_argument("--labels", type=int, default=0)
    args = parser.parse_args()
    if not (args.changed or args.sites or args.outputs):
        parser.error("give --changed, --sites or --outputs")
    warnings.simplefilter("ignore")
    if args.changed:
        show(changed_inputs(args.changed))
    if args.sites:
        show(other_sites(args.sites, 3 * args.labels), args.labels)
    if args.outputs:
        show(new_classes(args.outputs))


if __name__ == "__main__":
    main()
