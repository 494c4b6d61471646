"""`pretrain`, and `fit` from pretrained weights, with down-sampling, the regulariser and advice."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import command
from PIL import Image
from safetensors.numpy import load_file

import noisyrep
from noisyrep import InputError
from noisyrep.app.checkpoints import CHECKPOINTS
from noisyrep.inputs import model_files
from noisyrep.models import own_encoder
from noisyrep.tasks import separation
from noisyrep.training.folder import TrainingFolder

pytestmark = pytest.mark.usefixtures("one_thread")
TINY = {"model": "mlp", "width": 0.05, "image_size": 16, "epochs": 2}
STORED = Path(__file__).parent / "stored"


def weights(folder):
    return (folder / "model/encoder.safetensors").read_bytes()


def body_of(run):
    return {
        key[2:]: value for key, value in run._model.encoder.network.arrays.items() if key.startswith("0.")
    }


@pytest.fixture
def logs(monkeypatch):
    "The log of each training that ends."
    store, finished = TrainingFolder.store, []

    def watching(self, state):
        store(self, state)
        if state["finished"]:
            finished.append(pd.DataFrame(state["log"]))

    monkeypatch.setattr(TrainingFolder, "store", watching)
    return finished


def test_from_pretraining_to_runs_that_outlive_the_encoder(photos, tmp_path, monkeypatch, caplog, logs):
    caplog.set_level("INFO", "noisyrep")
    monkeypatch.chdir(photos / "train")
    Path("red/broken.jpg").write_text("rubbish")
    said = command("pretrain . --out enc --model mlp --width 0.05 --image-size 16 --epochs 11")
    assert "on 90 images" in said and "--encoder enc" in said and "This will take" in caplog.text
    summary = json.loads(Path("enc/summary.json").read_text())
    assert summary["skipped"][0]["id"] == "red/broken.jpg" and summary["knn_accuracy"] > 0.6
    assert pd.read_csv("enc/metrics.csv").train_loss.iloc[-1] == pytest.approx(summary["train_loss"])
    start = own_encoder.OwnEncoder.load("enc").part("body")

    frozen = noisyrep.fit(".", tmp_path / "frozen", encoder="enc")
    assert frozen.summary["n_flagged"] == 18 and len(frozen.summary["skipped"]) == 1
    assert "pretrained without labels" in frozen.report.read_text()
    tuned = noisyrep.fit(".", tmp_path / "tuned", encoder="enc", path="finetune", epochs=1, regulariser=True)
    assert {"structure_loss", "contrast_loss"} <= set(logs[-1]) and len(logs) == 2
    pd.testing.assert_frame_equal(tuned.labels, frozen.labels)
    for name, before in start.items():
        assert (body_of(frozen)[name] == before).all() and 0 < abs(body_of(tuned)[name] - before).max() < 0.01

    pd.DataFrame({"id": tuned.labels.id, "label": tuned.labels.suggested_label}).to_csv(
        "../t.csv", index=False
    )
    ranking = noisyrep.probe(".", trusted="../t.csv", encoder=["enc", tuned.folder]).set_index("encoder")
    assert ranking.n_seen.to_dict() == {"enc": 0, str(tuned.folder): 90}
    with pytest.raises(InputError, match="is an encoder"):
        noisyrep.load("enc")
    with pytest.raises(InputError, match="would be replaced"):
        noisyrep.fit(".", "enc", encoder="enc")
    with pytest.raises(InputError, match="is a run"):
        noisyrep.fit(".", tmp_path / "again", encoder=tuned.folder, path="finetune")
    shutil.rmtree("enc")
    for run in (frozen, tuned):
        predicted = noisyrep.load(run.folder).predict(photos / "test")
        assert (predicted.label == predicted.given_label).all()


@pytest.mark.parametrize("method", ["simclr", "moco"])
def test_pretraining_resumes_and_ignores_the_labels(photos, tmp_path, monkeypatch, method):
    files, options = sorted((photos / "train").glob("*/*")), TINY | {"method": method}
    unlabelled = noisyrep.pretrain(files, tmp_path / "unlabelled", **options)
    assert "knn_accuracy" not in pd.read_csv(unlabelled / "metrics.csv")
    folder = noisyrep.pretrain(files, tmp_path / "enc", **options, seed=1)
    (folder / "notes.txt").write_text("mine")
    store, epochs, earlier = TrainingFolder.store, [], weights(folder)

    def killed_once(self, state):
        store(self, state)
        epochs.append(len(state["log"]))
        if epochs == [0, 1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainingFolder, "store", killed_once)
    with pytest.raises(KeyboardInterrupt):
        noisyrep.pretrain(photos / "train", folder, **options)
    assert weights(folder) == earlier
    for _ in range(2):  # the second finds it done
        noisyrep.pretrain(photos / "train", folder, **options)
    assert epochs == [0, 1, 2] and weights(folder) == weights(unlabelled) != earlier
    assert (folder / "notes.txt").exists() and not (folder / CHECKPOINTS).exists()


def test_pretraining_refuses_before_any_work(photos, blobs, tmp_path):
    for data, options, message in [
        (blobs[0], {}, "needs images"),
        (pd.DataFrame(blobs[0]), {}, "needs images"),
        (photos / "test/red", {}, "at least 16 images"),
        (photos, {"method": "byol"}, "Use simclr or moco"),
        (photos, {"epochs": 0}, "--epochs is 0"),
        (photos, {"image_size": 4}, "--image-size is 4"),
    ]:
        with pytest.raises(InputError, match=message):
            noisyrep.pretrain(data, tmp_path / "enc", **TINY | options)
    assert not (tmp_path / "enc").exists()
    (tmp_path / "metrics.csv").write_text("mine")
    for taken in (tmp_path, shutil.copytree(STORED / "run-1", tmp_path / "run")):
        with pytest.raises(InputError, match="would be replaced"):
            noisyrep.pretrain(photos, taken, **TINY)


def test_an_encoder_of_format_1_and_a_run_of_format_3_still_open(monkeypatch):
    "They are never regenerated: they stand for those that users have."
    new = STORED / "run-2/new"
    features = noisyrep.embed(new, encoder=STORED / "encoder-1")[0]
    assert np.allclose(features, np.loadtxt(STORED / "encoder-1/features.csv", delimiter=","), atol=1e-3)
    predicted, expected = (
        noisyrep.load(STORED / "run-3").predict(new),
        pd.read_csv(STORED / "run-3/predictions.csv"),
    )
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-3)
    monkeypatch.setattr(own_encoder, "ENCODER_FORMAT", 0)
    monkeypatch.setattr(model_files, "MODEL_FORMAT", 2)
    for newer in ("encoder-1", "run-3"):
        with pytest.raises(InputError, match="Upgrade"):
            noisyrep.embed(new, encoder=STORED / newer)


def test_an_encoder_of_format_2_keeps_its_range_of_deep_pixels():
    dim = Image.fromarray(np.arange(400, 656, dtype=np.uint16).reshape(16, 16))
    features = noisyrep.embed([dim], encoder=STORED / "encoder-2")[0]
    assert np.allclose(features, np.loadtxt(STORED / "encoder-2/features.csv", delimiter=","), atol=1e-3)


def test_a_transformer_is_fine_tuned_on_the_frozen_path_s_corrections(photos, encoder, tmp_path, logs):
    copy = shutil.copytree(encoder, tmp_path / "dino")
    frozen = noisyrep.fit(photos, tmp_path / "frozen", encoder=copy, image_size=28)
    options = {"path": "finetune", "image_size": 30, "epochs": 2}
    run = noisyrep.fit(photos, tmp_path / "run", encoder=copy, **options)
    pd.testing.assert_frame_equal(run.labels, frozen.labels)
    assert len(logs) == 1 and logs[0].train_loss.max() < 0.3  # the given labels would cost 0.5 at least
    assert run.summary["test_accuracy"] == 1 and str(run.summary["warnings"]).count("multiple of 14") == 1
    assert str(tmp_path) not in (run.folder / "model/model.json").read_text()
    name = "embeddings.patch_embeddings.projection.weight"
    assert 0 < abs(body_of(run)[f"model.{name}"] - load_file(copy / "model.safetensors")[name]).max() < 1e-3

    same = noisyrep.fit(photos, tmp_path / "same", model=copy, **options)
    before = run.predict(photos / "test")
    shutil.rmtree(copy)
    pd.testing.assert_frame_equal(noisyrep.load(same.folder).predict(photos / "test"), before)


def test_a_named_method_fine_tunes_on_the_labels_as_given(photos, encoder, tmp_path, logs):
    options = {"path": "finetune", "method": "ce", "image_size": 28, "epochs": 1, "regulariser": True}
    run = noisyrep.fit(photos, tmp_path / "run", encoder=encoder, **options)
    assert len(logs) == 3 and all("structure_loss" in log and "contrast_loss" not in log for log in logs)
    assert run.summary["settings"]["training"]["judge"] == "halves" and run.summary["test_accuracy"] == 1


def test_augmentation_on_the_frozen_path_leaves_the_encoder_alone(
    photos, encoder, tmp_path, monkeypatch, logs
):
    monkeypatch.chdir(tmp_path)
    said = command(
        f"fit photos --out run --encoder {encoder} --image-size 28 --augment --method ce --epochs 2"
    )
    run, name = noisyrep.load("run"), "embeddings.patch_embeddings.projection.weight"
    assert (body_of(run)[f"model.{name}"] == load_file(encoder / "model.safetensors")[name]).all()
    assert "accuracy 100.0%" in said and run.summary["n_flagged"] == 18 and run.summary["settings"]["augment"]
    assert [len(log) for log in logs] == [2] and logs[0].train_loss.min() > 0.4
    noisyrep.fit(photos, "again", encoder="run")  # its features have memorised nothing


def test_the_regulariser_from_scratch_with_and_without_a_guide(photos, encoder, blobs, tmp_path, logs):
    options = {"path": "scratch", "regulariser": True, **TINY, "epochs": 1}
    noisyrep.fit(photos, tmp_path / "run", **options)
    assert logs[-1].contrast_loss[0] > 0
    run = noisyrep.fit(photos, tmp_path / "run", encoder=encoder, **options)
    assert "contrast_loss" not in logs[-1] and logs[-1].structure_loss[0] > 0
    assert run.summary["settings"]["training"]["encoder"]["name"] == "a local encoder"
    table = pd.DataFrame(np.tile(blobs[0], 21)[:60]).add_prefix("c").assign(label=blobs[2][:60])
    run = noisyrep.fit(table, tmp_path / "run", **options | {"image_size": None})
    assert logs[-1].structure_loss[0] > 0 and "structure regulariser" in run.report.read_text()


@pytest.fixture
def lopsided(tmp_path):
    "Three classes, of which two carry the third's label nearly half of the time."
    rng, truth = np.random.default_rng(0), np.arange(300) % 3
    given = np.where(np.arange(300) % 25 < 12, 0, truth)
    np.savez(
        tmp_path / "f.npz", features=9 * np.eye(3, 101)[truth] + rng.normal(size=(300, 101)), labels=given
    )
    return tmp_path / "f.npz"


def test_down_sampling_is_advised_and_judges_every_row(lopsided, tmp_path, logs):
    plain = noisyrep.fit(lopsided, tmp_path / "plain")
    [tip] = plain.summary["advice"]["also"]
    command(
        tip["command"].removeprefix("noisyrep").replace("DATA", str(lopsided)).replace("RUN", str(tmp_path))
    )
    balanced = noisyrep.load(tmp_path)
    pd.testing.assert_frame_equal(balanced.labels, plain.labels)
    assert (plain.summary["n_fitted"], balanced.summary["n_fitted"]) == (300, 3 * 52)
    assert balanced.summary["settings"]["down_sample"] and not balanced.summary["advice"]["also"]
    trained = noisyrep.fit(lopsided, tmp_path / "run", path="scratch", width=0.1, epochs=1, down_sample=True)
    assert len(trained._model.encoder.network.arrays["seen"]) == 3 * 52 and len(trained.labels) == 300


def test_down_sampling_to_a_class_of_one(lopsided, tmp_path):
    stored = np.load(lopsided)
    np.savez(lopsided, features=stored["features"], labels=[7, *stored["labels"][1:]])
    run = noisyrep.fit(lopsided, tmp_path / "run", down_sample=True)
    assert run.summary["n_fitted"] == 4 and "only 1 of each label, as '7'" in run.summary["warnings"][0]
    with pytest.raises(InputError, match="leave out --down-sample"):
        noisyrep.fit(lopsided, tmp_path / "run", path="scratch", down_sample=True)


def test_a_fault_in_the_advice_does_not_cost_the_run(lopsided, tmp_path, monkeypatch):
    monkeypatch.setattr(separation, "class_separation", lambda *_: 1 / 0)
    run = noisyrep.fit(lopsided, tmp_path / "run")
    assert run.summary["advice"] is None and 'id="advice"' not in run.report.read_text()


def test_two_networks_from_one_pretrained_start_are_no_twins(photos, tmp_path):
    encoder = noisyrep.pretrain(photos, tmp_path / "encoder", **TINY)
    run = noisyrep.fit(photos, tmp_path / "run", path="finetune", encoder=encoder, method="jocor", epochs=1)
    arrays = run._model.encoder.network.arrays
    assert not any(np.array_equal(value, arrays[f"1.{key}"]) for key, value in body_of(run).items())
