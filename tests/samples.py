"""Small data with a known truth, for the tests of reading and exporting."""

import numpy as np
import pandas as pd

from noisyrep.data.tables import read_table

PETS = np.array(["hare", "lynx", "vole"])


def pets(n=240, seed=0, noise=0.1):
    "A table of three clusters with some wrong labels, and the true labels."
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=n)
    x = (5 * np.eye(3, 4)[truth] + rng.normal(size=(n, 4))).round(4)
    given = np.where(rng.random(n) < noise, (truth + 1) % 3, truth)
    return pd.DataFrame(x, columns=list("abcd")).assign(label=PETS[given]), PETS[truth]


def in_order(run):
    "The ranked labels of a run on numbered rows, in the order of the data."
    return run.labels.set_index(run.labels.id.astype(int)).sort_index()


def saved(table, path, **options):
    pd.DataFrame(table).to_csv(path, index=False, **options)
    return path


def read_cells(path, expected=()):
    return read_table(path, expected).cells


def text_of(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)
