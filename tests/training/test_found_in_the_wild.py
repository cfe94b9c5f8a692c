"""Kinds of step that public modules have, each in the smallest form that shows it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import labelshift_torch as ls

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
    validated,
)


def maps(x, y):
    """Images of 2 by 2 equal pixels, and their masks."""
    return x[:, :, None, None].repeat(1, 1, 2, 2), y[:, None, None].repeat(1, 2, 2)


class PerPixel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = network()

    def forward(self, images):
        return self.layer(images.movedim(1, -1)).movedim(-1, 1)


class Dice(nn.Module):
    def forward(self, logits, mask):
        return 1 - (logits.softmax(1) * F.one_hot(mask, 3).movedim(-1, 1)).mean()


class Segmenter(Classifier):
    """The network sees windows, or gives a coarse map, and the step makes the whole one."""

    def __init__(self, how, criterion):
        super().__init__(lr=0)
        self.model, self.how, self.criterion = PerPixel(), how, criterion

    def logits(self, images):
        if self.how == "resized":
            return F.interpolate(self.model(images[..., :1, :1]), size=2, mode="bilinear")
        whole = torch.zeros_like(images[:, :3])
        for column in range(images.shape[-1]):
            whole[..., column : column + 1] += self.model(images[..., column : column + 1])
        return whole

    def training_step(self, batch, batch_idx):
        return self.criterion(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.criterion(self.logits(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return self.logits(batch[0])


@pytest.mark.parametrize(("how", "criterion"), [("resized", F.cross_entropy), ("tiled", Dice())])
def test_maps_that_the_step_resizes_or_stitches(how, criterion):
    model, target = Segmenter(how, criterion), loader(maps(*TARGET)[0])
    callback = new_callback(target=target, correct=True)
    run = fit(model, callback, train=loader(*maps(*TRAIN)), val=loader(*maps(*VAL)))
    assert_close(callback.estimate.target_prior, expected_prior())
    corrected = torch.cat(run.predict(model, target))[..., 0, 0]
    assert_close(corrected, callback.correct(network()(TARGET[0])), 1e-4)


def test_a_target_wider_than_the_one_window_that_covers_validation():
    images, masks = (part[..., :1] for part in maps(*VAL))
    wide = maps(*TARGET)[0].unflatten(0, (-1, 2))
    wide = torch.stack([wide[:, 0, ..., 0], wide[:, 1, ..., 0]], -1)
    callback = validated(Segmenter("tiled", Dice()), loader(images, masks), target=loader(wide))
    assert_close(callback.estimate.target_prior, expected_prior())


class Prototypes(Classifier):
    """The only submodule gives five features, which must not be taken for five classes."""

    def __init__(self, scores, loss=F.cross_entropy):
        super().__init__(outputs=5, lr=0)
        self.scores, self.loss = scores, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.scores(self(batch[0]), 2 * torch.eye(3, 5)), batch[1])

    validation_step = training_step


def products(features, centres):
    return features @ centres.T


def distances(features, centres):
    return -(features[:, None] - centres).square().sum(2) / 4


@pytest.mark.parametrize("scores", [products, distances])
def test_logits_that_the_step_makes_from_features(scores):
    callback = new_callback()
    fit(Prototypes(scores), callback)
    expected = expected_prior(lambda x: scores(network(5)(x), 2 * torch.eye(3, 5)))
    assert_close(callback.estimate.target_prior, expected)


def test_features_are_refused_where_no_criterion_shows_the_logits():
    model = Prototypes(products, lambda logits, y: (logits.argmax(1) == y).float().mean())
    with pytest.raises(ValueError, match="logits_fn"):
        validated(model)


def test_a_margin_on_the_true_class_is_refused():
    model = Prototypes(products, lambda logits, y: F.cross_entropy(logits - F.one_hot(y, 3), y))
    with pytest.raises(ValueError, match="depend on the labels"):
        validated(model)


class OnGraph(nn.Module):
    """Takes the whole graph, and hands it on."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, graph):
        return {**graph, "x": self.layer(graph["x"])}


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(OnGraph(nn.Identity()), OnGraph(network()))

    def forward(self, graph, split):
        graph = self.layers(graph)
        return graph["x"][graph[f"{split}_mask"]], graph["y"][graph[f"{split}_mask"]]


