from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

from labelshift_torch.experiments.config import read_study

CONFIG = """
module: {class_path: tests.experiments.own.Linear}
datamodule: {class_path: tests.experiments.own.Blobs}
train: {epochs: 2}
finetune: {epochs: 2, init_args: {rate: 0.3}}
target: [{kind: tweak-one, values: [0.8]}]
corrections: [unweighted, corrected]
seeds: 2
trainer: {accelerator: cpu}
"""


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text(f"{CONFIG}output: '{tmp_path / 'out'}'\n")
    return path


@pytest.fixture
def study(config):
    return lambda *overrides: read_study(config, overrides)


@pytest.fixture(autouse=True)
def _keep_global_state(monkeypatch):
    """`seed_everything` sets these, and later Trainers would read them."""
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
    with torch.random.fork_rng(devices=[]):
        yield


@pytest.fixture
def images(tmp_path):
    """A folder of 8 × 8 images: dark buses and bright trains."""
    rng = np.random.default_rng(0)
    for part, (label, name), index in product(
        ("train", "test"), enumerate(("bus", "train")), range(10)
    ):
        path = tmp_path / "images" / part / name / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(128, size=(8, 8, 3), dtype=np.uint8) + 128 * label).save(path)
    return tmp_path / "images"
