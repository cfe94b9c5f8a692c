"""Checkpoints, and runs that go on from them."""

import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
)

from .helpers import (
    SHIFTED,
    TRAIN,
    VAL,
    Classifier,
    Counted,
    Data,
    Recorder,
    assert_close,
    fit,
    loader,
    new_callback,
    parameters,
    rows,
    trainer,
)


@pytest.mark.parametrize("settings", [{}, {"every": 2}, {"every": None}, {"method": "auto"}])
def test_resuming_equals_an_unbroken_run(settings, tmp_path):
    whole, unbroken = Classifier(), new_callback(**settings)
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(whole, unbroken, saving, enable_checkpointing=True, max_epochs=4)
    model, callback = Classifier(), new_callback(**settings)
    path = tmp_path / "epoch=0.ckpt"
    assert "LabelShiftCallback" in torch.load(path, weights_only=True)["callbacks"]
    trainer(callback, max_epochs=4).fit(model, Data(), ckpt_path=path)
    assert_close(callback.history, unbroken.history, 1e-9)
    assert torch.equal(parameters(model), parameters(whole))


@pytest.mark.parametrize("moment", ["mid-epoch", "last batch", "exception in validation"])
def test_resuming_at_awkward_moments(moment, tmp_path):
    class Failing(Classifier):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise KeyError("interrupted")
            super().validation_step(batch, batch_idx)

    # Equal batches, since Lightning restarts a loader from its beginning.
    data = {"train": Counted([TRAIN] * 3), "max_epochs": 3, "enable_checkpointing": True}
    whole, unbroken = Classifier(), new_callback()
    fit(
        whole,
        unbroken,
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
        **data,
    )
    path = tmp_path / {"mid-epoch": "step=4.ckpt", "last batch": "step=3.ckpt"}.get(
        moment, "e.ckpt"
    )
    if not path.exists():
        with pytest.raises(KeyError):
            fit(Failing(), new_callback(), OnExceptionCheckpoint(tmp_path, "e"), **data)
    model, callback = Classifier(), new_callback()
    trainer(callback, max_epochs=3).fit(model, data["train"], loader(*VAL), ckpt_path=path)
    assert_close(callback.history, unbroken.history)
    assert_close(parameters(model), parameters(whole))


def test_resuming_for_another_target_estimates_again(tmp_path):
    fit(Classifier(), new_callback(), max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    callback = new_callback(target=loader(rows(400, SHIFTED[::-1], 9)[0]))
    recorder = Recorder(callback)
    trainer(callback, recorder).fit(Classifier(), Data(), ckpt_path=tmp_path / "a.ckpt")
    assert_close(recorder.weights[0] / 3, SHIFTED[::-1], 0.08)


def test_checkpoints_are_versioned_and_need_only_torch(tmp_path):
    callback, path = new_callback(), tmp_path / "a.ckpt"
    fit(Classifier(), callback, max_epochs=1).save_checkpoint(path)
    Classifier.load_from_checkpoint(path, weights_only=True)
    code = (
        "import sys, torch; torch.load(sys.argv[1]); assert 'labelshift_torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
    with pytest.raises(ValueError, match="version"):
        new_callback().load_state_dict({**callback.state_dict(), "version": 99})
