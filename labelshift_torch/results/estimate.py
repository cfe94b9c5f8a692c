"""The result of an estimate."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ..calibration.correction import Corrector, class_weights, with_unseen_classes
from ..calibration.map import Calibration
from ..core.inputs import Array, as_prior, check_choice, log_probabilities
from ..core.numerics import as_result, plain_torch, result_dtype, working_device
from ..core.storage import PathLike, State, moved, save_state
from ..diagnostics.bound import weight_error_bound
from ..diagnostics.intervals import normal_reach, ratio_interval, score_interval
from ..diagnostics.shift_tests import ShiftTest
from ..estimators.base import Evidence
from .findings import Findings, calibration_for
from .formats import ESTIMATE, ESTIMATE_FORMAT
from .report import Summary, render

LEAST_WEIGHT = 0.02  # so that no class is trained out of existence


class _ValidationRows(Protocol):
    def source_evidence(self, train_prior: Array | None) -> Evidence: ...


def checked_train_prior(train_prior: Array, counts: Tensor) -> Tensor:
    prior = as_prior(train_prior, "train_prior", len(counts), counts.device)
    untrained = ((prior == 0) & (counts > 0)).nonzero()[:, 0].tolist()
    if untrained:
        raise ValueError(
            f"train_prior is 0 for classes {untrained}, which have validation rows, so their "
            "weights would be infinite. Give them a share, or drop those rows."
        )
    return prior


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """The target's class mix, the weights that follow from it, and how far to trust them.

    Vectors are float64 [K] on the inputs' device. `print` gives the report. All but the mix itself
    is worked out on first use.
    """

    method: str
    inputs: str
    source_prior: Tensor  # `train_prior` if given, else the validation mix
    num_target: int
    converged: bool  # whether the method's solver met its tolerance
    _names: list[str] | None
    _counts: Tensor  # validation rows of each class
    _prior: Tensor  # the mix within the classes that have any
    _prior_is_sampled: bool
    _findings: Findings

    @property
    def class_names(self) -> list[str]:
        return list(self._names or map(str, range(len(self._counts))))

    @property
    def num_source(self) -> int:
        return int(self._counts.sum())

    @property
    def unestimated(self) -> list[int]:
        """Classes with no validation row. They keep their source share, and a weight of 1."""
        return (self._counts == 0).nonzero()[:, 0].tolist()

    def _widen(self, shares: Tensor, others: Tensor | None = None) -> Tensor:
        """Shares within the known classes, as shares of all."""
        source, known = self.source_prior.to(shares.device).double(), self._counts > 0
        if len(shares) < len(known):
            whole = source if others is None else others.to(source)
            shares = whole.masked_scatter(known, shares * source[known].sum())
        return as_result(shares, self.source_prior.device)

    @cached_property
    @plain_torch()
    def target_prior(self) -> Tensor:
        """The target rows' class mix."""
        return self._widen(self._prior)

    @cached_property
    @plain_torch()
    def weights(self) -> Tensor:
        """β = target_prior / source_prior."""
        return class_weights(self.source_prior, self.target_prior)

    @cached_property
    @plain_torch()
    def safe_weights(self) -> Tensor:
        """Weights to train with: shrunk toward no shift by their own noise, and never zero."""
        mix = self._widen(self._findings.posterior.population)
        mix = mix.maximum(LEAST_WEIGHT * self.source_prior)
        return class_weights(self.source_prior, mix / mix.sum())

    @plain_torch()
    def interval(self, level: float = 0.9, of: str = "prior") -> tuple[Tensor, Tensor]:
        """(low, high) for each class's share of the target population, or `of="weights"`."""
        check_choice(of, "of", ("prior", "weights"))
        reach, source, share = normal_reach(level), self.source_prior, self.target_prior
        low, high = score_interval(*self._findings.spread, reach)
        low = self._widen(low, torch.zeros_like(source)).minimum(share)
        high = self._widen(high, torch.ones_like(source)).maximum(share)
        if of == "prior":
            return low, high
        rows = self.num_source if self._prior_is_sampled else math.inf
        low, high = ratio_interval(share, low, high, source, rows, reach)
        return low.where(source > 0, 0), high.where(source > 0, math.inf)

    def error_bound(self, level: float = 0.9) -> float:
        """A bound on ‖weights − β‖ that holds with chance `level` for any classifier and any number
        of rows. It is far wider than `interval`, and infinite where `confusion` is None or some
        class is not estimated."""
        normal_reach(level)
        if self._findings.geometry is None or self.unestimated:
            return math.inf
        assert self.confusion is not None
        joint, source = self.confusion.cpu().double(), self.source_prior.cpu().double()
        return weight_error_bound(
            self.weights.cpu(),
            source,
            self._counts.cpu(),
            self.num_target,
            float(torch.linalg.svdvals(joint)[-1]),
            self._findings.geometry[1],
            1 - level,
        )

    @property
    @plain_torch()
    def confusion(self) -> Tensor | None:
        """The soft C [K, K] under `source_prior`; None for features, or past 2,000 classes."""
        rates = self._findings.confusion
        return (
            None
            if rates is None
            else as_result(rates, self.source_prior.device) * self.source_prior
        )

    @property
    def condition_number(self) -> float | None:
        """Of the confusion rates p(ŷ|y): 1 for a perfect classifier. None where `confusion` is."""
        return self._findings.geometry and self._findings.geometry[0]

    @property
    def lookalikes(self) -> list[list[int]]:
        """Groups of classes whose shares cannot be told apart."""
        return self._findings.lookalikes

    @property
    def shift_test(self) -> ShiftTest | None:
        """`detect_shift` on the rows that were kept, if any."""
        return self._findings.shift_test

    @property
    def label_shift_test(self) -> ShiftTest | None:
        """`check_label_shift` on the rows that were kept, if any."""
        return self._findings.label_shift_test

    @property
    def evidence(self) -> Evidence | None:
        """The sums and rows behind the estimate, which are not saved with it."""
        return getattr(self._findings, "evidence", None)

    @property
    def calibration(self) -> Calibration:
        return self._findings.calibration

    @plain_torch()
    def corrector(self, *, shifted: bool = True) -> Corrector:
        """`correct` as a plain module, for export: scores [..., K] to log-probabilities.

        With `shifted=False` it only calibrates, for the source's mix.
        """
        if self.inputs == "features":
            raise ValueError(
                'an estimate from inputs="features" knows no classifier. Use '
                "labelshift_torch.correct(logits, found.source_prior, found.target_prior)."
            )
        mix = self._widen(self._findings.posterior.rows_mix) if shifted else self.source_prior
        mix = with_unseen_classes(mix, self.source_prior)
        return Corrector(copy.deepcopy(self.calibration), mix, self.inputs)

    @cached_property
    def _corrector(self) -> Corrector:
        return self.corrector()

    @plain_torch()
    def correct(self, logits: Array) -> Tensor:
        """The target's log-probabilities [n, K], from outputs of the kind that were estimated on.

        The outputs are first calibrated on the validation rows, if those were kept. The mix used is
        shrunk by its noise, so that no class is ruled out on the word of a noisy zero.
        """
        corrector = self._corrector
        log_probs = log_probabilities(logits, "logits", self.inputs)
        if log_probs.shape[1] != len(self._counts):
            raise ValueError(
                f"logits must have one column for each of the {len(self._counts)} classes; "
                f"got {log_probs.shape[1]}. Give a single row as [1, {len(self._counts)}]."
            )
        device = log_probs.device
        work = log_probs.to(working_device(device)).double()
        return as_result(corrector.to(work.device).from_log_probabilities(work), device)

    @plain_torch()
    def relative_to(self, train_prior: Array) -> "Estimate":
        """The same target mix, with weights relative to another training mix [K]."""
        prior = as_result(checked_train_prior(train_prior, self._counts), self.source_prior.device)
        return replace(self, source_prior=prior, _prior_is_sampled=False)

    @plain_torch()
    def recalibrated(self, statistics: _ValidationRows) -> "Estimate":
        """The same target mix, corrected for a changed model whose validation rows are given."""
        evidence, findings = (
            statistics.source_evidence(self.source_prior),
            copy.copy(self._findings),
        )
        findings.calibration = calibration_for(evidence)
        return replace(self, _findings=findings)

    def _below_chance(self) -> bool:
        rates = self._findings.confusion
        return rates is not None and bool(rates.trace() < 0.8 * rates.sum() / len(rates))

    def report(self, level: float = 0.9) -> str:
        """A table of the classes, and in plain words whether to trust and use the weights."""
        columns = self.source_prior, self.target_prior, *self.interval(level)
        weights = self.weights, *self.interval(level, "weights")
        return render(
            Summary(
                self.method,
                self.class_names,
                torch.stack([*columns, *weights], 1).tolist(),
                level,
                self.num_source,
                self.num_target,
                self.converged,
                self._below_chance(),
                self.unestimated,
                self.lookalikes,
                self._findings.noise_sources,
                self.shift_test,
                self.label_shift_test,
            )
        )

    __str__ = report

    def __repr__(self) -> str:
        return f"Estimate(method={self.method!r}, target_prior={self.target_prior})"

    def state_dict(self) -> State:
        """Every result, but none of the rows, as CPU tensors and builtins."""
        return ESTIMATE_FORMAT.write(ESTIMATE.write(self) | {"findings": self._findings.state()})

    @classmethod
    @plain_torch()
    def from_state_dict(cls, state: State, device: torch.device | str = "cpu") -> "Estimate":
        device = torch.device(device)
        state = moved(ESTIMATE_FORMAT.read(state), working_device(device))
        state["source_prior"] = state["source_prior"].to(result_dtype(device)).to(device)
        return cls(**ESTIMATE.read(state), _findings=Findings.from_state(state["findings"]))

    def save(self, path: PathLike) -> None:
        save_state(path, self.state_dict())

    @classmethod
    def load(cls, path: PathLike, device: torch.device | str = "cpu") -> "Estimate":
        return cls.from_state_dict(ESTIMATE_FORMAT.load(path), device)
