"""Groups, a user's probabilities, class weights, outliers and dates, through `fit` and `export`."""

import numpy as np
import pandas as pd
import pytest
from conftest import command
from PIL import Image
from samples import PETS, customers, in_order, mixture, saved
from scipy.special import softmax
from sklearn.metrics import f1_score, recall_score

import noisyrep
from noisyrep import InputError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table_of(x, labels):
    return pd.DataFrame(x.round(4)).add_prefix("f").assign(label=labels)


def flags(line):
    command(f"fit {line} --out run")
    return pd.read_csv("run/labels.csv").sort_values("id").flagged


@pytest.mark.parametrize("place", ["table", "label file", "feature file"])
def test_a_group_column_wherever_it_stands(place):
    x, given, truth, owner = customers()
    names = np.char.add("c", owner.astype(str))
    saved(table_of(x, PETS[given]).assign(customer=names), "t.csv")
    saved({"id": range(len(x)), "label": PETS[given], "customer": names}, "labels.csv")
    np.savez("x.npz", features=x, labels=PETS[given], customer=names)
    np.save("x.npy", x)
    data = {"table": "t.csv", "label file": "x.npy --labels labels.csv", "feature file": "x.npz"}[place]
    assert f1_score(given != truth, flags(f"{data} --group-column customer")) > 0.8
    with pytest.raises(InputError, match="--group-column"):
        noisyrep.fit("t.csv", "other", group_column="client")


def test_a_group_column_for_numbers():
    x, given, truth, owner = customers()
    values = x[:, :3].sum(axis=1) + 12 * (given != truth)
    saved(table_of(x, values.round(3)).assign(customer=owner), "t.csv")
    assert f1_score(given != truth, flags("t.csv --task regression --group-column customer")) > 0.8


def test_frames_of_a_clip_do_not_vouch_for_each_other(encoder, tmp_path):
    rng = np.random.default_rng(0)
    for clip in range(60):
        colour = np.array([(170, 70, 70), (70, 70, 170)][clip % 2])
        scene = Image.fromarray((colour + rng.integers(-60, 60, (3, 3, 3))).astype("u1")).resize((64, 60))
        (folder := tmp_path / "frames" / PETS[(clip + (clip % 5 == 0)) % 2]).mkdir(
            parents=True, exist_ok=True
        )
        for step in range(4):
            scene.crop((step, 0, step + 60, 60)).save(folder / f"{clip}_{step}.png")
    labels = noisyrep.fit("frames", "run", encoder=encoder).labels
    assert f1_score(labels.id.str.extract(r"(\d+)_")[0].astype(int) % 5 == 0, labels.flagged) > 0.9


def weak_features_and_good_probabilities():
    x, given, truth = mixture(600, [1 / 3] * 3, noise=0.2, apart=0.15)
    p = softmax(4 * np.eye(3)[truth] + np.random.default_rng(1).normal(size=(600, 3)), axis=1)
    saved(table_of(x, PETS[given]), "t.csv")
    return pd.DataFrame(p, columns=PETS).reset_index(names="id"), given != truth


def test_probabilities_are_matched_by_id_and_by_class():
    p, wrong = weak_features_and_good_probabilities()
    table = pd.read_csv("t.csv")
    saved(table.assign(label=table.label.mask(table.index == 0, "hrae")), "t.csv")
    p = (0.9 * p[PETS]).assign(id=p.id.astype(float), yak=0.1)
    p.loc[len(p)] = p.sum()
    saved(
        p.sample(frac=1, random_state=0)[["vole", "id", "hare", "yak", "lynx"]], "p.csv", sep=";", decimal=","
    )
    assert f1_score(wrong, flags("t.csv --pred-probs p.csv")) > 0.93


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.drop(columns="id"), "no column 'id'"),
        (lambda p: p.drop(columns="vole"), "vole"),
        (lambda p: p[:100], "lacks most"),
        (lambda p: p.assign(id=p.id + 1), "says nothing"),
        (lambda p: p.assign(id=p.id // 2), "several rows"),
        (lambda p: p.assign(hare=p.hare - 3), "softmax"),
    ],
)
def test_probabilities_that_cannot_be_matched_are_refused(spoil, message):
    saved(spoil(weak_features_and_good_probabilities()[0]), "p.csv")
    with pytest.raises(InputError, match=message):
        noisyrep.fit("t.csv", "run", pred_probs="p.csv")


def test_probabilities_of_a_model_that_learned_the_labels():
    def fit(apart):
        x, given, _ = mixture(600, [1 / 3] * 3, noise=0.2, apart=apart)
        saved((0.01 + 0.97 * pd.get_dummies(PETS[given])).reset_index(names="id"), "p.csv")
        return noisyrep.fit(saved(table_of(x, PETS[given]), "t.csv"), "run", pred_probs="p.csv")

    with pytest.raises(InputError, match="trained on them"):
        fit(apart=2)
    assert any("hides the wrong labels" in text for text in fit(apart=0.15).summary["warnings"])


def test_balanced_class_weights_are_stored_with_the_model():
    x, given, truth = mixture(1500, [0.93, 0.07], noise=0.02, apart=0.4)
    saved(table_of(x, PETS[given]), "t.csv")
    command("fit t.csv --out plain")
    command("fit t.csv --out even --class-weight balanced")
    plain, even = (noisyrep.load(run).predict("t.csv").label == "lynx" for run in ("plain", "even"))
    assert recall_score(truth, even) > recall_score(truth, plain) + 0.2


def test_outliers_are_shown_and_keep_their_labels():
    x, given, truth = mixture(600, [1 / 3] * 3, noise=0.1)
    x[:6] = 12 * np.random.default_rng(1).normal(size=(6, 8))
    run = noisyrep.fit(saved(table_of(x, PETS[given]), "t.csv"), "run")
    assert in_order(run).outlier[:6].all() and run.summary["n_outliers"] == run.labels.outlier.sum()
    assert 'id="outliers"' in run.report.read_text()
    command("export run --out clean.csv --mode confident")
    clean = pd.read_csv("clean.csv").sort_values("id").label.to_numpy()
    assert (clean[:6] == PETS[given[:6]]).all() and (clean[6:] == PETS[truth[6:]]).mean() > 0.98


def test_a_model_of_inputs_that_say_nothing_judges_no_new_label():
    x, given, _ = mixture(300, [0.5, 0.5], apart=0)
    run = noisyrep.fit(saved(table_of(x, PETS[given]), "t.csv"), "run")
    assert run.summary["noise_basis"] == "none" and noisyrep.load("run").predict("t.csv").p_wrong.isna().all()


def test_a_date_gives_its_local_hour_and_weekday():
    when = pd.Timestamp("2023-01-01") + pd.to_timedelta(
        np.random.default_rng(0).integers(17_000, size=900), "h"
    )
    table = pd.DataFrame({"when": when, "label": np.where(when.hour < 7, "night", "day")})
    table.loc[when.day_of_week >= 5, "label"] = "weekend"
    table["when"] = when.astype(str) + np.array(["+09:00", "-08:00"])[np.arange(900) % 2]
    run = noisyrep.fit(saved(table[:700], "t.csv"), "run", test=saved(table[700:], "test.csv"))
    assert run.summary["test_accuracy"] > 0.93
