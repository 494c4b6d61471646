"""Short runs of every method, for the tests to interrupt and to do in two processes: methods_script.py OUT"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import train_script

from noisyrep.base.ranks import rank
from noisyrep.training.callbacks import Callback
from noisyrep.training.classifier import train_classifier
from noisyrep.training.method import Method
from noisyrep.training.names import METHODS
from noisyrep.training.state import copy_state, save_state

EPOCHS = 4
OPTIONS = {"self-learning": {"tuning": 0.25}, "dwc": {"history": 2}}


class Stop(Callback):
    "Ends the run after the first step of an epoch, and otherwise notes the method's last state."

    def __init__(self, at=None):
        self.at, self.noted = at, {}

    def after_batch(self):
        if self.learn.epoch + 1 == self.at:
            raise KeyboardInterrupt

    def after_epoch(self):
        [method] = [each for each in self.learn.cbs if isinstance(each, Method)]
        self.noted = copy_state(method.state_dict()) if hasattr(type(method), "state_dict") else {}


def short_run(name, *callbacks, **changes):
    "On 35 images, so that the last batch is too short for two processes to split."
    (images, given), _ = train_script.images(35)
    verified = np.arange(35) < 17
    settings = {"epochs": EPOCHS, "batch_size": 16, "precision": "float32", "options": OPTIONS.get(name)}
    return train_classifier(
        train_script.convolutional,
        (images, np.where(verified, np.arange(35) % 3, given)),
        method=name,
        verified=verified,
        callbacks=callbacks,
        device="cpu",
        **settings | {"given": given} | changes,
    )


def outcome(name, out=None, stops=()):
    "The weights, the method's state and its flags, after interruptions in some epochs."
    for epoch in stops:
        with suppress(KeyboardInterrupt):
            short_run(name, Stop(epoch), out=out)
            raise AssertionError("the run was not interrupted")
    run = short_run(name, last := Stop(), out=out)
    flags = np.zeros(0) if run.flagged is None else run.flagged
    return {"weights": dict(run.model.state_dict()), "state": last.noted, "flags": flags}


if __name__ == "__main__":
    torch.set_num_threads(1)
    home = Path(sys.argv[1])
    found = {name: outcome(name) for name in METHODS}
    found |= {f"{name} resumed": outcome(name, home / name, [3]) for name in ("elr", "mentornet", "self")}
    save_state(home / f"rank-{rank()}.safetensors", found)
