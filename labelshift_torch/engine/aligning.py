"""Undo a change of the inputs inside the network, once the check has rejected label shift.

Given a mix, validation says what each channel's mean and variance should be on the target. Matching
them gives new logits, those give a new mix, and so on. The rounds run on a bounded random sample.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..alignment.channel_moments import Expected, MomentSums, fitted_map
from ..alignment.channels import ChannelMaps, Site, hooked
from ..core.numerics import plain_torch
from ..discovery.reader import ScoredRows
from ..results.estimate import Estimate
from ..tracing.nested import copied
from ..tracing.wrapping import submodules
from .mix_search import Round, mix_of, refined, searched, settled
from .sites import SiteProbe, example_moments
from .target import Target

if TYPE_CHECKING:
    from .passes import Passes

SOURCE_ROWS, TARGET_ROWS = 2000, 1000  # that the maps are fitted on
# Of the aligned target, whose sampling noise is then far below the maps' own error.
FINAL_ROWS, MANY_CLASSES = 10_000, 50  # twice the rows past so many classes
LEAST_TRUST = 0.5  # as for the verdict "input_shift"
MOST_GROUPS = 32  # of classes, each with its own moments


class Aligner:
    """All its methods are collectives."""

    def __init__(self, passes: "Passes", source: Callable[[], Target], target: Target) -> None:
        self._passes, self._source, self._target = passes, source, target
        self._reader, self._ranks = passes.reader, passes.ranks

    def align(
        self, unaligned: Estimate, estimated: Callable[[], Estimate]
    ) -> tuple[ChannelMaps, Estimate] | None:
        """The maps and the estimate with them, or None if they do not explain the target.

        `estimated` estimates from the target rows that were read since it was last called.
        """
        rows = FINAL_ROWS * (2 if len(unaligned.source_prior) > MANY_CLASSES else 1)
        if (final := self._target.again(rows)) is None:
            return None
        mix, self._layers = mix_of(unaligned), submodules(self._reader.host.module)
        self._groups = _groups(mix, unaligned.findings.counts.cpu())
        source = self._source_sums(self._source().part(SOURCE_ROWS))
        sample = self._target.part(TARGET_ROWS) if source else self._target
        self._examples = min(TARGET_ROWS, unaligned.num_target)  # until a pass has counted them
        # The inputs go first, alone: their moments say least of the classes, so a wrong first mix
        # misleads them least.
        first = [site for site in source if site.is_input] or list(source)

        def matched(sites: list[Site], mix: Tensor) -> Round | None:
            shares = self._regressors(torch.arange(len(mix), device="cpu")[None], mix[None])[0]
            expected = {site: Expected.at(source[site], shares) for site in sites}
            maps = self._fitted(sample, expected) if expected else None
            return None if maps is None else Round(maps, estimated(), unaligned)

        if (last := matched(first, mix)) is None:
            return None
        prior = unaligned.source_prior.cpu().double() * (unaligned.findings.counts.cpu() > 0)
        found = searched(partial(matched, first), mix, last, prior / prior.sum())
        last, variance = found or (last, torch.zeros_like(mix))
        if found is None:
            if len(first) < len(source) or not settled(mix, last.mix):
                last = refined(partial(matched, list(source)), last)
        elif last.test.rejects:  # deeper layers echo even more, so they must earn their maps
            deeper = matched(list(source), last.plain_mix) or last
            last = min(last, deeper, key=lambda end: end.test.statistic)
        maps = last.maps
        with hooked(self._layers, maps.by_site):
            self._passes.read_target(final)
        estimate = estimated()
        before, after = unaligned.label_shift_test, estimate.label_shift_test
        if before is None or after is None or after.distance >= before.distance:
            return None
        # Any moments can be matched, those of a new class too, so the outputs must fit as well.
        known = unaligned.findings.counts > 0
        estimate = estimate.after_alignment(unaligned, variance.to(known.device)[known])
        return (maps, estimate) if estimate.trust >= LEAST_TRUST else None

    def _regressors(self, labels: Tensor, weights: Tensor) -> Tensor:
        """[n, 1 + groups]: 1, then each group's share of an example's `labels` [n, positions]."""
        groups = self._groups.to(labels.device)
        shares = weights.new_zeros(len(labels), int(self._groups.max()) + 1)
        shares.scatter_add_(1, groups[labels.clamp(0, len(groups) - 1)], weights)
        total = shares.sum(1, keepdim=True)
        return torch.cat([total > 0, shares / total.clamp(min=1e-12)], 1)

    def _source_regressors(self, rows: ScoredRows) -> Tensor:
        labels: Any = rows.labels
        counted = (labels >= 0) & (labels < len(self._groups))
        counted = counted if rows.mask is None else counted & rows.mask
        return self._regressors(labels.view(len(labels), -1), counted.view(len(labels), -1).float())

    def _source_sums(self, sample: Target) -> dict[Site, MomentSums]:
        """Of the sites that can be mapped, in the order in which they run."""
        reader, probe = self._reader, SiteProbe(self._layers)
        sums: dict[Site, MomentSums] = {}
        with self._passes.scoring():
            for index, batch in enumerate(islice(sample.batches(), reader.host.batch_limit)):
                with probe.watching(batch) as moments:
                    rows = reader.source_rows(reader.host.prepared(copied(batch, True)), index)
                with plain_torch():
                    x = self._source_regressors(rows)
                    probe.drop(site for site, m in moments.items() if len(m) != len(x))
                    for site in probe.dims:
                        own = MomentSums.of(moments[site] * x[:, :1, None], x)
                        sums[site] = own.plus(sums.get(site))
        ours = {site: (dim, sums[site].cpu()) for site, dim in probe.dims.items()}
        ranks = [found for found in self._ranks.gathered(ours if sums else None) if found]
        self._dims, merged = {}, {}
        for site, (dim, total) in (ranks[0] if ranks else {}).items():
            if all(site in r and r[site][1].cross.shape == total.cross.shape for r in ranks):
                for other in ranks[1:]:
                    total = total.plus(other[site][1])
                self._dims[site], merged[site] = dim, total
        return merged

    def _fitted(self, sample: Target, expected: dict[Site, Expected]) -> ChannelMaps | None:
        """One pass, in which each layer is mapped by the moments of all examples so far.

        So a layer is measured with the layers before it already mapped, and no change is undone
        twice. The logits go to the engine.
        """
        reader, engine = self._reader, self._passes.reweighter
        sums: dict[Site, tuple[Tensor, int]] = {}

        def edit(batch: Any, site: Site, values: Tensor) -> Tensor:
            dim, (total, count) = self._dims[site], sums.get(site, (0, 0))
            with plain_torch():
                moments = example_moments(batch, values, dim)
                if moments is None or moments.shape[2] != len(expected[site].mean):
                    return values
                total, count = sums[site] = total + moments.sum(0), count + len(moments)
                return fitted_map(expected[site], total / count, self._examples, dim)(values)

        with self._passes.scoring():
            for index, batch in enumerate(islice(sample.batches(), reader.host.batch_limit)):
                with hooked(self._layers, {site: partial(edit, batch, site) for site in expected}):
                    scores, _, mask = reader.target_rows(copied(batch, True), index)
                engine.update_target(scores, mask)
        ranks = self._ranks.gathered({site: (t.cpu().double(), n) for site, (t, n) in sums.items()})
        maps = {}
        with plain_torch():
            for site in expected:
                if parts := [found[site] for found in ranks if site in found]:
                    self._examples = count = sum(count for _, count in parts)
                    mean = torch.stack([total for total, _ in parts]).sum(0) / count
                    maps[site] = fitted_map(expected[site], mean, count, self._dims[site])
            if not maps:
                engine.reset()
                return None
            found = ChannelMaps(maps).to(reader.host.device)
        with hooked(self._layers, found.by_site):
            self._passes.read_labelled_target()
        return found


def _groups(mix: Tensor, counts: Tensor) -> Tensor:
    """Each class's group [K]. Where there are many, classes of like weight go together."""
    places = (mix / counts.clamp(min=1)).argsort(stable=True).argsort()
    return places * min(len(mix), MOST_GROUPS) // len(mix)
