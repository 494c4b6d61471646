"""A run says what is known of the noise, and no more."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import command
from safetensors.numpy import load_file
from samples import PETS, in_order, pets, saved
from sklearn.metrics import average_precision_score, roc_auc_score

import noisyrep
from noisyrep import InputError, RobustClassifier

TABLE, TRUTH = pets()
WRONG = TABLE.label.to_numpy() != TRUTH


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_inputs_that_say_nothing_give_no_rate():
    saved(TABLE[["d", "label"]], "t.csv")
    said, run = command("fit t.csv --out run"), noisyrep.load("run")
    assert "unknown how many" in said and "Advice" not in said and "%" not in said
    assert (run.summary["noise_rate"], run.summary["noise_range"], run.summary["advice"]) == (
        None,
        [0, 1],
        None,
    )
    assert run.labels.p_wrong.isna().all() and "audit" in set(run.queue.part)
    fitted = RobustClassifier().fit(TABLE[["d"]], TABLE.label)
    assert fitted.noise_rate_ is None and np.isnan(fitted.p_wrong_).all() and not fitted.suspect_.any()


def test_errors_of_a_rule_are_suspects_and_an_audit_finds_them():
    x = np.random.default_rng(0).normal(size=(800, 12))
    truth, given = (
        (x[:, 0] > 0) * 1,
        (x[:, :2].sum(axis=1) + np.random.default_rng(1).normal(0, 0.5, 800) > 0) * 1,
    )
    np.savez("x.npz", features=x, labels=given)
    first = noisyrep.fit("x.npz", "run")
    assert (
        first.summary["noise_basis"] == "model"
        and first.summary["n_suspect"] > first.summary["n_flagged"] + 20
    )
    assert (first.queue.part == "errors").sum() > first.summary["n_flagged"]
    trusted = saved({"id": range(100), "label": truth[:100], "source": "audit"}, "trusted.csv")
    run = noisyrep.fit("x.npz", "run", trusted=trusted)
    low, high = run.summary["noise_range"]
    assert run.summary["noise_basis"] == "audit" and low < (given != truth).mean() < high < low + 0.25
    assert (in_order(run).flagged == (given != truth)).mean() > 0.87
    assert (run.predict(x).label.astype(int) == truth).mean() > 0.87
    with pytest.raises(InputError, match="audit needs"):
        RobustClassifier().fit(x, given, audit=np.ones(800, bool))


def test_columns_that_give_the_label_away():
    codes = np.searchsorted(PETS, TABLE.label)
    run = noisyrep.fit(TABLE.assign(code=codes), "run")
    assert {"name": "code", "kind": "copy of the label"} in run.summary["settings"]["columns"]
    assert (in_order(run).flagged == WRONG).all() and len(run.predict(TABLE)) == 240
    scored = TABLE.assign(score=10 * codes + np.random.default_rng(0).random(240))
    run = noisyrep.fit(scored, "run")
    assert run.summary["sole_predictors"] == ["score"] and in_order(run).suspect[WRONG].all()
    assert run.summary["noise_range"][1] > WRONG.mean() - 0.01
    assert (in_order(noisyrep.fit(scored, "run", ignore_column="Score")).flagged == WRONG).all()
    with pytest.raises(InputError, match="--ignore-column"):
        noisyrep.fit(TABLE, "run", ignore_column="score")


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_model_holds_no_training_row(task):
    x = np.random.default_rng(0).normal(size=(300, 4))
    radius = np.hypot(x[:, 0], x[:, 1])
    np.savez("x.npz", features=x, labels=radius if task == "regression" else radius < 1.2)
    run = noisyrep.fit("x.npz", "run", task=task)
    arrays = load_file(run.folder / "model/head.safetensors")
    assert len(arrays["feature_map.landmarks"])
    for name in (name for name in arrays if name.endswith(("landmarks", "anchors"))):
        part = name.partition(".")[0].replace("familiarity", "feature_map")
        points = arrays[name] * arrays[f"{part}.unit"] + arrays[f"{part}.centre"]
        assert np.abs(points[:, None] - x).max(axis=2).min() > 0.02


def test_metrics_on_the_test_data():
    train, test = (
        own[["c", "d"]].assign(label=np.where(own.label == "vole", "ill", "well"))
        for own in (TABLE, pets(seed=1)[0])
    )
    run = noisyrep.fit(train, "run", test=test)
    found, ill = run.predict(test, probabilities=True), test.label == "ill"
    right, metrics = found.label == test.label, run.summary["metrics"]
    assert metrics["balanced_accuracy"] == pytest.approx((right[ill].mean() + right[~ill].mean()) / 2)
    assert metrics["majority_accuracy"] == pytest.approx(1 - ill.mean())
    assert metrics["roc_auc"] == pytest.approx(roc_auc_score(ill, found.prob_ill), abs=1e-3)
    assert metrics["average_precision"] == pytest.approx(
        average_precision_score(ill, -found.prob_well), abs=1e-3
    )


class OnlyEstimators(pickle.Unpickler):
    def find_class(self, module, name):
        arrays = name in ("_reconstruct", "ndarray", "dtype", "scalar", "_frombuffer", "csr_array")
        assert module.startswith("noisyrep.") or (arrays and module.startswith(("numpy", "scipy"))), (
            module,
            name,
        )
        return super().find_class(module, name)


@pytest.mark.parametrize(
    "path",
    ["1/forest", "1/radial", "1/many", "1/regression", "2/boosted", "2/frame", "2/regression", "3/forest"],
)
def test_estimators_that_users_pickled_predict_as_before(path):
    "The pickles are never regenerated."
    version, name = path.split("/")
    stored = Path(__file__).parent / f"stored/estimators-{version}"
    with gzip.open(stored / f"{name}.pickle.gz") as file:
        fitted, expected = OnlyEstimators(file).load(), np.load(stored / "expected.npz")
    predict = fitted.predict if name == "regression" else fitted.predict_proba
    x = pd.read_csv(stored / "frame.csv") if name == "frame" else expected[f"{name}_x"]
    assert predict(x) == pytest.approx(expected[name], abs=1e-4)
