"""A callback base that both `lightning` and `pytorch_lightning` accept."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import torch

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:

    class Callback(lightning.pytorch.Callback):
        """A callback for `lightning`'s Trainer."""

else:
    import pytorch_lightning

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback for the Trainer and the CLI of either import name."""


# They shard the parameters, so a forward pass is a collective that all ranks must join.
_SHARDING = {"FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}
_STEP_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step"),
)


def skip_idle_hooks(callback: Callback) -> None:
    """Lightning passes over a hook that is None, but times each empty one in every step."""
    for hook in _STEP_HOOKS:
        if getattr(type(callback), hook) is getattr(Callback, hook):
            vars(callback).setdefault(hook, None)


def refuse_unsupported(callback: Callback, trainer: Any) -> None:
    name = type(callback).__name__
    if _SHARDING & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
        raise ValueError(
            f"{name} does not support {type(trainer.strategy).__name__}, which shards the model. "
            'Use strategy="ddp"; or save logits, call labelshift_torch.estimate, and train with '
            "labelshift_torch.weighted_loss."
        )
    if trainer.world_size > 1 and not torch.distributed.is_initialized():
        raise ValueError(
            f"{name} joins its ranks through torch.distributed, which "
            f'{type(trainer.strategy).__name__} does not use. Use one device, or strategy="ddp".'
        )
    ours = [other for other in trainer.callbacks if isinstance(other, Callback)]
    if sum(bool(getattr(other, "reweight", False)) for other in ours) > 1:
        raise ValueError("Two callbacks would each reweight the loss. Keep one of them.")


def loss_finder(module: Any) -> Callable[[Any], Any]:
    """From `training_step`'s result to what Lightning will back-propagate, if anything."""
    return _returned_loss if module.automatic_optimization else lambda _: None


def _returned_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output
