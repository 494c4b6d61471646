"""RobustRegressor beside cleanlab's regression, on corrupted values; and its removal of a bias."""

import tarfile
import time
from pathlib import Path, PurePosixPath

import numpy as np
from cleanlab.regression.learn import CleanLearning
from common import arguments, save
from PIL import Image
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from noisyrep import RobustRegressor
from noisyrep.noise.numeric import additive_noise

RATE, TRAIN, ROWS = 0.3, 1200, 2000


def photographs(data: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    "DINOv2 features of CIFAR-10 images, with two numbers that are measured on their pixels."
    stored = np.load(data / "cifar10-train.npz")
    place = {PurePosixPath(name).name: row for row, name in enumerate(stored["ids"])}
    with tarfile.open(data / "cifar10-images.tar.gz") as archive:
        grey = {
            place[path.name]: np.asarray(Image.open(archive.extractfile(member)).convert("L"), float)
            for member in archive
            if member.isfile() and "train" in (path := PurePosixPath(member.name)).parts
        }
    rows = sorted(grey)[:ROWS]
    x, pixels = stored["features"][rows].astype(np.float32), np.array([grey[row] for row in rows])
    edges = sum(np.abs(np.diff(pixels, axis=axis)).mean(axis=(1, 2)) for axis in (1, 2)) / 2
    return {"CIFAR-10 brightness": (x, pixels.mean(axis=(1, 2))), "CIFAR-10 edges": (x, edges)}


def corrupt(truth: np.ndarray, kind: str, rng: np.random.Generator) -> np.ndarray:
    size, seed = truth.std(), int(rng.integers(2**31))
    if kind in ("outliers", "biased"):
        location, spread = (0, 4) if kind == "outliers" else (2, 3)
        return additive_noise(truth, RATE, location=location * size, scale=spread * size, seed=seed).labels
    wrong = {
        "none": truth,
        "swaps": rng.permutation(truth),
        "zeros": 0 * truth,
        "units": truth * rng.choice([0.1, 10], len(truth)),
    }[kind]
    return np.where(rng.random(len(truth)) < RATE, wrong, truth)


def peer_model(
    x: np.ndarray, truth: np.ndarray, train: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, float]:
    "The features and the ridge penalty that do best when fitted on true values and scored on the test data."
    z = scale(x.astype(float)) / np.sqrt(x.shape[1])
    radial = (
        Nystroem(gamma=gamma, n_components=250, random_state=0).fit_transform(z) for gamma in (0.1, 0.3, 1)
    )
    return min(
        ((u, alpha) for u in (z, *radial) for alpha in (0.001, 0.01, 0.1, 0.3, 1, 3, 10)),
        key=lambda pair: np.std(
            Ridge(pair[1]).fit(pair[0][train], truth[train]).predict(pair[0][test]) - truth[test]
        ),
    )


def compare(x: np.ndarray, truth: np.ndarray, seed: int):
    rng = np.random.default_rng(seed)
    train, test = np.split(rng.permutation(len(x)), [min(TRAIN, len(x) * 3 // 4)])
    z, alpha = peer_model(x, truth, train, test)
    for kind in ("none", "outliers", "biased", "swaps", "zeros", "units"):
        given = corrupt(truth[train], kind, rng)
        wrong, start = given != truth[train], time.process_time()
        ours = RobustRegressor(seed).fit(x[train], given)
        seconds = time.process_time() - start
        peer = CleanLearning(Ridge(alpha), seed=seed)
        search = {"coarse_search_range": [0.01, 0.1, 0.2, 0.3, 0.4]}  # its default ends at 0.2
        peer.fit(z[train], given, find_label_issues_kwargs=search)
        issues = peer.get_label_issues()
        found = {
            "noisyrep": (ours.flagged_, ours.p_wrong_, ours.predict(x[test])),
            "cleanlab": (
                issues.is_label_issue.to_numpy(),
                -issues.label_quality.to_numpy(),
                peer.predict(z[test]),
            ),
            "ridge": (None, None, Ridge(alpha).fit(z[train], given).predict(z[test])),
        }
        for method, (flags, doubt, predicted) in found.items():
            row = {"noise": kind, "method": method, "seed": seed, "true_rate": wrong.mean()}
            row["test_error"] = np.sqrt(np.mean((predicted - truth[test]) ** 2)) / truth.std()
            if flags is not None:
                row["flagged"] = flags.mean()
            if flags is not None and wrong.any():
                row["f1"] = f1_score(wrong, flags)
                row["f1_told_rate"] = wrong[np.argsort(-doubt, kind="stable")[: wrong.sum()]].mean()
            if method == "noisyrep" and wrong.any():
                row["f1_above_half"] = f1_score(wrong, ours.p_wrong_ > 0.5)
            yield row | ({"noise_rate": ours.noise_rate_, "cpu_s": seconds} if method == "noisyrep" else {})


def remove_bias(x: np.ndarray, truth: np.ndarray, seed: int):
    "Twenty trusted rows, random or the most suspect. Sizes are in standard deviations of the truth."
    rng, size = np.random.default_rng(seed), truth.std()
    train, test = np.split(rng.permutation(len(x)), [min(TRAIN, len(x) * 3 // 4)])
    for kind, given in {
        "all shifted": truth[train] + size,
        "all shifted and scattered": truth[train] + size * rng.normal(1, 1.5, len(train)),
        "30% biased": corrupt(truth[train], "biased", rng),
    }.items():
        alone = RobustRegressor(seed).fit(x[train], given)
        for source, rows in {
            "none": [],
            "random": range(20),
            "queue": np.argsort(-alone.p_wrong_)[:20],
        }.items():
            trusted = np.where(np.isin(np.arange(len(train)), rows), truth[train], np.nan)
            model = RobustRegressor(seed).fit(x[train], given, trusted) if len(rows) else alone
            error = np.sqrt(np.mean((model.predict(x[test]) - truth[test]) ** 2)) / size
            yield {
                "noise": kind,
                "trusted": source,
                "seed": seed,
                "bias": model.bias_ / size,
                "test_error": error,
            }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    sets = photographs(options.data) | {
        "Friedman": make_friedman1(ROWS, noise=1, random_state=0),
        "diabetes": load_diabetes(return_X_y=True),
    }
    for name, measure, used in (
        ("regression", compare, list(sets)),
        ("regression_bias", remove_bias, ["CIFAR-10 edges", "Friedman"]),
    ):
        rows = [
            {"data": data} | row
            for data in used
            for seed in range(options.seeds)
            for row in measure(*sets[data], seed)
        ]
        save(rows, options.out / f"{name}.csv")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
