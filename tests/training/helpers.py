"""Small modules and data with a known shift."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import labelshift_torch as ls

UNIFORM, SHIFTED = (1 / 3, 1 / 3, 1 / 3), (0.7, 0.2, 0.1)
FEATURES = 4


def rows(count, prior=UNIFORM, seed=0, spread=2.0):
    """Gaussian classes in exactly the mix `prior`, shuffled."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.tensor([round(count * share) for share in prior])
    sizes[0] += count - sizes.sum()
    y = torch.arange(len(prior)).repeat_interleave(sizes)[
        torch.randperm(count, generator=generator)
    ]
    return spread * F.one_hot(y, FEATURES) + torch.randn(count, FEATURES, generator=generator), y


def loader(*tensors, batch_size=64, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


TRAIN, VAL, TARGET = rows(192, seed=1), rows(300, seed=2), rows(400, SHIFTED, seed=3)


def network(outputs=3):
    """A linear classifier that is already good."""
    layer = nn.utils.skip_init(nn.Linear, FEATURES, outputs)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(outputs, FEATURES) + 0.1 * torch.arange(FEATURES).cos())
        layer.bias.copy_(0.1 * torch.arange(outputs))
    return layer


class Classifier(L.LightningModule):
    def __init__(self, outputs=3, lr=0.1):
        super().__init__()
        self.model, self.lr = network(outputs), lr

    def forward(self, x):
        return self.model(x)

    def loss(self, logits, y):
        return F.cross_entropy(logits, y)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss(self(x), y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", self.loss(self(x), y))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.batch_size = 64

    def train_dataloader(self):
        return loader(*TRAIN, batch_size=self.batch_size)

    def val_dataloader(self):
        return loader(*VAL)

    def test_dataloader(self):
        return loader(*TARGET)


class Recorder(L.Callback):
    """The callback's weights at the start of each training step."""

    def __init__(self, callback):
        self.callback, self.weights = callback, []

    def on_train_batch_start(self, *args):
        self.weights.append(self.callback.weights.clone())


class Counted:
    """Batches that are no DataLoader, and a note of each pass over them."""

    def __init__(self, batches):
        self.batches, self.passes = batches, []

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes.append(None)
        yield from self.batches


def trainer(*callbacks, kind=L.Trainer, **options):
    quiet = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return kind(callbacks=list(callbacks), **{**quiet, **options})


def new_callback(**settings):
    return ls.LabelShiftCallback(**{"target": loader(TARGET[0]), **settings})


def fit(model, *callbacks, train=None, val=None, **options):
    run = trainer(*callbacks, **options)
    run.fit(model, loader(*TRAIN) if train is None else train, loader(*VAL) if val is None else val)
    return run


def validated(model, val=None, options=None, **settings):
    callback = new_callback(**settings)
    val = loader(*VAL) if val is None else val
    trainer(callback, **options or {}).validate(model, val, verbose=False)
    return callback


def by_numpy(val_logits, val_labels, target_logits):
    """Soft BBSE as one linear solve: the target mix."""
    import numpy as np

    probs = val_logits.detach().double().softmax(1).numpy()
    columns = [probs[val_labels.numpy() == k].mean(0) for k in range(probs.shape[1])]
    mean = target_logits.detach().double().softmax(1).mean(0).numpy()
    return torch.tensor(np.linalg.solve(np.stack(columns, 1), mean))


def expected_prior(function=None):
    function = function or network()
    return by_numpy(function(VAL[0]), VAL[1], function(TARGET[0]))


def assert_close(one, other, tolerance=1e-5):
    one, other = (torch.as_tensor(x).detach().cpu().double() for x in (one, other))
    torch.testing.assert_close(one, other, atol=tolerance, rtol=0)


def parameters(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])
