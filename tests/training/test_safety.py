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


def test_more_than_label_shift_is_reported():
    x = rows(1000, SHIFTED, 3)[0]
    target = torch.cat([x, torch.full((600, 4), 2.0) + 0.1 * x[:600]])  # a class never seen
    val = loader(*rows(900, seed=2))
    with pytest.warns(UserWarning, match="not a mixture.*held at 1"):
        assert_close(validated(Classifier(), val, target=target, check="hold").weights, [1, 1, 1])
    with pytest.warns(UserWarning, match="not a mixture"):
        assert validated(Classifier(), val, target=target, check="warn").weights[0] > 1.2
    assert validated(Classifier(), val, target=x, check="hold").weights[0] > 1.8


@pytest.mark.parametrize("method", ["bbse", "auto"])
@pytest.mark.parametrize("seed", range(3))
def test_an_untrained_model_invents_no_shift_among_many_classes(method, seed):
    generator = torch.Generator().manual_seed(seed)
    centres, layer = (torch.randn(100, size, generator=generator) for size in (20, 20))
    labels = torch.arange(100).repeat(50)
    val, target = (
        0.1 * (centres[labels] + torch.randn(5000, 20, generator=generator)) @ layer.T
        for _ in range(2)
    )
    found = ls.estimate(val, labels, target, method, train_prior=torch.ones(100))
    assert (found.safe_weights - 1).abs().max() < 1
