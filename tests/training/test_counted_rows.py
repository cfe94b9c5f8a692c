"""Only the rows that the step scores count: graphs, seed nodes, no-data pixels and subwords."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from .helpers import (
    SHIFTED,
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    assert_close,
    by_numpy,
    expected_prior,
    fit,
    loader,
    network,
    new_callback,
    rows,
    validated,
)
from .test_positions import PerPosition
from .test_wiring import Steps

geometric = pytest.importorskip("torch_geometric")
Data, HeteroData = geometric.data.Data, geometric.data.HeteroData


def assert_exact(model, train, val, target):
    callback = new_callback(target=target)
    fit(model, callback, train=train, val=val, max_epochs=1)
    assert_close(callback.estimate.target_prior, expected_prior())
    assert_close(callback.estimate.source_prior, [1 / 3] * 3)
    assert (callback.estimate.num_source, callback.estimate.num_target) == (300, 400)


@pytest.mark.parametrize("in_batches", [True, False])
def test_whole_graphs(in_batches):
    def graphs(x, y=None):
        nodes = (row.expand(2 + i % 3, -1) for i, row in enumerate(x))
        return [Data(x=part, y=None if y is None else y[i : i + 1]) for i, part in enumerate(nodes)]

    class Unlabelled(geometric.data.Dataset):
        items = graphs(TARGET[0])
        len, get = (lambda self: 400), (lambda self, index: self.items[index])

    model = Steps(
        lambda m, b: m(geometric.nn.global_mean_pool(b.x, b.batch, b.num_graphs)), lambda b: b.y
    )
    train, val, target = (
        geometric.loader.DataLoader(graphs(*part), 64) for part in (TRAIN, VAL, TARGET[:1])
    )
    assert_exact(model, train, val, target if in_batches else Unlabelled())


def test_one_graph_whose_nodes_are_split_by_masks():
    x, y = map(torch.cat, zip(TRAIN, VAL, TARGET, strict=True))
    split = torch.arange(3).repeat_interleave(torch.tensor([192, 300, 400]))
    graph = Data(x=x, y=y, train_mask=split == 0, val_mask=split == 1, test_mask=split == 2)

    def mask(batch):
        return batch.train_mask if model.training else batch.val_mask

    model = Steps(lambda m, b: m(b.x)[mask(b)], lambda b: b.y[mask(b)])
    assert_exact(model, *(geometric.loader.DataLoader([graph]) for _ in range(3)))


def sampled(x, y, make):
    """Batches of 50 seed nodes, then neighbours that are all of one class."""
    others, labels = rows(70, (0, 0, 1), 9)
    parts = zip(x.split(50), y.split(50), strict=True)
    batches = [make(torch.cat([a, others]), torch.cat([b, labels]), len(b)) for a, b in parts]
    return DataLoader(batches, None, collate_fn=lambda batch: batch)


def heterogeneous(x, y, seeds):
    graph = HeteroData()
    graph["author"].x = torch.ones(7, 4)
    graph["paper"].update({"x": x, "y": y, "batch_size": seeds})
    graph["author", "writes", "paper"].edge_index = torch.zeros(2, 5, dtype=torch.long)
    return graph


class ByType(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = network()

    def forward(self, x_dict):
        return {kind: self.layer(x) for kind, x in x_dict.items()}


def test_seed_nodes():
    model = Steps(lambda m, b: m(b.x)[: b.batch_size], lambda b: b.y[: b.batch_size])
    assert_exact(
        model,
        *(
            sampled(*part, lambda x, y, n: Data(x=x, y=y, batch_size=n))
            for part in (TRAIN, VAL, TARGET)
        ),
    )


def test_seed_nodes_of_a_heterogeneous_graph():
    model = Steps(
        lambda m, b: m(b.x_dict)["paper"][: b["paper"].batch_size],
        lambda b: b["paper"].y[: b["paper"].batch_size],
    )
    model.model = ByType()
    assert_exact(model, *(sampled(*part, heterogeneous) for part in (TRAIN, VAL, TARGET)))


def test_seed_nodes_that_the_model_keeps_itself():
    model = Steps(lambda m, b: m(b["x"][: b["n"]]), lambda b: b["y"][: b["n"]])
    assert_exact(
        model,
        *(
            sampled(*part, lambda x, y, n: {"x": x, "y": y, "n": n})
            for part in (TRAIN, VAL, TARGET)
        ),
    )


def test_a_cut_that_the_batch_does_not_explain_asks_for_mask_fn():
    model = Steps(lambda m, b: m(b[0])[:7], lambda b: b[1][:7])
    with pytest.raises(ValueError, match="mask_fn"):
        validated(model)


@pytest.mark.parametrize(("no_data", "mark"), [(0.0, 255), (-9999.0, 255), (0.0, -100)])
def test_no_data_pixels(no_data, mark):
    def tiles(x, y, blank):
        x, y = x.view(-1, 2, 5, 4).movedim(-1, 1), y.view(-1, 2, 5)
        return F.pad(x, (0, blank), value=no_data), F.pad(y, (0, blank), value=mark)

    class Segmenter(PerPosition):
        def loss(self, logits, y):
            return F.cross_entropy(logits, y, ignore_index=mark)

    found = validated(
        Segmenter(), loader(*tiles(*VAL, 1), batch_size=8), target=tiles(*TARGET, 6)[0]
    ).estimate
    assert_close(found.target_prior, expected_prior())


def test_subwords_are_known_by_their_ids():
    def sentences(y):
        ids = torch.stack([y, 3 + torch.arange(len(y)) % 2], 1).view(-1, 10)  # word, subword, ...
        return ids, ids.where(ids < 3, -100)

    model = PerPosition()
    model.model = nn.Embedding.from_pretrained(
        torch.cat([2 * torch.eye(3), 5 * torch.eye(3)[[2, 2]]])
    )
    model.forward = model.model.forward
    found = validated(model, loader(*sentences(VAL[1])), target=sentences(TARGET[1])[0]).estimate
    assert_close(found.target_prior, SHIFTED)


def test_another_criterions_ignore_index_is_not_ours():
    model = Classifier()
    model.token_loss = nn.CrossEntropyLoss(ignore_index=0)
    assert_close(
        validated(model).estimate.target_prior, by_numpy(model(VAL[0]), VAL[1], model(TARGET[0]))
    )
