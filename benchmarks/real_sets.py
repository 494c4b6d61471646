"""Sets beyond CIFAR. Each is a folder with train.csv, and perhaps test.csv and features.npz."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize

from noisyrep.data.columns import encode_table, plan_columns

REAL = ["noisyag_med", "sentiment_mturk", "labelme", "music_genre", "wrench_trec", "wrench_youtube", "hausa"]
TABLES = ["dry_bean", "telco", "adult"]
SYNTHETIC = ["banking77", *TABLES]
# No default was chosen with these in view. After a colon stands another column of labels.
UNSEEN = ["cora", "proteins", "sentiment_mturk:majority", "labelme:majority", "music_genre:majority"]


def features(folder: Path, table: pd.DataFrame, n: int) -> np.ndarray:
    if (folder / "features.npz").exists():
        stored = np.load(folder / "features.npz")
        return normalize(
            np.concatenate([stored[part] for part in ("train", "test") if part in stored]).astype("f4")
        )
    if (folder / "graph.npz").exists():  # the words of each node, without the edges
        words = normalize(np.load(folder / "graph.npz")["x"].astype(np.float32))
        return normalize(TruncatedSVD(128, random_state=0).fit_transform(words))[table.id]
    if (folder / "graphs.npz").exists():  # counts of the kinds of node, by their degree
        graphs = np.load(folder / "graphs.npz")
        owner = graphs["graph_of_node"]
        kind = 8 * graphs["node_labels"].astype(int) + np.bincount(
            graphs["edge_index"][0], minlength=len(owner)
        ).clip(0, 7)
        return np.log1p(sparse.csr_array((np.ones(len(owner)), (owner, kind))).toarray())[table.id]
    inputs = table.drop(columns=["id", "clean", "noisy", "majority"], errors="ignore")
    return encode_table(inputs, plan_columns(inputs[:n]))


def load(data: Path, name: str) -> tuple[np.ndarray, ...]:
    "Training features, given and true labels; test features and labels. By default the last 30% test."
    name, _, column = name.partition(":")
    paths = (data / "sets" / name / f"{part}.csv" for part in ("train", "test"))
    tables = [pd.read_csv(path, keep_default_na=False) for path in paths if path.exists()]
    table = pd.concat(tables, ignore_index=True)
    n = len(tables[0]) if len(tables) > 1 else round(0.7 * len(table))
    x, classes = features(data / "sets" / name, table, n), pd.Index(sorted(set(table.clean)))
    truth = classes.get_indexer(table.clean)
    return x[:n], classes.get_indexer(tables[0][column or "noisy"][:n]), truth[:n], x[n:], truth[n:]
