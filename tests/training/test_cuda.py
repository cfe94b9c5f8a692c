"""The callback on a GPU."""

import lightning as L
import pytest
import torch

from .helpers import (
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    Counted,
    assert_close,
    fit,
    loader,
    new_callback,
    parameters,
    trainer,
)
from .test_losses import LOSSES, WithLoss, assert_trains_as_by_hand

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def default_modes_afterwards():
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize("name", ["function", "smoothed mixup", "focal", "checkpointed"])
def test_losses_train_as_by_hand(name, precision):
    tolerance = 1e-5 if precision == "32-true" else 2e-2
    options = {"accelerator": "cuda", "precision": precision}
    assert_trains_as_by_hand(WithLoss, *LOSSES[name], tolerance=tolerance, **options)


@pytest.mark.parametrize("method", ["bbse", "bbse-hard", "auto"])
def test_deterministic_runs_equal_the_cpu(method):
    results = []
    for accelerator in ("cpu", "cuda"):
        model, callback = Classifier(), new_callback(method=method, correct=True)
        run = fit(model, callback, accelerator=accelerator, deterministic=True)
        corrected = torch.cat(run.predict(model, loader(TARGET[0])))
        assert callback.weights.device.type == accelerator
        results.append([callback.history, parameters(model), corrected])
    for on_cpu, on_gpu in zip(*results, strict=True):
        assert_close(on_gpu, on_cpu, 2e-3)


class Watched(Counted):
    """Batches on the GPU. From the third to the last, a host synchronisation raises."""

    def __init__(self, *tensors):
        super().__init__(list(zip(*(part.cuda().split(8) for part in tensors), strict=True)))

    def __iter__(self):
        for index, batch in enumerate(super().__iter__()):
            watching = 2 <= index < len(self) - 2
            torch.cuda.set_sync_debug_mode("error" if watching else "default")
            yield batch


class Silent(Classifier):
    def validation_step(self, batch, batch_idx):
        self.loss(self(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        self.last = self(batch[0])


@pytest.mark.filterwarnings("error:.*last good weights", "ignore:predict returned None")
@pytest.mark.parametrize("settings", [{}, {"method": "auto"}, {"track": True}], ids=str)
def test_no_batch_waits_for_the_device(settings):
    # A given mix, since reading it from the loader is done on the host, once.
    callback = new_callback(
        target=Watched(TARGET[0]), correct=True, train_prior=[1, 1, 1], **settings
    )
    model, options = Silent(), {"accelerator": "cuda", "num_sanity_val_steps": 0}
    run = fit(model, callback, train=Watched(*TRAIN), val=Watched(*VAL), **options)
    run.predict(model, Watched(TARGET[0]), return_predictions=False)
    assert len(callback.history) == 3
    assert_close(model.last.exp().sum(1), torch.ones(8))


def test_compiled_with_cuda_graphs():
    eager, compiled = WithLoss(LOSSES["module"][0]), WithLoss(LOSSES["module"][0])
    fit(eager, new_callback(), accelerator="cuda", max_epochs=3)
    compiled.model = torch.compile(compiled.model, mode="reduce-overhead")
    fit(compiled, new_callback(), accelerator="cuda", max_epochs=3)
    assert_close(parameters(compiled), parameters(eager), 1e-4)


def test_fsdp_is_refused_in_setup():
    run = trainer(new_callback(), accelerator="cuda", strategy="fsdp")
    assert isinstance(run.strategy, L.pytorch.strategies.FSDPStrategy)
    try:
        with pytest.raises(ValueError, match="does not support FSDPStrategy"):
            run.fit(Classifier(), loader(*TRAIN), loader(*VAL))
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
