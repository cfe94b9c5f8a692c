"""Estimators that make the reweighted source look like the target, in scores or in embeddings."""

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..core.rows import Rows
from ..core.samples import at_most
from ..solvers.least_squares import match_moments
from .base import MATRIX_CLASSES, Evidence, Fit, Noise
from .discriminator import Discriminator
from .fourier_features import FeatureMap, FeatureMoments, Features

MOST_FEATURES = 8192
TRAINED_ROWS = 2**17  # a side, for a discriminator that only sets how noisy the equations are


@dataclass(frozen=True)
class _Matching:
    num_features: int
    bandwidth: float = 1.0

    needs: ClassVar[str] = "features"
    max_classes: ClassVar[int | None] = MATRIX_CLASSES

    def __post_init__(self) -> None:
        if not (0 <= self.num_features <= MOST_FEATURES and self.bandwidth > 0):
            raise ValueError(
                f"need 0 ≤ num_features ≤ {MOST_FEATURES} and bandwidth > 0; got {self}"
            )

    def _feature_map(self, evidence: Evidence, count: int) -> FeatureMap:
        """With more than `count` Fourier features if the inputs cannot tell all classes apart."""
        assert evidence.source is not None
        if evidence.inputs == "features":
            missing = 2 * len(evidence.known) - evidence.source.values.shape[1]
            count = min(max(count, missing), MOST_FEATURES)
        return FeatureMap.of(evidence, count, self.bandwidth)

    def _both_sides(
        self, evidence: Evidence, source: Rows, target: Rows
    ) -> tuple[FeatureMap, Features, Features]:
        """What a discriminator sees. Of top-k rows, that is their probabilities alone."""
        features = self._feature_map(evidence, self.num_features if source.top is None else 0)
        return features, features(source), features(target)


def _matched(moments: FeatureMoments) -> Fit:
    source_prior = moments.evidence.known_prior
    joint = (moments.class_means * source_prior[:, None]).mT
    weights, converged = match_moments(joint[None], moments.target_mean[None], source_prior[None])
    prior = weights[0] * source_prior
    return Fit(prior / prior.sum(), bool(converged), partial(moments.noise, prior))


@dataclass(frozen=True)
class MMD(_Matching):
    """min ‖Σ_y q(y) E[φ|y] − E_target φ‖² over the simplex: kernel mean matching.

    The kernel is linear plus Gaussian.
    It takes scores [n, K], or embeddings [n, D] with `inputs="features"`. Pass it as `method=`.

    Args:
        num_features: random Fourier features of a Gaussian kernel, from 0 to 8,192.
        bandwidth: that kernel's width, for probabilities or embeddings of about unit length.

    Raises:
        ValueError: a setting is out of its range.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val + val[:1] * 100, method=ls.MMD(num_features=64))
    >>> found.target_prior.round(decimals=2)
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    num_features: int = 512

    name: ClassVar[str] = "mmd"

    def fit(self, evidence: Evidence) -> Fit:
        return _matched(FeatureMoments.of(evidence, self._feature_map(evidence, self.num_features)))


@dataclass(frozen=True)
class DomainClassifier(_Matching):
    """Solves Σ_y q(y) E[(1 − D) φ | y] = E_target[(1 − D) φ], where D tells target from source.

    These equations hold whatever D is, and 1 − D = 1 / (1 + odds) is the factor that makes them
    least noisy.
    It takes scores [n, K], or embeddings [n, D] with `inputs="features"`. Pass it as `method=`.

    Args:
        num_features: random Fourier features of a Gaussian kernel, from 0 to 8,192.
        bandwidth: that kernel's width, for probabilities or embeddings of about unit length.
        folds: at least 2. Each row gets its D from a model that was fitted on the other folds.

    Raises:
        ValueError: a setting is out of its range.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val + val[:1] * 100, method=ls.DomainClassifier())
    >>> found.target_prior.round(decimals=2)
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    num_features: int = 32
    folds: int = 2

    name: ClassVar[str] = "classifier"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds < 2:
            raise ValueError(f"cross-fitting needs at least 2 folds; got {self.folds}")

    def fit(self, evidence: Evidence) -> Fit:
        assert evidence.source is not None and evidence.target is not None
        rows, seed = (evidence.source, evidence.target), evidence.seed
        features, *sides = self._both_sides(
            evidence, *(at_most(r, TRAINED_ROWS, seed) for r in rows)
        )
        model = Discriminator(sides[0], sides[1], 20 * len(evidence.known) / min(map(len, sides)))
        folds, fitted = [_folds(side, self.folds, seed) for side in sides], []
        for fold in range(self.folds):
            others = [(member != fold).double() for member in folds]
            model.parameters = torch.zeros_like(model.parameters)
            for _ in range(12):
                model.train(*(weights / weights.sum().clamp(min=1) for weights in others))
            fitted.append(copy(model))

        def held_out(chunk: Features) -> Tensor:
            logits = torch.stack([each.logits(chunk) for each in fitted])
            return logits.gather(0, _folds(chunk, self.folds, seed)[None])[0].neg_().sigmoid_()

        source, target = (
            torch.cat([held_out(chunk) for _, chunk in features.chunks(r, r.values.shape[1])])
            for r in rows
        )
        return _matched(FeatureMoments.of(evidence, features, (source, target)))


