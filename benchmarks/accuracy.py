"""Accuracy and F1 of the flags: noisyrep's defaults, cleanlab and plain logistic regression.

The two peers get the best of several C on the test labels, which favours them. Their rows are kept between
runs, since they take most of the time; delete the file of results to measure them again.
"""

import gzip
import tarfile
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import arguments, cifar, cleanlab, logistic, save
from sklearn import datasets
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, normalize
from threadpoolctl import threadpool_limits

from noisyrep import RobustClassifier, embed
from noisyrep.noise.flips import flip_noise, pair_flips
from noisyrep.noise.symmetric import symmetric_noise

TARGETED = {
    "cifar10": "aggre random1 worst symmetric80 flipped40 instance40 instance60 flipped80 clean",
    "cifar100": "confused40 symmetric40 clean",
}
WITH_TRUSTED = ("instance60", "flipped80")


class Case(NamedTuple):
    data: str
    noise: str
    x: np.ndarray
    given: np.ndarray
    truth: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    seed: int = 0
    trusted: np.ndarray | None = None
    is_table: bool = False  # the peers get standardised columns for a table, else rows of unit length


def targeted(data: Path) -> Iterator[Case]:
    for name, columns in TARGETED.items():
        x, labels, *test = cifar(data, name)
        truth, rng = labels.clean.to_numpy(), np.random.default_rng(0)
        few = np.concatenate([rng.choice(np.flatnonzero(truth == c), 10, replace=False) for c in range(10)])
        trusted = np.where(np.isin(np.arange(len(x)), few), truth, np.nan)
        for noise in columns.split():
            known = trusted if noise in WITH_TRUSTED else None
            yield Case(name, noise, x, labels[noise].to_numpy(), truth, *test, trusted=known)
    yield from_images(data, "10,000 images")


def from_images(data: Path, name: str, **options) -> Case:
    with tempfile.TemporaryDirectory() as folder, tarfile.open(data / "cifar10-images.tar.gz") as archive:
        archive.extractall(folder, filter="data")
        (x, ids), (x_test, test_ids) = (
            embed(f"{folder}/cifar10-images/{part}", **options) for part in ("train", "test")
        )
    clean = pd.read_csv(data / "cifar10-labels.csv", index_col="id").clean.rename(lambda id: Path(id).name)
    number = pd.Index(sorted(set(clean))).get_indexer
    given, y_test = (number([Path(id).parent.name for id in part]) for part in (ids, test_ids))
    return Case(name, "worst", x, given, number(clean[[Path(id).name for id in ids]]), x_test, y_test)


def corrupted(name: str, x, truth, x_test, y_test, seed: int = 0, is_table: bool = False) -> Iterator[Case]:
    k = truth.max() + 1
    noises = {
        "clean": truth,
        "symmetric20": symmetric_noise(truth, 0.2, seed=seed).labels,
        "flipped30": flip_noise(truth, 0.3, pair_flips(k) if k > 2 else {0: 1}, seed=seed).labels,
    }
    for noise, given in noises.items():
        yield Case(name, noise, x, given, truth, x_test, y_test, seed, is_table=is_table)


