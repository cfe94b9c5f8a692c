"""The default weights do no harm."""

import pytest
import torch

import labelshift_torch as ls

from .helpers import (
    SHIFTED,
    Classifier,
    Counted,
    assert_close,
    fit,
    loader,
    new_callback,
    rows,
    trainer,
    validated,
)


def test_no_class_is_trained_out_of_existence():
    target = rows(400, (0.5, 0.5, 0), seed=4)[0] - torch.tensor([0, 0, 0.3, 0])
    callback = validated(Classifier(), target=target, check="off")
    assert callback.estimate.weights[2] == 0
    assert callback.weights[2] > 0.01


def test_noise_alone_barely_moves_the_weights():
    raw = safe = 0
    for seed in range(8):
        val = loader(*rows(18, seed=seed, spread=1))
        callback = validated(Classifier(), val, target=rows(300, seed=99, spread=1)[0])
        raw += (callback.estimate.weights - 1).abs().sum()
        safe += (callback.weights - 1).abs().sum()
    assert safe < raw / 2


@pytest.mark.parametrize("method", ["bbse", "mlls", "auto"])
def test_twenty_epochs_do_not_drift(method):
    data = {
        "train": loader(*rows(600, seed=1), batch_size=300),
        "val": loader(*rows(900, seed=2), batch_size=900),
    }
    callback = new_callback(target=[rows(1500, SHIFTED, 3)[0]], method=method, check="off")
    fit(Classifier(lr=1), callback, max_epochs=20, **data)
    assert_close(callback.history / 3, torch.tensor(SHIFTED).expand(21, 3), 0.04)
    assert_close(callback.history[20], callback.history[10], 0.03)


def test_one_stray_estimate_does_not_undo_strong_weights():
    one, other = (rows(400, mix, seed=3)[0] for mix in ((0.96, 0.02, 0.02), (0.02, 0.96, 0.02)))

    class Straying(Counted):
        def __iter__(self):
            self.passes.append(None)
            yield other if len(self.passes) == 2 else one

    callback = new_callback(target=Straying([one]), check="off")
    fit(Classifier(lr=0), callback)
    assert callback.history[1, 0] > 0.8
    assert callback.history[2, 0] > 2.3


def test_more_than_label_shift_is_reported_and_if_large_not_acted_on():
    x, val, model = (
        rows(4000, SHIFTED, 3)[0],
        loader(*rows(3000, seed=2), batch_size=1000),
        Classifier(),
    )
    unseen = torch.full((2000, 4), 2.0) + 0.1 * x[:2000]
    with pytest.warns(UserWarning, match="not a mixture.*held at 1"):
        held = validated(model, val, target=[x, unseen], correct=True)
    assert_close(held.weights, [1, 1, 1], 0.05)
    bayes = (2 * x[:, :3]).softmax(1)  # with no shift
    for log_probs in (
        held.correct(model(x)),
        trainer(held).predict(model, loader(x, batch_size=4000))[0],
    ):
        assert (log_probs.exp() - bayes).abs().mean() < 0.02
    with pytest.warns(UserWarning, match="not a mixture.*may be off"):
        assert validated(model, val, target=[x, unseen], check="warn").weights[0] > 1.2
    with pytest.warns(UserWarning, match="not a mixture.*may be off"):
        assert validated(model, val, target=[x, unseen[:300]]).weights[0] > 1.8


@pytest.mark.parametrize(("epochs", "first_weighted"), [(1, 0), (12, 2)])
def test_a_model_that_begins_untrained_waits_for_its_weights(epochs, first_weighted):
    model, callback = Classifier(lr=1), new_callback(target=rows(1000, SHIFTED, 3, spread=1)[0])
    model.model.weight.data = model.model.weight.data.roll(1, 0) / 10
    data = {
        "train": loader(*rows(600, seed=1, spread=1)),
        "val": loader(*rows(900, seed=2, spread=1)),
    }
    fit(model, callback, **data, max_epochs=epochs)
    assert (callback.history[:, 0] > 1.5).nonzero()[0] == first_weighted
    assert_close(callback.weights / 3, SHIFTED, 0.08)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_layer_over_many_classes_finds_only_the_real_shift(seed):
    generator = torch.Generator().manual_seed(seed)
    centres, layer = torch.randn(2, 100, 100, generator=generator)
    spectrum = 0.3 / torch.arange(1, 101.0)  # as in real features, so C is ill-conditioned

    def logits(y):
        return (centres[y] + torch.randn(len(y), 100, generator=generator)) * spectrum @ layer

    labels = torch.arange(100).repeat(50)
    val, same, shifted = map(logits, (labels, labels, torch.cat([labels, torch.full((5000,), 7)])))

    def safe_weights(target):  # with no check, which raises a false alarm for one of these seeds
        statistics = ls.ShiftStatistics(100)
        statistics.update_source(val, labels)
        statistics.update_target(target)
        return statistics.estimate(train_prior=torch.ones(100), check=False).safe_weights

    quiet, moved = safe_weights(same), safe_weights(shifted)
    assert_close(quiet, torch.ones(100), 0.5)
    assert_close(moved[7], 50.5, 5)


def test_the_default_does_not_erase_a_class_by_an_overconfident_models_noise():
    def logits(count, share, seed):
        """Many rows could be either class, and are called at random, though less surely."""
        generator = torch.Generator().manual_seed(seed)
        y = (torch.arange(count) < share * count).long()
        is_clear, guess = torch.rand(2, count, generator=generator) < torch.tensor([[0.6], [0.6]])
        sure = (2 * y - 1) * 9 + 0.3 * torch.randn(count, generator=generator)
        return sure.where(is_clear, 8 * guess - 4), y

    shares = {None: [], "bbse": []}
    for seed in range(20):
        for method, found in shares.items():
            engine = ls.Reweighter(method)
            engine.update_source(*logits(100, 0.5, 2 * seed))
            engine.update_target(logits(300, 0.15, 2 * seed + 1)[0])
            found.append(float(engine.compute().target_prior[1]))
    assert min(shares["bbse"]) < 0.02 and min(shares[None]) > 0.05


def test_the_default_holds_no_matrix_of_thousands_of_classes():
    engine, labels = ls.Reweighter(check="off"), torch.arange(200) % 2
    logits = 9.0 * torch.nn.functional.one_hot(labels, 13_000)
    engine.update_source(logits, labels)
    engine.update_target(logits[labels == 0])
    with pytest.warns(UserWarning, match="no validation rows"):
        assert engine.compute().target_prior[0] > 0.95
