"""A small training job for the tests to kill, and to run under torchrun: train_script.py OUT [EPOCH]

With EPOCH, the last rank kills itself in the middle of that epoch.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from noisyrep.base.ranks import rank, world_size
from noisyrep.data.batches import images_from_pictures
from noisyrep.data.parts import Preprocessing
from noisyrep.training.callbacks import Callback
from noisyrep.training.classifier import train_classifier
from noisyrep.training.loop import train


def convolutional(n_classes):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(4 * 36, n_classes))


def images(count=91):
    "Three shades, with a quarter of the labels wrong. Also returns which."
    rng, true = np.random.default_rng(0), np.arange(count) % 3
    pixels = (rng.integers(0, 70, (count, 8, 8, 3)) + 180 * np.eye(3)[true, None, None]).astype(np.uint8)
    wrong = np.arange(count) % 4 == 0
    return (images_from_pictures(pixels, Preprocessing(8)), (true + wrong) % 3), wrong


def dividemix(out, *callbacks):
    options = {"history": 3, "warm_up": 0.2}
    settings = {"epochs": 5, "method": "dividemix", "batch_size": 8, "precision": "float32", "device": "cpu"}
    return train_classifier(
        convolutional, images()[0], out=out, options=options, callbacks=callbacks, **settings
    )


def regression():
    "Without randomness or batch norm, so that the number of ranks cannot matter."
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(31, 3)
    return train(
        model, (x, x.prod(1)), epochs=2, loss="mse", optimiser="sgd", lr=0.1, batch_size=7, device="cpu"
    )


class Witness(Callback):
    "Notes each epoch's division and first images, and may end the process."

    order = 10

    def __init__(self, fatal=None):
        self.fatal, self.notes = fatal, {}

    def before_batch(self):
        if self.learn.training and self.learn.iter == 0 and self.learn.epoch:
            self.notes[f"images {self.learn.epoch}"] = self.learn.xb[0].contiguous()
            for own in self.learn.dl.passes:
                self.notes[f"weights {self.learn.epoch} {own.member}"] = own.weights
                self.notes[f"rows {self.learn.epoch} {own.member}"] = torch.cat(own.labelled + own.unlabelled)
        if (self.learn.epoch + 1, self.learn.iter, rank() + 1) == (self.fatal, 3, world_size()):
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    torch.set_num_threads(1)
    home, witness = Path(sys.argv[1]), Witness(*map(int, sys.argv[2:]))
    models = {"regression": regression().model, "unbroken": dividemix(None).model}
    models["stored"] = dividemix(home / f"run-{rank()}", witness).model
    weights = {f"{name} {key}": value for name in models for key, value in models[name].state_dict().items()}
    tensors = {name: value.contiguous() for name, value in (weights | witness.notes).items()}
    save_file(tensors, home / f"rank-{rank()}.safetensors")
