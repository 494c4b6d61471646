import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

import noisyrep
from noisyrep import InputError, RobustRegressor
from noisyrep.heads import regression

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
N = 500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def plane(rng):
    x = rng.normal(size=(N, 4))
    return x, 20 + x @ [4, 3, 2, 0]


def only(rows, values):
    return np.where(np.isin(np.arange(len(values)), rows), values, np.nan)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_is_a_scikit_learn_estimator():
    results = check_estimator(RobustRegressor(), on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize("kind", ["swaps", "units", "huge"])
def test_finds_three_wrong_values_in_ten(plane, rng, kind):
    x, mean = plane
    truth, wrong = mean + rng.normal(size=N) / 2, rng.random(N) < 0.3
    other = {"swaps": rng.permutation(truth), "units": truth * 1000, "huge": 1e30 * rng.normal(size=N)}[kind]
    model = RobustRegressor().fit(x, np.where(wrong, other, truth))
    assert 2 * (model.flagged_ & wrong).sum() / (model.flagged_.sum() + wrong.sum()) > 0.85
    assert np.abs(model.predict(x) - mean).mean() < 0.15
    assert (model.suggested_ == truth)[~wrong & ~model.flagged_].all()


@pytest.mark.parametrize("kind", ["uneven", "skewed", "multiplied", "floored", "yes or no"])
def test_invents_few_errors_in_clean_values(plane, rng, kind):
    (x, mean), e = plane, rng.normal(size=N)
    y = {
        "uneven": mean + e * np.exp(0.7 * x[:, 3]),
        "skewed": mean + 2 * rng.exponential(size=N),
        "multiplied": np.exp((mean + e) / 5),
        "floored": (mean + 2 * e).clip(20),
        "yes or no": mean + e > 20,
    }[kind]
    assert RobustRegressor().fit(x, y).flagged_.mean() < 0.02


def test_finds_swaps_that_pass_for_scatter(rng, tmp_path):
    x, wrong = rng.normal(size=(1200, 130)), rng.random(1200) < 0.3
    mean = (x[:, 0] + x[:, 1]) / np.sqrt(2)
    x[:, 2:] *= 0.1
    truth = mean + 0.8 * rng.normal(size=1200)
    np.savez(tmp_path / "a.npz", features=x, labels=np.where(wrong, rng.permutation(truth), truth))
    run = noisyrep.fit(tmp_path / "a.npz", tmp_path / "run", task="regression")
    rows = run.labels.set_index("id").loc[np.arange(1200).astype(str)]
    assert run.summary["noise_rate"] == pytest.approx(0.3, abs=0.08)
    assert 2 * (rows.flagged & wrong).sum() / (rows.flagged.sum() + wrong.sum()) > 0.5
    assert (rows.flagged == (rows.p_wrong > run.summary["flag_above"])).all()
    assert ((rows.suggested_label != rows.given_label) == (rows.p_wrong > 0.5)).all()
    assert "other rows" in str(run.summary["warnings"])
    predicted = noisyrep.load(run.folder).predict(tmp_path / "a.npz").label
    assert np.polyfit(mean, predicted, 1)[0] == pytest.approx(1, abs=0.12)  # least squares gives 0.7


def test_uneven_scatter_is_not_taken_for_swaps(plane, rng):
    x, mean = plane
    model = RobustRegressor().fit(x, mean + 4 * rng.normal(size=N) * np.exp(0.7 * x[:, 3]))
    assert model.noise_rate_ < 0.02 and model.flag_above_ == 0.5


def test_trusted_rows_remove_a_bias_and_suspects_invent_none(plane, rng):
    x, mean = plane
    truth = mean + rng.normal(size=N)
    model = RobustRegressor().fit(x, truth + rng.normal(10, 5, N), only(range(20), truth))
    assert abs((model.predict(x) - mean).mean()) < 1 and model.noise_rate_ > 0.9
    assert np.abs(model.suggested_ - truth).mean() < 1.3

    given = truth + 6 * (rng.random(N) < 0.2)
    suspects = np.argsort(-RobustRegressor().fit(x, given).p_wrong_)[:40]
    model = RobustRegressor().fit(x, given, only(suspects, truth))
    assert model.bias_ == 0 and (model.suggested_ == truth)[suspects].all()


def test_no_value_vouches_for_itself_or_its_copy(rng):
    x, y = rng.normal(size=(60, 200)), rng.normal(size=60)
    for groups, offsets in ((None, 0), (np.tile(np.arange(60), 3), rng.normal(size=180) / 1000)):
        given = np.tile(y, 3) + offsets
        model = RobustRegressor()._fit(np.tile(x, (3, 1)), given, np.full(180, np.nan), groups)
        assert np.corrcoef(model._held_out, given)[0, 1] < 0.4


def test_rows_beyond_those_that_teach_are_judged(monkeypatch, rng):
    monkeypatch.setattr(regression, "CONSTANTS", replace(regression.CONSTANTS, most_cells=3000 * 100))
    x, wrong = rng.normal(size=(25_000, 2)), rng.random(25_000) < 0.1
    model = RobustRegressor().fit(x, 5 * x[:, 0] + rng.normal(size=len(x)) + 30 * wrong)
    assert model.choices_["n_fitted"] == 3000 and (model.flagged_ == wrong).mean() > 0.999


def test_a_group_does_not_vouch_for_its_own_rows(rng):
    customer = np.repeat(np.arange(40), 10)
    traits, wrong = rng.normal(size=(40, 60)), np.arange(40) < 8
    traits[:, 0] *= 8
    x = traits[customer] + rng.normal(size=(400, 60)) / 10
    given = x[:, 0] + 40 * (wrong * rng.choice([-1, 1], 40))[customer] + rng.normal(size=400)
    assert RobustRegressor().fit(x, given).flagged_[wrong[customer]].mean() < 0.2
    model = RobustRegressor().fit(x, given, groups=customer.astype(str))
    assert (model.flagged_ == wrong[customer]).mean() > 0.9  # no flags would score 0.8


def test_weights_count_and_the_order_of_rows_does_not(plane, rng):
    x, mean = plane
    given, second, order = mean + rng.normal(size=N), np.arange(N) % 2 == 1, rng.permutation(N)
    for weight, lift in ((1 + 99.0 * second, 2), (1.0 * ~second, 0)):
        model = RobustRegressor().fit(x, given + 2 * second, sample_weight=weight)
        assert (model.predict(x) - mean).mean() == pytest.approx(lift, abs=0.2)
        assert np.isfinite(model.p_wrong_).all()
    first, shuffled = (RobustRegressor().fit(x[rows], given[rows]) for rows in (np.arange(N), order))
    assert shuffled.p_wrong_ == pytest.approx(first.p_wrong_[order], abs=1e-6)


def test_an_audit_measures_errors_that_hide_in_the_scatter(plane, rng):
    x, mean = plane
    truth, wrong, audit = mean + rng.normal(size=N), rng.random(N) < 0.3, np.arange(N) < 100
    given = truth + wrong * rng.normal(size=N) / 2
    alone = RobustRegressor().fit(x, given)
    assert alone.noise_basis_ == "model" and alone.noise_range_[1] < 0.1
    assert alone.suspect_.sum() == pytest.approx(N * alone.noise_range_[1], abs=1)
    model = RobustRegressor().fit(x, given, only(range(100), truth), audit=audit)
    assert model.noise_basis_ == "audit" and model.noise_range_[0] < wrong.mean() < model.noise_range_[1]
    for options, message in [
        ({"audit": audit}, "only where trusted"),
        ({"groups": [1, 2]}, "one for each row"),
        ({"groups": np.ones(N)}, "one group"),
    ]:
        with pytest.raises(InputError, match=message):
            RobustRegressor().fit(x, given, **options)


def test_a_run_on_useless_features_flags_gross_errors_and_gives_no_rate(rng, tmp_path):
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=["a", "b", "label"]).astype({"label": object})
    table.loc[[0, 1], "label"] = 500.0, "ask"
    run = noisyrep.fit(table, tmp_path / "run", task="regression")
    known = [run.summary[name] for name in ("noise_basis", "noise_range", "noise_rate", "n_suspect")]
    assert known == ["none", [0, 1], None, 1]
    assert (
        run.labels.id[run.labels.p_wrong.notna()].tolist()
        == run.labels.id[run.labels.suspect].tolist()
        == ["0"]
    )
    parts = run.queue.groupby("part").id.agg(list)
    assert parts["teach"] == ["1"] and len(parts["audit"]) > 20 and "0" in run.queue.id.tolist()