def fashion(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    pixels = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    return np.frombuffer(pixels, np.uint8).reshape(-1, 784).astype(np.float32), np.frombuffer(
        labels, np.uint8
    ).astype(int)


def others(data: Path, fashion_folder: Path) -> Iterator[Case]:
    x, labels, x_test, y_test = cifar(data, "cifar10")
    truth, rng = labels.clean.to_numpy(), np.random.default_rng(1)
    yield Case("cifar10", "random2", x, labels.random2.to_numpy(), truth, x_test, y_test)
    yield Case(
        "cifar10, 1,000 rows",
        "random3",
        x[-1000:],
        labels.random3.to_numpy()[-1000:],
        truth[-1000:],
        x_test,
        y_test,
    )
    share = np.geomspace(1, 0.05, 10)
    rows, test_rows = rng.random(len(x)) < 0.5 * share[truth], rng.random(len(y_test)) < share[y_test]
    tailed = truth[rows], x_test[test_rows], y_test[test_rows]
    yield Case("cifar10, sizes 20 to 1", "random3", x[rows], labels.random3.to_numpy()[rows], *tailed)
    yield from corrupted("cifar10, sizes 20 to 1", x[rows], *tailed)
    yield from_images(data, "10,000 images, ResNet-18", encoder="timm/resnet18.a1_in1k", image_size=128)
    x, truth = fashion(fashion_folder, "train")
    yield from corrupted(
        "Fashion-MNIST pixels", x[-10_000:], truth[-10_000:], *fashion(fashion_folder, "t10k")
    )

    tables = {
        name: partial(getattr(datasets, f"load_{name}"), return_X_y=True)
        for name in ("iris", "wine", "breast_cancer", "digits")
    }
    tables["moons"] = partial(datasets.make_moons, 1500, noise=0.25, random_state=10)
    for name, load in tables.items():
        x, y = load()
        for seed in range(10, 15):
            train, test, truth, y_test = train_test_split(
                x, y, test_size=1 / 3, stratify=y, random_state=seed
            )
            yield from corrupted(name, train, truth, test, y_test, seed, is_table=True)


def flags(case: Case, flagged: np.ndarray) -> dict:
    wrong = case.given != case.truth
    return {"f1": f1_score(wrong, flagged) if wrong.any() else np.nan, "flagged": flagged.mean()}


def ours(case: Case) -> tuple[dict, list[dict]]:
    "The scores, and the calibration of p_wrong in ten bands."
    fitted = RobustClassifier().fit(case.x, case.given, trusted=case.trusted)
    rows = pd.DataFrame({"p_wrong": fitted.p_wrong_, "wrong": case.given != case.truth})
    bands = rows.groupby((rows.p_wrong * 10).astype(int).clip(upper=9)).agg(
        p_wrong=("p_wrong", "mean"), wrong=("wrong", "mean"), rows=("wrong", "size")
    )
    scores = {
        "accuracy": fitted.score(case.x_test, case.y_test),
        **flags(case, fitted.flagged_),
        "noise_rate": fitted.noise_rate_,
        "true_rate": rows.wrong.mean(),
        "calibration_error": np.average((bands.p_wrong - bands.wrong).abs(), weights=bands.rows),
    }
    return scores, bands.to_dict("records")


def peer(case: Case, method: str) -> dict:
    scale = StandardScaler().fit(case.x).transform if case.is_table else normalize
    x, x_test, tried = scale(case.x), scale(case.x_test), []
    for c in (0.1, 1, 10) if case.is_table else (1, 10, 100):
        model = cleanlab(x, case.given, c) if method == "cleanlab" else logistic(c).fit(x, case.given)
        tried.append({"accuracy": np.mean(model.predict(x_test) == case.y_test), "C": c})
        if method == "cleanlab":
            tried[-1] |= flags(case, model.get_label_issues().is_label_issue.to_numpy())
    return max(tried, key=lambda scores: scores["accuracy"])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("suite", choices=["targets", "others"])
    parser.add_argument(
        "--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its four .gz files"
    )
    options = parser.parse_args()
    path, key = options.out / f"{options.suite}.csv", ["data", "noise", "seed", "method"]
    done = (
        {tuple(row[k] for k in key): row for row in pd.read_csv(path).to_dict("records")}
        if path.exists()
        else {}
    )
    calibration = []
    for case in (
        targeted(options.data) if options.suite == "targets" else others(options.data, options.fashion)
    ):
        for method in ("noisyrep", "cleanlab", "logistic"):
            name = (case.data, case.noise, case.seed, method)
            if method == "noisyrep":
                scores, bands = ours(case)
                calibration += [{"data": case.data, "noise": case.noise, **band} for band in bands]
            elif name in done:
                continue
            else:
                with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
                    scores = peer(case, method)
            done[name] = dict(zip(key, name, strict=True)) | scores
            print(*name, {k: round(float(v), 4) for k, v in scores.items()}, flush=True)
            save(list(done.values()), path)
    if options.suite == "targets":
        save(calibration, options.out / "calibration.csv")


if __name__ == "__main__":
    main()
