"""A program that follows the README or the guide of commit 66bc077 still finds what it imports."""

from importlib import import_module
from inspect import ismodule

import pytest

# What those pages show in code or name in prose, under the module that held it. Never remove an entry.
RELEASED = {
    "noisyrep": "RobustClassifier RobustRegressor embed export find_wrong_labels fit load predictive_power "
    "pretrain probe",
    "noisyrep.app.experiment": "Experiment Setting",
    "noisyrep.app.method_experiment": "METHODS_EXPERIMENT",
    "noisyrep.app.runner": "run_experiment",
    "noisyrep.app.sweep": "sweep sweep_notebook",
    "noisyrep.data.batches": "images_from_part images_from_pictures",
    "noisyrep.data.benchmarks": "load_benchmark",
    "noisyrep.data.parts": "Preprocessing",
    "noisyrep.models.networks": "make_network",
    "noisyrep.models.representation": "layer_features",
    "noisyrep.noise.corruption": "replacement_noise",
    "noisyrep.noise.flips": "flip_noise pair_flips",
    "noisyrep.noise.instance": "instance_noise",
    "noisyrep.noise.numeric": "additive_noise",
    "noisyrep.noise.symmetric": "matrix_noise symmetric_noise",
    "noisyrep.probes.callback": "ProbeCallback",
    "noisyrep.ssl.augmentation": "strong_views",
    "noisyrep.ssl.contrastive": "info_nce moco_loss",
    "noisyrep.ssl.structure": "structure_loss",
    "noisyrep.training.apl": "APLLoss",
    "noisyrep.training.bootstrap": "BootstrapLoss",
    "noisyrep.training.ce": "CELoss",
    "noisyrep.training.classifier": "train_classifier",
    "noisyrep.training.cores": "CORESLoss",
    "noisyrep.training.elr": "ELRLoss",
    "noisyrep.training.forward": "ForwardLoss anchor_transition",
    "noisyrep.training.gce": "GCELoss",
    "noisyrep.training.loop": "train",
    "noisyrep.training.mae": "MAELoss",
    "noisyrep.training.method": "Method Recipe",
    "noisyrep.training.names": "register_method",
    "noisyrep.training.peer": "PeerLoss",
    "noisyrep.training.pretraining": "pretrain_encoder",
    "noisyrep.training.regulariser": "StructureRegulariser",
    "noisyrep.training.sce": "SCELoss",
    "noisyrep.training.schedules": "cosine_schedule",
    "noisyrep.training.stateful": "StatefulMethod",
}


@pytest.mark.parametrize("path", RELEASED)
def test_the_names_import_from_where_they_did(path):
    module = import_module(path)
    for name in RELEASED[path].split():
        # A subpackage of the same name would hide a function.
        assert not ismodule(getattr(module, name)), name
