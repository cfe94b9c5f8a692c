"""Running a LightningModule on batches as its Trainer would."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from tqdm.auto import tqdm

from ...discovery.host import Host
from ...tracing.isolation import modes_kept, side_effects_undone
from ...tracing.wrapping import wrapped
from .internals import before_batch_transfer, nested_like

PROGRESS_DELAY = 2.0  # seconds before a pass shows a progress bar
_START_HOOKS = ("on_validation_start", "on_validation_epoch_start")
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


def overrides(owner: Any, hook: str) -> bool:
    """Under either of Lightning's import names."""
    module = getattr(getattr(owner, hook, None), "__module__", "lightning.pytorch.core")
    return not (module or "").startswith(("lightning.pytorch.core", "pytorch_lightning.core"))


class LightningHost(Host):
    step_name = "validation_step"
    module: Any

    def __init__(self, trainer: Any, source_loader: int) -> None:
        super().__init__(trainer.lightning_module)
        self._trainer, self._index = trainer, source_loader
        self.loader_count, self.combined = 1, None
        self.batch_limit = int(trainer.fast_dev_run) or None

    @property
    def device(self) -> torch.device:
        return self.module.device

    def prepared(self, batch: Any) -> Any:
        if self.combined is not None and not self._trainer.training:
            batch = nested_like(self.combined, batch)
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = before_batch_transfer(self.module, batch, self._index)
        return self._trainer.strategy.batch_to_device(batch, dataloader_idx=self._index)

    def changes_batches(self) -> bool:
        owners = (self.module, self._trainer.datamodule)
        hooked = any(overrides(owner, hook) for owner in owners for hook in _TRANSFER_HOOKS)
        return hooked or self.combined is not None

    def step(self, batch: Any, batch_idx: int) -> Any:
        step = self.module.validation_step
        indices = [batch_idx] if is_param_in_hook_signature(step, "batch_idx", min_args=2) else []
        return step(batch, *indices, *[self._index] * (self.loader_count > 1))

    def precision(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.val_step_context()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        trainer, module = self._trainer, self.module
        with ExitStack() as stack:
            stack.enter_context(modes_kept(trainer.model))
            stack.enter_context(wrapped(module, "log", lambda *args, **kwargs: None))
            if not trainer.validating:
                stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
                trainer.validating = True
                module.on_validation_model_eval()
                stack.callback(module.on_validation_model_train)
                # They may set up preprocessing or swap in averaged weights. The closing hooks
                # would report on a run that never was, so their work is undone instead.
                if hooks := [hook for hook in _START_HOOKS if overrides(module, hook)]:
                    stack.enter_context(side_effects_undone(module, parameters=True))
                for hook in hooks:
                    getattr(module, hook)()
            yield

    def shown(self, batches: Iterable[Any], name: str) -> Iterable[Any]:
        if self._trainer.progress_bar_callback is None or not self._trainer.is_global_zero:
            return batches
        return tqdm(
            batches, f"Label shift: {name}", leave=False, unit="batch", delay=PROGRESS_DELAY
        )
