"""When estimates are made, and what is logged."""

import tracemalloc

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import labelshift_torch as ls
from labelshift_torch.estimators.names import METHODS
from labelshift_torch.integrations.lightning import host

from .helpers import (
    SHIFTED,
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    Counted,
    Data,
    Recorder,
    assert_close,
    by_numpy,
    expected_prior,
    fit,
    loader,
    network,
    new_callback,
    rows,
    trainer,
    validated,
)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_what_estimate_gives(method):
    expected = ls.estimate(network()(VAL[0]), VAL[1], network()(TARGET[0]), method)
    model = Classifier()
    callback = validated(model, method=method)
    assert_close(callback.estimate.weights, expected.weights, 1e-3)
    fit(model, callback, max_epochs=1)  # training can follow inference mode
    assert_close(callback.weights / 3, SHIFTED, 0.1)
    assert not callback.weights.is_inference()


def test_each_run_counts_only_its_own_rows():
    order = VAL[1].argsort()
    callback = new_callback()
    fit(Classifier(lr=0), callback, val=loader(VAL[0][order], VAL[1][order]), max_epochs=3)
    assert (callback.estimate.num_source, callback.estimate.num_target) == (300, 400)
    assert_close(callback.estimate.target_prior, expected_prior())
    assert_close(callback.history, callback.weights.expand(4, 3))


def test_raw_weights_on_request():
    assert not torch.equal((safe := validated(Classifier())).weights, safe.estimate.weights)
    assert torch.equal((raw := validated(Classifier(), shrink=False)).weights, raw.estimate.weights)


@pytest.mark.parametrize(("every", "estimates"), [(1, 5), (2, 3), (None, 1)])
def test_estimating_less_often(every, estimates):
    target = Counted(TARGET[0].split(100))
    callback = new_callback(target=target, every=every)
    fit(Classifier(), callback, max_epochs=4)
    assert len(callback.history) == len(target.passes) == estimates


def test_estimating_once_from_scratch_warns():
    model = Classifier()
    model.model.weight.data.zero_()
    with pytest.warns(UserWarning, match="cannot tell the classes apart yet"):
        fit(model, new_callback(every=None), max_epochs=1)


def test_a_cap_samples_a_sorted_target_at_random():
    x, y = rows(3000, SHIFTED, 7)
    found = validated(Classifier(), target=loader(x[y.argsort()]), max_target_rows=500).estimate
    assert found.num_target == 500
    assert_close(found.target_prior, SHIFTED, 0.08)


def test_ten_million_target_rows_are_never_listed():
    target = TARGET[0][:1].expand(10**7, -1)
    validated(Classifier())  # imports
    tracemalloc.start()
    callback = validated(Classifier(), target=target, max_target_rows=100, check="off")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert callback.estimate.num_target == 100 and peak < 10**7


def test_a_cap_ends_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from TARGET[0]

    found = validated(Classifier(), target=DataLoader(Endless(), 50), max_target_rows=400).estimate
    assert_close(found.target_prior, expected_prior())


def test_a_long_pass_shows_progress(monkeypatch, capsys):
    validated(Classifier(), options={"enable_progress_bar": True})
    assert "Label shift: target" not in capsys.readouterr().err
    monkeypatch.setattr(host, "PROGRESS_DELAY", 0)
    validated(Classifier(), options={"enable_progress_bar": True})
    assert "Label shift: target" in capsys.readouterr().err


class DataToPredict(Data):
    def setup(self, stage):
        self.stage = stage
        if stage == "predict":
            self.unlabelled = TARGET[0][:150]

    def predict_dataloader(self):
        return loader(self.unlabelled)


@pytest.mark.parametrize(("data", "count"), [(Data, 400), (DataToPredict, 150)])
def test_the_default_target(data, count):
    callback, data = ls.LabelShiftCallback(), data()
    trainer(callback).fit(Classifier(), data)
    assert callback.estimate.num_target == count
    assert getattr(data, "stage", "fit") == "fit"


def test_several_validation_loaders():
    class Several(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", F.cross_entropy(self(batch[0] * 1), batch[1]))

    for index in (0, 1):
        loaders = [loader(*VAL), loader(*TRAIN)][:: 1 - 2 * index]
        callback = new_callback(source_loader=index)
        fit(Several(lr=0), callback, val=loaders, num_sanity_val_steps=0)
        assert_close(callback.estimate.target_prior, expected_prior())
        assert_close(callback.history[0], callback.weights)


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"limit_val_batches": 1}])
def test_short_runs(options):
    callback = new_callback()
    fit(Classifier(), callback, **options)
    assert callback.estimate.num_source == 64


def test_barebones():
    callback = new_callback()
    L.Trainer(barebones=True, accelerator="cpu", max_epochs=1, callbacks=[callback]).fit(
        Classifier(), Data()
    )
    assert len(callback.history) == 2


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"target": None}, {}, "no target rows"),
        ({"target": []}, {}, "no rows in the target"),
        ({"target": iter([TARGET[0]])}, {}, "only once"),
        ({"target": TARGET[0].where(torch.arange(400)[:, None] != 70, torch.nan)}, {}, "row 70"),
        ({"source_loader": 1}, {}, "source_loader"),
        ({}, {"limit_val_batches": 0}, "needs labelled validation rows"),
    ],
)
def test_mistakes_show_before_the_first_step(settings, options, message):
    model = Classifier()
    with pytest.raises(ValueError, match=message):
        fit(model, new_callback(**settings), **options)
    assert model.global_step == 0


