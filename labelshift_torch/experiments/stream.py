"""Play a stream whose class mix moves, and let `PriorTracker` follow it."""

import time
from collections.abc import Callable

import numpy as np
import torch

from ..streaming.tracker import PriorTracker
from .settings import Stream
from .splits import accuracy_under
from .training import Bench, State
from .trials import Row


def mix_path(
    stream: Stream, pattern: str, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The true mix at each step, [steps, K]: from `start` on through Dirichlet draws."""
    leg, step = np.divmod(np.arange(stream.steps), stream.period)
    stops = np.vstack([start, rng.dirichlet(np.full(len(start), stream.alpha), leg[-1] + 1)])
    progress = (step / stream.period)[:, None] if pattern == "drift" else 0
    return stops[leg] + progress * (stops[leg + 1] - stops[leg])


def play_stream(
    bench: Bench, model: State, pattern: str
) -> tuple[list[Row], dict[str, torch.Tensor]]:
    """A row each for uncorrected and tracked predictions, and the true and tracked mixes.

    Each batch is scored before the tracker sees it.
    """
    started = time.perf_counter()
    data, splits, stream = bench.data, bench.splits, bench.study.stream
    rng = np.random.default_rng([bench.seed, 3])
    parts = (splits.validation, splits.target_pool, splits.held_out)
    validation, pool, held_out = bench.logits(model, *parts)
    validation_labels, pool_labels, held_out_labels = (data.labels[rows] for rows in parts)
    tracker = PriorTracker(validation, validation_labels, train_prior=bench.train_prior)
    truth = mix_path(stream, pattern, bench.train_prior, rng)
    class_sizes = np.bincount(pool_labels)
    corrections: dict[str, Callable[..., torch.Tensor]] = {
        "unweighted": torch.clone,
        "tracked": tracker.correct,
    }
    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in corrections}
    tracked = np.empty_like(truth)
    for step, mix in enumerate(truth):
        batch = rng.choice(len(pool), stream.batch_size, p=(mix / class_sizes)[pool_labels])
        tracked[step] = tracker.target_prior.numpy()
        for name, correct in corrections.items():
            unseen = accuracy_under(mix, correct(held_out).argmax(1).numpy(), held_out_labels)
            seen = (correct(pool[batch]).argmax(1).numpy() == pool_labels[batch]).mean()
            scores[name].append((unseen, seen))
        tracker.update(pool[batch])
    errors = {"unweighted": None, "tracked": float(np.abs(tracked - truth).sum(1).mean() / 2)}
    rows = [
        dict(zip(("accuracy", "accuracy_seen"), np.mean(pairs, 0).tolist(), strict=True))
        | {"correction": name, "mix_error": errors[name], "seconds": time.perf_counter() - started}
        for name, pairs in scores.items()
    ]
    return rows, {"true": torch.from_numpy(truth), "tracked": torch.from_numpy(tracked)}
