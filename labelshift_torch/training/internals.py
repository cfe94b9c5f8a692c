"""Every use of torch's and Lightning's private API."""

import copy
import sys
from functools import cache
from typing import Any

from torch._subclasses import FakeTensor
from torch.utils.data import DataLoader


def keep_compiler_tables_clean() -> None:
    """Have Dynamo list torch's own functions now, before any of them is swapped.

    It builds its tables on first use, and would take a stand-in for an operator.
    """
    if "torch._dynamo" in sys.modules:
        _build_compiler_tables()


@cache
def _build_compiler_tables() -> None:
    from torch._dynamo import trace_rules
    from torch.overrides import get_overridable_functions

    trace_rules.get_torch_obj_rule_map()
    get_overridable_functions()


def is_fake(tensor: object) -> bool:
    """Whether Dynamo is only working out the shapes of a call that it will not look into."""
    return isinstance(tensor, FakeTensor)


def validation_loop(trainer: Any) -> Any:
    """The loop that validates in the running `fit` or `validate`."""
    fitting = trainer.state.fn == "fit"
    return trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop


def prepared_validation_loaders(trainer: Any) -> list[Any]:
    """The validation loaders with their distributed samplers, set up early if need be."""
    loop = validation_loop(trainer)
    if (
        loop._combined_loader is None
        and trainer.state.fn == "fit"
        and loop._data_source.is_defined()
    ):
        loop.setup_data()
    combined = loop._combined_loader
    if combined is None:
        return []
    if combined._mode != "sequential" and len(combined.flattened) > 1:
        raise ValueError(
            "LabelShiftCallback reads one validation loader at a time: use a list of loaders, or "
            'CombinedLoader(..., mode="sequential").'
        )
    return list(combined.flattened)


def validation_is_due(trainer: Any) -> bool:
    """Whether Lightning validates after the training batch that it has just run."""
    loop = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def before_batch_transfer(module: Any, batch: Any, dataloader_idx: int) -> Any:
    """`on_before_batch_transfer` of the datamodule or the module, whichever Lightning would use."""
    return module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)


def undistributed(sampler: Any) -> Any:
    """The user's sampler, where Lightning has wrapped it to split it between ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def loader_over(loader: DataLoader, batches: list[Any] | None, workers: bool = True) -> DataLoader:
    """A copy of `loader` with its own workers; given `batches` of indices, it yields those."""
    clone = copy.copy(loader)
    vars(clone).update(generator=None, _iterator=None)
    if not workers:
        vars(clone).update(num_workers=0, persistent_workers=False, timeout=0)
    if batches is not None:
        vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = batches
    return clone
