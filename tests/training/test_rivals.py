"""Where several outputs could be the logits, or several batch parts the labels."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from .helpers import (
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    assert_close,
    expected_prior,
    fit,
    loader,
    network,
    new_callback,
    trainer,
    validated,
)

GROUPS = torch.randint(3, (300,), generator=torch.Generator().manual_seed(0))


class Scripted(Classifier):
    """Has a second head, which knows the classes in another order."""

    def __init__(self, step):
        super().__init__(lr=0)
        self.other, self.step = network(), step
        self.other.weight.data = self.other.weight.data.roll(1, 1)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, average="macro")

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[-1])

    def validation_step(self, batch, batch_idx):
        return self.step(self, *batch)

    def predict_step(self, batch, batch_idx):
        return self.model(batch[0])


def accuracy(logits, y):
    return (logits.argmax(1) == y).float().mean()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, g, y: accuracy(m(x), y),
        lambda m, x, g, y: accuracy(m(x)[g == 0], y[g == 0]),
        lambda m, x, g, y: m.accuracy(m(x), y),
        lambda m, x, g, y: {"logits": m(x), "y": y},
    ],
)
def test_the_labels_are_what_the_step_scores_against(step, order):
    model = Scripted(lambda m, x, *rest: step(m, x, *rest[::order]))
    found = validated(model, loader(VAL[0], *(GROUPS, VAL[1])[::order])).estimate
    assert_close(found.target_prior, expected_prior())


@pytest.mark.parametrize("settings", [{}, {"logits_fn": lambda m, b: m(b[0])}])
def test_training_with_a_group_before_the_labels(settings):
    callback, data = new_callback(**settings), loader(VAL[0], GROUPS, VAL[1])
    fit(Scripted(lambda m, x, g, y: accuracy(m(x), y)), callback, train=data, val=data)
    assert_close(callback.estimate.target_prior, expected_prior())


def test_labels_that_nothing_settles_ask_for_labels_fn():
    model, data = Scripted(lambda m, x, g, y: m(x)), loader(VAL[0], GROUPS, VAL[1])
    with pytest.raises(ValueError, match=r"batch\[1\], batch\[2\].*labels_fn"):
        validated(model, data)
    found = validated(model, data, labels_fn=lambda batch: batch[2]).estimate
    assert_close(found.target_prior, expected_prior())


def test_a_class_loss_on_other_labels_asks_for_labels_fn():
    data = loader(VAL[0], GROUPS, VAL[1])
    with pytest.raises(RuntimeError, match=r"No loss was reweighted.*labels_fn"):
        fit(Scripted(lambda m, x, g, y: accuracy(m(x), g)), new_callback(), train=data, val=data)


def test_row_ids_are_no_labels():
    class Named(Classifier):
        def validation_step(self, batch, batch_idx):
            self(batch["image"])

    records = [{"idx": i, "image": VAL[0][i], "diagnosis": VAL[1][i]} for i in range(300)]
    found = validated(Named(), DataLoader(records, 50), target=[{"image": TARGET[0]}]).estimate
    assert_close(found.target_prior, expected_prior())


def ce(logits, y):
    return F.cross_entropy(logits, y)


SETTLED = {
    "equal losses": lambda m, x, y: ce(m.other(x), y) + ce(z := m.model(x), y) + accuracy(z, y),
    "teacher": lambda m, x, y: F.mse_loss(z := m.model(x), m.other(x)) + accuracy(z, y),
    "forward": lambda m, x, y: F.mse_loss(m(x), m.other(x)),
    "attacked": lambda m, x, y: (ce(m(x.flip(1)), y), ce(m(x), y))[1],
}


@pytest.mark.parametrize("name", SETTLED)
def test_the_output_that_the_step_predicts_with_is_estimated_on_and_corrected(name):
    model = Scripted(SETTLED[name])
    callback = validated(model, correct=True)
    assert_close(callback.estimate.target_prior, expected_prior())
    corrected = torch.cat(trainer(callback).predict(model, loader(TARGET[0])))
    assert_close(corrected, validated(Classifier()).correct(network()(TARGET[0])), 1e-3)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: accuracy(m.model(x) + m.other(x), y),
        lambda m, x, y: ce(m.model(x) + m.other(x), y),
        lambda m, x, y: accuracy(m(x.flip(1)) + m(x), y),
        lambda m, x, y: ce(m.model(x), y) + ce(m.other(x), y),
        lambda m, x, y: ce(m.model(x), y) + ce(m.other(x), y) / 3,  # a factor is no evidence
        lambda m, x, y: cross_entropy(m.model(x), y) + cross_entropy(m.other(x), y),
    ],
)
def test_one_output_of_a_blend_is_never_corrected(step):
    model = Scripted(step)
    with pytest.warns(UserWarning, match="several outputs.*logits_fn"):
        callback = validated(model, correct=True)
    assert_close(callback.estimate.target_prior, expected_prior())
    with pytest.raises(ValueError, match="logits_fn"):
        trainer(callback).predict(model, loader(TARGET[0]))


def test_a_scaled_output_is_followed_to_its_loss():
    model = Scripted(lambda m, x, y: ce((m.model(x), m.other(x))[0] / 2, y))
    assert_close(validated(model).estimate.target_prior, expected_prior())


def test_outputs_that_nothing_settles_ask_for_logits_fn():
    model = Scripted(lambda m, x, y: {"one": m.model(x), "other": m.other(x)})
    with pytest.raises(ValueError, match=r"Several outputs.*logits_fn"):
        validated(model)
    found = validated(model, logits_fn=lambda m, b: m.model(b[0])).estimate
    assert_close(found.target_prior, expected_prior())


def test_looking_for_evidence_leaves_no_trace_in_metrics():
    model = Scripted(lambda m, x, g, y: m.accuracy.update(m(x), y))
    validated(model, loader(VAL[0], GROUPS, VAL[1]))
    assert int((model.accuracy.tp + model.accuracy.fn).sum()) == 300


@pytest.mark.parametrize("step", [lambda m, x, y: ce(m(x), y), lambda m, x, y: accuracy(m(x), y)])
def test_a_softmax_output_is_known_by_its_values(step):
    model, callback = Scripted(step), new_callback(correct=True)
    model.model = nn.Sequential(network(), nn.Softmax(1))
    run = fit(model, callback, train=loader(*TRAIN), max_epochs=1)
    assert_close(callback.estimate.target_prior, expected_prior())
    corrected = torch.cat(run.predict(model, loader(TARGET[0])))
    assert_close(corrected, callback.correct(model(TARGET[0])).exp(), 1e-4)
