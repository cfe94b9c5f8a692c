"""Labelled data sets, decoded once into arrays."""

import hashlib
import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
TEST_SHARE = 0.3  # of a data set that comes with no test split
MOST_BYTES = 32 * 2**30
NOISY_COPIES = 8
DOWNLOAD_PATIENCE = 20  # seconds of silence, after which a download counts as failed


@dataclass(frozen=True)
class Data:
    """A whole data set in memory. Batches are `(inputs - mean) / std` where `mean` is given."""

    inputs: np.ndarray  # [rows, ...]; images are uint8 [rows, channels, height, width]
    labels: np.ndarray  # int64 [rows]
    is_test: np.ndarray  # bool [rows]
    class_names: tuple[str, ...]
    copies: int = 1  # this many rows in a run come from one image, and stay in one split
    mean: np.ndarray | None = None
    std: np.ndarray | None = None

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def fingerprint(self) -> str:
        """Changes when any row does, so that results on other data are never reused."""
        digest = hashlib.sha256(repr((self.inputs.shape, self.class_names, self.copies)).encode())
        for array in (self.inputs, self.labels, self.is_test):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def load_torchvision(name: str, root: str | Path = "data", download: bool = True) -> Data:
    """One of `TORCHVISION`, from `root`, to which it is downloaded if need be."""
    from torchvision import datasets

    dataset = getattr(datasets, TORCHVISION[name])
    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_PATIENCE)  # torchvision sets none, and would wait for ever
    try:
        parts = [dataset(root, train=train, download=download) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        cause = "could not be downloaded" if download else "downloading is off"
        raise ValueError(
            f"{name} is not in {root}, and {cause}. Point at local data: a folder with "
            "torchvision's files (--data.root FOLDER), or images laid out as "
            "FOLDER/{train,test}/CLASS/* (--data.name folder --data.root FOLDER)"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    pixels = np.concatenate([np.asarray(part.data) for part in parts])
    labels = np.concatenate([np.asarray(part.targets) for part in parts])
    return _images(pixels, labels, np.arange(len(labels)) >= len(parts[0]), parts[0].classes)


def load_folder(root: str | Path, image_size: int | None = None) -> Data:
    """Images in `root/{train,test}/CLASS/`, or in `root/CLASS/`, of which 30% become the test set.

    A `val` folder stands in for a missing `test`. `image_size` crops to a square and resizes.
    """
    from PIL import Image, ImageOps
    from torchvision.datasets.folder import IMG_EXTENSIONS

    root = Path(root).expanduser()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder; give the one with CLASS/ or train/CLASS/ in it")
    train = root / "train"
    tests = [root / name for name in ("test", "val") if (root / name).is_dir()]
    # "train" alone may be a class, next to "bus" and "car"
    parts = [train, *tests[:1]] if train.is_dir() and _class_folders(train) else [root]
    names = _class_folders(parts[0])
    if len(names) < 2:
        raise ValueError(f"{parts[0]} must hold a folder for each class, but holds {len(names)}")
    for name in set(_class_folders(parts[-1])) - set(names):
        raise ValueError(f"{parts[-1] / name} is a class that {parts[0]} lacks")
    found = [
        (path, label, part is not parts[0])
        for part in parts
        for label, name in enumerate(names)
        for path in sorted((part / name).rglob("[!.]*"))
        if path.suffix.lower() in IMG_EXTENSIONS
    ]
    if not found:
        raise ValueError(f"{root} holds no images; their endings are {', '.join(IMG_EXTENSIONS)}")
    paths, labels, is_test = (np.array(column) for column in zip(*found, strict=True))

    def decode(path: Path) -> np.ndarray:
        try:
            with Image.open(path) as opened:
                image = opened.convert("RGB")
        except OSError as error:
            raise ValueError(f"{path} cannot be read as an image: {error}") from error
        return np.asarray(ImageOps.fit(image, (image_size, image_size)) if image_size else image)

    shape = decode(paths[0]).shape
    if len(paths) * np.prod(shape) > MOST_BYTES:
        raise ValueError(f"{root} takes over 32 GiB once decoded; set a smaller data.image_size")
    pixels = np.empty((len(paths), *shape), np.uint8)

    def fill(rows: Iterable[int]) -> None:
        for row in rows:
            image = decode(paths[row])
            if image.shape != shape:
                raise ValueError(f"{paths[row]} and {paths[0]} differ in size; set data.image_size")
            pixels[row] = image

    # Small images decode faster on one thread: their time goes in Python, under its lock.
    threads = torch.get_num_threads() if paths[0].stat().st_size > 20_000 else 1
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, np.array_split(np.arange(len(paths)), threads)))
    return _images(pixels, labels, is_test if len(parts) == 2 else _hold_back(labels), names)


