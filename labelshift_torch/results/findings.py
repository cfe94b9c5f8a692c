"""What follows from a fit besides the mix itself. Each part is worked out when first asked for."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..alignment.explanation import Explanation, Verdict, verdict_of
from ..alignment.fallback import explain_aligned, explain_rejected
from ..alignment.map import Alignment, alignment_from_state, alignment_state
from ..alignment.scoring import Affine, Scorer
from ..alignment.target_labels import explain_with_labels, labels_to_halve
from ..calibration.fit import fit_rows
from ..calibration.map import Calibration
from ..calibration.training_mix import implied_mix, is_balanced
from ..core import squares
from ..core.numerics import plain_torch
from ..core.rows import Rows
from ..core.storage import State
from ..diagnostics.intervals import spread_of
from ..diagnostics.lookalikes import lookalike_groups
from ..diagnostics.shift_tests import ShiftTest, check_label_shift_in_rows, detect_shift_in_rows
from ..estimators.base import COVARIANCE_CLASSES, Evidence, Fit, Noise, Posterior
from ..estimators.moments import smoothed
from ..estimators.shrinkage import posterior_mix
from .formats import FINDINGS, POSTERIOR, SHIFT_TEST
from .outlook import Outlook

TESTS = ("shift_test", "label_shift_test")


def calibration_for(evidence: Evidence) -> Calibration:
    """Fitted on the validation rows, or the scores as they are if no rows were kept."""
    if evidence.source is None or evidence.inputs == "features":
        return Calibration.identity(evidence.source_prior)
    settings = evidence.source_prior, evidence.applied_weights, evidence.kept_design_effects[0]
    return fit_rows(evidence.source, "shrunk", *settings)


def shift_test_of(evidence: Evidence) -> ShiftTest:
    prior = None if evidence.prior_is_sampled else evidence.source_prior
    return detect_shift_in_rows(
        *_both_sides(evidence), evidence.seed, prior, evidence.kept_design_effects
    )


def label_shift_test_of(evidence: Evidence) -> ShiftTest:
    return check_label_shift_in_rows(
        *_both_sides(evidence), evidence.seed, evidence.kept_design_effects
    )


def _both_sides(evidence: Evidence) -> tuple[Rows, Rows]:
    assert evidence.source is not None and evidence.target is not None
    return evidence.source, evidence.target


class Findings:
    """Vectors are over the known classes. Loaded findings have every part, and no evidence."""

    outlook: Outlook | None = None
    changed_model: Evidence | None = None  # its rows, if the estimate was recalibrated for one

    def __init__(
        self,
        evidence: Evidence,
        fit: Fit,
        check: bool = True,
        unaligned: "Findings | None" = None,
        variance_of_maps: Tensor | float = 0.0,
    ) -> None:
        self._variance_of_maps = variance_of_maps
        self.evidence, self._fit, self._check, self._unaligned = evidence, fit, check, unaligned
        self.counts = evidence.counts  # validation rows of every class
        self.design_effects = evidence.design_effects
        self.num_labelled = (
            0 if evidence.target_counts is None else int(evidence.target_counts.sum())
        )
        # Only a method that shrinks its own answer, as `auto` does, also revises it.
        revised = fit.posterior and self._explanation
        self.prior = revised.estimate if revised else fit.prior

    def after_alignment(self, unaligned: "Findings", variance: Tensor | float) -> "Findings":
        """For a target aligned inside the network. Its tests are of the rows as they came."""
        aligned = Findings(self.evidence, self._fit, True, unaligned, variance)
        _ = aligned._explanation  # which judges what the alignment has left
        vars(aligned).update({name: getattr(unaligned, name) for name in TESTS})
        return aligned

    @cached_property
    @plain_torch()
    def _noise(self) -> Noise:
        return self._fit.computed_noise()

    @cached_property
    @plain_torch()
    def implied_mix(self) -> Tensor | None:
        """The model's own training mix, where none was given and validation does not show it."""
        evidence = self.evidence
        if not self._training_mix_is_hidden or evidence.source is None:
            return None
        return implied_mix(evidence.source, evidence.kept_design_effects[0])

    @property
    def _training_mix_is_hidden(self) -> bool:
        """Balanced validation sets are often made so, whatever the training mix was."""
        evidence = self.evidence
        unsaid = evidence.prior_is_sampled and evidence.applied_weights is None
        return unsaid and evidence.inputs != "features" and is_balanced(evidence.effective_counts)

    @property
    def _as_trained(self) -> Evidence:
        """To change nothing is to keep the model's own mix, so corrections shrink toward that."""
        evidence = self.evidence
        if self.implied_mix is None:
            return evidence
        return replace(evidence, source_prior=self.implied_mix)

    @cached_property
    @plain_torch()
    def _under_label_shift(self) -> Posterior:
        if self._fit.posterior and self.implied_mix is None:
            return self._fit.posterior
        return posterior_mix(self._noise, self._as_trained)

    @property
    def _plain_explanation(self) -> Explanation:
        """The answer under label shift, with the variance that its intervals have."""
        centre, variance, chance = spread_of(self._noise, self.evidence.effective_target_rows)
        variance = variance + chance * (centre * (1 - centre)).clamp(min=0)
        posterior = replace(self._under_label_shift, variance=variance)
        estimate = (self._fit.posterior or posterior).rows_mix
        return Explanation(estimate, posterior, Affine.identity(estimate))

    @cached_property
    @plain_torch()
    def _explanation(self) -> Explanation | None:
        """None where label shift is all that is known of the target."""
        evidence = self.evidence
        test = self.label_shift_test if self._check and len(evidence.known) > 1 else None
        rejected, labelled = test if test and test.rejects else None, evidence.labelled
        labelled = labelled and labelled[evidence.counts[labelled.labels] > 0]
        if not rejected and not self._unaligned and not (labelled and len(evidence.known) > 1):
            return None
        scorer, found = Scorer(self._as_trained, self.calibration), self._plain_explanation
        undone = 0.0
        if (before := self._unaligned) and before.label_shift_test:
            found = explain_aligned(found, before.posterior, self._variance_of_maps)
            undone = before.label_shift_test.distance
        if rejected:
            found = explain_rejected(scorer, *_both_sides(evidence), found, rejected, undone)
        return explain_with_labels(scorer, labelled, evidence.target, found) if labelled else found

    @cached_property
    def posterior(self) -> Posterior:
        """The mixes to correct and to train with."""
        return self._explanation.posterior if self._explanation else self._under_label_shift

    @cached_property
    @plain_torch()
    def alignment(self) -> Alignment | None:
        found = self._explanation
        return Alignment.of_known(*found.aligning, self.counts > 0) if found else None

    @cached_property
    def trust(self) -> float:
        return self._explanation.trust if self._explanation else 1.0

    @cached_property
    def verdict(self) -> Verdict:
        explained = self._explanation and self._explanation.verdict
        return explained or verdict_of(self.shift_test, self.label_shift_test)

    @cached_property
    @plain_torch()
    def labels_to_halve(self) -> int | None:
        """How many random target labels in all would halve the intervals, if any number would."""
        if not self._has_scores:
            return None
        found = self._explanation or self._plain_explanation
        return labels_to_halve(Scorer(self.evidence, self.calibration), found)

    @cached_property
    @plain_torch()
    def spread(self) -> tuple[Tensor, Tensor, Tensor | float]:
        """The `centre`, `variance` and `chance` of `score_interval`."""
        if self._explanation:
            return self._explanation.estimate, self._explanation.posterior.variance, 0.0
        return spread_of(self._noise, self.evidence.effective_target_rows)

    @cached_property
    @plain_torch()
    def noise_sources(self) -> tuple[float, float]:
        """The summed variance of the mix that comes from validation rows, and from target rows."""
        noise, mix = self._noise, self._fit.prior
        chance = (mix * (1 - mix)).sum() / self.evidence.effective_target_rows
        validation, target = (
            squares.diagonal(c).sum() for c in (noise.from_validation, noise.from_target)
        )
        return float(validation), float(target + chance)

    @cached_property
    @plain_torch()
    def lookalikes(self) -> list[list[int]]:
        evidence, known = self.evidence, self.evidence.known
        rows = evidence.effective_target_rows
        mix = smoothed(self._fit.prior, rows).maximum(evidence.known_prior)
        ideal = mix * (1 - mix) * (1 / rows + mix / evidence.effective_counts[known])
        if len(known) == 1:
            return []
        return [
            known[group].tolist() for group in lookalike_groups(self._noise.covariance, mix, ideal)
        ]

    @cached_property
    @plain_torch()
    def calibration(self) -> Calibration:
        evidence = self._as_trained
        if self._training_mix_is_hidden and self.implied_mix is None:
            # Few rows may not show it, but the model may have been trained on the target's mix.
            mix = evidence.widen(self._under_label_shift.rows_mix)
            evidence = replace(evidence, applied_weights=mix)
        return self._fit.calibration or calibration_for(evidence)

    @cached_property
    @plain_torch()
    def confusion(self) -> Tensor | None:
        """The rates p(ŷ|y) [K, K]."""
        soft, counts = self.evidence.soft, self.evidence.counts
        if soft is None or len(counts) > COVARIANCE_CLASSES:
            return None
        return soft.first[:-1].mT / counts.clamp(min=1)

    @cached_property
    @plain_torch()
    def geometry(self) -> tuple[float, float] | None:
        """The condition number of the known classes' confusion rates, and ‖μ − Cβ‖."""
        evidence = self.evidence
        if self.confusion is None or evidence.soft is None:
            return None
        rates = self.confusion[:, evidence.known]
        values = torch.linalg.eigvalsh(rates.mT @ rates)
        residual = evidence.soft.target / evidence.num_target - rates @ self._fit.prior
        return float((values[-1] / values[0].clamp(min=0)).sqrt()), float(residual.norm())

    @property
    def _has_scores(self) -> bool:
        evidence = self.evidence
        return bool(evidence.source and evidence.target) and evidence.inputs != "features"

    @cached_property
    def shift_test(self) -> ShiftTest | None:
        return shift_test_of(self.evidence) if self._has_scores else None

    @cached_property
    def label_shift_test(self) -> ShiftTest | None:
        return label_shift_test_of(self.evidence) if self._has_scores else None

    def borrow(
        self, pooled: "Findings", shift: ShiftTest, check: ShiftTest, verdict: Verdict
    ) -> None:
        """Make these a group's: with its own tests, and the model as all groups show it."""
        common = ("calibration", "alignment", "trust", "implied_mix", "lookalikes", "confusion")
        vars(self).update(
            {name: getattr(pooled, name) for name in common},
            _under_label_shift=self._fit.posterior,
            shift_test=shift,
            label_shift_test=check,
            verdict=verdict,
        )

    def state(self) -> State:
        tests = {name: getattr(self, name) for name in TESTS}
        return {
            **FINDINGS.write(self),
            **{name: test and SHIFT_TEST.write(test) for name, test in tests.items()},
            "outlook": self.outlook and self.outlook.state(),
            "posterior": POSTERIOR.write(self.posterior),
            "calibration": dict(self.calibration.state_dict()),
            "alignment": alignment_state(self.alignment),
        }

    @classmethod
    def from_state(cls, state: State) -> "Findings":
        findings = cls.__new__(cls)
        vars(findings).update(
            FINDINGS.read(state),
            **{name: state[name] and ShiftTest(**SHIFT_TEST.read(state[name])) for name in TESTS},
            outlook=state["outlook"] and Outlook.from_state(state["outlook"]),
            posterior=Posterior(**POSTERIOR.read(state["posterior"])),
            calibration=Calibration.from_state_dict(state["calibration"]),
            alignment=alignment_from_state(state["alignment"]),
        )
        return findings
