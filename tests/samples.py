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


def mixture(n, shares, noise=0.0, apart=2.0, width=8, seed=0):
    "Features, given labels and true labels of Gaussian classes with these shares."
    rng, k = np.random.default_rng(seed), len(shares)
    truth = rng.choice(k, n, p=shares)
    x = apart * np.random.default_rng(5).normal(size=(k, width))[truth] + rng.normal(size=(n, width))
    return x, np.where(rng.random(n) < noise, (truth + rng.integers(1, k, n)) % k, truth), truth


def customers():
    "The same for 150 customers of 8 rows, 30% of whom are mislabelled throughout; and each row's customer."
    x, given, truth = (own.repeat(8, axis=0) for own in mixture(150, [1 / 3] * 3, 0.3, apart=1, width=30))
    return x + 0.1 * np.random.default_rng(1).normal(size=x.shape), given, truth, np.arange(150).repeat(8)
