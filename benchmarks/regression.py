"""RobustRegressor beside cleanlab on corrupted values; its removal of a bias; and an ablation."""

import tarfile
import time
from dataclasses import replace
from pathlib import Path, PurePosixPath
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import RESULTS, arguments, save
from PIL import Image
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from noisyrep import RobustRegressor
from noisyrep.heads import mixture, regression
from noisyrep.heads.constants import CONSTANTS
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


def cases(truth: np.ndarray, seed: int):
    "The training rows, the test rows, and the given values under each kind of noise."
    rng = np.random.default_rng(seed)
    train, test = np.split(rng.permutation(len(truth)), [min(TRAIN, len(truth) * 3 // 4)])
    kinds = ("none", "outliers", "biased", "swaps", "zeros", "units")
    return train, test, {kind: corrupt(truth[train], kind, rng) for kind in kinds}


def scores(wrong: np.ndarray, misses: np.ndarray, flags: np.ndarray | None = None, doubt=None) -> dict:
    row = {"true_rate": wrong.mean(), "test_error": np.sqrt(np.mean(misses**2))}
    if flags is not None:
        row["flagged"] = flags.mean()
    if flags is not None and wrong.any():
        row["f1"] = f1_score(wrong, flags)
        row["f1_told_rate"] = wrong[np.argsort(-doubt, kind="stable")[: wrong.sum()]].mean()
    return row


def ours(x: np.ndarray, truth: np.ndarray, seed: int, kinds: tuple[str, ...] = ()):
    train, test, noisy = cases(truth, seed)
    for kind, given in ((kind, noisy[kind]) for kind in kinds or noisy):
        wrong, start = given != truth[train], time.process_time()
        model = RobustRegressor(seed).fit(x[train], given)
        row = {"noise": kind, "method": "noisyrep", "seed": seed, "cpu_s": time.process_time() - start}
        row |= scores(
            wrong, (model.predict(x[test]) - truth[test]) / truth.std(), model.flagged_, model.p_wrong_
        )
        row |= {"noise_rate": model.noise_rate_, "low": model.noise_range_[0], "high": model.noise_range_[1]}
        yield row | ({"f1_above_half": f1_score(wrong, model.p_wrong_ > 0.5)} if wrong.any() else {})


def peers(x: np.ndarray, truth: np.ndarray, seed: int):
    from cleanlab.regression.learn import CleanLearning

    train, test, noisy = cases(truth, seed)
    z, alpha = peer_model(x, truth, train, test)
    for kind, given in noisy.items():
        peer = CleanLearning(Ridge(alpha), seed=seed)
        search = {"coarse_search_range": [0.01, 0.1, 0.2, 0.3, 0.4]}  # its default ends at 0.2
        peer.fit(z[train], given, find_label_issues_kwargs=search)
        issues = peer.get_label_issues()
        found = issues.is_label_issue.to_numpy(), -issues.label_quality.to_numpy()
        for method, model, flags in (
            ("cleanlab", peer, found),
            ("ridge", Ridge(alpha).fit(z[train], given), ()),
        ):
            misses = (model.predict(z[test]) - truth[test]) / truth.std()
            yield {"noise": kind, "method": method, "seed": seed} | scores(
                given != truth[train], misses, *flags
            )


def simulated() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    "Tables with what the other sets lack: thresholds with uneven scatter, and a product of the columns."
    rng = np.random.default_rng(0)
    x, scatter = rng.normal(size=(1000, 6)), rng.normal(size=1000)
    steps = 20 + 6 * (x[:, 0] > 0.5) - 4 * (x[:, 1] < 0) + x[:, 2] + np.exp(0.7 * x[:, 3]) * scatter / 2
    return {"steps": (x, steps), "product": (x, np.exp(x[:, :4].sum(axis=1) / 2 + scatter / 5))}


def switches() -> dict:
    "For each part of the head, a patch that switches it off."
    fit, or_better = mixture.fit_mixture, regression.Candidate.or_better

    def no_offsets(values, held_out, weight, side=0, *rest):
        return fit(values, held_out, weight, 0, *rest)

    def without_rivals(refused):
        def choose(self, x, values, scale, features):
            return self if refused(self, scale, features) else or_better(self, x, values, scale, features)

        return patch.object(regression.Candidate, "or_better", choose)

    ensemble, unpack = regression.Ensemble, mixture._unpack
    return {
        "nothing": patch.object(regression, "CONSTANTS", CONSTANTS),
        "rounds after the first": patch.object(regression, "CONSTANTS", replace(CONSTANTS, value_rounds=1)),
        "swaps": patch.object(mixture, "swapped_share", lambda *_: (0.0, False)),
        "offsets": patch.object(mixture, "fit_mixture", no_offsets),
        "slope": patch.object(mixture, "_unpack", lambda *given: unpack(*given)._replace(slope=1.0)),
        "placeholders": patch.object(regression, "point_masses", lambda values: values[:0]),
        "radial features": without_rivals(lambda _, scale, features: len(features.landmarks)),
        "logarithmic scale": without_rivals(lambda old, scale, _: scale is not old.scale),
        "columns in their own sizes": without_rivals(
            lambda old, _, new: new is not old.features and not len(new.landmarks)
        ),
        "forest": patch.object(regression, "Ensemble", lambda _, *rest: ensemble(None, *rest)),
        "uneven spread": patch.object(
            regression,
            "Ensemble",
            lambda x, line, spread, *rest: ensemble(x, line, spread._replace(z=spread.z[:, -1:]), *rest),
        ),
    }


def ablation(x: np.ndarray, truth: np.ndarray, seed: int):
    for part, switch in switches().items():
        with switch:
            for row in ours(x, truth, seed, ("none", "biased", "swaps", "zeros")):
                yield {"without": part} | {
                    key: row.get(key) for key in ("noise", "seed", "f1", "flagged", "test_error")
                }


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
    parser.add_argument(
        "--only", nargs="+", choices=["ours", "peers", "bias", "ablation"], help="keep the other results"
    )
    options = parser.parse_args()
    sets = photographs(options.data) | {
        "Friedman": make_friedman1(ROWS, noise=1, random_state=0),
        "diabetes": load_diabetes(return_X_y=True),
    }
    wanted, everything = options.only or ["ours", "peers", "bias", "ablation"], sets | simulated()

    def measured(measure, used, seeds=options.seeds):
        return [
            {"data": data} | row
            for data in used
            for seed in range(seeds)
            for row in measure(*everything[data], seed)
        ]

    def kept(own: bool):
        earlier = pd.read_csv(RESULTS / "regression.csv")
        return earlier[(earlier.method == "noisyrep") == own].to_dict("records")

    if {"ours", "peers"} & set(wanted):
        rows = measured(ours, sets) if "ours" in wanted else kept(True)
        save(
            rows + (measured(peers, sets) if "peers" in wanted else kept(False)),
            options.out / "regression.csv",
        )
    if "bias" in wanted:
        save(measured(remove_bias, ["CIFAR-10 edges", "Friedman"]), options.out / "regression_bias.csv")
    if "ablation" in wanted:
        save(measured(ablation, everything, seeds=1), options.out / "regression_ablation.csv")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
