"""Everything that a report says, as plain values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..decisions.metrics import Performance
from ..diagnostics.shift_tests import ShiftTest

if TYPE_CHECKING:
    from .estimate import Estimate

NAME_WIDTH = 40


def printable(name: str) -> str:
    """Control characters in a name must not reach the terminal."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    return text if len(text) <= NAME_WIDTH else text[: NAME_WIDTH - 3] + "..."


def class_figures(found: "Estimate", level: float) -> Tensor:
    """[K, 7]: source, target, its low and high, weight, its low and high."""
    shares = found.source_prior, found.target_prior, *found.interval(level)
    return torch.stack([*shares, found.weights, *found.interval(level, "weights")], 1).cpu()


class GroupSummary(NamedTuple):
    name: str
    rows: int
    verdict: str
    mix: Tensor
    low: Tensor
    high: Tensor

    @property
    def is_odd(self) -> bool:
        return self.verdict in ("input_shift", "unexplained")


def group_summaries(found: "Estimate", level: float) -> list[GroupSummary]:
    groups = zip(found.groups.names, found.groups.values(), strict=True)
    return [
        GroupSummary(
            printable(name),
            group.num_target,
            group.verdict,
            *(part.cpu() for part in (group.target_prior, *group.interval(level))),
        )
        for name, group in groups
    ]


def differing_classes(groups: list[GroupSummary], limit: int) -> list[int]:
    """The classes whose shares differ most between the groups, in their own order."""
    spread = torch.stack([group.mix for group in groups]).sqrt().std(0, correction=0)
    return sorted(spread.argsort(descending=True, stable=True)[:limit].tolist())


def notable_groups(groups: list[GroupSummary], limit: int) -> list[GroupSummary]:
    """Those that are odd, then those farthest from the rest, in their own order."""
    mixes = torch.stack([group.mix for group in groups])
    odd = mixes.new_tensor([group.is_odd for group in groups])
    notability = 2 * odd + (mixes - mixes.mean(0)).abs().sum(1)
    return [groups[k] for k in sorted(notability.argsort(descending=True)[:limit].tolist())]


@dataclass(frozen=True)
class Summary:
    method: str
    names: list[str]
    rows: list[list[float]]  # as `class_figures`
    level: float
    num_source: int
    num_target: int
    converged: bool
    below_chance: bool
    unestimated: list[int]
    lookalikes: list[list[int]]
    noise_sources: tuple[float, float]  # from validation rows, from target rows
    trained_unevenly: bool  # as the model's outputs show, while validation is balanced
    shift_test: ShiftTest | None
    label_shift_test: ShiftTest | None
    verdict: str
    trust: float
    num_labelled: int  # target rows
    labels_to_halve: int | None
    performance: list[Performance]  # as it is and corrected, or empty
    groups: list[GroupSummary]

    @classmethod
    def of(cls, found: "Estimate", level: float) -> "Summary":
        findings, rates = found.findings, found.findings.confusion
        return cls(
            found.method,
            [printable(name) for name in found.class_names],
            class_figures(found, level).tolist(),
            level,
            found.num_source,
            found.num_target,
            found.converged,
            rates is not None and bool(rates.trace() < 0.8 * rates.sum() / len(rates)),
            found.unestimated,
            found.lookalikes,
            findings.noise_sources,
            found.prior_is_sampled and findings.implied_mix is not None,
            found.shift_test,
            found.label_shift_test,
            found.verdict,
            found.trust,
            findings.num_labelled,
            findings.labels_to_halve,
            [found.performance(), found.performance(True)] if found.has_rows else [],
            group_summaries(found, level),
        )

    def called(self, place: int) -> str:
        name = self.names[place]
        return f"class {name}" if name.isdigit() else name
