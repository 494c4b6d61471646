"""What the benchmarks share: their inputs, the peer, and the files of results."""

import argparse
import platform
import re
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from noisyrep.base.device import cores
from noisyrep.data.cells import write_csv

RESULTS = Path(__file__).parent / "results"


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="a folder made by prepare.py")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    return parser


def hardware() -> str:
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    sets = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16", "amx_bf16") if f" {flag}" in text]
    return f"{name[1] if name else platform.processor()}, {cores()} cores, {' '.join(sets)}"


def save(rows: list[dict], path: Path) -> None:
    write_csv(pd.DataFrame(rows), path, digits=6)


def cifar(data: Path, name: str) -> tuple[np.ndarray, pd.DataFrame, np.ndarray, np.ndarray]:
    "Training features, every column of labels as class numbers, test features and test labels."
    train, test = np.load(data / f"{name}-train.npz"), np.load(data / f"{name}-test.npz")
    labels = pd.read_csv(data / f"{name}-labels.csv", index_col="id")
    classes = pd.Index(sorted(set(labels.clean)))
    x, x_test = (part["features"].astype(np.float32) for part in (train, test))
    return x, labels.apply(classes.get_indexer), x_test, classes.get_indexer(test["labels"])


def logistic(c: float) -> LogisticRegression:
    return LogisticRegression(C=c, max_iter=1000)


def cleanlab(x: np.ndarray, given: np.ndarray, c: float):
    from cleanlab.classification import CleanLearning

    return CleanLearning(logistic(c), seed=0).fit(x, given)
