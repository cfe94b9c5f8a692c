"""The result of an estimate."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ..alignment.explanation import Verdict
from ..alignment.map import Alignment
from ..calibration.correction import Corrector, class_weights
from ..calibration.map import Calibration
from ..core.classes import Classes
from ..core.inputs import Array, as_prior, check_choice
from ..core.numerics import as_result, plain_torch, result_dtype, working_device
from ..core.storage import PathLike, State, atomic_path, moved, save_state
from ..diagnostics.bound import weight_error_bound
from ..diagnostics.intervals import critical_value, ratio_interval, score_interval
from ..diagnostics.shift_tests import ShiftTest
from ..estimators.base import Evidence
from .deciding import Deciding
from .findings import Findings, calibration_for
from .formats import CLASSES, ESTIMATE, ESTIMATE_FORMAT
from .frame import as_frame
from .groups import Groups
from .outlook import Outlook, beliefs_of, misfit_of
from .page import fragment, page
from .report import render
from .summary import Summary

LEAST_WEIGHT = 0.02  # so that no class is trained out of existence


class _ValidationRows(Protocol):
    def source_evidence(self, train_prior: Array | None) -> Evidence: ...


def checked_train_prior(train_prior: Array, counts: Tensor, classes: Classes) -> Tensor:
    prior = as_prior(train_prior, "train_prior", classes, counts.device)
    untrained = ((prior == 0) & (counts > 0)).nonzero()[:, 0].tolist()
    if untrained:
        names = classes.shown if classes.names or classes.columns else range(len(counts))
        raise ValueError(
            f"train_prior is 0 for classes {[names[k] for k in untrained]}, which have validation "
            "rows, so their weights would be infinite. Give them a share, or drop those rows."
        )
    return prior


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Deciding):
    """The target's class mix, the weights that follow from it, and how far to trust them.

    `estimate`, `ShiftStatistics.estimate` and `Estimate.load` make one. Vectors are float64 [K] on
    the inputs' device. `print` gives the report. All but the mix itself is worked out on first use.

    Attributes:
        method: the method's name.
        inputs: "logits", "probabilities" or "features".
        source_prior: [K] `train_prior` if it was given, else the validation mix.
        num_target: the number of target rows.
        converged: whether the method's solver met its tolerance.
        prior_is_sampled: whether `source_prior` is the validation mix, and so has noise of its own.
        classes: the names by which columns, labels and shares are matched.
        findings: what follows from the fit, within the classes that have validation rows.
        groups: each group's own `Estimate` by its key, if `groups=` was given; otherwise empty.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, ["cat", "dog"] * 50, val + val[:1] * 100, method="bbse")
    >>> found.class_names, found.weights
    (['cat', 'dog'], tensor([1.5000, 0.5000], dtype=torch.float64))
    """

    method: str
    inputs: str
    source_prior: Tensor
    num_target: int
    converged: bool
    prior_is_sampled: bool
    classes: Classes
    findings: Findings
    groups: Groups = field(default_factory=Groups)

    @property
    def class_names(self) -> list[str]:
        """[K] as given, or as the score columns or the labels call them, or else the indices."""
        return self.classes.shown

    @property
    def num_source(self) -> int:
        """The number of validation rows."""
        return int(self.findings.counts.sum())

    @property
    def unestimated(self) -> list[int]:
        """Classes with no validation row. They keep their source share, and a weight of 1."""
        return (self.findings.counts == 0).nonzero()[:, 0].tolist()

    def _widen(self, shares: Tensor, others: Tensor | None = None) -> Tensor:
        """Shares within the known classes, as shares of all."""
        source, known = self.source_prior.to(shares.device).double(), self.findings.counts > 0
        if len(shares) < len(known):
            whole = source if others is None else others.to(source)
            shares = whole.masked_scatter(known, shares * source[known].sum())
        return as_result(shares, self.source_prior.device)

    @cached_property
    @plain_torch()
    def target_prior(self) -> Tensor:
        """The target rows' class mix."""
        return self._widen(self.findings.prior)

    @cached_property
    @plain_torch()
    def weights(self) -> Tensor:
        """β = target_prior / source_prior."""
        return class_weights(self.source_prior, self.target_prior)

    @cached_property
    @plain_torch()
    def safe_weights(self) -> Tensor:
        """Weights to train with: shrunk toward no shift by their own noise, and never zero.

        If there is no `train_prior`, validation is balanced and the model plainly was not trained
        so, they are relative to the mix that the model's own outputs imply.
        """
        trained = self._implied_mix if self._implied_mix is not None else self.source_prior
        mix = self._widen(self.findings.posterior.population).maximum(LEAST_WEIGHT * trained)
        return class_weights(trained, mix / mix.sum())

    @property
    def _implied_mix(self) -> Tensor | None:
        mix = self.findings.implied_mix if self.prior_is_sampled else None
        return None if mix is None else as_result(mix, self.source_prior.device)

    @plain_torch()
    def interval(self, level: float = 0.9, of: str = "prior") -> tuple[Tensor, Tensor]:
        """An interval for each class, which holds on its own and is never shrunk.

        Args:
            level: the chance that it holds, between 0 and 1.
            of: "prior" for the shares of the target population, or "weights" for β. Without
                `train_prior`, the latter also count the noise of the validation mix.

        Returns:
            (low [K], high [K]).

        Raises:
            ValueError: an argument is out of its range.
        """
        check_choice(of, "of", ("prior", "weights"))
        critical, source, share = critical_value(level), self.source_prior, self.target_prior
        low, high = score_interval(*self.findings.spread, critical)
        low = self._widen(low, torch.zeros_like(source)).minimum(share)
        high = self._widen(high, torch.ones_like(source)).maximum(share)
        if of == "prior":
            return low, high
        rows = (
            self.num_source / self.findings.design_effects[0] if self.prior_is_sampled else math.inf
        )
        low, high = ratio_interval(share, low, high, source, rows, critical)
        return low.where(source > 0, 0), high.where(source > 0, math.inf)

    def error_bound(self, level: float = 0.9) -> float:
        """A bound on ‖weights − β‖ that holds with chance `level`, whatever the classifier.

        It needs neither many rows nor calibration, and so is far wider than `interval`.
        It is infinite where `confusion` is None or some class is not estimated.
        """
        critical_value(level)
        if self.findings.geometry is None or self.unestimated:
            return math.inf
        assert self.confusion is not None
        joint, source = self.confusion.cpu().double(), self.source_prior.cpu().double()
        return weight_error_bound(
            self.weights.cpu(),
            source,
            self.findings.counts.cpu() / self.findings.design_effects[0],
            self.num_target / self.findings.design_effects[1],
            float(torch.linalg.svdvals(joint)[-1]),
            self.findings.geometry[1],
            1 - level,
        )

    @property
    @plain_torch()
    def confusion(self) -> Tensor | None:
        """The soft C [K, K] under `source_prior`; None for features, or past 2,000 classes."""
        rates = self.findings.confusion
        return (
            None
            if rates is None
            else as_result(rates, self.source_prior.device) * self.source_prior
        )

    @property
    def condition_number(self) -> float | None:
        """Of the confusion rates p(ŷ|y): 1 for a perfect classifier. None where `confusion` is."""
        return self.findings.geometry and self.findings.geometry[0]

    @property
    def lookalikes(self) -> list[list[int]]:
        """Groups of classes whose shares cannot be told apart."""
        return self.findings.lookalikes

    @property
    def shift_test(self) -> ShiftTest | None:
        """`detect_shift` on the rows that were kept, if any."""
        return self.findings.shift_test

    @property
    def label_shift_test(self) -> ShiftTest | None:
        """`check_label_shift` on the rows that were kept, if any."""
        return self.findings.label_shift_test

    @property
    def verdict(self) -> Verdict:
        """What happened to the target, as one of five strings.

        "no_shift" and "label_shift" mean that the check passed. With "input_shift" the inputs
        changed too, and the answer allows for it. With "unexplained" neither fits, or the target's
        labels contradict the outputs. "untested" means that no rows of scores were kept.
        """
        return self.findings.verdict

    @property
    def trust(self) -> float:
        """From 1 down to 0, where the unlabelled rows' answer fell back to the calibrated model."""
        return self.findings.trust

    @property
    def alignment(self) -> Alignment | None:
        """What `correct` does to the calibrated log-likelihoods; None under plain label shift."""
        return self.findings.alignment

    @property
    def evidence(self) -> Evidence | None:
        """The sums and rows behind the estimate, which are not saved with it."""
        return getattr(self.findings, "evidence", None)

    @property
    def calibration(self) -> Calibration:
        """The map from scores to class likelihoods that `correct` applies."""
        return self.findings.calibration

    @plain_torch()
    def corrector(self, *, shifted: bool = True) -> Corrector:
        """`correct` as a plain module, for export: scores [..., K] to log-probabilities.

        Its buffers are float32 copies, so it moves to any device and saves with safetensors. With
        `shifted=False` it only calibrates, for the source's mix.
        """
        return self._corrector(shifted).portable()

    def _corrector(self, shifted: bool = True) -> Corrector:
        if self.inputs == "features":
            raise ValueError(
                'an estimate from inputs="features" knows no classifier. Use '
                "labelshift_torch.correct(logits, found.source_prior, found.target_prior)."
            )
        mix = self._widen(self.findings.posterior.rows_mix) if shifted else self.source_prior
        alignment = self.alignment if shifted else None
        return Corrector(self.calibration, mix, self.source_prior, self.inputs, alignment)

    @property
    def has_rows(self) -> bool:
        """Whether rows of class scores stand behind it, as `performance` and the sets need."""
        evidence = self.findings.changed_model or self.evidence
        kept = evidence and evidence.source and self.inputs != "features"
        return bool(self.findings.outlook or kept)

    @property
    @plain_torch()
    def outlook(self) -> Outlook:
        """What `performance`, `threshold` and `prediction_sets` are read from."""
        findings = self.findings
        if not self.has_rows:
            raise ValueError(
                "this estimate knows no rows of class scores: it was made from features, collected "
                "without keep_rows=True, or saved by version 0.1. Estimate again."
            )
        if findings.outlook is None:
            evidence, corrector = findings.changed_model or findings.evidence, self._corrector()
            misfit = misfit_of(self.label_shift_test, self.trust)
            beliefs = partial(beliefs_of, evidence, findings.posterior, corrector, misfit)
            findings.outlook = Outlook(beliefs)
        return findings.outlook

    @plain_torch()
    def relative_to(self, train_prior: Array) -> "Estimate":
        """The same target mix, with weights relative to another training mix [K]."""
        prior = checked_train_prior(train_prior, self.findings.counts, self.classes)
        return replace(
            self,
            source_prior=as_result(prior, self.source_prior.device),
            prior_is_sampled=False,
            groups=self.groups.changed(lambda group: group.relative_to(prior)),
        )

    @plain_torch()
    def recalibrated(self, statistics: _ValidationRows) -> "Estimate":
        """The same target mix, corrected for a changed model whose validation rows are given.

        Groups are not carried over.
        """
        # The alignment is fitted first, under the calibration of the model that scored the target.
        evidence, _ = statistics.source_evidence(self.source_prior), self.alignment
        findings = copy.copy(self.findings)
        findings.calibration = calibration_for(evidence)
        findings.changed_model, findings.outlook = evidence, None
        return replace(self, findings=findings, groups=Groups())

    @plain_torch()
    def after_alignment(self, unaligned: "Estimate", variance: Tensor | float = 0.0) -> "Estimate":
        """This estimate, given that its target passed through maps fitted since `unaligned`.

        `variance` [k] is added to the known classes' own, where other maps would fit as well.
        """
        return replace(self, findings=self.findings.after_alignment(unaligned.findings, variance))

    def report(self, level: float = 0.9) -> str:
        """What changed and what to do, tables with `level` intervals, and how far to trust them."""
        return render(Summary.of(self, level))

    def to_html(self, path: PathLike | None = None, level: float = 0.9) -> str:
        """The report as one self-contained page, which is also written to `path` if it is given."""
        text = page(Summary.of(self, level))
        if path is not None:
            with atomic_path(path) as temporary:
                temporary.write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        return fragment(Summary.of(self, 0.9))

    def to_frame(self, level: float = 0.9) -> Any:
        """A pandas frame of each class's source and target share and weight, with intervals.

        With groups it has a row for each group and class, and the group's `rows` and `verdict`.
        """
        return as_frame(self, level)

    __str__ = report

    def __repr__(self) -> str:
        return f"Estimate(method={self.method!r}, target_prior={self.target_prior})"

    def state_dict(self) -> State:
        """Every result, but none of the rows, as CPU tensors and builtins."""
        self.findings.outlook = self.outlook if self.has_rows else None
        parts = {"classes": CLASSES.write(self.classes), "findings": self.findings.state()}
        states = (group.state_dict() for group in self.groups.values())
        groups = list(zip(self.groups.stored_keys(), states, strict=True))
        return ESTIMATE_FORMAT.write(ESTIMATE.write(self) | parts | {"groups": groups})

    @classmethod
    @plain_torch()
    def from_state_dict(cls, state: State, device: torch.device | str = "cpu") -> "Estimate":
        """The estimate that `state_dict` gave, in this release or an earlier one, on `device`."""
        device = torch.device(device)
        state = moved(ESTIMATE_FORMAT.read(state), working_device(device))
        state["source_prior"] = state["source_prior"].to(result_dtype(device)).to(device)
        classes, findings = CLASSES.read(state["classes"]), Findings.from_state(state["findings"])
        keys, states = [key for key, _ in state["groups"]], [part for _, part in state["groups"]]
        groups = Groups(keys, partial(_loaded_at, states, device))  # so that it can be pickled
        return cls(
            **ESTIMATE.read(state), classes=Classes(**classes), findings=findings, groups=groups
        )

    def save(self, path: PathLike) -> None:
        """Write every result, but none of the rows, whole or not at all."""
        save_state(path, self.state_dict())

    @classmethod
    def load(cls, path: PathLike, device: torch.device | str = "cpu") -> "Estimate":
        """Read what `save` wrote. A damaged or foreign file raises ValueError; no code can run."""
        return cls.from_state_dict(ESTIMATE_FORMAT.load(path), device)


def _loaded_at(states: list[State], device: torch.device, place: int) -> Estimate:
    return Estimate.from_state_dict(states[place], device)
