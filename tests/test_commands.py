import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_images_from_fit_to_predict(cli, photos, encoder, tmp_path):
    (photos / "train/red/broken.jpg").write_bytes(b"\xff\xd8\xff\xe0 cut short")
    result = cli("fit", photos / "train", "--test", photos / "test", "--encoder", encoder, "--out", "run")
    assert "Test accuracy 100.0%" in result.stdout and "broken.jpg" in result.stderr

    labels, summary = (
        read(tmp_path / "run/labels.csv"),
        json.loads((tmp_path / "run/summary.json").read_text()),
    )
    assert list(labels) == [
        "id",
        "given_label",
        "suggested_label",
        "p_wrong",
        "p_suggested",
        "flagged",
        "suspect",
        "outlier",
    ]
    assert labels.flagged.tolist() == ["true"] * 18 + ["false"] * 72
    assert (labels.suggested_label == labels.id.str.extract(r"/(\w+)-")[0]).all()
    assert (summary["format_version"], summary["n_examples"], summary["n_flagged"]) == (1, 90, 18)
    assert summary["noise_rate"] == pytest.approx(0.2, abs=0.01)
    assert {"true": "red", "given": "green", "p": pytest.approx(0.2, abs=0.02)} in summary["transition"]
    assert [entry["id"] for entry in summary["skipped"]] == ["red/broken.jpg"]
    assert {path.suffix for path in (tmp_path / "run/model").rglob("*.*")} == {".json", ".safetensors"}

    cli("predict", "run", photos / "test", "--out", "new.csv", "--probabilities")
    new = read(tmp_path / "new.csv")
    assert list(new)[:6] == ["id", "label", "confidence", "unfamiliar", "given_label", "p_wrong"]
    assert (new.label == new.given_label).all()
    assert new[["prob_blue", "prob_green", "prob_red"]].astype(float).sum(axis=1).tolist() == pytest.approx(
        [1] * 30, abs=1e-4
    )


def test_a_model_fitted_on_embedded_features_takes_images(cli, photos, encoder, tmp_path):
    cli("embed", photos / "train", "--encoder", encoder, "--image-size", 28, "--out", "train.npz")
    assert np.load(tmp_path / "train.npz")["features"].shape == (90, 32)
    cli("fit", "train.npz", "--out", "run")
    cli("predict", "run", photos / "test", "--out", "new.csv")
    new = read(tmp_path / "new.csv")
    assert (new.label == new.given_label).all()


def test_label_and_trusted_files(cli, blobs, tmp_path):
    x, truth, given = blobs
    np.save(tmp_path / "x.npy", x)
    pd.DataFrame({"row": range(300), "crowd": given})[::-1].to_csv(tmp_path / "given.csv", index=False)
    (tmp_path / "a.csv").write_text(f"id,label\n0,{truth[0]}\n")
    (tmp_path / "b.csv").write_text("row,label,decision\n1,,drop\n")
    flags = "--labels given.csv --label-column crowd --id-column row --trusted a.csv --trusted b.csv"
    cli("fit", "x.npy", *flags.split(), "--out", "run")
    labels = read(tmp_path / "run/labels.csv").set_index("id")
    assert labels.loc["0"].tolist() == [given[0], truth[0], "1", "1", "true", "true", "false"]
    assert "1" not in labels.index and (labels.suggested_label == truth[labels.index.astype(int)]).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere --out run", "no file or folder nowhere"),
        ("fit x.npy --out run", "has no labels"),
        ("fit x.npy --out x.npy", "is a file"),
        ("fit x.npy", "Missing option '--out'"),
        ("predict . x.npy --out p.csv", "not a run folder"),
    ],
)
def test_bad_input_ends_with_status_2(cli, tmp_path, command, message):
    np.save(tmp_path / "x.npy", np.eye(4))
    result = cli(*command.split(), status=2)
    assert message in result.stderr and result.stderr.count("Error") == 1
    assert not result.stdout and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import noisyrep, noisyrep.cli.commands", "numpy pandas sklearn torch"),
        ("import noisyrep.app.demo as d; d.run_demo(d.Path('run'))", "torch fastai transformers onnxruntime"),
    ],
)
def test_heavy_libraries_stay_unloaded(code, absent, tmp_path):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert "noisyrep" in loaded and not set(absent.split()) & set(loaded)
