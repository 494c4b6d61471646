"""Small trainings of every method, and an experiment, that stop half way: stopped_runs.py OUT

It uses only what every release has, so that any of them can write a folder for `tests/stored`.
"""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from noisyrep.app.method_experiment import METHODS_EXPERIMENT
from noisyrep.app.sweep import sweep
from noisyrep.data.batches import images_from_pictures
from noisyrep.data.graphs import graph_task
from noisyrep.data.parts import Preprocessing
from noisyrep.models.graph_networks import GNN, DeepSet
from noisyrep.models.networks import make_network
from noisyrep.models.small_networks import Network
from noisyrep.training.classifier import train_classifier
from noisyrep.training.folder import TrainingFolder
from noisyrep.training.gce import GCELoss
from noisyrep.training.loop import train
from noisyrep.training.names import METHODS

ROWS = np.arange(24)
TRUE, GIVEN = ROWS % 2, (ROWS + (ROWS % 5 == 0)) % 2
X = np.c_[2 * TRUE - 1, ROWS % 3].astype(np.float32)  # whole numbers, which are the same on any processor
SHARED = {"epochs": 2, "batch_size": 12, "precision": "float32", "device": "cpu"}


def small(n_classes):
    return Network(nn.Sequential(nn.Linear(2, 3), nn.Tanh()), 3, n_classes)


def by_method(name, out, network=small, **more):
    trusted = {"verified": ROWS < 8, "given": GIVEN}
    data = X, np.where(ROWS < 8, TRUE, GIVEN)
    return train_classifier(network, data, method=name, out=out, **trusted | SHARED | more)


def on_images(out):
    pixels = (255 * ((ROWS[:, None] + np.arange(768)) % 7 < 3)).astype(np.uint8).reshape(24, 16, 16, 3)
    images = images_from_pictures(pixels, Preprocessing(16, mean=[0] * 3, std=[1] * 3))
    network = partial(make_network, "preact-resnet18", width=0.004)
    return train_classifier(network, (images, GIVEN), out=out, lr=0.001, **SHARED)


def on_graphs(kind, out):
    torch.manual_seed(0)
    return train(kind(width=2), graph_task("degree", size=24), loss="mse", out=out, **SHARED)


def with_a_loss_module(out):
    torch.manual_seed(0)
    return train(small(2), (X, GIVEN), loss=GCELoss(), out=out, **SHARED)


TRAININGS = {name: partial(by_method, name) for name in METHODS} | {
    "regulariser": partial(by_method, "gce", regulariser=True),
    "resnet": on_images,
    "gnn": partial(on_graphs, GNN),
    "deepset": partial(on_graphs, DeepSet),
    "loss-module": with_a_loss_module,
}


def leaderboard(out):
    return sweep(METHODS_EXPERIMENT, out, parameters={"methods": "ce,elr", "rows": 60, "width": 0.01})


def stop(run, out, after=1):
    "Call `run`, and interrupt it when so many trainings have stored their first epoch."
    store, count = TrainingFolder.store, iter(range(1, 99))

    def stopping(folder, snapshot):
        store(folder, snapshot)
        if len(snapshot["log"]) == 1 and next(count) == after:
            raise KeyboardInterrupt

    with patch.object(TrainingFolder, "store", stopping), suppress(KeyboardInterrupt):
        run(out)
        raise AssertionError("the run was not interrupted")


if __name__ == "__main__":
    for name, run in TRAININGS.items():
        stop(run, Path(sys.argv[1], name))
    stop(leaderboard, Path(sys.argv[1], "leaderboard"), after=2)
