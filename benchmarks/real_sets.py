"""Sets beyond CIFAR. Each is a folder with train.csv, and perhaps test.csv and features.npz."""

from pathlib import Path

import numpy as np
import pandas as pd

from noisyrep.data.columns import encode_table, plan_columns

REAL = ["noisyag_med", "sentiment_mturk", "labelme", "music_genre", "wrench_trec", "wrench_youtube", "hausa"]
SYNTHETIC = ["banking77", "dry_bean", "telco", "adult"]


def load(folder: Path) -> tuple[np.ndarray, ...]:
    "Training features, given and true labels; test features and labels. By default the last 30% test."
    paths = (folder / f"{part}.csv" for part in ("train", "test"))
    tables = [pd.read_csv(path, keep_default_na=False) for path in paths if path.exists()]
    table = pd.concat(tables, ignore_index=True)
    n = len(tables[0]) if len(tables) > 1 else round(0.7 * len(table))
    if (folder / "features.npz").exists():
        stored = np.load(folder / "features.npz")
        x = np.concatenate([stored[part] for part in ("train", "test") if part in stored]).astype(np.float32)
        x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-9)
    else:
        inputs = table.drop(columns=["id", "clean", "noisy", "majority"], errors="ignore")
        x = encode_table(inputs, plan_columns(inputs[:n]))
    classes = pd.Index(sorted(set(table.clean)))
    truth = classes.get_indexer(table.clean)
    return x[:n], classes.get_indexer(tables[0].noisy[:n]), truth[:n], x[n:], truth[n:]
