"""Finding the places in a network whose channels can be mapped, by watching it run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..alignment.channel_moments import channel_moments
from ..alignment.channels import Site, channel_dim, has_weight_matrix, hooked
from ..core.numerics import plain_torch
from ..tracing.batch_rows import batch_rows
from ..tracing.nested import tensors

MOST_CHANNELS = 2**17  # of the first layers; a base-sized vision transformer has 83,000


class SiteProbe:
    """Finds the sites: the first input and each layer with a weight matrix, but for the last.

    A site must run exactly once in every batch, and have a row for each example.
    """

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self._layers = {
            n: m for n, m in layers.items() if not isinstance(m, torch.jit.ScriptModule)
        }
        self._sites = [Site(n, False) for n, m in self._layers.items() if has_weight_matrix(m)]
        self._sites += [Site(n, True) for n, m in self._layers.items() if not any(m.children())]
        self.dims: dict[Site, int] = {}
        self._widths: dict[Site, int] | None = None

    @contextmanager
    def watching(self, batch: Any) -> Iterator[dict[Site, Tensor]]:
        moments: dict[Site, Tensor] = {}
        calls: Counter[Site] = Counter()

        def watch(site: Site, values: Tensor) -> Tensor:
            if site.is_input and site not in moments and (moments or self._has_weights(calls)):
                return values
            calls[site] += 1
            dim = channel_dim(self._layers[site.name], values)
            if dim is not None and sum(m.shape[2] for m in moments.values()) < MOST_CHANNELS:
                with plain_torch():
                    if (found := example_moments(batch, values, dim)) is not None:
                        moments[site], self.dims[site] = found, dim
            return values

        with hooked(self._layers, {site: partial(watch, site) for site in self._sites}):
            yield moments
        if self._widths is None:
            self._widths = {site: found.shape[2] for site, found in moments.items()}
            # Matching the logits themselves would only hand back the mix that was put in.
            self.drop([site for site in calls if not site.is_input][-1:])
        widths = self._widths
        self.drop(
            site
            for site in self.dims
            if calls[site] != 1 or site not in moments or moments[site].shape[2] != widths[site]
        )

    @staticmethod
    def _has_weights(calls: Counter[Site]) -> bool:
        return any(not site.is_input for site in calls)

    def drop(self, sites: Any) -> None:
        dropped = set(sites)
        self.dims = {site: dim for site, dim in self.dims.items() if site not in dropped}
        self._sites = list(self.dims)


def example_moments(batch: Any, values: Tensor, dim: int) -> Tensor | None:
    """None if `values` do not come by example. Padding is known by Hugging Face's name for it."""
    masks = [part for path, part in tensors(batch).items() if path[-1:] == ("attention_mask",)]
    examples = batch_rows(batch)
    if values.ndim == 3 and dim == -1 and len(values) != examples == values.shape[1]:
        values = values.transpose(0, 1)
    if len(values) != examples:
        return None
    has_mask = masks and dim == -1 and masks[0].shape == values.shape[:-1]
    return channel_moments(values, dim, masks[0].to(values.device).bool() if has_mask else None)
