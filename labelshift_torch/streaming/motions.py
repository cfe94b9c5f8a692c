"""The ways in which a class mix may move, as the states of a Markov chain that ticks once a row.

A mix may have jumped at one of 7 ages, wander at 3 speeds, or follow a trend at 5. Each motion is
either free or confined to the line along which the mix has moved most, which learns patterns that
recur, such as day and night. A third set of jumps expects a few classes to take over.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

# All times are in rows. The filters are weighted by their predictions, so these only need to span
# what streams do.
AGES = (8, 32, 128, 512, 2048)  # how long a filter holds a jump before the next takes it over
WALKS = (100, 300, 1000)  # the memories of the random-walk filters
TRENDS = (100, 200, 400, 1000, 3000)  # and of those that also keep a velocity
DAMPING = 0.2  # the share of a velocity that is lost in one memory
JUMP_RATE = 5e-4
DRIFT_JUMP_RATE = 2.5e-5
SWITCH_RATE = 3e-5
MOST_JUMPS = 0.1  # a batch can hold one jump at most, however long it is


class Motion(NamedTuple):
    jump: str  # what a jump leads to: a "broad" or "peaked" mix, or another place on the "line"
    age: int | None = None  # stands still since a jump; 0 is a jump before this very batch
    walk: float = math.inf
    trend: float = math.inf


JUMPS = ("line", "broad", "peaked")
OLDEST = len(AGES) + 1


def _lasting(jump: str) -> list[Motion]:
    still = [Motion(jump, age) for age in range(1, OLDEST + 1)]
    drifting = [Motion(jump, walk=w) for w in WALKS] + [Motion(jump, trend=t) for t in TRENDS]
    return still if jump == "peaked" else still + drifting


MOTIONS = [Motion(jump, 0) for jump in JUMPS] + [m for jump in JUMPS for m in _lasting(jump)]


def each(values: list[float] | list[bool], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=device)


class Chain:
    """The motions' constants on one device, so that an update copies nothing from the host."""

    def __init__(self, device: torch.device) -> None:
        self.on_line = each([m.jump == "line" for m in MOTIONS], device)[:, None]
        self.has_trend = each([m.trend < math.inf for m in MOTIONS], device)
        self._walk_noise = each([m.walk**-2 for m in MOTIONS], device)
        self._trend_noise = each([m.trend**-4 for m in MOTIONS], device)
        self._damping = each([DAMPING / min(m.trend, 1e9) for m in MOTIONS], device)
        self._jump_rate = each(
            [DRIFT_JUMP_RATE if m.age is None else JUMP_RATE for m in MOTIONS], device
        )[:, None]
        # A stream that has jumped in one way is likely to do so again.
        landing = [[(m.age == 0) * (1 if m.jump == own.jump else 0.1) for m in MOTIONS]
                   for own in MOTIONS]  # fmt: skip
        self._landing = torch.stack([each(row, device) / sum(row) for row in landing])
        self._first_step, self._doublings = (part.to(device) for part in _ageing())
        self.step = lru_cache(maxsize=16)(self._step)

    def _step(self, rows: int) -> "Step":
        ageing = self._first_step
        for bit in range(rows.bit_length()):
            if rows >> bit & 1:
                ageing = ageing @ self._doublings[bit]
        jumps = 1 / (1 / (self._jump_rate * rows) + 1 / MOST_JUMPS)
        lost = -torch.expm1(-self._damping * rows)
        horizon, kept = lost / self._damping * self.has_trend, (1 - lost) * self.has_trend
        zero, one = torch.zeros_like(horizon), torch.ones_like(horizon)
        # F P Fᵀ for F = [[1, horizon], [0, kept]], on the entries (P₁₁, P₁₂, P₂₂).
        carry = [one, 2 * horizon, horizon**2, zero, kept, horizon * kept, zero, zero, kept**2]
        return Step(
            ageing.lerp(self._landing, jumps),
            horizon[:, None],
            kept[:, None],
            torch.stack(carry, 1).view(-1, 3, 3),
            torch.stack([self._walk_noise, zero, self._trend_noise], 1) * rows,
        )


class Step(NamedTuple):
    """What the passing of one batch does to each of the E filters."""

    transition: Tensor  # [E, E], from the row's motion to the column's
    horizon: Tensor  # [E, 1], the rows for which a velocity acts
    kept: Tensor  # [E, 1], the share of it that is left
    carry: Tensor  # [E, 3, 3], maps the variances forward
    noise: Tensor  # [E, 3], and this is added to them


@lru_cache
def _ageing() -> tuple[Tensor, Tensor]:
    """The move that ends a jump's first batch, and the chain's transitions over 1, 2, 4... rows."""
    size, cpu = len(MOTIONS), torch.device("cpu")
    settled = each([m.age in (None, OLDEST) for m in MOTIONS], cpu)
    rates = (SWITCH_RATE * settled / settled.sum()).repeat(size, 1)
    first_step = torch.eye(size, dtype=torch.float64, device=cpu)
    for index, motion in enumerate(MOTIONS):
        if motion.age is not None and motion.age < OLDEST:
            older = MOTIONS.index(motion._replace(age=motion.age + 1))
            if motion.age == 0:
                first_step[index] = first_step[older]
            else:
                rates[index, older] += 1 / AGES[motion.age - 1]
    powers = [torch.linalg.matrix_exp(rates - rates.sum(1).diag()).clamp(min=0)]
    for _ in range(20):
        powers.append(powers[-1] @ powers[-1])
    return first_step, torch.stack(powers)


chain_on = lru_cache(Chain)