def test_a_network_that_returns_only_a_splits_nodes_and_labels():
    class Nodes(Classifier):
        def training_step(self, graph, batch_idx):
            return F.cross_entropy(*self.model(graph, "train"))

        def validation_step(self, graph, batch_idx):
            F.cross_entropy(*self.model(graph, "val"))

    x, y = map(torch.cat, zip(TRAIN, VAL, TARGET, strict=True))
    split = torch.arange(3).repeat_interleave(torch.tensor([192, 300, 400]))
    masks = {f"{name}_mask": split == k for k, name in enumerate(("train", "val", "test"))}
    graphs = DataLoader([{"x": x, "y": y, **masks}], batch_size=None)
    model, twin, callback = Nodes(), network(), new_callback(target=graphs)
    model.model = Masking()
    fit(model, callback, train=graphs, val=graphs, max_epochs=1)

    trained = model.model.layers[1].layer
    assert_close(callback.estimate.target_prior, expected_prior(trained))
    losses = F.cross_entropy(twin(TRAIN[0]), TRAIN[1], reduction="none")
    (callback.history[0][TRAIN[1]] * losses).mean().backward()
    assert_close(trained.weight, twin.weight - 0.1 * twin.weight.grad)


class WithNotes(torch.Tensor):
    """As medical masks, whose notes cannot follow a slice once they are flattened."""

    def __getitem__(self, index):
        if isinstance(index, slice) and not self.is_floating_point():
            raise ValueError("the notes do not fit this slice")
        return super().__getitem__(index)


def test_tensor_subclasses_stay_out_of_the_statistics():
    def collate(items):
        return [part.as_subclass(WithNotes) for part in default_collate(items)]

    train, val, target = (loader(*rows, collate_fn=collate) for rows in (TRAIN, VAL, TARGET[:1]))
    callback = new_callback(target=target)
    fit(Classifier(lr=0), callback, train=train, val=val)
    assert type(callback.weights) is type(callback.reweighter.data_prior) is torch.Tensor
    assert_close(callback.estimate.target_prior, expected_prior())

    arrays = (network()(VAL[0]), VAL[1], network()(TARGET[0]))
    found = ls.estimate(*(part.as_subclass(WithNotes) for part in arrays))
    assert type(found.weights) is torch.Tensor
    assert_close(found.weights, ls.estimate(*arrays).weights)


def test_a_callable_metric_that_is_no_module_counts_only_real_validation():
    class Tally:
        def __init__(self):
            self.sizes = []

        def __call__(self, labels):
            self.sizes.append(len(labels))

    class Tallying(Classifier):
        def validation_step(self, batch, batch_idx):
            self.tally(batch[1])
            F.cross_entropy(self(batch[0] / 1), batch[1])

    model = Tallying()
    model.tally = Tally()
    fit(model, new_callback(), max_epochs=1, num_sanity_val_steps=0)
    assert sum(model.tally.sizes) == len(VAL[1])


def test_labels_that_the_step_transposes_to_fit_flat_logits():
    class TimeFirst(Classifier):
        def forward(self, x):
            return self.model(x.transpose(0, 1)).flatten(0, 1)

        def validation_step(self, batch, batch_idx):
            F.cross_entropy(self(batch[0]), batch[1].t().reshape(-1))

    val = loader(VAL[0].view(-1, 4, 4), VAL[1].view(-1, 4))
    target = loader(TARGET[0].view(-1, 4, 4))
    with pytest.raises(ValueError, match="labels_fn"):
        validated(TimeFirst(), val, target=target)
    callback = validated(TimeFirst(), val, target=target, labels_fn=lambda b: b[1].t().reshape(-1))
    assert_close(callback.estimate.target_prior, expected_prior())
