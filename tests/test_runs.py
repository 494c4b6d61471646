"""Run folders and the feature cache, through the Python interface."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import noisyrep
from noisyrep import InputError
from noisyrep.models import encoder as encoder_module


@pytest.fixture
def features(blobs, tmp_path):
    np.savez(tmp_path / "f.npz", features=blobs[0], labels=blobs[2])
    return tmp_path / "f.npz"


@pytest.fixture
def embedded(monkeypatch):
    "Counts the images that reach the network, without the repeats that pad a batch."
    counts, network = [], encoder_module._Embedder.network

    def counting(self):
        return lambda pixels: counts.append(len({x.tobytes() for x in pixels})) or network(self)(pixels)

    monkeypatch.setattr(encoder_module._Embedder, "network", counting)
    return counts


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_failed_run_leaves_the_earlier_one_whole(features, tmp_path, monkeypatch):
    run = noisyrep.fit(features, tmp_path / "run")
    (run.folder / "notes.txt").write_text("mine")
    before = snapshot(run.folder)

    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("noisyrep.inputs.model_files.save", disk_full)
        noisyrep.fit(features, run.folder, seed=1)
    assert snapshot(run.folder) == before

    assert noisyrep.fit(features, run.folder, seed=1).summary["settings"]["seed"] == 1
    assert (run.folder / "notes.txt").read_text() == "mine"
    noisyrep.fit(features, run.folder)
    assert snapshot(run.folder) == before


def test_inputs_are_never_overwritten(features, tmp_path):
    run = noisyrep.fit(features, tmp_path / "run")
    with pytest.raises(InputError, match="is an input"):
        noisyrep.fit(features, run.folder, labels=run.folder / "labels.csv", label_column="suggested_label")
    with pytest.raises(InputError, match="would replace"):
        run.predict(features, run.folder / "labels.csv")


def test_the_model_folder_is_enough_and_a_newer_one_is_refused(features, blobs, tmp_path):
    shutil.copytree(noisyrep.fit(features, tmp_path / "run").folder / "model", tmp_path / "deployed/model")
    assert (noisyrep.load(tmp_path / "deployed").predict(blobs[0]).label == blobs[1]).all()
    with pytest.raises(InputError, match="takes 5 features"):
        noisyrep.load(tmp_path / "deployed").predict(blobs[0][:, :4])
    path = tmp_path / "deployed/model/model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        noisyrep.load(tmp_path / "deployed")


def test_a_run_of_format_1_still_opens():
    "The stored run is never regenerated: it stands for those that users have."
    stored = Path(__file__).parent / "stored/run-1"
    run, expected = noisyrep.load(stored), pd.read_csv(stored / "predictions.csv", dtype={"id": str})
    pd.testing.assert_frame_equal(run.predict(stored / "new.csv"), expected, check_dtype=False, atol=1e-4)
    assert run.labels.flagged.sum() == run.summary["n_flagged"] > 0


def test_predict_takes_paths_images_and_arrays(photos, encoder, tmp_path):
    run = noisyrep.fit(photos, tmp_path / "run", encoder=encoder)
    assert run.summary["classes"] == ["blue", "green", "red"] and run.summary["test_accuracy"] == 1
    paths = sorted((photos / "test").glob("*/*"))[::10]
    images = [Image.open(path) for path in paths]
    for data in (paths, list(map(str, paths)), images, np.array(images)):
        assert run.predict(data).label.tolist() == ["blue", "green", "red"]
    for one in (paths[2], images[2], np.array(images[2])):
        assert run.predict(one).label.tolist() == ["red"]
    assert run.predict(Image.new("RGB", (9, 9), "white")).unfamiliar[0] == 1


def test_a_table_of_image_paths(photos, encoder, tmp_path):
    paths = [path.relative_to(photos) for path in sorted((photos / "train").glob("*/*"))]
    rows = [(path, path.parent.name) for path in paths] + [("train/gone.png", "red")]
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(photos / "list.csv", index=False)
    summary = noisyrep.fit(photos / "list.csv", tmp_path / "run", encoder=encoder).summary
    assert summary["n_flagged"] == 18
    assert summary["skipped"] == [{"id": "train/gone.png", "reason": "there is no such file"}]


def test_the_cache_follows_content_and_settings(photos, encoder, embedded, precision):
    first, ids = noisyrep.embed(photos / "test", encoder=encoder)
    (photos / "test" / ids[0]).rename(photos / "test/blue/a.png")
    Image.new("RGB", (24, 20)).save(photos / "test" / ids[1])
    second, _ = noisyrep.embed(photos / "test", encoder=encoder)
    assert sum(embedded) == 31
    assert (first == second).all(axis=1).tolist() == [True, False] + [True] * 28
    noisyrep.embed(photos / "test", encoder=encoder, image_size=28)
    assert sum(embedded) == 61


def test_an_interrupted_run_repeats_nothing(photos, encoder, embedded, monkeypatch):
    look_up = encoder_module._Embedder.look_up

    def interrupted(self, picture):
        if picture.parent.name == "red":
            raise KeyboardInterrupt
        return look_up(self, picture)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoder_module._Embedder, "look_up", interrupted)
        noisyrep.embed(photos / "train", encoder=encoder)
    assert 0 < sum(embedded) < 90
    noisyrep.embed(photos / "train", encoder=encoder)
    assert sum(embedded) == 90


def test_a_cache_that_cannot_be_written_is_done_without(photos, encoder, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cache").write_text("a file in the way")
    assert len(noisyrep.embed(photos / "test", encoder=encoder)[0]) == 30
    assert caplog.text.count("without the feature cache") == 1


def test_without_weights_or_network_the_message_names_the_way_out(cli, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "pass it as --encoder" in cli("embed", photos / "test", "--out", "f.npz", status=2).stderr
