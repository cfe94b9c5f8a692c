"""The result of an estimate."""

from collections.abc import Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from ..core.calibration import Calibration, fit_rows
from ..core.correction import Corrector, class_weights
from ..core.inputs import Array, log_probabilities
from ..core.numerics import as_result, plain_torch, result_dtype
from ..core.storage import PathLike, State, load_state, moved, save_state, stamp, unstamp
from ..estimators.base import Estimator, Evidence, Fit
from ..estimators.shrinkage import posterior_mix
from ..core.squares import diagonal

FORMAT_VERSION = 1
STORED = (
    "method",
    "inputs",
    "class_names",
    "converged",
    "target_prior",
    "source_prior",
    "unestimated",
    "num_source",
    "num_target",
    "safe_weights",
    "confusion",
    "condition_number",
    "_spread",
)


class Estimate:
    method: str
    inputs: str
    class_names: list[str]
    converged: bool
    target_prior: Tensor
    source_prior: Tensor
    unestimated: list[int]
    num_source: int
    num_target: int
    evidence: Evidence | None = None
    shift_test: Any = None
    label_shift_test: Any = None
    _fit: Fit

    @classmethod
    def from_evidence(
        cls,
        estimator: Estimator,
        evidence: Evidence,
        device: torch.device,
        class_names: Sequence[str] | None,
    ) -> "Estimate":
        self = cls()
        self.method, self.inputs, self.evidence = estimator.name, evidence.inputs, evidence
        self.class_names = [str(n) for n in class_names or range(len(evidence.counts))]
        self.source_prior = as_result(evidence.source_prior, device)
        self._fit = estimator.fit(evidence)
        self.converged = self._fit.converged
        self.target_prior = self._widen(self._fit.prior)
        self.unestimated = (evidence.counts == 0).nonzero()[:, 0].tolist()
        self.num_source, self.num_target = int(evidence.counts.sum()), evidence.num_target
        return self

    def _widen(self, prior: Tensor) -> Tensor:
        e = self.evidence
        whole = e.source_prior.index_copy(0, e.known, prior * e.source_prior[e.known].sum())
        return as_result(whole, self.source_prior.device)

    @cached_property
    @plain_torch()
    def weights(self) -> Tensor:
        return class_weights(self.source_prior, self.target_prior)

    @cached_property
    @plain_torch()
    def safe_weights(self) -> Tensor:
        if len(self.evidence.known) == 1:
            return self.weights
        prior = posterior_mix(self._fit.noise(), self.evidence).population.maximum(0.02*self.evidence.known_prior); prior=prior/prior.sum()
        return class_weights(self.source_prior, self._widen(prior))

    @cached_property
    @plain_torch()
    def confusion(self) -> Tensor | None:
        soft = self.evidence.soft
        return None if soft is None else soft.first[:-1].mT / self.num_source

    @cached_property
    def condition_number(self) -> float | None:
        return None if self.confusion is None else float(torch.linalg.cond(self.confusion))

    @cached_property
    @plain_torch()
    def calibration(self) -> Calibration:
        if self.evidence.source is None:
            return Calibration.identity(self.source_prior)
        return self._fit.calibration or fit_rows(self.evidence.source, "shrunk", self.source_prior)

    @cached_property
    @plain_torch()
    def _spread(self) -> Tensor:
        return self.evidence.widen(diagonal(self._fit.noise().covariance).sqrt())

    def interval(self, level: float = 0.9, of: str = "prior") -> tuple[Tensor, Tensor]:
        reach = NormalDist().inv_cdf((1 + level) / 2) * self._spread
        scale = 1 if of == "prior" else self.source_prior
        return (self.target_prior - reach).clamp(0, 1) / scale, (self.target_prior + reach).clamp(
            0, 1
        ) / scale

    @plain_torch()
    def corrector(self) -> Corrector:
        prior = self.target_prior.clamp(min=0.1 / self.num_target)
        return Corrector(
            Calibration.from_state_dict(moved(self.calibration.state_dict(), None)),
            prior,
            self.inputs,
        )

    @plain_torch()
    def correct(self, logits: Array) -> Tensor:
        log_probs = log_probabilities(logits, "logits", self.inputs)
        corrector = self.corrector().to(log_probs.device)
        corrector.inputs = "logits"
        return corrector(log_probs.to(result_dtype(log_probs.device)))

    def report(self) -> str:
        return "\n".join(
            f"{n:12}{p:8.3f}{q:8.3f}{w:8.3f}"
            for n, p, q, w in zip(
                self.class_names, self.source_prior, self.target_prior, self.weights
            )
        )

    __str__ = report

    def state_dict(self) -> State:
        state = {name: getattr(self, name) for name in STORED}
        return stamp(
            "Estimate",
            FORMAT_VERSION,
            {**state, "calibration": dict(self.calibration.state_dict())},
        )

    @classmethod
    def from_state_dict(cls, state: State, device: torch.device | str | None = None) -> "Estimate":
        self = cls()
        vars(self).update(moved(unstamp("Estimate", FORMAT_VERSION, state), device))
        self.calibration = Calibration.from_state_dict(vars(self)["calibration"])
        return self

    def save(self, path: PathLike) -> None:
        save_state(path, self.state_dict())

    @classmethod
    def load(cls, path: PathLike) -> "Estimate":
        return cls.from_state_dict(load_state(path))