def test_a_fit_with_no_validation_loader_says_what_the_callback_needs():
    with pytest.raises(ValueError, match="needs labelled validation rows"):
        trainer(new_callback()).fit(Classifier(), loader(*TRAIN))


@pytest.mark.parametrize(
    "settings",
    [{"method": "em"}, {"reweight": "yes"}, {"every": 0}, {"check": "x"}, {"target": "data/"}],
)
def test_bad_arguments_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        new_callback(**settings)


def test_sharding_strategies_are_refused():
    from types import SimpleNamespace

    from lightning.pytorch.strategies import FSDPStrategy

    # A Trainer takes FSDP only with a GPU; test_cuda.py has the real one.
    with pytest.raises(ValueError, match="does not support FSDPStrategy"):
        new_callback().setup(SimpleNamespace(strategy=FSDPStrategy()), Classifier(), "fit")


def test_two_reweighting_callbacks_are_refused():
    with pytest.raises(ValueError, match="Two callbacks"):
        fit(Classifier(), new_callback(), ls.FixedWeights([1, 2, 3]))


@pytest.mark.parametrize("fault", ["NaN", "unreadable"])
def test_a_failed_estimate_keeps_the_last_good_weights(fault):
    class Failing(Counted):
        def __iter__(self):
            for batch in super().__iter__():
                if len(self.passes) == 2 and fault == "unreadable":
                    raise OSError("the disk is unreadable")
                yield batch * torch.nan if len(self.passes) == 2 else batch

    callback = new_callback(target=Failing(TARGET[0].split(100)))
    recorder = Recorder(callback)
    with pytest.warns(UserWarning, match=f"last good weights stay.*{fault}"):
        fit(Classifier(), callback, recorder, max_epochs=3)
    first, second, third = recorder.weights[::3]
    assert torch.equal(first, second)
    assert not torch.equal(second, third)


def test_a_class_without_validation_rows_keeps_weight_one():
    kept = VAL[1] < 2
    callback = new_callback()
    with pytest.warns(UserWarning, match="no validation rows.*2"):
        fit(Classifier(), callback, val=loader(VAL[0][kept], VAL[1][kept]))
    assert_close(callback.weights[2], 1)


def test_metrics_reach_loggers_and_monitors(tmp_path):
    callback, logger = new_callback(), CSVLogger(tmp_path)
    stopping = EarlyStopping("label_shift/total_variation", patience=1)
    run = fit(Classifier(lr=0), callback, stopping, logger=logger, max_epochs=9)
    assert run.current_epoch == 2
    logged, weights = run.callback_metrics, callback.weights
    assert_close(logged["label_shift/total_variation"], (expected_prior() - 1 / 3).abs().sum() / 2)
    assert_close(logged["label_shift/weight_max"], weights.max())
    of_rows = weights[TRAIN[1]]
    effective = of_rows.sum() ** 2 / of_rows.square().sum()
    assert_close(logged["label_shift/effective_sample_size"], effective / 192)
    assert 1 < logged["label_shift/condition_number"] < 3
    assert "label_shift/weight_min" in (tmp_path / logger.log_dir / "metrics.csv").read_text()


def test_plots_reach_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = TensorBoardLogger(tmp_path)
    fit(Classifier(), new_callback(), logger=logger, max_epochs=1)
    images = events.EventAccumulator(logger.log_dir).Reload().Tags()["images"]
    assert sorted(images) == [f"label_shift/{name}" for name in ("confusion", "mix", "weights")]


def test_the_report_names_the_classes():
    callback = validated(Classifier(), class_names=["cat", "dog", "fox"])
    assert "fox" in callback.report()
    with pytest.raises(RuntimeError, match="no estimate yet"):
        new_callback().report()


@pytest.mark.parametrize("first", [True, False])
def test_weight_averaging_scores_both_sides_with_the_averaged_model(first):
    averaging = pytest.importorskip("lightning.pytorch.callbacks.weight_averaging")
    model, callback = Classifier(lr=1), new_callback()
    fit(model, *[callback, averaging.WeightAveraging()][:: 1 if first else -1])
    assert_close(callback.estimate.target_prior, expected_prior(model))


def test_the_tuner():
    model, callback, data = Classifier(), new_callback(), Data()
    run = trainer(callback)
    Tuner(run).scale_batch_size(model, datamodule=data, max_trials=2, steps_per_trial=1)
    Tuner(run).lr_find(model, datamodule=data, num_training=3, update_attr=False)
    assert "training_step" not in vars(run.strategy)
    recorder = Recorder(callback)
    run.callbacks.append(recorder)
    run.fit(model, data)
    assert_close(recorder.weights[0] / 3, expected_prior(), 0.02)


def test_uint8_labels_at_the_top_of_their_range():
    y = torch.arange(17, dtype=torch.uint8).repeat(20)
    x = 3 * F.one_hot(y.long()) + torch.randn(340, 17, generator=torch.Generator().manual_seed(0))
    model = Classifier()
    model.model = nn.Identity()
    target = torch.cat([x, x[y == 16]])
    found = validated(model, loader(x, y), target=target).estimate
    assert_close(found.target_prior, by_numpy(x, y, target))
