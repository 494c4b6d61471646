"""Missing and surplus tags, beside cleanlab.

    python benchmarks/tags.py --data DIR

Each set is fitted from its train.csv with the defaults, and once more on its true tags to count false alarms.
The peer is slow, and is measured only if its file of results is absent.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import arguments, logistic, save
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler

import noisyrep

SETS = ["scene", "goemotions"]


def tables(folder: Path) -> list[pd.DataFrame]:
    return [pd.read_csv(folder / f"{part}.csv", keep_default_na=False) for part in ("train", "test")]


def matrices(train: pd.DataFrame, test: pd.DataFrame) -> list[pd.DataFrame]:
    "The given tags, the true ones, and those of the test data."
    true = train.clean.str.get_dummies(";")
    columns = (train.noisy, train.clean, test.clean)
    return [own.str.get_dummies(";").reindex(columns=true.columns, fill_value=0) > 0 for own in columns]


def fit(folder: Path, column: str, vectors: Path | None, work: Path) -> noisyrep.Run:
    "On one column of labels. The other is no input."
    (train, test), other = tables(folder), "clean" if column == "noisy" else "noisy"
    if vectors and "text" in train:
        for name, table, labels in (("train", train, train[column]), ("test", test, test.clean)):
            arrays = {"ids": table.id.to_numpy(str), "labels": labels.to_numpy(str)}
            np.savez(work / f"{name}.npz", features=np.load(vectors)[name], **arrays)
        data, held, settings = work / "train.npz", work / "test.npz", {}
    else:
        data, held = folder / "train.csv", test.rename(columns={"clean": column})
        settings = {"label_column": column, "ignore_column": other}
    tested = held if column == "noisy" else None
    return noisyrep.fit(data, work / column, task="multilabel", test=tested, **settings)


def ours(folder: Path, vectors: Path | None) -> dict:
    train, test = tables(folder)
    given, true, _ = matrices(train, test)
    errors = (given != true).set_axis(train.id.astype(str))
    with TemporaryDirectory() as work:
        start, run = time.process_time(), fit(folder, "noisy", vectors, Path(work))
        seconds, clean = time.process_time() - start, fit(folder, "clean", vectors, Path(work))
        pairs = pd.read_csv(run.folder / "details/tags.csv", dtype={"id": str}, keep_default_na=False)
    chances = pairs.pivot(index="id", columns="tag", values="p_wrong").reindex_like(errors).fillna(0)
    rows, wrong, summary = run.labels.set_index("id").loc[errors.index], errors.any(axis=1), run.summary
    chosen = next(own["name"] for own in summary["representations"] if own["chosen"])
    return {
        "features": "MiniLM, embedded beforehand" if chosen == "features" else chosen,
        "wrong": wrong.mean(),
        "rate": summary["noise_rate"],
        **dict(zip(("low", "high"), summary["noise_range"], strict=True)),
        "f1": f1_score(wrong, rows.flagged),
        "f1_suspect": f1_score(wrong, rows.suspect),
        "precision": average_precision_score(wrong, rows.p_wrong),
        "tag_precision": average_precision_score(errors.to_numpy().ravel(), chances.to_numpy().ravel()),
        "micro_f1": summary["metrics"]["micro_f1"],
        "flagged_if_clean": clean.labels.flagged.mean(),
        "cpu_seconds": seconds,
    }


def peer_features(train: pd.DataFrame, test: pd.DataFrame, vectors: Path | None) -> list[list[np.ndarray]]:
    if "text" not in train:
        inputs = [own.drop(columns=["id", "clean", "noisy"], errors="ignore") for own in (train, test)]
        scaled = [*map(StandardScaler().fit(inputs[0]).transform, inputs)]
        radial = Nystroem(n_components=600, random_state=0).fit(scaled[0])
        return [[own / np.sqrt(own.shape[1]) for own in scaled], [*map(radial.transform, scaled)]]
    if vectors:
        return [[np.load(vectors)[part] for part in ("train", "test")]]
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return [[model.encode(own.text.tolist()) for own in (train, test)]]


def peer(folder: Path, vectors: Path | None) -> dict:
    "For each measure, the best of its settings."
    from cleanlab.multilabel_classification.filter import find_label_issues
    from cleanlab.multilabel_classification.rank import (
        get_label_quality_scores,
        get_label_quality_scores_per_class,
    )

    train, test = tables(folder)
    given, true, held = (own.to_numpy() for own in matrices(train, test))
    lists, wrong, found = [np.flatnonzero(row).tolist() for row in given], (given != true).any(axis=1), []
    for x, x_test in peer_features(train, test, vectors):
        for c in (1, 5, 25):
            model = OneVsRestClassifier(logistic(c))
            p = cross_val_predict(model, x, given, cv=KFold(5), method="predict_proba")
            flagged = find_label_issues(lists, p, n_jobs=1)
            by_tag = -get_label_quality_scores_per_class(lists, p)
            predicted = model.fit(x[~flagged], given[~flagged]).predict(x_test)
            found.append(
                {
                    "f1": f1_score(wrong, flagged),
                    "precision": average_precision_score(wrong, -get_label_quality_scores(lists, p)),
                    "tag_precision": average_precision_score((given != true).ravel(), by_tag.ravel()),
                    "micro_f1": f1_score(held, predicted, average="micro"),
                }
            )
    return pd.DataFrame(found).max().to_dict()


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--vectors", type=Path, help="an .npz file with `train` and `test`, in place of text")
    given = parser.parse_args()
    for name, measure in (("tags", ours), ("tags_peer", peer)):
        if measure is ours or not (given.out / f"{name}.csv").exists():
            rows = [{"set": own} | measure(given.data / "sets" / own, given.vectors) for own in SETS]
            save(rows, given.out / f"{name}.csv")
            print(pd.DataFrame(rows).round(3).to_string(index=False))
