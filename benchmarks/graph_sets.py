"""Nodes and graphs with a fifth of their labels wrong: each representation, the choice, and cleanlab.

DIR/sets holds cora, proteins and mutag. The labels in a graph file are replaced by the noisy ones.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, cleanlab, logistic, save
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score

import noisyrep

OF_NODES = ["spread-features", "own-features", "neighbours"]
OF_GRAPHS = ["subtrees", "subtree-sums", "untrained-max-sum", "untrained-max-max"]


def parts(folder: Path) -> tuple[Path, pd.DataFrame, pd.DataFrame]:
    "The graph file, and the training and test rows. Without a test part, the last 30% are one."
    table = pd.read_csv(folder / "train.csv")
    if (file := folder / "graph.npz").exists():
        held = np.flatnonzero(np.load(file)["test"])
        return file, table, pd.DataFrame({"id": held, "clean": np.load(file)["y"][held]})
    return folder / "graphs.npz", table[: (n := round(0.7 * len(table)))], table[n:]


def ours(file: Path, train: pd.DataFrame, test: pd.DataFrame, **settings) -> dict:
    with tempfile.TemporaryDirectory() as home:
        files = {"labels": f"{home}/labels.csv", "test": f"{home}/test.csv"}
        train.assign(label=train.noisy)[["id", "label"]].to_csv(files["labels"], index=False)
        test.assign(label=test.clean)[["id", "label"]].to_csv(files["test"], index=False)
        run = noisyrep.fit(file, f"{home}/run", **files, **settings)
    found, summary = run.labels.set_index("id").loc[train.id.astype(str)], run.summary
    return {
        "representation": next(own["name"] for own in summary["representations"] if own["chosen"]),
        "accuracy": summary["test_accuracy"],
        **{name: f1_score(train.noisy != train.clean, found[name]) for name in ("flagged", "suspect")},
        "n_test": summary["n_test"],
        "copies": summary["duplicates"]["n_examples"],
        "outliers": summary["n_outliers"],
    }


def peer(x: np.ndarray, train: pd.DataFrame, test: pd.DataFrame) -> dict:
    "With the penalty that predicts the given labels best."
    x = (x - x.mean(axis=0)) / np.linalg.norm(x.std(axis=0))
    own, given = x[train.id], train.noisy.to_numpy()
    c = max((0.3, 3, 30), key=lambda c: cross_val_score(logistic(c), own, given).mean())
    model = cleanlab(own, given, c)
    flagged = f1_score(given != train.clean, model.get_label_issues().is_label_issue)
    return {"accuracy": np.mean(model.predict(x[test.id]) == test.clean), "flagged": flagged}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=["cora", "proteins", "mutag"])
    options, rows = parser.parse_args(), []
    for name in options.sets:
        file, train, test = parts(options.data / "sets" / name)
        rows.append({"set": name, "method": "default"} | ours(file, train, test))
        for key in OF_NODES if file.stem == "graph" else OF_GRAPHS:
            rows.append({"set": name, "method": "one"} | ours(file, train, test, encoder=key))
            x = noisyrep.embed(file, encoder=key)[0]
            rows.append({"set": name, "method": "cleanlab", "representation": key} | peer(x, train, test))
        rows.append({"set": name, "method": "scratch"} | ours(file, train, test, path="scratch"))
    print(pd.DataFrame(rows).round(3).to_string())
    save(rows, options.out / "graph_sets.csv")
