"""Build the benchmarks' inputs from the public downloads of CIFAR-10, CIFAR-100 and CIFAR-N.

Embedding takes about half an hour on two cores. The synthetic noise is drawn anew, so results on these files
differ a little from the published ones.
"""

import argparse
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import download_url

from noisyrep import embed
from noisyrep.noise.flips import cifar10_flips, flip_noise
from noisyrep.noise.instance import instance_noise
from noisyrep.noise.symmetric import symmetric_noise

CIFAR_N = "https://raw.githubusercontent.com/UCSC-REAL/cifar-10-100n/main/data/"


def human_labels(folder: Path, name: str) -> dict[str, np.ndarray]:
    "A CIFAR-N release. It is a pickle, so it may build numpy arrays of integers and nothing else."
    if not (folder / name).exists():
        download_url(CIFAR_N + name, folder)
    rebuild = (np._core.multiarray._reconstruct, "numpy.core.multiarray._reconstruct")
    with torch.serialization.safe_globals([rebuild, np.ndarray, np.dtype, np.dtypes.Int64DType]):
        return torch.load(folder / name, weights_only=True)


def write_set(folder: Path, name: str, train, rows, test, test_rows, size: int, labels: dict) -> None:
    classes, ids = np.array(train.classes), [f"{row}.png" for row in rows]
    np.savez(folder / f"{name}-train.npz", features=embed(train.data[rows], image_size=size)[0], ids=ids)
    features = embed(test.data[test_rows], image_size=size)[0]
    np.savez(
        folder / f"{name}-test.npz", features=features, labels=classes[np.array(test.targets)[test_rows]]
    )
    table = pd.DataFrame({"id": ids} | {column: classes[values] for column, values in labels.items()})
    table.to_csv(folder / f"{name}-labels.csv", index=False)


def prepare_cifar10(folder: Path) -> None:
    train, test = (CIFAR10(folder, part, download=True) for part in (True, False))
    truth, human = np.array(train.targets), human_labels(folder, "CIFAR-10_human.pt")
    labels = {"clean": truth, "aggre": human["aggre_label"], "worst": human["worse_label"]}
    labels |= {f"random{i}": human[f"random_label{i}"] for i in (1, 2, 3)}
    labels["symmetric80"] = symmetric_noise(truth, 0.8).labels
    labels |= {f"flipped{rate}": flip_noise(truth, rate / 100, cifar10_flips()).labels for rate in (40, 80)}
    labels |= {f"instance{rate}": instance_noise(truth, rate / 100, train.data).labels for rate in (40, 60)}
    write_set(folder, "cifar10", train, range(len(truth)), test, range(len(test.data)), 168, labels)

    parts = {"train": (train.data[:10_000], labels["worst"]), "test": (test.data[:2000], test.targets)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(folder / "cifar10-images.tar.gz", "w:gz") as archive,
    ):
        for part, (images, classes) in parts.items():
            for row, pixels in enumerate(images):
                (target := Path(scratch, part, train.classes[classes[row]])).mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(pixels).save(target / f"{row}.png")
        archive.add(scratch, "cifar10-images")


def prepare_cifar100(folder: Path) -> None:
    train, test = (CIFAR100(folder, part, download=True) for part in (True, False))
    rows, test_rows = (
        pd.Series(part.targets).groupby(part.targets).head(count).index.to_numpy()
        for part, count in ((train, 100), (test, 30))
    )
    truth, human = np.array(train.targets), human_labels(folder, "CIFAR-100_human.pt")["noisy_label"]
    shuffled = pd.Series(human).groupby(truth).transform(np.random.default_rng(0).permutation).to_numpy()
    labels = {
        "clean": truth[rows],
        "confused40": shuffled[rows],
        "symmetric40": symmetric_noise(truth[rows], 0.4).labels,
    }
    write_set(folder, "cifar100", train, rows, test, test_rows, 112, labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder to fill")
    data = parser.parse_args().data
    data.mkdir(parents=True, exist_ok=True)
    prepare_cifar10(data)
    prepare_cifar100(data)
