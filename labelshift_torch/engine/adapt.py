"""Adapt a trained model to a target, with no Trainer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..core.classes import ClassNames
from ..core.inputs import Array
from ..discovery.evidence import USE_LOGITS_FN
from ..discovery.host import Hints, Host
from ..estimators.base import Estimator
from ..results.estimate import Estimate
from .correcting import CorrectedModel
from .passes import Passes
from .reweighter import Reweighter
from .target import Target, check_target


class AdaptedModel(CorrectedModel):
    """A copy of a model that returns the target's log-probabilities, with the classes where its
    logits had them. One logit a row becomes two columns."""

    estimate: Estimate
    logits_fn: Callable[[Any, Any], Any] | None = None  # if the logits are no output of the model

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.logits_fn is None:
            scores = self.form.scores(self.network(*args, **kwargs))
        else:
            scores = self.form.scores(self.logits_fn(self.network, *args, **kwargs))
        log_probs = self.corrector(self.form.rows_of_kind(scores, self.inputs))
        if self.form.class_dim is None:
            has_column = scores.ndim > 1 and scores.shape[-1] == 1
            return log_probs.unflatten(0, scores.shape[:-1] if has_column else scores.shape)
        return log_probs.unflatten(0, self.form.positions(scores)).movedim(-1, self.form.class_dim)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the estimate's results along, as a saved one has them, and no rows."""
        device = self.estimate.source_prior.device
        estimate = Estimate.from_state_dict(self.estimate.state_dict(), device)
        return {**super().__getstate__(), "estimate": estimate}


def adapt(
    model: nn.Module,
    val_loader: Any,
    target_loader: Any,
    train_prior: Array | None = None,
    *,
    method: str | Estimator = "auto",
    target_labels: Array | None = None,
    labelled_target: Any = None,
    logits_fn: Callable[[Any, Any], Any] | None = None,
    labels_fn: Callable[[Any], Any] | None = None,
    mask_fn: Callable[[Any], Any] | None = None,
    inputs: str | None = None,
    class_names: ClassNames | None = None,
    seed: int = 0,
    distributed: bool = False,
) -> AdaptedModel:
    """A copy of a trained model for a target whose class mix, and perhaps inputs, have changed.

    It runs `model` over both loaders and estimates the mix. If label shift does not explain the
    target, it also shifts and scales the channels inside the copy, so that they match those of
    validation at that mix. `model` itself is left as it is.

    Args:
        model: A classifier, on the device where it should run.
        val_loader: Labelled source batches that the model was not trained on.
        target_loader: Unlabelled batches, a data set, or a tensor of rows, in any order.
        train_prior: [K] the training mix (shares or counts), if it is not the validation mix.
        method: An estimator's name, or an estimator object.
        target_labels: [m] labels of a randomly chosen few target rows, and -1 for the others, in
            the order of the target's data set.
        labelled_target: Or a few further random target rows with labels, shaped like validation's.
        logits_fn: `(model, batch)` to logits, where they cannot be found. If they are no output
            of the model's `forward`, the result is called with a batch too.
        labels_fn: `batch` to class indices, where they cannot be found.
        mask_fn: `batch` to a mask that is True for the rows, tokens or pixels that count.
        inputs: "probabilities" if the model returns one a row.
        class_names: Names [K] for the report; by default a Hugging Face model's `id2label`.
        seed: Fixes every random choice. The global random streams are not touched.
        distributed: Share the passes between the ranks of the process group, which all call this.

    Returns:
        A plain module in eval mode. It takes the model's arguments and returns the target's
        log-probabilities [n, K], which for a row do not depend on its batch. `.estimate` is the
        `Estimate`, and `.maps` is None unless channels were shifted and scaled.

    Raises:
        ValueError: If a loader has no rows or a bad row, or the logits or labels cannot be found.

    Example:
        >>> import torch
        >>> model, labels = torch.nn.Linear(2, 2, bias=False), torch.arange(200) % 2
        >>> _ = torch.nn.init.eye_(model.weight)
        >>> rows = 4.5 * torch.eye(2)[labels]
        >>> target = torch.cat([rows, rows[labels == 0], rows[labels == 0]])
        >>> adapted = ls.adapt(model, [(rows, labels)], target)
        >>> adapted.estimate.target_prior.round(decimals=2)
        tensor([0.7500, 0.2500], dtype=torch.float64)
        >>> adapted(target).shape
        torch.Size([400, 2])
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model must be a torch.nn.Module; got {type(model).__name__}. For saved outputs, use "
            "labelshift_torch.estimate."
        )
    for name, loader in (("val_loader", val_loader), ("target_loader", target_loader)):
        if loader is None:
            raise ValueError(f"{name} is needed; got None")
        check_target(loader, name)
    if distributed and target_labels is not None:
        raise ValueError("The ranks share no order of rows for target_labels; use labelled_target.")
    host = Host(model)
    engine = Reweighter(
        method,
        reweight=False,
        train_prior=train_prior,
        labelled_target=labelled_target,
        class_names=host.class_names if class_names is None else class_names,
        seed=seed,
        distributed=distributed,
    )
    passes = Passes(engine, host, Hints(logits_fn, labels_fn, mask_fn, inputs))
    target = Target(target_loader, engine.ranks, seed, like=val_loader, labels=target_labels)
    passes.read_source(val_loader)
    wiring = passes.reader.wiring
    if "" not in wiring.outlets and logits_fn is None:
        raise ValueError(f"The logits are not among the outputs of the model. {USE_LOGITS_FN}")
    passes.read_target(target)
    estimate = engine.compute(aligner=passes.aligner(target, val_loader))
    passes.warn_of_unlabelled_positions()
    adapted = AdaptedModel.of(engine, host.module, "", wiring.outlets.get("", wiring.form))
    adapted.estimate, adapted.logits_fn = estimate, None if "" in wiring.outlets else logits_fn
    return adapted
