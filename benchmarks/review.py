"""The review loop, with the true labels standing in for the reviewer. It resumes where it stopped.

`queue` compares 500 reviews from the queue with 500 at random.
`intervals` counts how often the intervals cover.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, cifar, hardware, save

import noisyrep

REVIEWS, SEEDS, SAMPLE = 500, 10, 4000
CASES = [("cifar10", "worst", 100), ("cifar10", "instance60", 40), ("cifar100", "confused40", 20)]  # repeats


def stored(path: Path, x: np.ndarray, labels: np.ndarray) -> Path:
    np.savez(path, features=x, labels=labels)
    return path


def answered(rows: pd.DataFrame, truth: np.ndarray, path: Path) -> Path:
    rows.assign(label=truth[rows.id.astype(int)]).to_csv(path, index=False)
    return path


def suggestions(run: noisyrep.Run) -> np.ndarray:
    return run.labels.astype({"id": int}).sort_values("id").suggested_label.astype(int).to_numpy()


def accuracy(run: noisyrep.Run, x: np.ndarray, truth: np.ndarray) -> float:
    return float((run.predict(x).label.astype(int) == truth).mean())


def queue_trial(data: tuple, seed: int, folder: Path) -> Iterator[dict]:
    x, labels, x_test, y_test = data
    given, truth = labels.worst.to_numpy(), labels.clean.to_numpy()
    train = stored(folder / "train.npz", x, given)
    first = noisyrep.fit(train, folder / "first", seed=seed)
    misled, wrong = suggestions(first) != truth, given != truth
    plans = {
        "none": first.queue[:0],
        "random": pd.DataFrame({"id": np.random.default_rng(seed).permutation(len(x))[:REVIEWS]}),
        "likeliest errors": first.labels[["id"]][:REVIEWS],
        "queue": first.queue[:REVIEWS],
    }
    for name, rows in plans.items():
        run, at = first, rows.id.astype(int).to_numpy()
        if len(rows):
            run = noisyrep.fit(
                train, folder / "next", trusted=answered(rows, truth, folder / "t.csv"), seed=seed
            )
        yield {
            "reviews": name,
            "seed": seed,
            "errors_expected": first.labels.set_index("id").p_wrong[at.astype(str)].sum(),
            "errors_found": int(wrong[at].sum()),
            "suggestions_mended": int(misled[at].sum()),
            "accuracy": accuracy(run, x_test, y_test),
            "noise_estimate": run.summary["noise_rate"],
            "noise": wrong.mean(),
        }


def interval_trial(data: tuple, noise: str, seed: int, folder: Path) -> Iterator[dict]:
    "New samples of training, audit and test rows. Up to 10,000 other rows give the true accuracy."
    x, labels, *_ = data
    rows, tested, rest = np.split(np.random.default_rng(seed).permutation(len(x)), [SAMPLE, SAMPLE + 500])
    given, clean = labels[noise].to_numpy()[rows], labels.clean.to_numpy()
    train, wrong = stored(folder / "train.npz", x[rows], given), given != clean[rows]
    first = noisyrep.fit(
        train, folder / "first", test=stored(folder / "test.npz", x[tested], clean[tested]), seed=seed
    )
    reviews = first.queue[first.queue.split == "train"][:REVIEWS]
    trusted = answered(reviews, clean[rows], folder / "t.csv")
    second = noisyrep.fit(train, folder / "next", trusted=trusted, seed=seed)
    for source, run, found in (("test", first, 0), ("audit", second, wrong[reviews.id.astype(int)].sum())):
        evidence = run.summary["evidence"]
        claims = {
            "noise rate": (evidence["noise_rate"], wrong.mean(), 1),
            "accuracy": (
                evidence["accuracy"]["model"],
                accuracy(run, x[rest[:10_000]], clean[rest[:10_000]]),
                1,
            ),
            "errors left": (evidence["remaining"]["reviewed"], wrong.sum() - found, SAMPLE),
        }
        for name, (interval, truth, unit) in claims.items():
            covered, width = interval["low"] <= truth <= interval["high"], interval["high"] - interval["low"]
            yield {"source": source, "estimate": name, "covered": int(covered), "width": width / unit}


def remembered(path: Path, trial: Callable[..., Iterator[dict]], *settings: object) -> list[dict]:
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            path.write_text(json.dumps(list(trial(*settings, Path(folder)))))
    return json.loads(path.read_text())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["queue", "intervals"])
    parser.add_argument("--work", type=Path, required=True, help="a folder for the finished trials")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    logging.getLogger("noisyrep").setLevel(logging.ERROR)
    rows = []
    if options.part == "queue":
        data = cifar(options.data, "cifar10")
        for seed in range(SEEDS):
            rows += remembered(options.work / f"queue-{seed}.json", queue_trial, data, seed)
    else:
        for name, noise, repeats in CASES:
            data = cifar(options.data, name)
            trials = [
                row
                for seed in range(repeats)
                for row in remembered(
                    options.work / f"{noise}-{seed}.json", interval_trial, data, noise, seed
                )
            ]
            counts = {
                "repeats": ("covered", "size"),
                "covered": ("covered", "sum"),
                "width": ("width", "mean"),
            }
            table = pd.DataFrame(trials).groupby(["source", "estimate"]).agg(**counts).reset_index()
            rows += [{"data": f"{name} {noise}", **row} for row in table.to_dict("records")]
    print(pd.DataFrame(rows).to_string())
    save([row | {"hardware": hardware()} for row in rows], options.out / f"review_{options.part}.csv")


if __name__ == "__main__":
    main()
