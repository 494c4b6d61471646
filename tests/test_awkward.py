"""Awkward data, copies and large data, through the estimator and through `fit`."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import noisyrep
from noisyrep import InputError, RobustClassifier, find_wrong_labels
from noisyrep.heads import large_data
from noisyrep.heads.constants import CONSTANTS
from noisyrep.heads.distinct import duplicates_among
from noisyrep.heads.labels import Labels

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def clusters(sizes, noise=0.2, width=120, gap=6.0, seed=0):
    "Features, true labels and given labels. Mistakes stay among the classes as large as the first."
    rng, k = np.random.default_rng(seed), sizes.count(sizes[0])
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = gap * np.eye(len(sizes), width)[truth] + rng.normal(size=(len(truth), width))
    wrong = (truth < k) & (rng.random(len(truth)) < noise)
    return x.astype(np.float32), truth, np.where(wrong, (truth + rng.integers(1, k, len(truth))) % k, truth)


@pytest.fixture
def constants(monkeypatch):
    return lambda **values: [monkeypatch.setitem(vars(CONSTANTS), *item) for item in values.items()]


def copies_among(x, given):
    return duplicates_among(x, Labels(given, np.full(len(x), -1), given.max() + 1))


@pytest.fixture
def fit(tmp_path):
    "Runs `fit`, and returns the run with its table in the order of the rows."

    def run(x, given, trusted=None, **options):
        np.savez(tmp_path / "data.npz", features=x, labels=["" if v is None else str(v) for v in given])
        if trusted is not None:
            options["trusted"] = tmp_path / "trusted.csv"
            pd.Series(trusted, name="label").rename_axis("id").to_csv(options["trusted"])
        run = noisyrep.fit(tmp_path / "data.npz", tmp_path / "run", **options)
        return run, run.labels.set_index(run.labels.id.astype(int)).sort_index()

    return run


def test_a_class_with_one_example(fit):
    x, truth, given = clusters([150, 150, 150, 1])
    fitted, (run, table) = RobustClassifier().fit(x, given), fit(x, given)
    assert (fitted.suggested_ == truth).all() and (table.suggested_label.astype(int) == truth).all()
    assert any("cannot be checked" in text and "'3'" in text for text in run.summary["warnings"])


def test_a_single_class_is_refused(fit, tmp_path):
    x, given = clusters([20, 20])[0], np.full(40, 7)
    with pytest.raises(InputError, match=r"one class \('7'\)"):
        RobustClassifier().fit(x, given)
    with pytest.raises(InputError, match="All labels are '7'"):
        fit(x, given)
    assert not (tmp_path / "run" / "labels.csv").exists()


def test_integer_classes_with_gaps(fit):
    x, truth, given = clusters([100] * 3)
    names = np.array([-4, 10, 2**40])
    fitted, (run, table) = RobustClassifier().fit(x, names[given]), fit(x, names[given])
    assert (fitted.predict(x) == names[truth]).all() and fitted.transition_.shape == (3, 3)
    assert (table.suggested_label.astype(int) == fitted.suggested_).all()
    assert (fitted.suggested_ == names[truth]).mean() > 0.99
    assert (run.predict(x).label.astype(int) == names[truth]).all()


def test_unlabelled_rows_get_a_suggestion(fit):
    x, truth, given = clusters([200] * 3, gap=7)
    blank = np.arange(600) % 3 == 0
    partly = np.where(blank, None, given)
    fitted, (run, table) = RobustClassifier().fit(x, partly), fit(x, partly)
    assert (fitted.suggested_ == truth).all() and (table.suggested_label.astype(int) == truth).all()
    assert (np.isnan(fitted.p_wrong_) == blank).all() and not table.flagged[blank].any()
    assert fitted.p_suggested_[blank].mean() > 0.9
    assert run.summary["noise_rate"] == pytest.approx((given != truth)[~blank].mean(), abs=0.01)


def test_identical_rows_give_the_commonest_label(fit):
    x, given = np.full((100, 120), 3.0), np.repeat([0, 1], [25, 75])
    fitted, (run, table) = RobustClassifier().fit(x, given), fit(x, given)
    assert fitted.predict_proba(x[:1])[0] == pytest.approx([0.25, 0.75], abs=0.02)
    assert not fitted.flagged_.any() and not table.flagged.any()
    assert any("features say too little" in text for text in run.summary["warnings"])


def test_more_features_than_rows(fit):
    x, truth, given = clusters([50] * 3, width=600, gap=14)
    assert (RobustClassifier().fit(x[:90], given[:90]).predict(x[90:]) == truth[90:]).all()
    assert (fit(x[:90], given[:90])[1].flagged == (given != truth)[:90]).all()


def test_constant_features_change_nothing(fit):
    x, truth, given = clusters([100] * 3)
    padded = np.c_[np.zeros(300), x, np.full(300, 1e9)].astype(np.float32)
    plain, fitted = (RobustClassifier().fit(each, given) for each in (x, padded))
    assert fitted.p_wrong_ == pytest.approx(plain.p_wrong_, abs=0.02)
    run, table = fit(padded, given)
    padded[:, 0] = 5
    assert (table.flagged == plain.flagged_).all() and (table.flagged == (given != truth)).mean() > 0.99
    assert (run.predict(padded).label.astype(int) == truth).all()


def test_a_test_class_that_training_never_saw_is_not_scored(fit, tmp_path):
    x, truth, given = clusters([100, 100, 50], gap=9)
    np.savez(
        tmp_path / "test.npz",
        features=clusters([100, 100, 50], gap=9, seed=1)[0],
        labels=(fresh := clusters([100, 100, 50], seed=1)[1]),
    )
    seen = truth < 2
    assert RobustClassifier().fit(x[seen], given[seen]).score(x, truth) == pytest.approx(0.8, abs=0.01)
    run, _ = fit(x[seen], given[seen], test=tmp_path / "test.npz")
    assert (run.summary["test_accuracy"], run.summary["n_test"]) == (pytest.approx(1, abs=0.01), 200)
    assert any("are not scored: '2'" in text for text in run.summary["warnings"])
    assert (run.predict(tmp_path / "test.npz").p_wrong.isna() == (fresh == 2)).all()


@pytest.mark.parametrize(("gap", "noise"), [(2.5, 0.2), (2.5, 0)])
def test_a_class_of_two_in_a_thousand_is_not_flagged(gap, noise):
    x, truth, given = clusters([1330, 1330, 1330, 8], noise, width=101, gap=gap)
    assert not RobustClassifier().fit(x, given).flagged_[truth == 3].any()


def test_a_rare_class_survives_fit(fit):
    x, truth, given = clusters([1330, 1330, 1330, 8], width=101)
    table = fit(x, given)[1]
    assert set(table.suggested_label[truth == 3]) == {"3"} and f1_score(given != truth, table.flagged) > 0.99


@pytest.mark.parametrize("count", [1, 8])
def test_a_class_that_a_reviewer_named_keeps_its_rows_and_takes_no_cluster(fit, count):
    x, truth, given = clusters([150] * 4, noise=0.4, width=101, gap=6)
    named = np.arange(600) < count
    fitted = RobustClassifier().fit(x, given, trusted=np.where(named, 9, None))
    table = fit(x, given, trusted=[9] * count)[1]
    for suggested in (fitted.suggested_, table.suggested_label.astype(int)):
        assert (suggested[named] == 9).all() and (suggested == truth)[~named].mean() > 0.98
    assert (fitted.predict(x) == truth)[~named].mean() > 0.99


def test_a_class_that_hides_under_another_label_is_found_from_trusted_rows():
    x, truth, given = clusters([300] * 4, width=12, gap=7)
    trusted = np.where((truth == 3) & (np.arange(1200) < 50), 3, None)
    assert RobustClassifier().fit(x, given % 3, trusted=trusted).score(x, truth) > 0.98


@pytest.mark.parametrize(("width", "k"), [(8, 3), (120, 3), (120, 110)])
def test_threads_do_not_change_the_result(monkeypatch, constants, width, k):
    x, _, given = clusters([3300 // k] * k, width=width, gap=4)
    constants(most_rows=2600, rows_per_class=10)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(large_data, "cores", lambda count=threads: count)
        fitted = RobustClassifier(5).fit(x, given)
        results.append(np.c_[fitted.p_wrong_, fitted.p_suggested_, fitted.predict_proba(x)])
    assert (results[0] == results[1]).all()


def test_the_same_seed_writes_the_same_files(fit):
    x, _, given = clusters([700] * 3, gap=3)
    names, written = ("labels.csv", "summary.json", "model/head.safetensors"), []
    for seed in (1, 1, 2):
        folder = fit(x, given, seed=seed)[0].folder
        written.append([(folder / name).read_bytes() for name in names])
    assert written[0] == written[1] and written[0][0] != written[2][0]


def with_near_copies(x, times):
    return np.tile(x, (times, 1)) + 0.02 * np.random.default_rng(1).normal(size=(times * len(x), x.shape[1]))


@pytest.mark.parametrize("width", [20, 120])
def test_near_copies_do_not_vouch_for_each_other(width):
    x, truth, given = clusters([100] * 3, width=width, gap=4)
    once = RobustClassifier().fit(x, given)
    copied = RobustClassifier().fit(with_near_copies(x, 4), np.tile(given, 4))
    assert (copies_among(with_near_copies(x, 4), np.tile(given, 4)) == np.tile(np.arange(300), 4)).all()
    assert copied.noise_rate_ == pytest.approx(once.noise_rate_, abs=0.01)
    wrong = given != truth
    assert f1_score(np.tile(wrong, 4), copied.flagged_) > f1_score(wrong, once.flagged_) - 0.02 > 0.9


@pytest.mark.parametrize("width", [20, 120])
def test_copies_with_different_labels_are_hidden_from_each_other(width):
    "The labels are pure chance, so only a trusted copy could give one away."
    rng = np.random.default_rng(0)
    x, y = with_near_copies(rng.normal(size=(200, width)), 2), np.tile(rng.integers(4, size=200), 2)
    fitted = RobustClassifier().fit(x, y, trusted=np.where(np.arange(400) < 200, y, None))
    assert (fitted._top_k.classes[:, 0] == y).mean() < 0.33 and not fitted.choices_["informative"]


def test_rows_outside_the_sample_are_judged_as_well_as_those_in_it(constants):
    x, truth, given = clusters([3000, 3000, 3000, 300], width=101, gap=3.5)
    whole = RobustClassifier().fit(x, given)
    constants(most_rows=2400, search_rows=1000)
    sampled, wrong = RobustClassifier().fit(x, given), given != truth
    assert f1_score(wrong, sampled.flagged_) > f1_score(wrong, whole.flagged_) - 0.015
    assert sampled.noise_rate_ == pytest.approx(wrong.mean(), abs=0.01)
    assert sampled.class_sizes_ == pytest.approx(np.bincount(truth), rel=0.06)
    assert sampled.predict_proba(x)[:, 3].sum() == pytest.approx(300, rel=0.15)


def test_a_second_opinion_counts_outside_the_sample(constants):
    x, truth, given = clusters([600] * 3, width=101, gap=1.5)
    p = np.exp(3 * np.eye(3)[truth] + np.random.default_rng(1).normal(size=(1800, 3)))
    constants(most_rows=600)
    table = find_wrong_labels(given, x, pred_probs=p / p.sum(axis=1, keepdims=True))
    assert f1_score((given != truth)[table.id], table.flagged) > 0.9


def test_over_a_thousand_classes_need_no_array_of_rows_by_classes(fit, tmp_path):
    rng, k, n = np.random.default_rng(0), 1050, 8400
    truth = np.arange(n) % k
    x = (1.5 * rng.normal(size=(k, 32))[truth] + rng.normal(size=(n, 32))).astype(np.float32)
    given = np.where(rng.random(n) < 0.2, rng.integers(k, size=n), truth)
    run, table = fit(x, given)
    assert f1_score(given != truth, table.flagged) > 0.97
    assert (run.folder / "model" / "head.safetensors").stat().st_size < k * k
    assert len(json.loads((run.folder / "summary.json").read_text())["transition"]) < 20 * k
    tracemalloc.start()
    found, peak = run.predict(tmp_path / "data.npz"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert f1_score(given != truth, found.p_wrong > 0.5) > 0.97 and peak < 8 * n * k


def test_a_stored_model_of_format_5_still_predicts():
    "The stored run is never regenerated: it stands for those that users have."
    stored = Path(__file__).parent / "stored/run-5"
    expected = pd.read_csv(stored / "predictions.csv", dtype={"id": str})
    found = noisyrep.load(stored).predict(stored / "new.csv")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)


def test_small_tight_classes_are_not_taken_for_copies():
    rng, truth = np.random.default_rng(0), np.arange(240) % 30
    x = 6 * rng.normal(size=(30, 101))[truth] + rng.normal(size=(240, 101))
    given = np.where(np.arange(240) % 11 == 0, rng.integers(30, size=240), truth)
    fitted = RobustClassifier().fit(np.r_[x, x[:5]], np.r_[given, given[:5]])
    assert (fitted.suggested_[:240] == truth).all()
    assert (copies_among(np.r_[x, x[:5]], np.r_[given, given[:5]]) == np.r_[:240, :5]).all()


def test_many_small_classes_on_useless_features_are_not_flagged():
    given = np.repeat(np.arange(200), np.geomspace(1, 30, 200).astype(int))
    fitted = RobustClassifier().fit(np.random.default_rng(0).normal(size=(len(given), 16)), given)
    assert not fitted.choices_["informative"] and not fitted.flagged_.any()


def test_enough_useless_features_to_share_among_threads_are_recognised():
    rng = np.random.default_rng(0)
    fitted = RobustClassifier().fit(rng.normal(size=(4200, 120)), rng.integers(2, size=4200))
    assert not fitted.choices_["informative"] and not fitted.flagged_.any()
