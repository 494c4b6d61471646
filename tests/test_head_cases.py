"""Rare classes, groups, junk and awkward inputs: the head and its estimator."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from samples import PETS, customers, mixture
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, recall_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from noisyrep import InputError, RobustClassifier, find_wrong_labels


@pytest.mark.parametrize("seed", range(3))
def test_flips_are_found_at_99_to_1(seed):
    x, given, truth = mixture(2000, [0.99, 0.01], noise=0.02, seed=seed)
    assert f1_score(given != truth, RobustClassifier().fit(x, given).flagged_) > 0.85
    assert not RobustClassifier().fit(x, truth).flagged_[truth == 1].any()


def test_a_class_of_ten_rows_is_not_corrected_away():
    x, given, truth = mixture(3000, [1 / 3] * 3, noise=0.2)
    x[:10], given[:10], truth[:10] = x[:10] - x[:10].mean(axis=0) + 3, 3, 3
    assert (RobustClassifier().fit(x, given).suggested_[:10] == 3).all()


def test_a_typing_slip_is_a_suspect_with_its_fix():
    x, _, truth = mixture(600, [1 / 3] * 3)
    given, slips = PETS[truth], np.flatnonzero(truth == 1)[:3]
    given[slips] = "lnyx"
    fitted = RobustClassifier().fit(x, given)
    assert fitted.suspect_[slips].all() and (fitted.suggested_[slips] == "lynx").all()
    assert "lnyx" not in fitted.predict(x)


def test_the_seed_barely_matters_where_classes_overlap():
    x, given, _ = mixture(300, [0.5, 0.5], noise=0.2, apart=0.4)
    fits = [RobustClassifier(seed).fit(x, given) for seed in range(5)]
    assert np.ptp([own.flagged_.sum() for own in fits]) <= 15
    assert min(f1_score(fits[0].suspect_, own.suspect_) for own in fits) > 0.8


def test_the_order_of_rows_does_not_matter():
    x, given, _ = mixture(400, [0.5, 0.3, 0.2], noise=0.2, apart=0.7)
    order = np.random.default_rng(0).permutation(400)
    first, second = RobustClassifier().fit(x, given), RobustClassifier().fit(x[order], given[order])
    assert second.p_wrong_ == pytest.approx(first.p_wrong_[order], abs=1e-6)


def test_a_label_does_not_reach_its_own_prediction():
    "With 60 columns for 300 rows, a model that learned these five labels would follow them."
    x, given, _ = mixture(300, [0.5, 0.5], noise=0.1, apart=0.2, width=60)

    def held_out(labels):
        top = RobustClassifier().fit(x, labels)._top_k
        return (top.p * (top.classes == 1)).sum(axis=1)

    before, moves = held_out(given), []
    for row in np.argsort(np.abs(before - 0.5))[:5]:
        moves.append((held_out(given ^ (np.arange(300) == row)) - before)[row] * (1 - 2 * given[row]))
    assert np.mean(moves) < 0.08


@pytest.mark.parametrize("named", [True, False])
def test_a_customers_rows_do_not_vouch_for_each_other(named):
    x, given, truth, owner = customers()
    table = find_wrong_labels(given, x, groups=owner if named else None).set_index("id").sort_index()
    assert f1_score(given != truth, table.flagged) > 0.8


@pytest.mark.parametrize("seed", [9, 13, 22])
def test_scores_that_point_away_from_random_labels_are_no_evidence(seed):
    rng = np.random.default_rng(seed)
    assert RobustClassifier().fit(rng.normal(size=(600, 8)), rng.integers(3, size=600)).noise_basis_ == "none"


def test_few_groups_give_a_wide_range():
    x, given, truth, owner = customers()
    low, high = RobustClassifier().fit(x, given, groups=owner).noise_range_
    assert low < (given != truth).mean() < high and high - low > 0.12


def test_groups_beside_rows_that_are_nobodys_neighbour():
    rng = np.random.default_rng(1)
    x = np.r_[
        rng.normal(size=(20, 8)).repeat(4, 0) + 0.1 * rng.normal(size=(80, 8)), 5 * rng.normal(size=(20, 8))
    ]
    assert len(RobustClassifier().fit(x, np.r_[np.arange(80) // 4 % 2, np.arange(20) % 2]).p_wrong_) == 100


def test_groups_that_leave_nothing_to_judge_by_are_refused():
    x, given, _, owner = customers()
    for groups, cause in [
        (np.where(owner < 130, "unknown", "c"), "'unknown'"),
        (given, "single group"),
        ([None] * len(x), "No row"),
    ]:
        with pytest.raises(InputError, match=cause):
            RobustClassifier().fit(x, given, groups=groups)


@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_junk_is_marked_and_gets_no_fix(estimator):
    x, given, _ = mixture(600, [1 / 3] * 3, noise=0.1)
    x[:6] = 12 * np.random.default_rng(1).normal(size=(6, 8))
    fitted = RobustClassifier(estimator=estimator).fit(x, given)
    assert fitted.outlier_[:6].all() and fitted.outlier_[6:].sum() <= 3
    assert (fitted.suggested_[:6] == given[:6]).all()


@pytest.mark.parametrize("kind", ["sparse", "gaps", "categories"])
def test_inputs_as_scikit_learn_users_hold_them(kind):
    x, given, truth = mixture(500, [1 / 3] * 3, noise=0.1)
    given_x = {
        "sparse": sparse.csr_array(x.clip(0)),
        "gaps": np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x),
        "categories": pd.DataFrame({"size": x[:, 0], "home": np.array(["wood", "rock", "field"])[truth]}),
    }[kind]
    fitted = RobustClassifier().fit(given_x, given)
    assert f1_score(given != truth, fitted.flagged_) > 0.9 and fitted.score(given_x, truth) > 0.97


def test_balanced_weights_find_more_of_a_small_class_and_judge_labels_alike():
    x, given, truth = mixture(2000, [0.93, 0.07], noise=0.02, apart=0.4)
    plain, balanced = (RobustClassifier(class_weight=own).fit(x, given) for own in (None, "balanced"))
    assert recall_score(truth, balanced.predict(x)) > recall_score(truth, plain.predict(x)) + 0.2
    assert (balanced.p_wrong_ == plain.p_wrong_).all()


def test_a_users_estimator_judges_the_labels_and_predicts():
    x, given, truth = mixture(600, [1 / 3] * 3, noise=0.2)
    forest = RandomForestClassifier(30, min_samples_leaf=3, random_state=0)
    fitted = RobustClassifier(estimator=forest).fit(x, PETS[given])
    assert f1_score(given != truth, fitted.flagged_) > 0.95 and fitted.score(x, PETS[truth]) > 0.98
    assert isinstance(fitted.estimator_, RandomForestClassifier) and not hasattr(forest, "classes_")
    assert fitted.estimator_.classes_.tolist() == PETS.tolist()
    with pytest.raises(InputError, match="is certain"):
        RobustClassifier(estimator=DecisionTreeClassifier()).fit(x, given)
    with pytest.raises(InputError, match="CalibratedClassifierCV"):
        RobustClassifier(estimator=LinearSVC()).fit(x, given)


def test_groups_are_routed_through_a_pipeline_and_a_search():
    x, given, truth, owner = customers()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), RobustClassifier().set_fit_request(groups=True))
        grid = {"robustclassifier__class_weight": ["balanced"]}
        best = GridSearchCV(pipeline, grid, cv=GroupKFold(2)).fit(x, given, groups=owner).best_estimator_[-1]
    assert f1_score(given != truth, best.flagged_) > 0.8 and best.choices_["n_groups"] == 0
