"""Exchanges between the processes of one run."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The default process group, if `together` and there is one; else this process alone."""

    together: bool = True

    @property
    def count(self) -> int:
        joined = self.together and distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size() if joined else 1

    @property
    def index(self) -> int:
        return distributed.get_rank() if self.count > 1 else 0

    def gathered(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. All ranks must call this at the same point."""
        values: list[Any] = [value] * self.count
        if len(values) > 1:
            with torch.inference_mode(False):
                distributed.all_gather_object(values, value)
        return values

    def summed(self, values: Tensor) -> Tensor:
        return torch.stack(self.gathered(values)).sum(0)

    def first(self, value: T | None) -> T | None:
        """The value of the first rank that has one."""
        return next((found for found in self.gathered(value) if found is not None), None)

    def raise_together(self, error: Exception | None) -> None:
        """So that no rank goes on to wait for one that has failed."""
        problem = self.first(None if error is None else repr(error))
        if problem is not None:
            raise error or RuntimeError(f"another rank failed: {problem}")
