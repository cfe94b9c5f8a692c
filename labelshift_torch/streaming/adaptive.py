"""The default way to follow a mix: interacting Kalman filters, one for each way it may move.

Each filter holds a mix m and a velocity. The uncertainty of m is v (diag(m) − m mᵀ), the shape of
a multinomial's, so one number v stands for it and an update costs O(K). With that shape the Kalman
step is an online EM step whose size the filter chooses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .chunks import doubling_chunks
from .motions import JUMPS, MOTIONS, OLDEST, chain_on, each

FIRST_CHUNK = 16
EFFICIENCY_MEMORY = 500
LINE_MEMORY = 100_000
TINY = 1e-200


@dataclass
class FilterBank:
    mode_probabilities: Tensor  # [E], the posterior over MOTIONS
    mixes: Tensor  # [E, K]
    velocities: Tensor  # [E, K], for each row
    variances: Tensor  # [E, 3]: of the mix, of mix with velocity, of the velocity
    scatter: Tensor  # [2]: how far posteriors lie from the mix, and how far labels would
    initial_mix: Tensor  # [K], the mix at the start
    centre: Tensor  # [K], the long-run mix
    line: Tensor  # [K], the direction in which the mix has moved most, times its variance there
    rows: int = 0

    @classmethod
    def start(cls, mix: Tensor, likelihoods: Tensor, mix_rows: int) -> "FilterBank":
        """Start at `mix`, known from `mix_rows` rows. `likelihoods` [n, K] are of such rows."""
        classes, device = len(mix), mix.device
        mix = _interior(mix, mix)
        # At first the stream has either the known mix, or jumped, or has begun to drift.
        odds = {0: 1.0, OLDEST: 0.5, None: 0.1}
        modes = each([odds.get(m.age, 0) * (m.jump != "line") + TINY for m in MOTIONS], device)
        variances = mix.new_zeros(len(MOTIONS), 3)
        variances[:, 0] = each(
            [1 / mix_rows if m.age == OLDEST else _jump_variance(m.jump, classes) for m in MOTIONS],
            device,
        )
        mixes = mix.repeat(len(MOTIONS), 1)
        any_line = torch.linspace(-1e-6, 1e-6, classes, dtype=mix.dtype, device=device)
        scatter = _scatter(_posteriors(likelihoods, mix), mix)
        return cls(modes / modes.sum(), mixes, 0 * mixes, variances, scatter, mix, mix, any_line)

    @property
    def mix(self) -> Tensor:
        """The mix now. A jump that no row has shown yet is left out, as it would only blur it."""
        modes = self.mode_probabilities[len(JUMPS) :]
        return modes @ self.mixes[len(JUMPS) :] / modes.sum()

    def update(self, likelihoods: Tensor) -> None:
        """Take in a batch's p(x|y) [n, K], and predict the next batch's mix."""
        metric = 1 / (self.centre + 0.2 / len(self.centre))
        spread = (self.line.square() @ metric).sqrt() + TINY
        along = self.line / spread
        measure = along * metric
        on_line = chain_on(along.device).on_line

        def confined(moves: Tensor) -> Tensor:
            return moves.lerp((moves @ measure).outer(along), on_line)

        for chunk in doubling_chunks(likelihoods, FIRST_CHUNK):
            efficiency = self._learn_stream(chunk)
            densities = self.mixes @ chunk.mT
            log_modes = self.mode_probabilities.log() + densities.log().sum(1)
            self.mode_probabilities = log_modes.softmax(0)
            # Expected class counts, less those that each filter foresaw.
            innovation = self.mixes * (densities.reciprocal() @ chunk - len(chunk))
            self._correct(confined(innovation), efficiency * len(chunk))

        # Oja's rule finds the main direction of movement.
        away = self.mode_probabilities @ self.mixes - self.centre
        self.line = self.line.lerp((away @ measure) * away, self._long_run_step(len(likelihoods)))
        ahead = self._predict(len(likelihoods), efficiency)
        self.mixes = _interior(self.centre + confined(ahead - self.centre), self.mixes)
        self._restart(spread, efficiency)

    def _long_run_step(self, rows: int) -> float:
        return rows / min(self.rows + 10, LINE_MEMORY)

    def _learn_stream(self, likelihoods: Tensor) -> Tensor:
        """Update the running means, and return what one row is worth beside a labelled one."""
        mix, rows = self.mode_probabilities @ self.mixes, len(likelihoods)
        posteriors = _posteriors(likelihoods, mix)
        self.rows += rows
        self.centre = self.centre.lerp(posteriors.mean(0), self._long_run_step(rows))
        self.scatter = self.scatter.lerp(
            _scatter(posteriors, mix), rows / (rows + EFFICIENCY_MEMORY)
        )
        return (self.scatter[0] / self.scatter[1]).clamp(0.01, 1)

    def _correct(self, innovation: Tensor, information: Tensor) -> None:
        level, cross, velocity = self.variances.split(1, dim=1)
        gains = self.variances[:, :2] / (1 + level * information)
        self.mixes = _interior(self.mixes.addcmul(gains[:, :1], innovation), self.mixes)
        self.velocities = self.velocities.addcmul(gains[:, 1:], innovation)
        self.variances = torch.cat([gains, velocity - cross * gains[:, 1:] * information], 1)

    def _predict(self, rows: int, efficiency: Tensor) -> Tensor:
        """Let each filter take over the beliefs that pass to its motion; return where it heads."""
        step = chain_on(self.mode_probabilities.device).step(rows)
        flows = step.transition.mT * self.mode_probabilities + TINY
        self.mode_probabilities = flows.sum(1)
        shares = flows / self.mode_probabilities[:, None]
        self.mixes, velocities = shares @ self.mixes, shares @ self.velocities
        carried = (step.carry @ (shares @ self.variances)[..., None])[..., 0]
        self.variances = carried + step.noise / efficiency
        self.velocities = velocities * step.kept
        return self.mixes.addcmul(step.horizon, velocities)

    def _restart(self, spread: Tensor, efficiency: Tensor) -> None:
        """The first filters assume a jump just before the next batch."""
        classes = len(self.centre)
        self.mixes[0] = _interior(self.centre, self.centre)
        self.variances[0, 0] = 1.5 * spread
        # Every class gets a chance, but only as far as the rows could then take it away again.
        anywhere = self.initial_mix + efficiency * (1 / classes - self.initial_mix)
        self.mixes[1 : len(JUMPS)] = (self.centre + anywhere) / 2
        for index, jump in enumerate(JUMPS[1:], 1):
            self.variances[index, :1].fill_(_jump_variance(jump, classes))


def _jump_variance(jump: str, classes: int) -> float:
    """A broad jump lands anywhere on the simplex; a peaked one favours a few classes."""
    return classes**-0.5 if jump == "peaked" else 1 / (classes + 1)


def _posteriors(likelihoods: Tensor, mix: Tensor) -> Tensor:
    joint = likelihoods * mix
    return joint.div_(joint.sum(1, keepdim=True))


def _scatter(posteriors: Tensor, mix: Tensor) -> Tensor:
    seen = (posteriors - mix).square_().sum() / len(posteriors)
    return torch.stack([seen, 1 + 1e-12 - mix @ mix])


def _interior(mixes: Tensor, before: Tensor) -> Tensor:
    """Back onto the simplex with no share at zero, from where EM could never raise it."""
    mixes = mixes.maximum(0.2 * before).clamp_(min=1e-6 / mixes.shape[-1])
    return mixes.div_(mixes.sum(-1, keepdim=True))
