import logging
import os

import pytest


@pytest.fixture(autouse=True)
def quiet_and_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lightning.pytorch", "pytorch_lightning", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    environment = dict(os.environ)
    yield
    os.environ.clear()  # Lightning leaves ports and seeds there
    os.environ.update(environment)
