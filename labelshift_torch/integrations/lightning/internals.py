"""Every use of Lightning's private API."""

from typing import Any


def validation_loop(trainer: Any) -> Any:
    """The loop that validates in the running `fit` or `validate`."""
    fitting = trainer.state.fn == "fit"
    return trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop


def prepared_validation_loaders(trainer: Any) -> tuple[list[Any], Any]:
    """The validation loaders with their distributed samplers, set up early if need be, and the
    CombinedLoader that nests their batches, if it does."""
    loop = validation_loop(trainer)
    if (
        loop._combined_loader is None
        and trainer.state.fn == "fit"
        and loop._data_source.is_defined()
    ):
        loop.setup_data()
    combined = loop._combined_loader
    if combined is None or combined._mode == "sequential":
        return [] if combined is None else list(combined.flattened), None
    if len(combined.flattened) > 1:
        raise ValueError(
            "LabelShiftCallback reads one validation loader at a time: use a list of loaders, or "
            'CombinedLoader(..., mode="sequential").'
        )
    return list(combined.flattened), combined


def nested_like(combined: Any, batch: Any) -> Any:
    """`batch` as a CombinedLoader of one loader gives it to a step."""
    return combined._spec.unflatten([batch])


def validation_is_due(trainer: Any) -> bool:
    """Whether Lightning validates after the training batch that it has just run."""
    loop = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def before_batch_transfer(module: Any, batch: Any, dataloader_idx: int) -> Any:
    """`on_before_batch_transfer` of the datamodule or the module, whichever Lightning would use."""
    return module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
