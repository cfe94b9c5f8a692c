"""Error, time and memory with very many classes, from batches as the callback sees them.

The classifier is synthetic: about 70% accurate, overconfident, with class biases, and it confuses
each class most with nine others. The target mix is Dirichlet(0.5). The error is the total variation
from the target rows' own mix. Each method runs in a process of its own, and the time of making the
logits is left out.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch

import labelshift_torch as ls

BATCH, NOISE_ROWS = 256, 4099


def batches(labels: torch.Tensor, classes: int, seed: int):
    generator = torch.Generator().manual_seed(seed)
    bias = 0.5 * torch.randn(classes, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(classes * NOISE_ROWS, generator=generator).unfold(0, classes, 1)
    separation = 0.6 + np.sqrt(1.5 * np.log(classes))
    for part in labels.split(BATCH):
        logits = noise[torch.randint(len(noise), (len(part),), generator=generator)]
        family = (part // 10 * 10)[:, None] + torch.arange(10)
        logits.scatter_add_(1, family.clamp(max=classes - 1), torch.full(family.shape, 1.5))
        logits[torch.arange(len(part)), part] += separation - 1.5
        yield logits.mul_(1.3 * separation).add_(bias), part


def run(name: str, classes: int, rows: int, target_rows: int) -> str:
    rng = np.random.default_rng(0)
    truth = torch.tensor(rng.choice(classes, target_rows, p=rng.dirichlet([0.5] * classes)))
    method = ls.Auto(top_scores=None) if name == "auto-whole" else name
    method = ls.MLLS(top_scores=None) if name == "mlls-whole" else method
    statistics, seconds = ls.ShiftStatistics(classes, method), 0.0
    predicted, before = torch.zeros(classes), None
    for labels, seed in ((torch.arange(rows) % classes, 1), (truth, 2)):
        for logits, part in batches(labels, classes, seed):
            before = before or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            start = time.perf_counter()
            if labels is truth:
                statistics.update_target(logits)
            else:
                statistics.update_source(logits, part)
            seconds += time.perf_counter() - start
            if labels is truth:
                predicted += logits.softmax(1).sum(0)
    start = time.perf_counter()
    found = statistics.estimate()
    solving = time.perf_counter() - start
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    mix = truth.bincount(minlength=classes) / target_rows
    errors = [(q - mix).abs().sum() / 2 for q in (found.target_prior, predicted / target_rows)]
    return (
        f"{name:12} error {errors[0]:.4f} (mean prediction {errors[1]:.4f})"
        f"  collect {seconds:6.1f} s  solve {solving:6.1f} s  memory {peak:.2f} GB"
        + ("" if found.converged else "  not converged")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--target-rows", type=int, default=100_000)
    names = ["auto", "mlls", "bbse", "mmd", "classifier", "adversarial"]
    parser.add_argument("--methods", nargs="+", default=names, help="also auto-whole, mlls-whole")
    args = parser.parse_args()
    for name in args.methods:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(
                pool.submit(run, name, args.classes, args.rows, args.target_rows).result(),
                flush=True,
            )


if __name__ == "__main__":
    main()
