"""One trial: a base model meets one target, and one correction is scored."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..integrations.lightning.callback import LabelShiftCallback
from ..integrations.lightning.fixed_weights import FixedWeights
from ..results.arrays import estimate
from ..results.estimate import Estimate
from .batches import Batches
from .changes import changed
from .settings import Shift
from .splits import accuracy_under, class_mix
from .training import Bench, State

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    accuracy: float  # under the target's mix, on held-out rows that no estimate saw
    accuracy_seen: float  # on the target rows themselves
    true_mix: np.ndarray
    estimate: Estimate | None
    seconds: float

    @property
    def mix_error(self) -> float | None:
        """Total variation between the estimated and the true mix."""
        if self.estimate is None:
            return None
        return float(np.abs(self.estimate.target_prior.cpu().numpy() - self.true_mix).sum() / 2)

    def row(self) -> Row:
        return {
            key: getattr(self, key) for key in ("accuracy", "accuracy_seen", "mix_error", "seconds")
        }


def run_trial(
    bench: Bench,
    model: State,
    shift: Shift,
    correction: str,
    method: str | None,
    change: str = "none",
) -> Outcome:
    """Apply `correction` to `model`. For `extra-epochs`, `model` has had those epochs already."""
    started = time.perf_counter()
    test_rows = np.flatnonzero(bench.data.is_test)
    bench = replace(bench, data=changed(bench.data, change, test_rows, bench.seed))
    study, data, splits = bench.study, bench.data, bench.splits
    mix = shift.mix(data.num_classes, bench.seed, "target")
    if mix is None:
        mix = torch.from_numpy(bench.train_prior)
    target = splits.draw_target(data, mix, study.data.target_rows, bench.seed)
    true_mix, found = class_mix(data, target), None
    scores: list[Tensor]

    if correction == "reweighted":
        callback = LabelShiftCallback(
            target=Batches(data, target, bench.device, labelled=False),
            method=method,
            reweight=study.reweighting.reweight,
            shrink=study.reweighting.shrink,
            train_prior=bench.train_prior,
            class_names=data.class_names,
            check="off" if change == "none" else "hold",  # with none, label shift holds
            seed=bench.seed,
        )
        model, found = bench.fit(study.finetune, model, [callback]), callback.estimate
    elif correction == "true-weights":
        true_weights = FixedWeights(true_mix / bench.train_prior, study.reweighting.reweight)
        model = bench.fit(study.finetune, model, [true_weights])
    elif correction == "adapted":
        found, scores = bench.adapted(model, target, method or "auto", splits.held_out, target)
    elif method is not None:
        validation, unlabelled = bench.logits(model, splits.validation, target)
        found = estimate(
            validation,
            data.labels[splits.validation],
            unlabelled,
            method=method,
            train_prior=bench.train_prior,
            seed=bench.seed,
            class_names=data.class_names,
        )
        if correction == "retrained":
            model = bench.fit(study.train, None, [FixedWeights(found.weights)])

    if correction == "commonest":
        scores = [
            torch.from_numpy(true_mix).expand(len(rows), -1) for rows in (splits.held_out, target)
        ]
    elif correction != "adapted":
        scores = bench.logits(model, splits.held_out, target)
    if correction == "corrected" and found is not None:
        scores = [found.correct(each) for each in scores]
    unseen, seen = (
        accuracy_under(true_mix, each.argmax(1).numpy(), data.labels[rows])
        for each, rows in zip(scores, (splits.held_out, target), strict=True)
    )
    return Outcome(unseen, seen, true_mix, found, time.perf_counter() - started)
