"""How close is `labelshift_torch.estimate` to the true target mix, beside its peers?

Every classifier is tried at 2 validation sizes, 7 shifts and 4 draws, with 2,000 target rows. The
error is the total variation from the drawn rows' own class mix. The figure is the geometric mean,
over (classifier, size, shift) cells, of mean error over the best peer's. Everyone gets the same
inputs. The shifts and the peers' errors are read from peer-errors.json in the folder. If it is not
there, or with --first-draw, the peers are run.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import numpy as np
from peers import PEERS
from saved_outputs import Outputs, load_all, seeded
from scipy.special import softmax

import labelshift_torch as ls

SHIFTS = ("none", "slight", "lognormal", "one-triples", "dirichlet-1", "dirichlet-0.1", "tweak-one")
DRAWS = 4
TARGET_ROWS = 2000


def shifted_prior(rng: np.random.Generator, shift: str, source: np.ndarray) -> np.ndarray:
    k = len(source)
    if shift == "none":
        return source
    if shift in ("slight", "lognormal", "one-triples"):
        spread = rng.standard_normal(k) * (0.15 if shift == "slight" else 1)
        tripled = 1 + 2 * (np.arange(k) == spread.argmax())
        factor = tripled if shift == "one-triples" else np.exp(spread)
        return source * factor / (source @ factor)
    if shift == "tweak-one":
        share = 0.5 if k > 2 else 0.9
        prior = np.full(k, (1 - share) / (k - 1))
        prior[rng.integers(k)] = share
        return prior
    return rng.dirichlet([float(shift.removeprefix("dirichlet-"))] * k)


def validation_sizes(classes: int) -> dict[str, int]:
    return {"small": max(200, 10 * classes), "large": max(2000, 40 * classes)}


def cell_errors(data: Outputs, estimator, shifts, draws) -> dict[str, float]:
    k, errors = data.num_classes, {}
    for size, rows in validation_sizes(k).items():
        for shift in shifts:
            cell, distances = f"{data.name}/{size}/{shift}", []
            for draw in draws:
                rng = seeded(cell, draw)
                val, pool = data.split(rng, rows)
                prior = shifted_prior(rng, shift, data.train_prior)
                target = data.draw(rng, pool, prior, TARGET_ROWS)
                truth = np.bincount(data.labels[target], minlength=k) / TARGET_ROWS
                found = estimator(
                    data.logits[val], data.labels[val], data.logits[target], data.train_prior
                )
                distances.append(np.abs(np.asarray(found) - truth).sum() / 2)
            errors[cell] = round(float(np.mean(distances)), 6)
    return errors


def grid_errors(datasets: list[Outputs], estimator, shifts, draws) -> dict[str, float]:
    tables = (cell_errors(data, estimator, shifts, draws) for data in datasets)
    return {cell: error for table in tables for cell, error in table.items()}


def ratio(errors: dict[str, float], reference: dict[str, float], part: str = "") -> float:
    cells = [cell for cell in errors if not part or part in cell.split("/")]
    return float(np.exp(np.mean([np.log(errors[cell] / reference[cell]) for cell in cells])))


def ours(method: str, with_prior: bool):
    def run(val, labels, target, prior):
        given = prior if with_prior else None
        return ls.estimate(val, labels, target, method=method, train_prior=given).target_prior

    return run


def mean_prediction(_val, _labels, target, _prior):
    return softmax(target, axis=1).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .npz files with logits and labels")
    parser.add_argument("--methods", nargs="+", default=["auto"])
    parser.add_argument("--no-train-prior", action="store_true", help="withhold it from us alone")
    parser.add_argument("--first-draw", type=int, default=0, help="for other draws")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), help="to run")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets, saved = load_all(args.folder), args.folder / "peer-errors.json"
    if not datasets:
        sys.exit(f"no .npz files in {args.folder}")

    shifts, draws = SHIFTS, range(args.first_draw, args.first_draw + DRAWS)
    if saved.exists() and not args.first_draw:
        peers = json.loads(saved.read_text())
        shifts = list(dict.fromkeys(cell.split("/")[2] for cell in peers["em"]))
    else:
        peers = {name: grid_errors(datasets, PEERS[name], shifts, draws) for name in args.peers}
    best = min(peers, key=lambda name: np.log(list(peers[name].values())).sum())
    errors = {"mean prediction": grid_errors(datasets, mean_prediction, shifts, draws)}
    for method in args.methods:
        errors[method] = grid_errors(datasets, ours(method, not args.no_train_prior), shifts, draws)

    print(f"error over that of the best peer, {best}")
    print(" " * 24, *(f"{name:>{max(6, len(name))}}" for name in errors))
    for part in (*(data.name for data in datasets), "small", "large", *shifts, ""):
        cells = (f"{ratio(e, peers[best], part):{max(6, len(n))}.3f}" for n, e in errors.items())
        print(f"{part or 'all':24}", *cells)


if __name__ == "__main__":
    main()