def test_odd_targets_and_features(rng):
    x = rng.normal(size=(30, 3))
    model = RobustRegressor().fit(x, [None, np.nan, *[7.5] * 27, 75])
    assert model.suggested_ == pytest.approx(7.5, abs=0.01) and np.flatnonzero(model.flagged_).tolist() == [
        29
    ]
    assert np.isnan(model.p_wrong_[:2]).all()
    for value in (0, 1e-20, 1e20):
        assert RobustRegressor().fit(x, np.full(30, value)).predict(x) == pytest.approx(value, abs=1e-25)
    assert RobustRegressor().fit(np.ones((30, 2)), x[:, 0]).predict([[1, 5]]) == pytest.approx(0, abs=0.5)
    assert not RobustRegressor().fit(x[:2], pd.Series([1, 900], dtype="Int64")).flagged_.any()
    assert RobustRegressor().fit(x, [None] * 30, trusted=x[:, 0]).score(x, x[:, 0]) > 0.99
    for y, trusted, message in [
        ([np.inf] * 30, None, "infinite"),
        ([None] * 30, None, "At least two"),
        (x[:, 0], x[:, 0] > 0, "not a mask"),
    ]:
        with pytest.raises(InputError, match=message):
            RobustRegressor().fit(x, y, trusted)


