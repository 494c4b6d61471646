import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from noisyrep import InputError, RobustClassifier, find_wrong_labels

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def corrupt(truth, rate, rng):
    k = truth.max() + 1
    return np.where(rng.random(len(truth)) < rate, (truth + rng.integers(1, k, len(truth))) % k, truth)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_is_a_scikit_learn_estimator():
    results = check_estimator(RobustClassifier(), on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_does_no_harm_on_clean_tables(load):
    x, y = load(return_X_y=True)
    plain = cross_val_score(make_pipeline(StandardScaler(), LogisticRegression()), x, y).mean()
    assert cross_val_score(RobustClassifier(), x, y).mean() > plain - 0.015
    assert RobustClassifier().fit(x, y).flagged_.mean() < 0.015


def test_goes_non_linear_where_a_table_needs_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 8)) * np.logspace(-3, 4, 8)
    x, x_test, truth, y_test = train_test_split(x, (x[:, 0] * x[:, 7] > 0).astype(int), random_state=0)
    assert RobustClassifier().fit(x, corrupt(truth, 0.2, rng)).score(x_test, y_test) > 0.9


def test_unequal_classes_keep_their_sizes():
    x, truth = datasets.make_blobs([3000, 600, 100], centers=5 * np.eye(3, 20), random_state=0)
    given = corrupt(truth, 0.3, np.random.default_rng(0))
    fitted = RobustClassifier().fit(x, given)
    assert fitted.class_sizes_ == pytest.approx([3000, 600, 100], rel=0.1)
    assert f1_score(given != truth, fitted.flagged_) > 0.98


def test_transition_rows_are_true_classes():
    x, truth = datasets.make_blobs(2000, centers=5 * np.eye(2, 6), random_state=0)
    given = np.where((truth == 0) & (np.random.default_rng(0).random(2000) < 0.3), 1, truth)
    assert RobustClassifier().fit(x, given).transition_ == pytest.approx(
        np.array([[0.7, 0.3], [0, 1]]), abs=0.03
    )


def test_trusted_rows_undo_a_flip_of_most_labels():
    x, truth = datasets.make_blobs(1500, centers=5 * np.eye(3, 6), random_state=0)
    given = np.where((truth < 2) & (np.random.default_rng(0).random(1500) < 0.8), 1 - truth, truth)
    trusted = np.where(np.arange(1500) < 20, truth, np.nan)
    assert RobustClassifier().fit(x, given).score(x, truth) < 0.4
    assert RobustClassifier().fit(x, given, trusted=trusted).score(x, truth) > 0.98


def test_a_category_that_tilts_the_odds_is_not_noise():
    rng = np.random.default_rng(0)
    x = np.c_[rng.random(2000) < 0.4, rng.normal(size=(2000, 5))]
    y = rng.random(2000) < 1 / (1 + np.exp(1.5 - 3 * x[:, 0] - 0.5 * x[:, 1]))
    assert RobustClassifier().fit(x, y).flagged_.mean() < 0.03


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_a_rare_class_is_not_flagged_for_being_rare(size):
    x, truth = datasets.make_blobs([1500, 1500, size], centers=7 * np.eye(3, 10), random_state=0)
    given = np.where((truth < 2) & (np.random.default_rng(0).random(len(x)) < 0.2), 1 - truth, truth)
    assert not RobustClassifier().fit(x, given).flagged_[truth == 2].any()


@pytest.mark.parametrize(
    "x",
    [np.ones((40, 3)), np.random.default_rng(0).normal(size=(40, 500)), np.repeat(np.eye(2), 20, axis=0)],
    ids=["constant", "wide", "identical rows"],
)
def test_features_without_information_are_recognised(x):
    fitted = RobustClassifier().fit(x, np.arange(40) % 2)
    assert np.isfinite(fitted.predict_proba(x)).all() and np.isnan(fitted.p_wrong_).all()
    assert not fitted.choices_["informative"] and fitted.flagged_.mean() < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_random_labels_give_no_flags_and_no_confidence(seed):
    rng = np.random.default_rng(seed)
    fitted = RobustClassifier().fit(rng.normal(size=(300, 10)), rng.integers(3, size=300))
    assert not fitted.flagged_.any()
    assert fitted.predict_proba(rng.normal(size=(100, 10))).max(axis=1).mean() < 0.5


def test_copies_do_not_vouch_for_each_other():
    x, truth = datasets.load_iris(return_X_y=True)
    given = corrupt(truth, 0.2, np.random.default_rng(0))
    once, thrice = (RobustClassifier().fit(np.tile(x, (n, 1)), np.tile(given, n)) for n in (1, 3))
    assert once.noise_rate_ == pytest.approx((given != truth).mean(), abs=0.03)
    assert thrice.p_wrong_ == pytest.approx(np.tile(once.p_wrong_, 3))


def test_equal_rows_of_categories_all_count():
    x, y = np.repeat([[0.0], [1.0]], 100, axis=0), np.repeat(list("abba"), [90, 10, 90, 10])
    assert RobustClassifier().fit(x, y).predict_proba([[0.0]])[0, 0] > 0.8


@pytest.mark.parametrize(
    ("trusted", "message"),
    [(np.arange(300) < 5, "not a mask"), (np.array(["NA"] + [np.nan] * 299), "text 'nan'")],
)
def test_misspelt_trusted_rows_are_refused(blobs, trusted, message):
    with pytest.raises(InputError, match=message):
        RobustClassifier().fit(blobs[0], blobs[2], trusted=trusted)


def test_small_data_gives_one_result_and_inputs_stay_untouched(blobs):
    x, _, given = blobs
    before = x.copy()
    first, again, other = (RobustClassifier(seed).fit(x, given).p_wrong_ for seed in (1, 1, 2))
    assert (first == again).all() and (first == other).all() and (x == before).all()


@pytest.mark.parametrize("kind", [list, pd.Series, pd.Categorical, lambda y: pd.Series(y, dtype="string")])
def test_missing_labels_in_any_container(blobs, kind):
    x, truth, given = blobs
    fitted = RobustClassifier().fit(
        x, kind([np.nan, None, *given[2:]]), trusted=kind([None, truth[1]] + [np.nan] * 298)
    )
    assert fitted.classes_.tolist() == ["007", "NA", "None"]
    assert (fitted.suggested_ == truth).all() and np.isnan(fitted.p_wrong_[:2]).all()


def test_find_wrong_labels_keeps_a_series_index_and_reads_named_columns(blobs):
    _, truth, given = blobs
    p = pd.get_dummies(truth)[["None", "007", "NA"]] * 0.7 + 0.1
    table = find_wrong_labels(pd.Series(given, index=np.arange(300) + 1000), pred_probs=p)
    assert list(table) == [
        "id",
        "given_label",
        "suggested_label",
        "p_wrong",
        "p_suggested",
        "flagged",
        "suspect",
        "outlier",
    ]
    assert sorted(table.id[table.flagged]) == list(range(1000, 1300, 5))
    with pytest.raises(InputError, match="features= or pred_probs="):
        find_wrong_labels(given)
