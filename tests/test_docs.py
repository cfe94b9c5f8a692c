"""Every Python sample in the README and the manual runs, and every link between pages holds."""

import doctest
import re
from pathlib import Path

import lightning as L
import matplotlib
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import labelshift_torch as ls
from labelshift_torch import experiments

from .synthetic import shifted

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, _index):
        self.log("val_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def given_names():
    """What the samples take for granted: a model, its loaders, and some of its outputs."""
    torch.manual_seed(0)
    val, labels, target = map(torch.tensor, shifted(rows=300).arrays)
    source, unlabelled = (torch.cat([z.float(), torch.randn(300, 5)], 1) for z in (val, target))
    return {
        "torch": torch,
        "ls": ls,
        "L": L,
        "Trainer": L.Trainer,
        "model": Model(),
        "train_loader": DataLoader(TensorDataset(source, labels), 50, shuffle=True),
        "val_loader": DataLoader(TensorDataset(source, labels), 50),
        "unlabelled_loader": DataLoader(unlabelled, 50),
        "val_logits": val.float(),
        "val_labels": labels,
        "target_logits": target.float(),
        "logits": target[:10].float(),
    }


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p)], ids=name_of)
def test_samples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = given_names()
    for sample in samples(page):
        exec(compile(sample, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_has_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^::: (.+)", page, re.MULTILINE))
    public = {f"{home.__name__}.{name}" for home in (ls, experiments) for name in home.__all__}
    assert public <= listed


@pytest.mark.parametrize("name", experiments.__all__)
def test_the_shifts_examples_run(name):
    shift = getattr(experiments, name)
    (example,) = doctest.DocTestFinder().find(shift, name)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried > failed == 0
