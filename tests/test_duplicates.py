"""Exact and near copies: finding them, and listing them."""

import numpy as np
import pytest
from sklearn import datasets

from noisyrep.base.progress import collect_warnings
from noisyrep.heads.duplicates import duplicate_groups
from noisyrep.review.duplicates import Split, list_duplicates, summarise_duplicates


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def split(x, labels=None, **more):
    return Split(x, list(map(str, range(len(x)))), np.array(labels or ["a"] * len(x), object), **more)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int8, np.int64])
def test_any_type_and_layout_and_the_input_is_left_alone(dtype):
    x = np.asfortranarray((20 * normal(100, 30)).astype(dtype)[np.r_[:100, :5]])
    x[100, 0] += 1
    x.flags.writeable = False
    assert duplicate_groups(x).tolist() == [*range(100), *range(5)]


@pytest.mark.filterwarnings("error")
def test_tiny_constant_and_extreme_data():
    for x in np.zeros((0, 3)), np.zeros((1, 3)), normal(3, 1), normal(17, 400):
        assert duplicate_groups(x).tolist() == list(range(len(x)))
    assert not duplicate_groups(np.zeros((100, 3))).any()
    x = normal(2000, 20).astype(np.float32)
    x[:, 0], x[5, 1], x[6, 2], x[:, 3], x[-1] = 7, 1e30, -1e30, x[:, 3] * 1e-35, 0
    x[-2] = x[-1]
    assert duplicate_groups(x).tolist() == [*range(1999), 1998]


def test_a_thousand_equal_rows_are_one_group():
    groups = duplicate_groups(normal(200, 30)[np.r_[:200, np.zeros(1000, int)]])
    assert groups.tolist() == [*range(200), *[0] * 1000]


def test_a_chain_of_small_steps_is_cut():
    x = normal(1000, 50)
    x[:60] = x[0] + np.linspace(0, 1, 60)[:, None] * 25 * x[1]
    groups = duplicate_groups(x)
    assert groups[0] == groups[1] and np.bincount(groups).max() <= 5


def test_a_tight_cluster_among_loose_rows_is_no_group():
    x = normal(2000, 50)
    x[:300] = x[0] + 0.05 * normal(300, 50, seed=1)
    assert duplicate_groups(x).max() == 1999


def test_chance_agreement_in_tables():
    rng = np.random.default_rng(0)
    categories = np.hstack([np.eye(levels)[rng.integers(levels, size=4000)] for levels in (2, 3, 12, 40)])
    skewed = rng.lognormal(0, 2, (4000, 6))
    shipped = [
        load().data for load in (datasets.load_wine, datasets.load_breast_cancer, datasets.load_diabetes)
    ]
    for x in categories, np.c_[categories, normal(4000)], skewed, rng.random((4000, 60)) < 0.02, *shipped:
        assert duplicate_groups(x).max() + 1 >= 0.99 * len(x)


def test_customers_on_the_same_plan_are_no_copies():
    rng = np.random.default_rng(0)
    plan, months = rng.integers(30, size=3000), rng.integers(1, 70, 3000)
    monthly = 20 + 3 * plan + normal(3000) / 3
    x = np.c_[(rng.random((30, 40)) < 0.4)[plan], months, monthly, months * monthly]
    assert duplicate_groups(x[np.r_[:3000, :25]]).tolist() == [*range(3000), *range(25)]


def test_the_list():
    x = normal(100, 30)
    x[[1, 2]], x[4], x[6] = x[0], x[3], x[5]
    labels = ["a", None, "a", "a", "a", "a", "b"] + ["a"] * 93
    hashes = ["same", "same", *map(str, range(98))]
    test = split(np.r_[x[[3]], normal(1, 30, seed=1).repeat(2, axis=0)], hashes=lambda at: ["t"] * len(at))
    table = list_duplicates(split(x, labels, hashes=hashes, rows=np.arange(100) + 10), test)
    assert list(table) == ["group", "split", "id", "row", "given_label", "kind", "conflict", "leak"]
    assert table.group.tolist() == [1, 1, 2, 2, 2, 3, 3, 3, 4, 4]
    assert table.row.tolist() == [15, 16, 13, 14, 0, 10, 11, 12, 1, 2]
    assert table.kind.tolist() == ["near"] * 5 + ["exact", "exact", "near", "exact", "exact"]
    assert summarise_duplicates(table) == {"n_groups": 4, "n_examples": 10, "n_conflicts": 1, "n_leaks": 1}


def test_no_copies_give_an_empty_list_and_no_warning():
    with collect_warnings() as heard:
        table = list_duplicates(split(normal(50, 9)), split(normal(5, 9, seed=1)))
        assert set(summarise_duplicates(table).values()) == {0}
    assert table.shape == (0, 8) and not heard
