"""Logits and labels are found in modules and batches of every common shape."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from .helpers import (
    SHIFTED,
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
    rows,
    trainer,
    validated,
)


class Steps(Classifier):
    """Computes its logits by `logits(self, batch)` in both steps."""

    def __init__(self, logits, labels=lambda batch: batch[1], val_loss=True):
        super().__init__(lr=0)
        self.functions, self.val_loss = (logits, labels), val_loss

    def training_step(self, batch, batch_idx):
        labels = self.functions[1](batch)
        return F.cross_entropy(self.functions[0](self, batch), labels)

    def validation_step(self, batch, batch_idx):
        if self.val_loss:
            return {"loss": self.training_step(batch, batch_idx)}
        self.functions[0](self, batch).argmax(1)


def preprocess(x):
    return (x - 0.5).tanh()


CALLS = {
    "self": (lambda m, b: m(b[0]), None),
    "forward": (lambda m, b: m.forward(b[0]), None),
    "submodule": (lambda m, b: m.model(b[0]), None),
    "keyword": (lambda m, b: m(x=b[0]), None),
    "preprocessed": (lambda m, b: m(preprocess(b[0])), preprocess),
    "in place": (lambda m, b: m.model(b[0].sub_(0.5).tanh_()), preprocess),
    "averaged views": (lambda m, b: (m(b[0]) + m(b[0] + 1)) / 2, "either"),
}


@pytest.mark.parametrize("val_loss", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_ways_to_call_the_model(name, val_loss):
    call, change = CALLS[name]
    change = {None: lambda x: x, "either": lambda x: x + 1}.get(change, change)
    expected = expected_prior(lambda x: network()(change(x)))
    assert_close(validated(Steps(call, val_loss=val_loss)).estimate.target_prior, expected)
    callback = new_callback()
    fit(Steps(call, val_loss=val_loss), callback, num_sanity_val_steps=0, max_epochs=1)
    assert_close(callback.history, callback.weights.expand(2, 3))
    assert_close(callback.estimate.target_prior, expected)


def test_no_forward_and_a_chain_of_submodules():
    class Chain(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head, self.softmax = nn.Tanh(), network(), nn.Softmax(1)

        def validation_step(self, batch):
            self.softmax(self.head(self.encoder(batch[0])))

    expected = expected_prior(lambda x: network()(x.tanh()))
    assert_close(validated(Chain()).estimate.target_prior, expected)


def test_a_validation_step_that_does_nothing():
    class Idle(Classifier):
        def validation_step(self, batch, batch_idx):
            pass

    assert_close(validated(Idle()).estimate.target_prior, expected_prior())


def test_no_forward_pass_is_repeated():
    model, seen = Classifier(), []
    model.model.register_forward_hook(lambda _, args, output: seen.append(len(output)))
    validated(model)
    assert sum(seen) == len(VAL[1]) + len(TARGET[1])


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda z: (z, z.new_zeros(len(z), 5)), lambda out: out[0]),
        (lambda z: (z.new_zeros(len(z), 3), z), lambda out: out[1]),
        (lambda z: {"features": z.repeat(1, 2), "logits": z}, lambda out: out["logits"]),
        (lambda z: SimpleNamespace(logits=z), lambda out: out.logits),
        (lambda z: z.log_softmax(1), lambda out: out),
        (lambda z: z.softmax(1), torch.log),
    ],
)
def test_kinds_of_output(wrap, unwrap):
    class Wrapped(Classifier):
        def forward(self, x):
            return wrap(self.model(x))

        def loss(self, output, y):
            return F.cross_entropy(unwrap(output), y)

    model = Wrapped()
    callback = validated(model, correct=True)
    assert_close(callback.estimate.target_prior, expected_prior())
    corrected = trainer(callback).predict(model, loader(TARGET[0], batch_size=400))[0]
    reference = validated(Classifier()).correct(network()(TARGET[0]))
    assert_close(unwrap(corrected), reference, 1e-3)


Pair = namedtuple("Pair", "image label")


@dataclass
class Record:
    image: torch.Tensor
    label: torch.Tensor | None = None


def batches(make, x, y):
    return DataLoader(
        [make(*pair) for pair in zip(x.split(50), y.split(50), strict=True)],
        None,
        collate_fn=lambda b: b,
    )


FORMS = {
    "labels first": (lambda x, y: (y, x), lambda b: b[1], lambda b: b[0], lambda x, y: x),
    "with ids": (
        lambda x, y: (x, torch.arange(len(y)), y),
        lambda b: b[0],
        lambda b: b[2],
        lambda x, y: [x],
    ),
    "dict": (
        lambda x, y: {"name": ["a"] * len(y), "image": x, "species": y},
        lambda b: b["image"],
        lambda b: b["species"],
        lambda x, y: {"image": x},
    ),
    "dict, bare target": (
        lambda x, y: {"label": y, "image": x},
        lambda b: b["image"],
        lambda b: b["label"],
        lambda x, y: x,
    ),
    "nested": (
        lambda x, y: ({"pixels": x}, y),
        lambda b: b[0]["pixels"],
        lambda b: b[1],
        lambda x, y: {"pixels": x},
    ),
    "named tuple": (Pair, lambda b: b.image, lambda b: b.label, lambda x, y: (x,)),
    "dataclass": (Record, lambda b: b.image, lambda b: b.label, lambda x, y: Record(x)),
    "one-hot": (
        lambda x, y: (x, F.one_hot(y, 3).float()),
        lambda b: b[0],
        lambda b: b[1],
        lambda x, y: x,
    ),
    "uint8": (lambda x, y: (x, y.byte()), lambda b: b[0], lambda b: b[1].long(), lambda x, y: x),
}


@pytest.mark.parametrize("change", [lambda x: x, preprocess], ids=["direct", "preprocessed"])
@pytest.mark.parametrize("name", FORMS)
def test_kinds_of_batch(name, change):
    make, inputs, labels, make_target = FORMS[name]
    model = Steps(lambda m, batch: m(change(inputs(batch))), labels)
    callback = new_callback(target=batches(make_target, *TARGET))
    train = rows(200, (0.2, 0.3, 0.5))
    fit(model, callback, train=batches(make, *train), val=batches(make, *VAL), max_steps=4)
    assert_close(callback.estimate.target_prior, expected_prior(lambda x: network()(change(x))))
    assert_close(callback.estimate.source_prior, [0.2, 0.3, 0.5])


@pytest.mark.parametrize(
    "target",
    [
        TARGET[0],
        TARGET[0].numpy().copy(),
        TensorDataset(TARGET[0]),
        list(TARGET[0].split(70)),
        [loader(TARGET[0][:100]), loader(TARGET[0][100:])],
        loader(TARGET[0], shuffle=True, drop_last=True),
        loader(TARGET[0], torch.full((400,), -7)),  # labels that would raise if read
        TARGET,
        (TARGET[0].numpy().copy(), TARGET[1].numpy().copy()),
        TARGET[0].split(100),
        loader(torch.arange(400), TARGET[0]),
    ],
    ids=lambda target: type(target).__name__,
)
def test_kinds_of_target(target):
    model = Steps(lambda m, b: m(preprocess(b[0])) + 0 * F.one_hot(b[1], 3))
    found = validated(model, target=target).estimate
    assert found.num_target == 400
    assert_close(found.target_prior, expected_prior(lambda x: network()(preprocess(x))))


@pytest.mark.parametrize("target", [TARGET[0].double(), (TARGET[0], F.one_hot(TARGET[1]).float())])
def test_a_target_that_the_model_cannot_take_is_named(target):
    with pytest.raises(ValueError, match=r"The target gives .* Pass as target the inputs alone"):
        validated(Classifier(), target=target)


def test_target_batches_pass_the_transfer_hooks_and_the_precision():
    class Hooked(Classifier):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            x, y = batch
            return x - 0.5, y

        def on_after_batch_transfer(self, batch, dataloader_idx):
            x, y = batch
            return x + 9 if self.trainer.training else x.tanh(), y

        def forward(self, x):
            assert self.model(x).dtype == torch.bfloat16
            return self.model(x)

    callback = new_callback()
    fit(Hooked(lr=0), callback, precision="bf16-mixed", max_epochs=1)
    expected = 3 * expected_prior(lambda x: network()(preprocess(x)))
    assert_close(callback.estimate.weights, expected, 0.02)
    assert_close(callback.history[0], callback.history[1])


def test_logits_fn_and_labels_fn():
    class Functional(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.logits(batch), batch[1] - 1)

        validation_step = training_step

        def logits(self, batch):
            return F.linear(batch[0], self.model.weight, self.model.bias)

        def forward(self, x):
            return self.model(x).argmax(1)

    train, val = loader(TRAIN[0], TRAIN[1] + 1), loader(VAL[0], VAL[1] + 1)
    with pytest.raises(ValueError, match=r"logits_fn|labels_fn"):
        fit(Functional(), new_callback(), train=train, val=val)
    settings = {"logits_fn": Functional.logits, "labels_fn": lambda batch: batch[1] - 1}
    callback = new_callback(**settings)
    fit(Functional(lr=0), callback, train=train, val=val)
    assert_close(callback.estimate.weights, 3 * expected_prior())
    with pytest.raises(ValueError, match=r"callback\.correct"):
        fit(Functional(), new_callback(correct=True, **settings), train=train, val=val)


def test_labels_that_the_step_changes_ask_for_labels_fn():
    with pytest.raises(ValueError, match="labels_fn"):
        validated(Steps(lambda m, b: m(b[0]), lambda b: 2 - b[1]))


def test_logits_that_depend_on_the_labels_are_refused():
    class Margin(Steps):
        def forward(self, x, y):
            return self.model(x) - F.one_hot(y, 3)

    with pytest.raises(ValueError, match="depend on the labels"):
        validated(Margin(lambda m, b: m(*b)))


def test_a_step_that_swaps_parameters_is_refused():
    def with_averaged_weights(model, batch):
        model.model.weight.data *= 2
        logits = model(batch[0])
        model.model.weight.data /= 2
        return logits

    with pytest.raises(ValueError, match="another model"):
        validated(Steps(with_averaged_weights))


def test_multi_label_is_refused():
    class MultiLabel(Classifier):
        def loss(self, logits, y):
            return F.binary_cross_entropy_with_logits(logits, y)

    with pytest.raises(ValueError, match="exactly one class"):
        validated(MultiLabel(), loader(VAL[0], (VAL[0][:, :3] > 0).float()))


def test_our_own_steps_leave_no_trace_in_metrics_or_lists():
    class Keeping(Classifier):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.sizes, self.counted = [], []

        def validation_step(self, batch, batch_idx):
            self.sizes.append(len(batch[1]))
            self.log("rows", float(len(batch[1])), reduce_fx="sum")
            self.accuracy(self(preprocess(batch[0])), batch[1])

        def on_validation_epoch_end(self):
            self.counted.append((sum(self.sizes), int(self.accuracy.tp + self.accuracy.fn)))

    model = Keeping()
    run = fit(model, new_callback(), num_sanity_val_steps=0)
    assert model.counted == [(300, 300), (600, 600)]
    assert run.callback_metrics["rows"] == 300


def test_a_timm_model():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = Classifier(lr=0.01)
    model.model = timm.create_model("test_resnet", num_classes=3, in_chans=4)

    def images(x):
        return x[:, :, None, None].expand(-1, -1, 8, 8)

    callback = new_callback(target=images(TARGET[0]))
    fit(
        model,
        callback,
        train=loader(images(TRAIN[0]), TRAIN[1]),
        val=loader(images(VAL[0]), VAL[1]),
        max_epochs=1,
    )
    model.eval()
    found = callback.estimate
    assert_close(found.confusion.sum(1), model(images(VAL[0])).softmax(1).mean(0))
    assert found.num_target == 400


class HuggingFace(L.LightningModule):
    def __init__(self, by_hand=None):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        config = transformers.DistilBertConfig(
            vocab_size=8, dim=8, n_layers=1, n_heads=1, hidden_dim=8, num_labels=3,
            dropout=0, attention_dropout=0, seq_classif_dropout=0, initializer_range=0.7,
        )  # fmt: skip
        self.model = transformers.DistilBertForSequenceClassification(config)
        self.by_hand = by_hand

    def training_step(self, batch):
        output, y = self.model(**batch), batch["labels"]
        if self.by_hand is None:
            return output.loss
        return (next(self.by_hand)[y] * F.cross_entropy(output.logits, y, reduction="none")).mean()

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss)

    def predict_step(self, batch):
        return self.model(**batch).logits

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def sentences(y, labelled=True):
    ids = torch.stack([y + 1, y + 4, torch.arange(len(y)) % 7 + 1], 1)
    fields = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": y}
    names = list(fields)[: 2 + labelled]
    return DataLoader([{name: fields[name][i] for name in names} for i in range(len(y))], 64)


def test_a_hugging_face_classifier_that_computes_its_own_loss():
    pytest.importorskip("transformers")
    from .helpers import Recorder, parameters

    target = sentences(TARGET[1], labelled=False)
    model, callback = HuggingFace(), new_callback(target=target, correct=True)
    recorder, data = Recorder(callback), {"train": sentences(TRAIN[1]), "val": sentences(VAL[1])}
    run = fit(model, callback, recorder, **data)
    assert_close(callback.estimate.target_prior, SHIFTED, 0.08)
    twin = HuggingFace(iter(recorder.weights))
    fit(twin, **data)
    assert_close(parameters(model), parameters(twin))
    raw = torch.cat(trainer().predict(model, target))
    assert_close(torch.cat(run.predict(model, target)), callback.correct(raw), 1e-3)


def test_logits_that_the_step_changes_in_place_are_read_before_that():
    model = Steps(lambda m, b: m(b[0]).add_(torch.tensor([2.0, 0, 0])))
    assert_close(validated(model).estimate.target_prior, expected_prior())


def test_batches_of_one_row():
    found = validated(
        Classifier(), loader(*VAL, batch_size=1), target=loader(TARGET[0], batch_size=1)
    )
    assert_close(found.estimate.target_prior, expected_prior())


def test_lazy_and_scripted_layers():
    scripted = [torch.jit.trace(network(), VAL[0])] if hasattr(torch.jit, "trace") else []
    for layer in (nn.LazyLinear(3), *scripted):
        model, callback = Classifier(lr=0), new_callback()
        model.model = layer
        fit(model, callback, num_sanity_val_steps=0, max_epochs=1)
        assert_close(callback.estimate.confusion.sum(1), model(VAL[0]).softmax(1).mean(0))


def test_a_step_that_needs_its_epoch_to_have_started():
    class Collecting(Classifier):
        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            logits = self(preprocess(batch[0]))
            self.outputs.append(logits)

    callback = new_callback()
    fit(Collecting(), callback, num_sanity_val_steps=0, max_epochs=1)
    assert_close(callback.history[0] / 3, SHIFTED, 0.06)
