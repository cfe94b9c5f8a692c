"""Times on a CUDA device, beside their goals. The CUDA tests are `pytest -m cuda`."""

import sys

import torch
from timing import median_seconds, synthetic_outputs, update_seconds

import labelshift_torch as ls


def moments(classes: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    val, labels, target = synthetic_outputs(classes, rows, "cuda")
    statistics = ls.ShiftStatistics(classes)
    statistics.update_source(val, labels)
    statistics.update_target(target)
    return statistics.confusion, statistics.target_mean


def show(work: str, seconds: float, goal: float | None = None) -> None:
    verdict = (
        "" if goal is None else f"  goal {goal:g} ms" + ("" if seconds * 1e3 <= goal else " MISSED")
    )
    print(f"{work:52}{seconds * 1e3:10.3f} ms{verdict}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    val, labels, target = synthetic_outputs(1000, 1_000_000, "cuda")
    statistics = ls.ShiftStatistics(1000)
    show("read 1,000,000 × 1,000 once", median_seconds(val.sum))
    show(
        "accumulate them as source rows",
        median_seconds(lambda: statistics.update_source(val, labels)),
        4,
    )
    show(
        "accumulate them as target rows",
        median_seconds(lambda: statistics.update_target(target)),
        4,
    )
    ours, theirs = update_seconds(1000, 256, "cuda")
    show("accumulate 256 × 1,000: torchmetrics", theirs)
    show("accumulate 256 × 1,000", ours, round(theirs * 1e3 / 2, 3))

    for classes, goal in ((1000, 5), (10_000, 150)):
        problem = moments(classes, 20 * classes)
        show(
            f"one solve, {classes:,} classes",
            median_seconds(lambda p=problem: ls.solve_weights(*p)),
            goal,
        )
    joint, mean = moments(100, 10_000)
    means = mean * (1 + 0.05 * torch.randn(1000, 100, device="cuda")).abs()
    batch = joint.repeat(1000, 1, 1), means / means.sum(1, keepdim=True)
    show("1,000 solves, 100 classes", median_seconds(lambda: ls.solve_weights(*batch)), 6)

    problem = synthetic_outputs(1000, 50_000, "cuda")
    for method in ("auto", "mlls", "bbse", "kl", "mmd", "classifier", "adversarial"):
        seconds = median_seconds(lambda m=method: ls.estimate(*problem, m))
        show(
            f"{method}, 50,000 rows a side, 1,000 classes",
            seconds,
            500 if method == "auto" else None,
        )


if __name__ == "__main__":
    main()
