"""The engine under every training loop."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..alignment.channels import ChannelMaps
from ..calibration.correction import Corrector
from ..core.classes import Classes, ClassNames
from ..core.inputs import INPUTS, Array, as_prior, check_choice
from ..core.rows import Rows
from ..core.samples import at_most
from ..core.storage import Record, State, moved
from ..discovery.host import Hints, Host
from ..estimators.base import Estimator
from ..estimators.names import as_estimator
from ..results.estimate import Estimate
from ..reweighting.by_hand import adjusts_logits
from ..reweighting.logit_weighting import LogitWeighting
from .aligning import Aligner
from .collecting import Collection
from .default_method import cross_checked
from .formats import REWEIGHTER
from .label_counts import LabelCounts
from .passes import Passes
from .policy import damped, over_seen_rows
from .ranks import Ranks
from .summaries import after_rejection, metrics, weights_in_words
from .target import Target, checked_labelled_target
from .train_mix import LEAST_COUNT, TrainMix
from .warmup import readiness, skill

STORED_VALUES = 2**18  # of the validation rows: 1 MB of a checkpoint
_PLAIN = Record(
    "weights",
    "untrained",
    "applied_weights",
    "readiness",
    "balancing",
    history="_history",
    skills="_skills",
    train_prior="_counted_prior",
)
_ROWS = Record("values", "num_classes", "classes", "labels")


def _warn(message: str) -> None:
    warnings.warn(f"labelshift_torch: {message}", stacklevel=2)


class Reweighter:
    """Estimates the target's class mix while a model trains, and weights the training for it.

    It knows no Trainer. Call `update` before each epoch and pass the logits through `weigh`, or
    feed it rows yourself with `update_source`, `update_target` and `compute`. Under
    torch.distributed, every rank makes the same calls and gets the same weights.

    Args:
        method: An estimator's name, or an estimator object. By default it is "bbse". "auto"
            then answers in its place past 2,000 classes, and where it contradicts "bbse" on an
            overconfident model, whose noise could erase a class.
        reweight: True weights each row by β, "logits" takes log β off the logits, and False
            leaves training as it is.
        shrink: Shrink the weights toward 1 by their own noise, and damp them between estimates.
        check: Where more than the class mix has changed, "hold" undoes what it can and draws
            the weights toward 1 for the rest, "warn" only warns, and "off" does not run the check.
        epochs: How many estimates training will use. A model that begins untrained gets its
            weights once it stops improving or, if this is given, for the last quarter.
        train_prior: The training mix [K], as shares or counts, if it is not to be counted.
        labelled_target: A few random target rows with labels, shaped like validation's, that
            `update` reads too. They make the weights hold under any shift.
        inputs: "logits" or "probabilities", for the rows that you feed it.
        class_names: Names [K] for the report.
        seed: Seeds its own sampling. Training's random streams are never touched.
        distributed: False keeps it to this process, even if there is a process group.

    Attributes:
        estimate: The method's latest `Estimate`, or None before the first.
        weights: The weights [K] that training uses, or None before the first estimate.
        maps: The channel maps with which `update` aligned the target inside the network, or None.
        unaligned: If `estimate` is of a target aligned so, the estimate from the plain outputs.

    Raises:
        ValueError: If an argument is none of its choices.

    Example:
        >>> reweighter = Reweighter(shrink=False)
        >>> reweighter.update_source([[2.0, -2.0], [-2.0, 2.0]], [0, 1])
        >>> reweighter.update_target([[2.0, -2.0]] * 3 + [[-2.0, 2.0]])
        >>> reweighter.compute().weights
        tensor([1.5000, 0.5000], dtype=torch.float64)
    """

    def __init__(
        self,
        method: str | Estimator | None = None,
        reweight: bool | str = True,
        *,
        shrink: bool = True,
        check: str = "hold",
        epochs: float | None = None,
        train_prior: Array | None = None,
        labelled_target: Any = None,
        inputs: str = "logits",
        class_names: ClassNames | None = None,
        seed: int = 0,
        distributed: bool = True,
    ) -> None:
        check_choice(check, "check", ("warn", "hold", "off"))
        check_choice(inputs, "inputs", INPUTS[:2])
        self.method = None if method is None else as_estimator(method)
        self.adjusts_logits = adjusts_logits(reweight)
        self.reweight, self.shrink, self.check, self.inputs = reweight, shrink, check, inputs
        self.train_prior = train_prior
        self.epochs, self.labelled_target = epochs, checked_labelled_target(labelled_target)
        self.seed, self.ranks = int(seed), Ranks(distributed)
        self.estimate: Estimate | None = None
        self.maps: ChannelMaps | None = None
        self.unaligned: Estimate | None = None
        self.weights: Tensor | None = None
        self.applied_weights: Tensor | None = None  # the β that the model has been trained with
        self.validation_rows: Rows | None = None  # behind the latest estimate or calibration
        self._rows = Collection(self.method, class_names, self.seed)
        self._passes: Passes | None = None
        self._weigher: LogitWeighting | None = None
        self.restart(same_model=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": None}

    def restart(self, same_model: bool) -> None:
        """Begin another training run: forget the history and the training labels."""
        self.applied_weights = self.applied_weights if same_model else None
        self.untrained: list[int] = []  # classes with no training row
        self.balancing = 0.0  # how far the loss undoes the training mix, from 0 to 1
        self.readiness = 1.0  # the share of the weights in use, while the model is learning
        self._skills: list[float] = []
        self.mix: TrainMix | None = None
        self._history: list[Tensor] = []
        self._counted_prior: Tensor | None = None
        self._named_untrained: set[int] = set()

    @property
    def history(self) -> Tensor:
        """The weights after each estimate of this training run: [estimates, K]."""
        return (
            torch.stack(self._history) if self._history else torch.zeros(0, 0, dtype=torch.float64)
        )

    def update(
        self,
        model: nn.Module,
        val_loader: Any,
        target: Any,
        train_loader: Any = None,
        *,
        logits_fn: Callable[[Any, Any], Any] | None = None,
        labels_fn: Callable[[Any], Any] | None = None,
        mask_fn: Callable[[Any], Any] | None = None,
    ) -> Estimate:
        """Run `model` over the validation rows and the target, and `compute`.

        The model is left as it was, in mode and state. Logits and labels are found as the
        callbacks find them; `LabelShiftCallback` documents `target` and the three functions.

        Args:
            train_loader: Its class mix is read once. Without it, the labels given to `weigh` tell.

        Raises:
            ValueError: If logits or labels cannot be found, or a row is bad.
        """
        inputs = self.inputs if self.inputs != "logits" else None
        host = Host(model)
        if self._passes is None or self._passes.reader.host.module is not host.module:
            self._passes = Passes(self, host, Hints(logits_fn, labels_fn, mask_fn, inputs))
        self._passes.read_source(val_loader)
        target = Target(target, self.ranks, self.seed, like=val_loader)
        self._passes.read_target(target)
        if train_loader is not None:
            self._passes.read_training_labels(train_loader)
        self.note_last_batch(train_loader is None)
        return self.compute(aligner=self._passes.aligner(target, val_loader))

    def update_source(self, logits: Array, labels: Array, mask: Array | None = None) -> None:
        """Add held-out source rows: logits [n, K] or [n, tokens, K], and labels without the K."""
        self._rows.add("source", logits, labels, mask, self.inputs)

    def update_target(
        self, logits: Array, mask: Array | None = None, *, labels: Array | None = None
    ) -> None:
        """Add target rows, shaped as for `update_source`. `mask` marks the rows that count.

        `labels` are those of a randomly chosen few, with -1 for all others.
        """
        self._rows.add("target", logits, labels, mask, self.inputs)

    def update_train(self, labels: Tensor | list[int], ignore_index: int | None = -100) -> None:
        """Count training labels, as `weigh` does. With `ignore_index=None` they are counts [K]."""
        self.applied_weights = self.weights if self.reweight else None
        (self.mix or self._mix_of(len(self.required().weights))).add(labels, ignore_index)

    @property
    def needs_train_labels(self) -> bool:
        """Whether only the labels given to `update_train` can tell the training mix."""
        return self.mix is None or self.mix.is_provisional

    def note_last_batch(self, is_last: bool = True) -> None:
        """Say whether the labels counted so far are those of a whole epoch."""
        if self.mix is not None:
            self.mix.has_had_last_batch = is_last

    def end_epoch(self) -> None:
        """Begin to count the training labels anew."""
        if self.mix is not None:
            self.mix.end_epoch()

    def expect_train(self, counts: LabelCounts | None, classes: int, is_new: bool) -> None:
        """Take this rank's reading of the training loader. If that `is_new`, earlier epochs no
        longer tell its mix."""
        self._mix_of(classes).expect(counts, is_new)

    def expect_estimates(self, count: float) -> None:
        """Set `epochs`, where a framework learns the run's length only as it goes."""
        self.epochs = count

    def share_between_ranks(self, distributed: bool) -> None:
        """Set what the argument `distributed` does."""
        self.ranks = Ranks(distributed)

    def _mix_of(self, classes: int) -> TrainMix:
        if self.mix is None or self.mix.classes != classes:
            self.mix = TrainMix(classes, self.ranks)
        return self.mix

    def reset(self, inputs: str | None = None) -> None:
        """Drop the rows added since the last `compute`; the next are of the kind `inputs`."""
        self._rows.clear()
        self.inputs = inputs or self.inputs

    def compute(self, training: bool = True, aligner: Aligner | None = None) -> Estimate:
        """Estimate from the rows added since the last call, which are then dropped.

        With only target rows, the last validation rows serve again.

        Args:
            training: False leaves `weights` as they are, for a target that is only corrected.
            aligner: What `update` and the callbacks pass, to run the network again if need be.

        Raises:
            ValueError: If a side has no rows or a bad row. The last weights then stay.
        """
        statistics = self._rows.taken(self.ranks, self.validation_rows)
        if self.weights is not None and len(self.weights) != statistics.num_classes:
            self.restart(same_model=False)
            self.weights = None
        with torch.inference_mode(False):
            by = partial(
                self._rows.estimate,
                train_prior=self._prior(statistics.classes, None),
                applied_weights=self.applied_weights,
            )
            holds = self.check == "hold" and not self._rows.misfit_is_context(statistics)
            unaligned, found = by(statistics, check=holds), None
            if not self._is_rejected(unaligned):
                if self.method is None and self.shrink:
                    unaligned = cross_checked(unaligned, statistics, by)
            elif holds and aligner is not None:
                found = aligner.align(
                    unaligned, lambda: by(self._rows.taken(self.ranks, statistics))
                )
            maps, estimate = found or (None, unaligned)
            rows = estimate.evidence.source if estimate.evidence else None
            if training or self.weights is None:
                if self.shrink and self.reweight and rows is not None:
                    self._skills.append(skill(rows))
                    self.readiness = readiness(self._skills, rows, self.epochs)
                damp = self.applied_weights is not None and bool(self._history)
                self.weights = self._safe_weights(estimate, damp)
                self._history.append(self.weights.cpu())
        self.estimate, self.validation_rows = estimate, rows
        self.maps, self.unaligned = maps, found and unaligned
        if self._is_rejected(estimate):
            _warn(
                "the target is not a mixture of the validation classes: more than the class mix "
                f"has changed (see the estimate's report). {after_rejection(estimate, self.check)}"
            )
        self._warn_of(estimate.unestimated, "have no validation rows and keep a weight of 1")
        return estimate

    def recalibrate(self, same_model: bool = True) -> bool:
        """Keep the mix, but calibrate on the source rows just added. Returns if they are new.

        Channel maps fit only the parameters that they were fitted on, so they need `same_model`.
        """
        self.maps, old = self.maps if same_model else None, self.validation_rows
        statistics = self._rows.taken(self.ranks, old)
        with torch.inference_mode(False):
            rows = self.validation_rows = statistics.source_evidence(None).source
            is_new = (
                old is None
                or rows is None
                or old.values.shape != rows.values.shape
                or not torch.allclose(old.values.to(rows.values), rows.values, 1e-4, 1e-4)
            )
            if is_new and self.estimate is not None:
                self.estimate = self.estimate.recalibrated(statistics)
                self.unaligned = self.unaligned and self.unaligned.recalibrated(statistics)
        return is_new

    def follow_train_mix(self, balancing: float | None = None) -> None:
        """Keep β relative to the training mix, where that changes between estimates."""
        estimate = self.required()
        self.balancing = self.balancing if balancing is None else balancing
        guess = estimate.source_prior if self._counted_prior is None else None
        prior = self._prior(estimate.classes, guess)
        if prior is not None and not torch.allclose(
            prior, estimate.source_prior.cpu().double(), 1e-6, 0
        ):
            estimate = estimate.relative_to(prior)
            self.estimate, self.weights = estimate, self._safe_weights(estimate, False)
        untrained = set(self.untrained) - set(estimate.unestimated) - self._named_untrained
        if self.reweight and self.mix is not None and self.mix.saw_all_rows:
            self._named_untrained |= untrained
            self._warn_of(
                sorted(untrained),
                "have validation rows but no training row, so no weight can teach them. They keep "
                "a weight of 1, and the others average 1",
            )

    @property
    def data_prior(self) -> Tensor | None:
        """The mix [K] of the training rows, before any balancing by the loss, if it is known."""
        if self.train_prior is None or self.estimate is None:
            return self._counted_prior
        return as_prior(self.train_prior, "train_prior", self.estimate.classes).cpu()

    def _prior(self, classes: Classes, guess: Tensor | None) -> Tensor | None:
        if self.train_prior is not None:
            prior = as_prior(self.train_prior, "train_prior", classes).cpu()
        else:
            if self.mix is not None and (counts := self.mix.counts(guess)) is not None:
                self.untrained = (counts == 0).nonzero()[:, 0].tolist()
                counts = counts.where(counts > 0, LEAST_COUNT)
                self._counted_prior = counts / counts.sum()
            if (prior := self._counted_prior) is None:  # type: ignore[assignment]
                return None
        balanced = prior ** (1 - self.balancing) * (prior > 0)
        return balanced / balanced.sum()

    def _is_rejected(self, estimate: Estimate) -> bool:
        test = None if self.check == "off" else estimate.label_shift_test
        return test is not None and test.rejects

    def _safe_weights(self, estimate: Estimate, damp: bool) -> Tensor:
        prior = estimate.source_prior
        is_safe = self.shrink or (self.check == "hold" and self._is_rejected(estimate))
        weights = estimate.safe_weights if is_safe else estimate.weights
        weights = weights if self.readiness == 1 else 1 + self.readiness * (weights - 1)
        weights = over_seen_rows(weights, prior, self.untrained)
        if damp and self.shrink and self.weights is not None:
            weights = damped(weights, prior, self.weights, self.required().source_prior)
            weights = over_seen_rows(weights, prior, self.untrained)
        if not weights.isfinite().all():
            raise ValueError("the estimated weights are not finite")
        return moved(weights, weights.device)

    def _warn_of(self, classes: list[int], fault: str) -> None:
        if classes:
            names = self.required().class_names
            _warn(f"{len(classes)} classes {fault}: " + ", ".join(names[k] for k in classes[:10]))

    def weigh(self, logits: Tensor, labels: Tensor) -> Tensor:
        """`logits`, such that any loss that sums over their rows trains as if weighted by β.

        The values stay as they are, and each row's gradient is multiplied by its label's weight.
        For soft labels, as under mixup, and with `reweight="logits"`, log β is taken off instead.

        Args:
            logits: [n, K], [n, tokens, K] or [n, K, ...]; or one logit for each label.
            labels: Class indices, with any other value for rows to leave out, or soft labels.

        Raises:
            RuntimeError: If there is no estimate yet.
            ValueError: If there is not one row of logits for each label.
        """
        if self._weigher is None or self._weigher.weights is not self.weights:
            self.required()
            self._weigher = LogitWeighting(self.weights, self.inputs, self.adjusts_logits)  # type: ignore[arg-type]
        self.update_train(*self._weigher.seen(logits, labels))
        return self._weigher(logits, labels) if self.reweight else logits

    def required(self) -> Estimate:
        """`estimate`, or a RuntimeError if there is none yet."""
        if self.estimate is None:
            raise RuntimeError("There is no estimate yet. Train or validate first, or call update.")
        return self.estimate

    def serving(self, maps: ChannelMaps | None) -> Estimate:
        """The estimate for the outputs of the model with `maps`, or with None as it is."""
        return self.unaligned if maps is None and self.unaligned else self.required()

    def corrector(self) -> Corrector:
        """`correct` as a plain module."""
        return self.serving(None).corrector()

    def correct(self, logits: Array) -> Tensor:
        """The target's log-probabilities [n, K] from the model's logits [n, K]."""
        return self.serving(None).correct(logits)

    def metrics(self) -> dict[str, float]:
        """Figures to log, under names that begin with `label_shift/`."""
        return metrics(self.required(), self.weights, self.validation_rows)

    def report(self) -> str:
        """The estimate's report, and the weights that training really uses."""
        return "\n\n".join([self.required().report(), weights_in_words(self)])

    def state_dict(self) -> State:
        """CPU tensors and builtins, which `torch.load` reads with `weights_only=True`."""
        rows = self.validation_rows
        if rows is not None:
            rows = at_most(rows, STORED_VALUES // rows.values.shape[1], self.seed)
        return REWEIGHTER.write(
            {
                **_PLAIN.write(self),
                "estimate": self.estimate and self.estimate.state_dict(),
                "maps": self.maps and self.maps.stored(),
                "unaligned": self.unaligned and self.unaligned.state_dict(),
                "label_counts": self.mix and self.mix.state_dict(),
                "validation_rows": None if rows is None else _ROWS.write(rows),
            }
        )

    def load_state_dict(self, state: State) -> None:
        """Take up what `state_dict` gave. Raises ValueError for anything else."""
        state = moved(REWEIGHTER.read(state), "cpu")
        vars(self).update(_PLAIN.read(state))
        self.estimate = state["estimate"] and Estimate.from_state_dict(state["estimate"])
        self.maps = state["maps"] and ChannelMaps.from_stored(state["maps"])
        self.unaligned = state["unaligned"] and Estimate.from_state_dict(state["unaligned"])
        self.inputs = self.inputs if self.estimate is None else self.estimate.inputs
        self.validation_rows = state["validation_rows"] and Rows(
            **_ROWS.read(state["validation_rows"])
        )
        self._rows.forget_validation()
        self.mix = None
        if (counts := state["label_counts"]) is not None:
            self._mix_of(len(counts["so_far"])).load_state_dict(counts)
