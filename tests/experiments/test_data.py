import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import MNIST, ImageFolder

from labelshift_torch.experiments.batches import Batches
from labelshift_torch.experiments.datasets import Data, load_digits, load_folder, load_torchvision
from labelshift_torch.experiments.networks import NETWORKS


def test_a_folder_reads_as_torchvision_reads_it(images):
    (images / "train" / ".ipynb_checkpoints").mkdir()
    (images / "train" / "bus" / "notes.txt").write_text("no image")
    data, expected = load_folder(images), ImageFolder(images / "test")
    assert list(data.class_names) == expected.classes
    assert data.labels[data.is_test].tolist() == expected.targets
    pixels = np.stack([np.asarray(image).transpose(2, 0, 1) for image, _ in expected])
    assert np.array_equal(data.inputs[data.is_test], pixels)


def test_a_folder_with_no_test_split_gets_one_even_if_a_class_is_called_train(images):
    data = load_folder(images / "test")
    assert data.class_names == ("bus", "train")
    assert np.bincount(data.labels[data.is_test]).tolist() == [3, 3]


def test_folder_faults_name_the_file(images):
    Image.new("L", (20, 30)).save(images / "test" / "bus" / "grey.JPG")
    with pytest.raises(ValueError, match=r"grey\.JPG.*data\.image_size"):
        load_folder(images)
    assert load_folder(images, image_size=6).inputs.shape == (41, 3, 6, 6)
    (images / "test" / "bus" / "grey.JPG").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"grey\.JPG cannot be read"):
        load_folder(images)


def test_torchvision_files_are_read_from_root(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for name, part in (("train", pixels[:10]), ("t10k", pixels[10:])):
        (raw / f"{name}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 10, 28, 28) + part.tobytes()
        )
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, 10) + bytes(range(10))
        )
    data = load_torchvision("fashion-mnist", tmp_path, download=False)
    assert np.array_equal(data.inputs[:, 0], pixels)
    assert (data.is_test.sum(), data.class_names[1]) == (10, "Trouser")


def test_a_failed_download_says_how_to_point_at_local_data(tmp_path, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [(tmp_path / "nowhere").as_uri() + "/"])
    with pytest.raises(ValueError, match=r"could not be downloaded.*--data\.root"):
        load_torchvision("mnist", tmp_path)
    for name in ("cifar10", "cifar100"):
        with pytest.raises(ValueError, match=r"downloading is off.*--data\.name folder"):
            load_torchvision(name, tmp_path, download=False)


def test_a_shuffled_pass_gives_each_row_once_with_its_label(device):
    data = Data(np.arange(50.0)[:, None], np.arange(50) % 5, np.zeros(50, bool), tuple("abcde"))
    batches = Batches(data, np.arange(10, 40), device, 8, shuffle=True)
    x, y = map(torch.cat, zip(*batches, strict=True))
    assert (len(batches), x.device) == (4, device)
    assert sorted(x[:, 0].tolist()) == list(range(10, 40))
    assert torch.equal(x[:, 0].long() % 5, y)
    assert not torch.equal(x, torch.cat([x for x, _ in batches]))


def test_augmented_images_are_shifted_or_mirrored_copies(device):
    image = np.arange(64, dtype=np.uint8).reshape(1, 1, 8, 8)
    data = Data(image, np.zeros(1, int), np.zeros(1, bool), ("a",))
    (x,) = Batches(data, np.zeros(400, int), device, augment=True, labelled=False)
    padded = np.pad(image[0, 0], 1, mode="edge")
    crops = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {each.tobytes() for crop in crops for each in (crop, crop[:, ::-1])}
    assert {each.tobytes() for each in x.cpu().numpy()} == expected


def test_batches_are_standardised():
    data = load_digits()
    x = torch.cat(list(Batches(data, np.arange(len(data.labels)), labelled=False)))
    assert (float(x.mean()), float(x.std())) == pytest.approx((0, 1), abs=1e-3)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 17)])
def test_networks_fit_any_image_size(name, shape):
    assert NETWORKS[name](shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)
