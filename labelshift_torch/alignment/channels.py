"""Shifting and scaling the channels inside a network, and where that can be done."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..core.storage import State


class Site(NamedTuple):
    """The output of the submodule `name`, or its input."""

    name: str
    is_input: bool


def has_weight_matrix(layer: nn.Module) -> bool:
    """Convolutions and linear layers, whichever library defines them."""
    weight = getattr(layer, "weight", None)
    is_lookup = isinstance(layer, (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm))
    return isinstance(weight, Tensor) and weight.ndim > 1 and not is_lookup


def channel_dim(layer: nn.Module, values: Tensor) -> int | None:
    """Of `values` that go into or come out of `layer`; None if there is no telling."""
    if has_weight_matrix(layer):
        return 1 if getattr(layer, "weight").ndim > 2 else -1  # noqa: B009
    if values.ndim == 3:  # either end may be a length, which changes between batches
        return None
    return 1 if values.shape[1] < values.shape[-1] else -1


def _is_activation(values: Any) -> bool:
    return (
        isinstance(values, Tensor)
        and values.is_floating_point()
        and values.layout == torch.strided
        and not values.is_nested
        and values.ndim > 1
    )


def _on_input(edit: Callable[[Tensor], Tensor], _: nn.Module, args: Any) -> Any:
    return (edit(args[0]), *args[1:]) if args and _is_activation(args[0]) else None


def _on_output(edit: Callable[[Tensor], Tensor], _: nn.Module, args: Any, output: Any) -> Any:
    return edit(output) if _is_activation(output) else None


def hook(layer: nn.Module, site: Site, edit: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """A hook, as torch's fused transformer layers run their parts only if one has a hook."""
    if site.is_input:
        return layer.register_forward_pre_hook(partial(_on_input, edit))
    return layer.register_forward_hook(partial(_on_output, edit))


@contextmanager
def hooked(
    layers: Mapping[str, nn.Module], edits: Mapping[Site, Callable[[Tensor], Tensor]]
) -> Iterator[None]:
    with ExitStack() as stack:
        for site, edit in edits.items():
            stack.enter_context(hook(layers[site.name], site, edit))
        yield


class ChannelMap(nn.Module):
    """values · scale + shift, with `scale` and `shift` [C] along `dim`, which is 1 or −1."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, values: Tensor) -> Tensor:
        shape = [-1] + [1] * (values.ndim - 2) * (self.dim == 1)
        scale, shift = (part.to(values).view(shape) for part in (self.scale, self.shift))
        return torch.addcmul(shift, values, scale)


class ChannelMaps(nn.Module):
    """The maps that take a target's activations back to the source's."""

    def __init__(self, maps: Mapping[Site, ChannelMap]) -> None:
        super().__init__()
        self.sites, self.maps = list(maps), nn.ModuleList(maps.values())

    @property
    def by_site(self) -> dict[Site, Any]:
        return dict(zip(self.sites, self.maps, strict=True))

    def within(self, name: str) -> "ChannelMaps | None":
        """A copy for the submodule `name` by itself, if that holds all sites."""
        prefix = f"{name}." * bool(name)
        if not all(f"{site.name}.".startswith(prefix) for site in self.sites):
            return None
        sites = [site._replace(name=site.name[len(prefix) :]) for site in self.sites]
        return ChannelMaps(dict(zip(sites, map(copy.deepcopy, self.by_site.values()), strict=True)))

    def stored(self) -> list[State]:
        return [
            {**site._asdict(), "dim": part.dim, **part.state_dict()}
            for site, part in self.by_site.items()
        ]

    @classmethod
    def from_stored(cls, stored: list[State]) -> "ChannelMaps":
        return cls(
            {
                Site(part["name"], part["is_input"]): ChannelMap(
                    part["scale"], part["shift"], part["dim"]
                )
                for part in stored
            }
        )