def _folds(side: Features, count: int, seed: int) -> Tensor:
    """A row's fold follows from a middle digit of its own values: not from order or rounding."""
    digits = (side.plain.abs() + 1e-4).log().mean(1) * 30
    return (digits.floor().long() + seed) % count


@dataclass(frozen=True)
class Adversarial(_Matching):
    """min over q, max over D, of E_target log D + Σ_y q(y) E[log(1 − D) | y], as in a GAN.

    It takes scores [n, K], or embeddings [n, D] with `inputs="features"`. Pass it as `method=`.

    Args:
        num_features: random Fourier features of a Gaussian kernel, from 0 to 8,192.
        bandwidth: that kernel's width, for probabilities or embeddings of about unit length.
        rounds: the most turns that the discriminator and the class weights take.

    Raises:
        ValueError: a setting is out of its range.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val + val[:1] * 100, method=ls.Adversarial())
    >>> bool(found.weights[0] > 1 > found.weights[1])
    True
    """

    num_features: int = 32
    rounds: int = 400

    name: ClassVar[str] = "adversarial"

    def fit(self, evidence: Evidence) -> Fit:
        assert evidence.source is not None and evidence.target is not None
        features, source, target = self._both_sides(evidence, evidence.source, evidence.target)
        model = Discriminator(source, target, ridge=10 / min(len(source), len(target)))
        labels, sizes = source.rows.labels, source.rows.label_counts().clamp(min=1)
        assert labels is not None
        even = target.plain.new_full((len(target),), 1 / len(target))
        mix = evidence.widen(evidence.known_prior)
        momentum, settled = torch.zeros_like(mix), False
        # A small part of what sampling alone leaves uncertain.
        tolerance = 0.004 * (len(evidence.known) / min(len(source), len(target))) ** 0.5
        for _ in range(self.rounds):
            model.train((mix / sizes)[labels], even)
            # A class whose rows pass for target rows gains weight.
            gains = (
                torch.zeros_like(mix).index_add_(0, labels, softplus(model.logits(source))) / sizes
            )
            momentum = 0.6 * momentum + (gains - mix @ gains).clamp(-1, 1)
            previous, mix = mix, (mix.log() + momentum).softmax(0)
            if settled := bool((mix - previous).abs().sum() < tolerance):
                break
        prior = mix[evidence.known]
        return Fit(prior, settled, partial(_noise_of_means, evidence, features, prior))


def _noise_of_means(evidence: Evidence, features: FeatureMap, prior: Tensor) -> Noise:
    """Near its equilibrium the game matches the features' means."""
    return FeatureMoments.of(evidence, features).noise(prior)
