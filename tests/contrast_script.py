"""Small self-supervised jobs, to compare one process with several: contrast_script.py OUT"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from noisyrep.base.ranks import rank
from noisyrep.data.batches import images_from_pictures
from noisyrep.data.parts import Preprocessing
from noisyrep.models.small_networks import Network
from noisyrep.training.callbacks import Callback
from noisyrep.training.classifier import train_classifier
from noisyrep.training.pretraining import pretrain_encoder

CPU = {"precision": "float32", "device": "cpu"}
LABELS = np.arange(70) % 3


def network(n_classes, norm=nn.BatchNorm2d):
    layers = nn.Conv2d(3, 4, 3, bias=False), norm(4), nn.Tanh(), nn.AvgPool2d(3), nn.Flatten()
    return Network(nn.Sequential(*layers), 16, n_classes)


def images(**steps):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 130, (70, 8, 8, 3)) + 120 * np.eye(3)[LABELS, None, None]
    return images_from_pictures(pixels.astype(np.uint8), Preprocessing(8, **steps))


class Gradients(Callback):
    "Notes each step's gradients, of all that the optimiser trains."

    def __init__(self):
        self.steps = []

    def before_step(self):
        weights = self.learn.opt.opt.param_groups[0]["params"]
        self.steps.append(torch.cat([each.grad.flatten() for each in weights]))


def jobs():
    "Two steps each. Batches of 35 fall unevenly on two ranks."
    found, shared = {}, {"epochs": 1, "optimiser": "sgd", "lr": 0.01, **CPU}
    for name in ("simclr", "moco", "regulariser"):
        witness = Gradients()
        if name == "regulariser":
            # Nothing is random or normalised in the weak view, which each rank makes alone.
            data, plain = (images(crop="centre", flip=False), LABELS), lambda k: network(k, nn.Identity)
            run = train_classifier(
                plain, data, regulariser=True, batch_size=35, callbacks=[witness], **shared
            )
            losses = run.log[["contrast_loss", "structure_loss"]]
        else:
            size = 35 if name == "simclr" else 32
            run = pretrain_encoder(
                network, images(), method=name, batch_size=size, callbacks=[witness], **shared
            )
            losses = run.log[["train_loss"]]
        found[f"{name} loss"] = torch.tensor(losses.iloc[0].tolist())
        found[f"{name} gradients"] = torch.stack(witness.steps)
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    normalising = train_classifier(
        network, (images(), LABELS), epochs=1, regulariser=True, batch_size=35, **CPU
    )
    save_file(
        jobs() | {"weights": torch.cat([each.flatten() for each in normalising.model.state_dict().values()])},
        Path(sys.argv[1]) / f"rank-{rank()}.safetensors",
    )
