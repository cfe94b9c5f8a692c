"""Corrected predictions follow the target's Bayes posterior, whatever the model has learnt."""

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.nn import functional as F

from .helpers import (
    SHIFTED,
    TARGET,
    Classifier,
    assert_close,
    fit,
    loader,
    new_callback,
    rows,
    trainer,
    validated,
)
from .test_losses import Binary

DATA = {
    "train": loader(*rows(900, seed=1), batch_size=100),
    "val": loader(*rows(3000, seed=2), batch_size=1000),
}
X = rows(2000, SHIFTED, 3)[0]


def gap_to_bayes(log_probs):
    bayes = (2 * X[:, :3] + torch.tensor(SHIFTED).log()).softmax(1)
    return float((log_probs.exp() - bayes).abs().sum(1).mean() / 2)


def predict(run, model, x=X, **options):
    return torch.cat(run.predict(model, loader(x, batch_size=500), **options))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"reweight": False}, {}),
        ({"reweight": "logits"}, {}),
        ({"every": None}, {}),
        ({}, {"max_steps": 8}),  # ends before any validation run
    ],
    ids=str,
)
def test_the_shift_is_never_applied_twice(settings, options):
    model, callback = Classifier(lr=1), new_callback(target=[X], correct=True, **settings)
    run = fit(model, callback, **DATA, **options)
    by_hand = callback.correct(model(X))
    assert gap_to_bayes(by_hand) < 0.045  # applying β again gives 0.09
    assert_close(predict(run, model), by_hand, 1e-4)


def test_weights_that_change_after_the_last_validation_are_recalibrated():
    model, callback = Classifier(lr=0.2), new_callback(target=[X])
    averaging = StochasticWeightAveraging(0.5, swa_epoch_start=1, device="cpu")
    fit(model, callback, averaging, **DATA, max_epochs=4)
    fresh = validated(model, DATA["val"], target=[X])
    assert_close(callback.correct(model(X)).exp(), fresh.correct(model(X)).exp(), 0.01)
    callback.export(model)


class OtherCalls(Classifier):
    def predict_step(self, batch, batch_idx):
        return self.model(batch[0]).argmax(1)

    def test_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self.forward(batch[0]), batch[1]))

    def val_dataloader(self):
        return DATA["val"]


def test_a_trained_model_is_corrected_with_no_training():
    model, callback = OtherCalls(), new_callback(correct=True)
    classes = predict(trainer(callback), model, TARGET[0])
    expected = callback.correct(model(TARGET[0]))
    assert torch.equal(classes, expected.argmax(1))
    assert (classes == TARGET[1]).sum() > (model(TARGET[0]).argmax(1) == TARGET[1]).sum()
    (metrics,) = trainer(callback).test(model, loader(*TARGET), verbose=False)
    assert_close(metrics["loss"], F.nll_loss(expected, TARGET[1]))


def test_outputs_stay_as_they_are_by_default():
    model = Classifier()
    assert_close(predict(trainer(validated(model)), model), model(X))


def test_correcting_without_a_fitting_calibration_is_refused():
    model = Classifier()
    with pytest.raises(ValueError, match=r"no estimate yet.*trainer\.validate"):
        predict(trainer(new_callback(correct=True)), model)
    callback = validated(model, correct=True)
    model.model.bias.data[0] += 1
    with pytest.raises(ValueError, match="model has changed"):
        predict(trainer(callback), model)
    with pytest.raises(ValueError, match="other parameters"):
        callback.export(model)


def test_a_step_that_avoids_the_model_is_refused():
    class Avoiding(Classifier):
        def predict_step(self, batch, batch_idx):
            return F.linear(batch[0], self.model.weight)

    model = Avoiding()
    with pytest.raises(RuntimeError, match="nothing was corrected"):
        predict(trainer(validated(model, correct=True)), model)


def test_predicting_from_a_checkpoint(tmp_path):
    model, callback, path = Classifier(), new_callback(correct=True), tmp_path / "a.ckpt"
    fit(model, callback).save_checkpoint(path)
    for settings in ({}, {"target": None}):
        run = trainer(new_callback(correct=True, **settings))
        assert_close(predict(run, Classifier(), ckpt_path=path), callback.correct(model(X)), 1e-4)
    with pytest.raises(ValueError, match="another target"):
        predict(trainer(new_callback(correct=True, target=X)), Classifier(), ckpt_path=path)


def test_one_logit_stays_one_logit():
    model, x = Binary(None), rows(2000, (0.1, 0.9), 3)[0]
    callback = validated(model, loader(*rows(2000, (0.5, 0.5))), target=x, correct=True)
    corrected = predict(trainer(callback), model, x)
    bayes = 2 * (x[:, 1:2] - x[:, :1]) + torch.tensor(9.0).log()
    assert corrected.shape == (2000, 1)
    assert (corrected.sigmoid() - bayes.sigmoid()).abs().mean() < 0.02


def test_export():
    model = Classifier()
    callback = validated(model)
    exported = callback.export(model)
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(exported, (X[:5],), dynamic_shapes=(shapes,))
    assert_close(program.module()(X), callback.correct(model(X)), 1e-4)


@pytest.mark.parametrize("correct", [True, False])
def test_tracking_follows_a_jump(correct):
    model = Classifier()
    callback = validated(model, DATA["val"], track=True, correct=correct)
    later, labels = rows(2000, SHIFTED[::-1], 8)
    outputs = trainer(callback).predict(model, loader(torch.cat([X, later]), batch_size=100))
    assert_close(callback.tracker.target_prior, SHIFTED[::-1], 0.08)
    hits = (torch.cat(outputs[20:]).argmax(1) == labels).sum()
    assert (hits > (model(later).argmax(1) == labels).sum() + 40) == correct


def test_tracking_from_a_checkpoint_reads_the_validation_rows_again(tmp_path):
    fit(OtherCalls(), new_callback(), max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    callback = new_callback(track=True)
    predict(trainer(callback), OtherCalls(), ckpt_path=tmp_path / "a.ckpt")
    assert_close(callback.tracker.target_prior, SHIFTED, 0.06)


def test_predicting_in_lower_precision_needs_no_new_calibration():
    model = Classifier()
    callback = validated(model, correct=True)
    expected = callback.correct(model(X))
    assert_close(
        predict(trainer(callback, precision="bf16-true"), model).exp(), expected.exp(), 0.03
    )


def test_correcting_twice_is_refused():
    class Twice(Classifier):
        def predict_step(self, batch, batch_idx):
            return callback.correct(self(batch[0]))

    model = Twice()
    callback = validated(model, correct=True)
    with pytest.raises(RuntimeError, match="already corrected"):
        predict(trainer(callback), model)


def test_the_hold_keeps_a_class_that_has_no_validation_row():
    model, (x, y) = Classifier(), rows(600, seed=7, spread=4.0)
    with pytest.warns(UserWarning, match="held at 1"):
        val = loader(*rows(600, (0.5, 0.5, 0), 6, spread=4.0))
        callback = validated(model, val, target=x, correct=True)
    corrected = torch.cat(trainer(callback).predict(model, loader(x)))
    assert (corrected.argmax(1) == 2)[y == 2].float().mean() > 0.8
    assert_close(corrected, callback.correct(model(x)), 1e-3)
