"""The probe against scikit-learn, on other people's kinds of model, and on awkward input."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, Sequential, global_mean_pool

from noisyrep import InputError, predictive_power
from noisyrep.data.graphs import graph_task
from noisyrep.models.representation import layer_features

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(90, 12)), RNG.normal(size=(90, 2))


@pytest.mark.parametrize(("rows", "ridge"), [(60, 0), (6, 0), (60, 3), (6, 3)])
def test_it_matches_scikit_learn(rows, ridge):
    x = np.hstack([X, X[:, :2], np.zeros((90, 1))])
    fitted = (Ridge(ridge) if ridge else LinearRegression()).fit(x[:rows], Y[:rows])
    power = predictive_power((x[:rows], Y[:rows]), (x[60:], Y[60:]), ridge=ridge)
    assert power.mean == pytest.approx(np.mean((fitted.predict(x[60:]) - Y[60:]) ** 2))

    labels = np.array(["a", "NA", "7"])[x[:, :3].argmax(1)]
    classifier = RidgeClassifier(ridge or 1e-8).fit(x[:rows], labels[:rows])
    power = predictive_power(
        (pd.DataFrame(x[:rows]), pd.Series(labels[:rows])), (x[60:], labels[60:]), ridge=ridge
    )
    assert power.mean == classifier.score(x[60:], labels[60:])


def test_draws_are_seeded_and_never_tested_on_themselves():
    scores = [predictive_power((X, Y[:, 0]), n_clean=8, draws=7, seed=seed).scores for seed in (0, 0, 1)]
    assert scores[0].equals(scores[1]) and not scores[0].equals(scores[2]) and scores[0]["mse"].nunique() == 7
    assert (
        predictive_power((np.eye(40), RNG.normal(size=40)), n_clean=20, metric="r2").scores["r2"].max() <= 0
    )


def test_a_model_gives_what_its_features_give():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.words, self.rnn = (
                nn.Linear(5, 2),
                nn.Embedding(9, 4),
                nn.GRU(4, 5, batch_first=True),
            )
            self.unused = nn.Linear(1, 1)

        def forward(self, tokens):
            return self.out(self.rnn(self.words(tokens))[0][:, -1])

    model, tokens, y = Recurrent(), torch.randint(9, (50, 7)), torch.randn(50)
    data, states = TensorDataset(tokens, y), model.rnn(model.words(tokens))[0].detach()
    for layer, features in {None: states[:, -1], "rnn": states.mean(1)}.items():
        ours = predictive_power(
            Subset(data, range(30)), Subset(data, range(30, 50)), model=model, layer=layer, n_clean=20
        )
        ready = predictive_power((features[:30], y[:30]), (features[30:], y[30:]), n_clean=20)
        pd.testing.assert_frame_equal(ours.scores, ready.scores, rtol=1e-3)
    with pytest.raises(InputError, match="never runs"):
        layer_features(model, tokens, "unused")


def test_torch_geometrics_sequential():
    steps = [(GCNConv(1, 3), "x, edge_index -> x"), (global_mean_pool, "x, batch -> x"), nn.Linear(3, 1)]
    model, graphs = Sequential("x, edge_index, batch", steps), graph_task("degree", size=5)
    assert np.allclose(
        layer_features(model, graphs), layer_features(model, list(graphs), model[0]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([X], {}, "must be a pair"),
        ([(X, Y[:5, 0])], {}, "5 targets"),
        ([(X * np.nan, Y)], {}, "NaN"),
        ([(X, [None, *"ab" * 44, "a"])], {}, "1 targets are missing"),
        ([(X, Y), (X[:, :3], Y)], {}, "same columns"),
        ([(X, Y)], {"metric": "f1"}, "Use mse"),
        ([(X[:1], Y[:1])], {}, "Cannot draw"),
        ([nn.Linear(12, 1), (X, Y)], {}, "model=..."),
        ([[Data(torch.ones(3, 1), y=torch.ones(3))] * 4], {"model": nn.Linear(1, 1)}, "3 targets in y"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(InputError, match=message):
        predictive_power(*arguments, **options)


def test_ready_features_load_no_torch():
    code = (
        "import sys, noisyrep; noisyrep.predictive_power(([[0], [1], [2]], [0.5, 1, 2])); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "noisyrep.probes.predictive_power" in modules and "torch" not in modules


def test_a_sequence_is_pooled_over_time_before_and_after_a_convolution():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.local, self.relu, self.rnn = nn.Conv1d(2, 3, 1), nn.ReLU(), nn.GRU(3, 5, batch_first=True)

        def forward(self, x):
            return self.rnn(self.relu(self.local(x)).mT)

    assert [layer_features(Mixed(), torch.rand(4, 2, 11), layer).shape[1] for layer in ("relu", "rnn")] == [
        3,
        5,
    ]
