"""torch.compile: the same parameters as eager training, and no new graph after the first epoch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy

from .helpers import TARGET, Classifier, assert_close, fit, loader, new_callback, parameters


class Compiled(Classifier):
    def __init__(self, loss, graphs):
        super().__init__()
        self.losses, self.graphs, self.counts = [loss], graphs, []

    def loss(self, logits, y):
        return self.losses[0](logits, y)

    def validation_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.counts.append(len(self.graphs))


LOSSES = {
    "function": lambda z, y: F.cross_entropy(z, y),
    "module": nn.CrossEntropyLoss(),
    "module made in the step": lambda z, y: nn.CrossEntropyLoss()(z, y),
    "imported name": cross_entropy,
    "unreduced": lambda z, y: F.cross_entropy(z, y, reduction="none").mean(),
}


@pytest.mark.parametrize(("name", "whole"), [*((name, True) for name in LOSSES), ("module", False)])
def test_compiled_training_and_prediction(name, whole):
    if whole and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 breaks the graph at a wrapped forward in validation_step")
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    eager, reference = Compiled(LOSSES[name], []), new_callback()
    fit(eager, reference, max_epochs=3)
    model, callback = Compiled(LOSSES[name], graphs), new_callback(correct=True)
    if whole:
        given = torch.compile(model, backend=backend, fullgraph=name != "module made in the step")
    else:
        given, model.model = model, torch.compile(model.model, backend=backend)
    run = fit(given, callback, max_epochs=3)
    assert_close(parameters(model), parameters(eager))
    assert 0 < model.counts[0] == model.counts[2]
    corrected = run.predict(given, loader(TARGET[0], batch_size=400))[0]
    assert_close(corrected, reference.correct(eager(TARGET[0])), 1e-4)
