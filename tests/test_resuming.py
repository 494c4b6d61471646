"""A stored result is reused only with the same data, model and settings."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch_geometric.data import Data

import noisyrep
from noisyrep import InputError
from noisyrep.app import corrected_labels
from noisyrep.app.checkpoints import checkpoint_name, plan_text
from noisyrep.app.experiment import Experiment, Setting
from noisyrep.app.sweep import sweep
from noisyrep.app.training_plan import plan_for
from noisyrep.data.batches import images_from_pictures
from noisyrep.data.labelled import Labelled
from noisyrep.data.parts import Preprocessing
from noisyrep.inputs.config import FitConfig
from noisyrep.inputs.reading import read_examples
from noisyrep.training.classifier import train_classifier
from noisyrep.training.identity import data_identity
from noisyrep.training.loop import train

pytestmark = pytest.mark.usefixtures("one_thread")
STORED = Path(__file__).parent / "stored"
X, Y = torch.arange(400.0).reshape(200, 2) / 400, torch.arange(200) % 2


def trained(out, x=X, dropout=0.1, loss="ce", **more):
    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(2, 2))
    return train(model, (x, Y), epochs=1, loss=loss, out=out, device="cpu", **more)


def scaled(factor):
    return lambda outputs, targets: factor * nn.functional.cross_entropy(outputs, targets)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({}, {"x": X.index_fill(0, torch.tensor(1), 0)}, "the inputs"),
        ({}, {"dropout": 0.5}, r"model.0.p \('0.1' there, '0.5' here\)"),
        (
            {"loss": nn.CrossEntropyLoss()},
            {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
            "loss.label_sm",
        ),
        ({"loss": nn.CrossEntropyLoss()}, {"loss": nn.CrossEntropyLoss(torch.ones(2))}, "the loss.weight"),
        ({"loss": scaled(1)}, {"loss": scaled(2)}, "loss.factor"),
        ({"loss": lambda a, _: a.mean()}, {"loss": lambda a, _: a.sum()}, "the code of loss"),
        (*({"optimiser": partial(torch.optim.Adam, betas=[b, 0.9])} for b in (0.5, 0.9)), "optimiser.betas"),
    ],
)
def test_a_training_resumes_only_itself(first, second, named, tmp_path):
    assert trained(tmp_path, **first).log.equals(trained(tmp_path, **first).log)
    with pytest.raises(InputError, match=f"differs in {named}"):
        trained(tmp_path, **second)


def test_other_verified_rows_are_another_training(tmp_path):
    run = partial(train_classifier, partial(nn.Linear, 2), (X, Y), epochs=1, out=tmp_path, device="cpu")
    run()
    with pytest.raises(InputError, match="differs in the trusted rows"):
        run(verified=np.arange(200) < 9)


def test_a_training_spares_files_that_took_the_place_of_its_own(tmp_path):
    trained(tmp_path)
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(InputError, match="would be replaced"):
        trained(tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"


def test_edge_features_and_augmentation_are_part_of_the_data():
    def graphs(weight):
        return [Data(torch.ones(2, 1), torch.tensor([[0], [1]]), torch.tensor([weight]), y=torch.ones(1))]

    def images(flip):
        return images_from_pictures(np.zeros((1, 8, 8, 3), np.uint8), Preprocessing(8, flip=flip)), [0]

    for make in (graphs, images):
        first, again, other = (data_identity([Labelled(make(each))]) for each in (True, True, False))
        assert first == again != other


def test_a_fit_that_was_stopped_in_format_1_goes_on(tmp_path, caplog):
    "The stored folder is never regenerated: it stands for those that users have."
    caplog.set_level("INFO", "noisyrep")
    truth, folder = np.arange(24) % 2, shutil.copytree(STORED / "stopped-fit-1", tmp_path / "run")
    np.savez(tmp_path / "f.npz", features=np.c_[truth * 4, np.arange(24) % 5].astype(float), labels=truth)
    noisyrep.fit(tmp_path / "f.npz", folder, path="scratch", width=0.02, epochs=2, device="cpu")
    assert caplog.text.count("Resuming after epoch 1 of 2") == 1


def test_a_fine_tuning_goes_on_although_the_head_has_changed(photos, encoder, tmp_path, monkeypatch):
    "A release may correct a label otherwise, which must not cost the epochs so far."
    tune = partial(
        noisyrep.fit,
        photos / "train",
        tmp_path / "run",
        path="finetune",
        encoder=encoder,
        epochs=2,
        image_size=28,
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("noisyrep.app.pipeline.finish", lambda *_: 1 / 0)
        tune()
    stored = {*tmp_path.glob("run/.noisyrep-checkpoints/*/")}

    def otherwise(*given, usual=corrected_labels._corrections):
        return replace(labels := usual(*given), given=np.roll(labels.given, 1))

    monkeypatch.setattr(corrected_labels, "_corrections", otherwise)
    monkeypatch.setattr(
        "noisyrep.app.pipeline.finish", lambda *_: {*tmp_path.glob("run/.noisyrep-checkpoints/*/")}
    )
    assert len(stored) == 1 and tune() == stored


def test_checkpoints_of_images_keep_their_released_name():
    "The name is the one that the first release gave."
    config = FitConfig(None, "", path="scratch", model="mlp", epochs=3, width=0.5)
    plan = plan_for(read_examples(np.zeros((2, 16, 16, 3), np.uint8)), config)
    assert checkpoint_name(plan_text(plan), (False, 0, 2), np.arange(2)) == "8ca07396ec2a62d1"


def reading(calls, name, **options):
    def measure(run):
        calls.append(run.seed)
        return {"value": int((run.setting.data / name).read_text())}

    return Experiment(
        "toy", {"smoke": {}}, lambda p: [Setting("a", options, data=p["data"])], measure, uses_gpu=False
    )


@pytest.mark.parametrize("options", [{}, {"dataset": "dogcat"}])
def test_a_result_follows_its_data_and_refuses_other(options, tmp_path):
    for folder, value in (("first", "1"), ("moved", "1"), ("other", "2")):
        (tmp_path / folder / "dogcat").mkdir(parents=True)
        (tmp_path / folder / "dogcat/value").write_text(value)
    if options:
        (tmp_path / "moved/another-benchmark").touch()
    toy, out = reading(calls := [], "dogcat/value", **options), tmp_path / "first/out"
    for folder in ("first", "first", "moved"):
        assert sweep(toy, out, data=tmp_path / folder).table.value.tolist() == [1] and len(calls) == 1
    with pytest.raises(InputError, match="came from other data"):
        sweep(toy, out, data=tmp_path / "other")


def test_an_experiment_of_format_1_goes_on(tmp_path):
    "The stored folder is never regenerated: it stands for those that users have."
    out = shutil.copytree(STORED / "experiment-1", tmp_path / "out")
    (tmp_path / "value").write_text("9")
    results = sweep(reading(calls := [], "value"), out, parameters={"seeds": 2}, data=tmp_path)
    assert calls == [1] and pd.read_csv(out / "results.csv").value.tolist() == [8]
    assert results.figure("plot", lambda *_: None).data == (out / "plot.png").read_bytes()
