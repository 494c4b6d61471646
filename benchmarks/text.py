"""Text from the raw files by one command, beside each single representation and beside cleanlab."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, cleanlab, hardware, logistic, save
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score

import noisyrep

CASES = ["banking77", "noisyag_med", "hausa", "hausa+100", "sentiment_mturk"]
CASES += ["wrench_trec", "wrench_trec+100", "wrench_youtube", "wrench_youtube+100"]


def parts(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    "Without a test file, the last 30% of the rows."
    train = pd.read_csv(folder / "train.csv", dtype=str, keep_default_na=False)
    if (folder / "test.csv").exists():
        return train, pd.read_csv(folder / "test.csv", dtype=str, keep_default_na=False)
    return train[: round(0.7 * len(train))], train[round(0.7 * len(train)) :]


def ours(run: noisyrep.Run, train: pd.DataFrame, test: pd.DataFrame, checked: np.ndarray) -> dict:
    "Every test row counts, copies of training rows too; checked rows do not count for F1."
    rows, wrong = (
        run.labels.set_index("id").reindex(train.id)[~checked],
        (train.noisy != train.clean)[~checked],
    )
    predicted = run.predict(test[["id", "text"]]).set_index("id").label.reindex(test.id)
    scores = {f"f1_{name}": f1_score(wrong, rows[name].eq(True)) for name in ("flagged", "suspect")}
    return {"accuracy": 100 * (predicted.to_numpy() == test.clean).mean(), **scores}


def peer(run: noisyrep.Run, train: pd.DataFrame, test: pd.DataFrame, checked: np.ndarray) -> dict:
    "On the run's features, with the checked labels mended, and C chosen by cross-validation."
    x, x_test = (noisyrep.embed(own[["id", "text"]], encoder=run.folder)[0] for own in (train, test))
    given, classes = pd.factorize(train.noisy.mask(checked, train.clean))
    c = max((0.3, 3, 30), key=lambda c: cross_val_score(logistic(c), x, given, cv=3).mean())
    fitted = cleanlab(x, given, c)
    flagged, wrong = (
        fitted.get_label_issues().is_label_issue.to_numpy(),
        (train.noisy != train.clean)[~checked],
    )
    accuracy = 100 * (classes[fitted.predict(x_test)] == test.clean).mean()
    return {"cleanlab_accuracy": accuracy, "cleanlab_f1": f1_score(wrong, flagged[~checked])}


def measure(data: Path, case: str, work: Path, with_peer: bool) -> list[dict]:
    name, _, count = case.partition("+")
    train, test = parts(data / name)
    checked = np.random.default_rng(0).permutation(len(train)) < int(count or 0)
    train[["id", "text"]].assign(label=train.noisy).to_csv(work / "train.csv", index=False)
    train[["id"]].assign(label=train.clean, source="audit")[checked].to_csv(work / "checked.csv", index=False)
    fit = {
        "data": work / "train.csv",
        "out": work / "run",
        "trusted": work / "checked.csv" if count else None,
    }
    run = noisyrep.fit(**fit)
    probes = {own["name"]: own["score"] for own in run.summary["representations"]}
    [chosen] = [own["name"] for own in run.summary["representations"] if own["chosen"]]
    rows = []
    for title in [chosen, *(own for own in list(probes)[1:] if own != chosen)]:
        if title != chosen:
            run = noisyrep.fit(**fit, encoder=title.replace("n-grams", "ngrams"))
        row = {"case": case, "representation": title, "chosen": title == chosen, "probe": probes[title]}
        row |= ours(run, train, test, checked) | (peer(run, train, test, checked) if with_peer else {})
        print(*(f"{value:.3f}" if isinstance(value, float) else value for value in row.values()), flush=True)
        rows.append(row | {"hardware": hardware()})
    return rows


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="sets in DATA/sets; +100 checks 100 rows")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    path = options.out / "text.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as work:
            found = measure(options.data / "sets", case, Path(work), not options.no_peer)
        save(rows := [row for row in rows if row["case"] != case] + found, path)