@pytest.fixture
def houses(rng):
    table = pd.DataFrame({"area": rng.uniform(40, 200, 400), "town": rng.choice(["Aal", "Bex"], 400)})
    price = 1e6 + 3000 * table.area + 2e5 * (table.town == "Bex") + rng.normal(0, 1e4, 400)
    return table.assign(id=[f"h{i}" for i in range(400)], label=price.round(2))


def test_the_review_loop_on_numbers(houses, tmp_path):
    train, test, truth = houses[:300], houses[300:].copy(), houses.set_index("id").label
    given = train.label.mask(train.index % 5 == 0, train.label * 10)
    text = given.map("{:,.2f} €".format).str.translate(str.maketrans(",.", ".,"))
    text[[1, 2]] = None, "ask"
    train.assign(label=text).to_csv(tmp_path / "houses.csv", sep=";", index=False)
    test.loc[300, "label"] = 5.0
    run = noisyrep.fit(tmp_path / "houses.csv", tmp_path / "run", task="regression", test=test)
    labels = run.labels.set_index("id").loc[train.id]
    assert labels.given_label[3:].tolist() == given[3:].round(2).tolist()
    assert np.flatnonzero(labels.flagged).tolist() == list(range(0, 300, 5))
    assert (labels.suggested_label - train.label.to_numpy()).abs().max() < 5e4
    assert "ask" in str(run.summary["warnings"]) and "ask" in (run.folder / "labels.csv").read_text()
    assert run.summary["evidence"]["accuracy"]["gain"]["low"] > 0 and run.summary["n_test_flagged"] == 1
    assert run.summary["noise_range"][0] <= 0.202 <= run.summary["noise_range"][1]
    assert run.summary["n_suspect"] == labels.suspect.sum() and labels.suspect[labels.flagged].all()
    assert set(run.queue.part) == {"errors", "teach", "audit", "test"}

    run.queue.assign(label=run.queue.id.map(truth)).to_csv(tmp_path / "trusted.csv", index=False)
    options = {"task": "regression", "trusted": tmp_path / "trusted.csv"}
    summary = noisyrep.fit(tmp_path / "houses.csv", tmp_path / "run", test=test, **options).summary
    assert summary["test_error"]["mae"] < 1e4 < summary["test_error_as_given"]["mae"] and summary["bias"] == 0
    rate = summary["evidence"]["noise_rate"]
    assert rate["low"] < 0.2 < rate["high"] and summary["n_flagged"] == 60

    predicted = noisyrep.load(run.folder).predict(test, tmp_path / "new.csv")
    assert 0.88 < test.label.between(predicted.low_95.to_numpy(), predicted.high_95.to_numpy()).mean() < 1
    assert np.flatnonzero(predicted.p_wrong > 0.5).tolist() == [0]
    assert pd.read_csv(tmp_path / "new.csv").given_label.tolist() == test.label.tolist()


def test_mistaken_tasks_are_explained(houses, tmp_path):
    (tmp_path / "trusted.csv").write_text("id,label\nh1,high")
    for options, message in [
        ({}, "add --task regression"),
        ({"task": "numbers"}, "Unknown --task"),
        ({"task": "regression", "down_sample": True}, "Leave out --down-sample"),
        ({"task": "regression", "label_column": "town"}, "needs numbers"),
        ({"task": "regression", "trusted": tmp_path / "trusted.csv"}, "h1.* are not numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            noisyrep.fit(houses, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_run_of_format_4_still_opens():
    "The stored run is never regenerated: it stands for those that users have."
    stored = Path(__file__).parent / "stored/run-4"
    assert json.loads((stored / "model/model.json").read_text())["format_version"] == 4
    run, expected = noisyrep.load(stored), pd.read_csv(stored / "predictions.csv", dtype={"id": str})
    pd.testing.assert_frame_equal(
        run.predict(stored / "new.csv"), expected, check_dtype=False, rtol=1e-3, atol=1e-3
    )
    assert run.labels.flagged.sum() == run.summary["n_flagged"] > 0
    with pytest.raises(InputError, match="Leave out --probabilities"):
        run.predict(stored / "new.csv", probabilities=True)
