"""Miniatures of the benchmark data sets, in their official layouts.

Each builder takes the folder that `load_benchmark` gets. An image is noise around the colour of its true
class, so a network can learn the classes.
"""

import gzip
import pickle
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.random.default_rng(0).integers(30, 226, (100, 3))
CIFAR10_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
HUMAN_KEYS = ("aggre_label", "random_label1", "random_label2", "random_label3", "worse_label")


def pixels(labels, height=32, width=32, seed=0):
    noise = np.random.default_rng(seed).integers(-30, 30, (len(labels), height, width, 3))
    return (COLOURS[labels][:, None, None] + noise).astype(np.uint8)


def _write(path: Path, content: bytes | list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "\n".join([*content, ""]).encode())


def _photo(path: Path, label: int, seed: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels([label], 40, 36 + seed % 3 * 8, seed)[0]).save(path, "jpeg")


def cifar(folder: Path, n_classes: int = 10, n_train: int = 100, n_test: int = 20) -> None:
    "CIFAR with its CIFAR-N file. Row i has class i % n_classes. Human key j errs in rows j, j + 5, ..."
    root = folder / ("cifar-10-batches-py" if n_classes == 10 else "cifar-100-python")
    truth, test = np.arange(n_train) % n_classes, np.arange(n_test) % n_classes
    if n_classes == 10:
        batches = {f"data_batch_{i}": own for i, own in enumerate(np.array_split(truth, 5), 1)}
        batches, key, human_keys = batches | {"test_batch": test}, "labels", HUMAN_KEYS
        _write(root / "batches.meta", pickle.dumps({"label_names": CIFAR10_CLASSES}, 2))
    else:
        batches, key, human_keys = {"train": truth, "test": test}, "fine_labels", ("noisy_label",)
        _write(root / "meta", pickle.dumps({"fine_label_names": [f"thing{i:02}" for i in range(100)]}, 2))
    for seed, (name, labels) in enumerate(batches.items()):
        data = pixels(labels, seed=seed).transpose(0, 3, 1, 2).reshape(len(labels), -1)
        _write(root / name, pickle.dumps({"data": data, key: labels.tolist()}, 2))
    human = {key: (truth + (np.arange(n_train) % 5 == j)) % n_classes for j, key in enumerate(human_keys)}
    with zipfile.ZipFile(folder / f"CIFAR-{n_classes}_human.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"clean_label": truth, **human}, 2))
        archive.writestr("archive/version", "3\n")


def fashion_mnist(folder: Path, n_train: int = 40, n_test: int = 20) -> None:
    for prefix, count in (("train", n_train), ("t10k", n_test)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        for kind, values in (("images", pixels(labels, 28, 28, count)[..., 0]), ("labels", labels)):
            content = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes() + values.tobytes()
            name = f"{prefix}-{kind}-idx{values.ndim}-ubyte.gz"
            _write(folder / "FashionMNIST" / "raw" / name, gzip.compress(content))


def clothing1m(folder: Path, n_train: int = 56, texts: str = "", images: str = "images") -> None:
    "Every fifth noisy label is wrong. The 14 clean training images are also among the noisy ones."
    root, keys = folder / "clothing1m", [f"images/{i % 2}/{i % 3:02}/{i}.jpg" for i in range(n_train + 28)]
    for i, key in enumerate(keys):
        _photo(root / images / key.removeprefix("images/"), i % 14, i)
    files = {
        "category_names_eng": [f"Garment {i}" for i in range(14)],
        "noisy_label_kv": [f"{key} {(i + (i % 5 == 0)) % 14}" for i, key in enumerate(keys[:n_train])],
        "clean_label_kv": [f"{key} {i % 14}" for i, key in enumerate(keys) if not 14 <= i < n_train],
        "noisy_train_key_list": keys[:n_train],
        "clean_train_key_list": keys[:14],
        "clean_val_key_list": keys[-28:-14],
        "clean_test_key_list": keys[-14:],
    }
    for name, lines in files.items():
        _write(root / texts / f"{name}.txt", lines)


def webvision(folder: Path, imagenet: bool = True) -> None:
    "One image of each of 52 classes in every part. The last two classes are not in mini-WebVision."
    root, synsets = folder / "webvision", [f"n{i:08}" for i in range(52)]
    train, val = [f"google/q{i + 1:04}/a.jpg" for i in range(52)], [f"val{i:06}.jpg" for i in range(52)]
    _write(root / "info/synsets.txt", [f"{synset} animal, beast" for synset in synsets])
    for name, keys in (("train_filelist_google", train), ("val_filelist", val)):
        _write(root / f"info/{name}.txt", [f"{key} {i}" for i, key in enumerate(keys)])
    for i, synset in enumerate(synsets):
        paths = [root / train[i], root / "val_images_256" / val[i]]
        paths += [folder / "imagenet" / split / synset / "a.JPEG" for split in ("train", "val") if imagenet]
        for j, path in enumerate(paths):
            _photo(path, i, 4 * i + j)


def dogcat(folder: Path, each: int = 25) -> None:
    for label, name in enumerate(("cat", "dog")):
        for i in range(each):
            _photo(folder / "dogcat" / "train" / f"{name}.{i}.jpg", label, i)


def everything(folder: Path) -> Path:
    cifar(folder, 100)
    for build in (cifar, fashion_mnist, clothing1m, webvision, dogcat):
        build(folder)
    return folder
