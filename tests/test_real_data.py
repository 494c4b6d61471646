"""Checks on CIFAR and on published encoders, which run where the data or a download is allowed."""

import os
import tarfile

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_sample_images
from sklearn.metrics import f1_score

import noisyrep

downloads = pytest.mark.skipif(
    not os.environ.get("NOISYREP_DOWNLOADS"), reason="set NOISYREP_DOWNLOADS=1 to fetch encoders"
)


@pytest.mark.parametrize(
    ("name", "column", "accuracy", "f1", "rate_error"),
    [("cifar10", "worst", 0.947, 0.955, 0.025), ("cifar100", "symmetric40", 0.615, 0.87, 0.05)],
)
def test_targets_on_strong_and_weak_features(real_data, tmp_path, name, column, accuracy, f1, rate_error):
    train, test, labels = (real_data / f"{name}-{part}" for part in ("train.npz", "test.npz", "labels.csv"))
    run = noisyrep.fit(train, tmp_path / "run", labels=labels, label_column=column, test=test)
    wrong = run.labels.given_label != run.labels.id.map(pd.read_csv(labels, dtype=str).set_index("id").clean)
    assert run.summary["test_accuracy"] >= accuracy and f1_score(wrong, run.labels.flagged) >= f1
    assert run.summary["noise_rate"] == pytest.approx(wrong.mean(), abs=rate_error)


@downloads
def test_the_default_encoder_on_real_images(real_data, tmp_path):
    with tarfile.open(real_data / "cifar10-images.tar.gz") as archive:
        archive.extractall(
            tmp_path, [m for m in archive if "/test/" in m.name and m.isfile()][::8], filter="data"
        )
    features, ids = noisyrep.embed(tmp_path / "cifar10-images/test")
    assert features.shape == (250, 384)
    classes = np.array([name.partition("/")[0] for name in ids])
    assert (
        noisyrep.RobustClassifier().fit(features[::2], classes[::2]).score(features[1::2], classes[1::2])
        > 0.8
    )


@downloads
@pytest.mark.parametrize(("name", "width"), [("facebook/dinov2-small", 384), ("resnet18.a1_in1k", 512)])
def test_encoders_by_name_see_through_a_mirror(name, width):
    temple, flower = load_sample_images().images
    features, _ = noisyrep.embed(np.array([temple, temple[:, ::-1], flower]), encoder=name)
    similarity = np.corrcoef(features)[0]
    assert features.shape == (3, width) and similarity[1] > similarity[2] + 0.3
