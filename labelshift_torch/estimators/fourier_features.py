"""Features of rows for the matching methods: the inputs, then random Fourier features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..core.numerics import piece_rows
from ..core.randomness import drawn
from ..core.rows import Rows
from .base import COVARIANCE_CLASSES, Evidence, Noise
from .moments import linear_noise, noise_shares


@dataclass(frozen=True)
class Features:
    """The matrix [n, D + F] whose rows are (plain, fourier), with `plain` laid out like `rows`."""

    rows: Rows
    plain: Tensor
    fourier: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sizes(self) -> list[int]:
        plain = self.plain.shape[1] if self.rows.top is None else self.rows.num_classes
        return [plain, self.fourier.shape[1]]

    def times(self, vector: Tensor) -> Tensor:
        plain, fourier = vector.split(self.sizes)
        return self.rows.times(self.plain, plain) + self.fourier @ fourier

    def column_sums(self, weights: Tensor) -> Tensor:
        return torch.cat([self.rows.column_sums(self.plain, weights), weights @ self.fourier])

    def dense(self) -> Tensor:
        return torch.cat([self.rows.dense(self.plain), self.fourier], 1)


@dataclass(frozen=True)
class FeatureMap:
    """φ with ⟨φ(x), φ(x')⟩ ≈ ⟨x, x'⟩ + exp(−‖x − x'‖² / 2σ²) (Rahimi and Recht 2007).

    x is a row's probabilities, or its embedding scaled to about unit length.
    """

    frequencies: Tensor  # [D, F]
    phases: Tensor  # [F]
    standard: tuple[Tensor, Tensor] | None  # an embedding's centre and scale

    @classmethod
    def of(cls, evidence: Evidence, count: int, bandwidth: float) -> "FeatureMap":
        source, standard = evidence.source, None
        assert source is not None
        width = source.num_classes
        if evidence.inputs == "features":
            width = source.values.shape[1]
            spread, centre = torch.std_mean(source.values.double(), 0, correction=0)
            # Columns count alike whatever their units, and a constant one does not count.
            standard = centre, (spread * math.sqrt(width)).where(spread > 0, math.inf)
        device, seed = source.values.device, 2 * evidence.seed
        frequencies = drawn(torch.randn, width, count, seed=seed, device=device).double()
        phases = drawn(torch.rand, count, seed=seed + 1, device=device).double()
        return cls(frequencies / bandwidth, 2 * math.pi * phases, standard)

    def __call__(self, rows: Rows) -> Features:
        plain = rows.values.double()
        plain = (
            plain.exp() if self.standard is None else (plain - self.standard[0]) / self.standard[1]
        )
        if rows.classes is None or not len(self.phases):
            angles = plain @ self.frequencies[: plain.shape[1]]
        else:  # the flat tail is too faint to move a feature
            top = plain[:, :-1].contiguous()
            angles = embedding_bag(
                rows.classes, self.frequencies, mode="sum", per_sample_weights=top
            )
        fourier = angles.copy_(angles.add_(self.phases).float().cos_())  # thrice float64's speed
        fourier *= math.sqrt(2 / max(1, len(self.phases)))
        return Features(rows, plain, fourier)

    def chunks(self, rows: Rows, width: int) -> Iterator[tuple[slice, Features]]:
        size = max(256, piece_rows(width + len(self.phases), rows.values.device))
        for start in range(0, len(rows), size):
            yield slice(start, start + size), self(rows[start : start + size])


@dataclass(frozen=True)
class FeatureMoments:
    """The equations q @ class_means = target_mean, of features times a factor for each row."""

    evidence: Evidence
    feature_map: FeatureMap
    factors: tuple[Tensor, Tensor]  # for source rows and for target rows
    class_means: Tensor  # [k, D + F]
    target_mean: Tensor

    @classmethod
    def of(
        cls, evidence: Evidence, features: FeatureMap, factors: tuple[Tensor, Tensor] | None = None
    ) -> "FeatureMoments":
        source, target = evidence.source, evidence.target
        assert source is not None and target is not None and source.labels is not None
        ones = features.phases.new_ones
        factors = factors or (ones(len(source)), ones(len(target)))
        width = source.values.shape[1]
        sums = features.phases.new_zeros(source.num_classes, sum(features.frequencies.shape))
        for part, chunk in features.chunks(source, len(features.frequencies)):
            sums.index_add_(0, source.labels[part], chunk.dense().mul_(factors[0][part, None]))
        total = sum(
            chunk.column_sums(factors[1][part]) for part, chunk in features.chunks(target, width)
        )
        assert isinstance(total, Tensor)
        means = sums.div_(source.label_counts().clamp(min=1)[:, None])[evidence.known]
        return cls(evidence, features, factors, means, total / len(target))

    def noise(self, prior: Tensor) -> Noise:
        """The delta method around `prior` [k], with the spread of the source rows in each class."""
        evidence, source = self.evidence, self.evidence.source
        assert source is not None and source.labels is not None
        position = ((evidence.counts > 0).cumsum(0) - 1)[source.labels]
        spare = (source.label_counts()[evidence.known] - 1).clamp(min=1)
        weights = (noise_shares(evidence, prior) / spare)[:, position]
        width = self.class_means.shape[1]
        whole = width <= COVARIANCE_CLASSES + 1024
        errors = weights.new_zeros((2, width, width) if whole else (2, width))
        for part, chunk in self.feature_map.chunks(source, width):
            apart = chunk.dense() * self.factors[0][part, None] - self.class_means[position[part]]
            errors += (
                (apart.mT * weights[:, None, part]) @ apart
                if whole
                else weights[:, part] @ apart**2
            )
        return linear_noise(self.class_means, self.target_mean, errors, prior)
