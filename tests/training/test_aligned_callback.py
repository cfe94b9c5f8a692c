"""The callbacks and the engine, when the inputs have changed along with the mix."""

import copy

import pytest
import torch

import labelshift_torch as ls

from .changed_inputs import CHANGED, CLEAN, LABELS, VAL, accuracy, best_accuracy, trained
from .helpers import SHIFTED, Classifier, Counted, assert_close, fit, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:labelshift_torch. the target is not")
BATCHES, TARGET = loader(*VAL, batch_size=300), loader(CHANGED, batch_size=200)


def module(lr=0.0):
    model = Classifier(lr=lr)
    model.model = copy.deepcopy(trained("none"))
    return model


def assert_served(log_probs, model):
    assert accuracy(log_probs) > best_accuracy(model) - 0.02


def test_training_gets_aligned_weights_and_runs_on_the_plain_model():
    model, callback = module(0.01), ls.LabelShiftCallback(TARGET, correct=True, shrink=False)
    seen = []  # for each loss, how far the activations are from those of a plain network

    def loss(logits, y):
        plain.load_state_dict(model.model.state_dict())
        with torch.no_grad():
            seen.append(float((model.model[:2](CHANGED) - plain[:2](CHANGED)).abs().max()))
        return torch.nn.functional.cross_entropy(logits, y)

    plain, model.loss = copy.deepcopy(trained("none")), loss
    run = fit(model, callback, train=BATCHES, val=BATCHES, max_epochs=1)
    assert_close(callback.history / 3, [SHIFTED] * 2, 0.06)
    assert len(seen) >= 6 and not any(seen)
    predicted = torch.cat(run.predict(model, TARGET))
    assert_served(predicted, plain)
    assert_close(callback.export(model)(CHANGED), predicted, 1e-3)
    assert torch.equal(model(CHANGED), plain(CHANGED))


def test_plain_logits_are_corrected_by_the_estimate_from_plain_logits():
    engine, network = ls.Reweighter("auto"), trained("none")
    assert_close(engine.update(network, BATCHES, TARGET).target_prior, SHIFTED, 0.05)
    found = ls.estimate(network(VAL[0]), VAL[1], logits := network(CHANGED))
    assert_close(engine.correct(logits), found.correct(logits), 0.02)
    engine.update(network, BATCHES, CLEAN)
    assert engine.maps is None and engine.unaligned is None


@pytest.mark.parametrize(("rows", "check"), [(CLEAN, "hold"), (CHANGED, "warn")])
def test_there_is_no_extra_pass_unless_the_check_rejects_and_may_act(rows, check):
    target, engine = Counted(list(rows.split(200))), ls.Reweighter(check=check)
    engine.update(trained(), BATCHES, target)
    assert len(target.passes) == 1 and engine.maps is None


def test_the_maps_survive_a_checkpoint():
    model, callback = module(), ls.LabelShiftCallback(TARGET)
    run = trainer(callback)
    run.validate(model, BATCHES, verbose=False)
    run.save_checkpoint("saved.ckpt")
    torch.load("saved.ckpt", weights_only=True)
    run = trainer(ls.LabelShiftCallback(correct=True))
    predicted = torch.cat(run.predict(module(), TARGET, ckpt_path="saved.ckpt"))
    assert_close(predicted, callback.export(model)(CHANGED), 1e-3)
    assert_served(predicted, model)


def test_the_maps_follow_a_model_that_has_trained_since():
    model, callback = module(0.1), ls.LabelShiftCallback(TARGET, every=None)
    fit(model, callback, train=BATCHES, val=BATCHES, max_epochs=1)
    assert len(callback.history) == 1
    assert_served(callback.export(model)(CHANGED), trained("none"))


def test_each_predict_loader_is_served_by_its_own_maps():
    model = module()
    model.val_dataloader = lambda: BATCHES
    model.predict_step = lambda batch, batch_idx, dataloader_idx: model(batch[0])
    run = trainer(ls.LabelShiftCallback(correct=True))
    for batches in run.predict(model, [TARGET, loader(CLEAN, batch_size=200)]):
        assert_served(torch.cat(batches), model)


def test_a_few_labelled_rows_set_the_weights():
    labels = LABELS.where(LABELS != 0, 2)
    labelled = loader(CLEAN[::4], labels[::4])
    callback = ls.LabelShiftCallback(loader(CLEAN), labelled_target=labelled)
    trainer(callback).validate(module(), BATCHES, verbose=False)
    assert_close(callback.weights / 3, [0, 0.2, 0.8], 0.07)