def load_digits(noise: float = 0.0) -> Data:
    """scikit-learn's 1,797 handwritten digits, with pixels from 0 to 1.

    With `noise`, each image appears 8 times, each with its own Gaussian noise of that deviation.
    """
    from sklearn import datasets

    digits, copies = datasets.load_digits(), NOISY_COPIES if noise else 1
    pixels = (digits.images[:, None] / 16).repeat(copies, 0)
    pixels = pixels + noise * np.random.default_rng(0).standard_normal(pixels.shape)
    labels, is_test = digits.target.repeat(copies), _hold_back(digits.target).repeat(copies)
    names = tuple(map(str, digits.target_names))
    return Data(pixels.astype(np.float32), labels, is_test, names, copies, *_moments(pixels))


def load_datamodule(datamodule: Any) -> Data:
    """One pass over a datamodule's training loader, and over its test or else validation loader."""
    from lightning.pytorch.utilities.model_helpers import is_overridden

    hooks = [
        name for name in ("test_dataloader", "val_dataloader") if is_overridden(name, datamodule)
    ]
    datamodule.prepare_data()
    datamodule.setup("fit")
    parts = [_drain(datamodule, "train_dataloader")]
    if "test_dataloader" in hooks:
        datamodule.setup("test")
    parts += [_drain(datamodule, name) for name in hooks[:1]]
    inputs, labels = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
    is_test = np.arange(len(labels)) >= len(parts[0][1]) if hooks else _hold_back(labels)
    return Data(inputs, labels, is_test, tuple(map(str, range(labels.max() + 1))))


def _drain(datamodule: Any, hook: str) -> tuple[torch.Tensor, torch.Tensor]:
    loader, batches = getattr(datamodule, hook)(), []
    if getattr(getattr(loader, "sampler", None), "replacement", False):
        raise ValueError(
            f"datamodule: {hook} samples with replacement, which would put one row in "
            "both training and validation; use a plain sampler, and shift the mix with `source`"
        )
    for batch in loader:
        pair = isinstance(batch, Sequence) and len(batch) == 2 and all(map(torch.is_tensor, batch))
        if not pair or batch[1].ndim != 1 or batch[1].is_floating_point() or batch[1].min() < 0:
            raise ValueError(f"datamodule: {hook} must yield (inputs, class indices) tensors")
        batches.append((batch[0].cpu(), batch[1].cpu().long()))
    if not batches:
        raise ValueError(f"datamodule: {hook} yields no batch")
    inputs, labels = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(labels)


def _class_folders(folder: Path) -> list[str]:
    return sorted(
        path.name for path in folder.glob("[!.]*") if path.is_dir() and path.name != "__MACOSX"
    )


def _hold_back(labels: np.ndarray) -> np.ndarray:
    """A fixed test split with the same share of each class."""
    rng, is_test = np.random.default_rng(0), np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        is_test[rows[: round(TEST_SHARE * len(rows))]] = True
    return is_test


def _images(
    pixels: np.ndarray, labels: np.ndarray, is_test: np.ndarray, names: Sequence[str]
) -> Data:
    """From uint8 [rows, height, width] or [rows, height, width, channels]."""
    pixels = np.ascontiguousarray(pixels.reshape(*pixels.shape[:3], -1).transpose(0, 3, 1, 2))
    training = np.flatnonzero(~is_test)
    sample = pixels[training[:: max(1, pixels.size // 2**23)]]
    return Data(pixels, labels.astype(np.int64), is_test, tuple(names), 1, *_moments(sample))


def _moments(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, std = pixels.mean((0, 2, 3)), pixels.std((0, 2, 3)).clip(1e-6)
    return mean.astype(np.float32)[:, None, None], std.astype(np.float32)[:, None, None]
