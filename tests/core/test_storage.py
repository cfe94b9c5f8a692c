import os
import shutil
import stat

import numpy as np
import pytest
import torch

from labelshift_torch.core.counts import class_counts
from labelshift_torch.core.storage import Format, check_writable, load_state, save_state

from ..stored.cases import STORED

STATE = {"values": torch.arange(5.0), "name": "é"}


def test_migrations_run_in_order_and_leave_the_state_alone():
    steps = {1: lambda s: {"b": s["a"] + 1}, 2: lambda s: {"c": s["b"] * 10}}
    old = Format("Thing", 1).write({"a": 1})
    assert Format("Thing", 3, steps).read(old) == {"c": 20}
    assert Format("Thing", 1).read(old) == {"a": 1}
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        Format("Thing", 3, steps).read(Format("Thing", 4).write({}))


def test_a_file_of_another_kind_is_named(tmp_path):
    save_state(tmp_path / "other", Format("Other", 1).write({}))
    with pytest.raises(ValueError, match=r"expected a saved Thing; .*other holds .*Other"):
        Format("Thing", 1).load(tmp_path / "other")


@pytest.mark.parametrize("name", ["bare", ".hidden", "a.b.c", "x" * 250])
def test_any_name_serves_and_torch_reads_the_file(tmp_path, name):
    save_state(tmp_path / name, STATE)
    assert load_state(tmp_path / name)["name"] == "é"
    assert torch.load(tmp_path / name, weights_only=True)["values"].tolist() == [0, 1, 2, 3, 4]
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_overwriting_keeps_the_mode_and_the_link(tmp_path, mode):
    real, link = tmp_path / "real.pt", tmp_path / "link.pt"
    real.touch()
    real.chmod(mode)
    link.symlink_to(real)
    save_state(link, STATE)
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == mode
    assert load_state(real)["name"] == "é"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    save_state(tmp_path / "pipe", STATE)
    assert os.read(reader, 2) == b"PK"
    os.close(reader)


def test_an_unwritable_path_is_named_and_nothing_is_made(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "below" / "out.pt"):
        with pytest.raises(OSError, match=f"cannot write {path}"):
            check_writable(path)
    check_writable(tmp_path / "new" / "out.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("version", [1, 2])
def test_damage_never_loads_as_another_result(tmp_path, version):
    path = shutil.copy(STORED / "estimate-1.pt", tmp_path / "saved.pt")
    expected = repr(load_state(path))
    if version == 2:
        save_state(path, load_state(path))
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(whole), size=60):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (flipped, whole[: min(place, len(whole) - 100)]):
            path.write_bytes(damaged)
            try:
                assert repr(load_state(path)) == expected
            except ValueError as error:
                refused += f"{path} is damaged" in str(error)
    assert refused > (115 if version == 2 else 80)


def test_class_counts_leave_out_what_is_no_class():
    labels = torch.tensor([[0, 2, -100], [2, 3, 255]])
    assert class_counts(labels, 3).tolist() == [1, 0, 2]
    weights = torch.tensor([[0.5, 1.0, torch.nan], [2.0, 9.0, 9.0]])
    assert class_counts(labels, 3, weights).tolist() == [0.5, 0, 3]
    assert class_counts(torch.tensor([255], dtype=torch.uint8), 256)[255] == 1
