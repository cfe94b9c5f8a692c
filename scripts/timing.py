"""Timers and synthetic classifier outputs for the speed benchmarks."""

import time

import numpy as np
import torch


def median_seconds(call, least_calls: int = 3) -> float:
    """The median of at least `least_calls` calls and half a second, after one warm-up."""
    time.sleep(0.5)  # another library's threads spin for a while, and would slow this call
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    seconds: list[float] = []
    while len(seconds) <= least_calls or sum(seconds[1:]) < 0.5:
        wait()
        start = time.perf_counter()
        call()
        wait()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:]))


def synthetic_outputs(classes: int, rows: int, device: str = "cpu") -> tuple[torch.Tensor, ...]:
    """Validation logits and labels in an even mix, and target logits in a Dirichlet(0.5) mix."""
    rng = np.random.default_rng(classes)
    drawn = rng.choice(classes, rows, p=rng.dirichlet([0.5] * classes))
    labels = torch.cat([torch.arange(rows) % classes, torch.from_numpy(drawn)]).to(device)
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(2 * rows, classes, generator=generator, device=device)
    separation = 1 + np.sqrt(1.3 * np.log(classes))
    logits[torch.arange(2 * rows), labels] += separation
    logits *= separation
    return logits[:rows], labels[:rows], logits[rows:]


def update_seconds(classes: int, rows: int, device: str) -> tuple[float, float]:
    """Our time for one update, and that of torchmetrics' confusion matrix.

    Each is the mean over a run of batches, so that work which is put off is counted too.
    """
    from torchmetrics.classification import MulticlassConfusionMatrix

    import labelshift_torch as ls

    logits, labels, _ = synthetic_outputs(classes, rows, device)
    ours, batches = ls.ShiftStatistics(classes), 400
    theirs = MulticlassConfusionMatrix(classes, validate_args=False).to(device)

    def run(update, finish):
        for _ in range(batches):
            update(logits, labels)
        finish()

    return (
        median_seconds(lambda: run(ours.update_source, lambda: ours.source_count)) / batches,
        median_seconds(lambda: run(theirs.update, lambda: None)) / batches,
    )
