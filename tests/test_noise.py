"""Properties that every noise generator has, for labels of any type."""

import copy
import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noisyrep.base.errors import InputError
from noisyrep.noise.corruption import replacement_noise
from noisyrep.noise.down_sampling import balance_labels, equalise_noise
from noisyrep.noise.flips import flip_matrix, flip_noise, group_flips, pair_flips
from noisyrep.noise.instance import instance_noise
from noisyrep.noise.measures import empirical_transition, label_information
from noisyrep.noise.numeric import additive_noise
from noisyrep.noise.symmetric import matrix_noise, symmetric_noise
from noisyrep.theory.bayes_rule import symmetric_matrix

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
rates, seeds = st.floats(0, 1), st.integers(0, 2**40)
KINDS = [
    st.integers(-(2**70), 2**70),
    st.integers(-5, 300),
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12),
    st.floats(allow_nan=False),
    st.booleans(),
    st.dates(),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
    st.integers(0, 9) | st.sampled_from(["0", "NA", "None"]),
]


@st.composite
def labelled(draw):
    """Classes, and a list with each of them at least once and perhaps some rows without a label."""
    classes = draw(st.lists(draw(st.sampled_from(KINDS)), min_size=2, max_size=5, unique=True))
    pool = [*classes, None] if draw(st.booleans()) else classes
    return classes, draw(st.permutations(classes + draw(st.lists(st.sampled_from(pool), max_size=25))))


def pixels(labels):
    return np.random.default_rng(0).random((len(labels), 3))


GENERATORS = {
    "exclusive": lambda y, classes, rate, seed: symmetric_noise(y, rate, seed=seed),
    "inclusive": lambda y, classes, rate, seed: symmetric_noise(
        y, rate, inclusive=True, exact=True, seed=seed
    ),
    "flip": lambda y, classes, rate, seed: flip_noise(y, rate, pair_flips(classes), seed=seed),
    "matrix": lambda y, classes, rate, seed: matrix_noise(
        y, symmetric_matrix(len(classes), rate), classes=classes, seed=seed
    ),
    "instance": lambda y, classes, rate, seed: instance_noise(y, rate, pixels(y), spread=0, seed=seed),
    "replacement": lambda y, classes, rate, seed: replacement_noise(
        y, [*list(y)[1:], *list(y)[:1]], rate, seed=seed
    ),
}
each_generator = pytest.mark.parametrize("corrupt", GENERATORS.values(), ids=GENERATORS)


@each_generator
@settings(quick, max_examples=25)
@given(labelled(), rates, seeds)
def test_reports_exactly_the_rows_that_it_changed(corrupt, case, rate, seed):
    classes, labels = case
    before = copy.deepcopy(labels)
    noisy = corrupt(labels, classes, rate, seed)
    after = noisy.labels.tolist()
    assert labels == before
    assert noisy.changed.tolist() == [old != new for old, new in zip(labels, after, strict=True)]
    assert not (noisy.changed & ~noisy.touched).any()
    assert [label is None for label in after] == [label is None for label in labels]
    assert set(after) <= {*classes, None}
    assert after == corrupt(labels, classes, rate, seed).labels.tolist()


@each_generator
@pytest.mark.parametrize(
    "labels",
    [
        np.array([3, 200, 7] * 40, np.uint8),
        np.array([0.5, 1.5, 2.5] * 40, np.float32),
        np.array([True, False] * 60),
        np.array(["ox", "horse", "b"] * 40),
        np.array([b"ox", b"horse"] * 60),
        np.array(["2020-01-01", "2021-06-01"] * 60, "datetime64[D]"),
        np.array(["2020-01-01", "2021-06-01"] * 60, "datetime64[ns]"),
        np.array([datetime.date(2020, 1, 1), "x", 3] * 40, object),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_an_array_keeps_its_type_and_is_not_shared(corrupt, labels):
    labels.flags.writeable = False
    classes = list(dict.fromkeys(labels))
    noisy = corrupt(labels, classes, 0.5, 0)
    assert noisy.labels.dtype == labels.dtype and not np.shares_memory(noisy.labels, labels)
    assert noisy.changed.any() and (noisy.changed == (noisy.labels != labels)).all()
    assert (noisy.labels != corrupt(labels, classes, 0.5, 1).labels).any()
    assert not corrupt(labels, classes, 0, 0).changed.any()


@each_generator
@pytest.mark.parametrize("dtype", ["category", "string", "object", "Int64"])
def test_a_pandas_column_counts_by_position_and_keeps_its_gaps(corrupt, dtype):
    classes = [1, 2] if dtype == "Int64" else ["a", "b"]
    column = pd.Series([*classes, None] * 20, index=range(100, 40, -1), dtype=dtype)
    noisy = corrupt(column, classes, 0.5, 0)
    assert (pd.isna(noisy.labels) == column.isna().to_numpy()).all()
    assert noisy.changed.any()
    assert not noisy.touched[2::3].any()


@each_generator
@pytest.mark.parametrize("rate", [-0.01, 1.01, 40, float("nan"), "0.4", None])
def test_a_bad_rate_is_refused(corrupt, rate):
    with pytest.raises(InputError, match="from 0 to 1"):
        corrupt([0, 1], [0, 1], rate, 0)


@quick
@given(st.integers(0, 300), st.integers(0, 100), seeds)
def test_an_exact_count_is_rounded_down(n, percent, seed):
    noisy = symmetric_noise([0] * n + [None], percent / 100, exact=True, classes=3, seed=seed)
    assert noisy.changed.sum() == n * percent // 100


def test_a_class_that_is_longer_or_larger_than_any_label_is_not_cut():
    assert flip_noise(np.array(["ox"]), 1, {"ox": "buffalo"}).labels.tolist() == ["buffalo"]
    assert flip_noise(np.uint8([1, 2]), 1, {1: 1000, 2: -1}).labels.tolist() == [1000, -1]
    assert flip_noise([1, 2], 1, {1: "other"}).labels.tolist() == ["other", 2]
    assert replacement_noise([2**62 + 1, 2], [None, 0.5], 1).labels.tolist() == [2**62 + 1, 0.5]


def test_one_seed_does_not_tie_the_noise_to_the_callers_own_draws():
    true = (np.random.default_rng(0).random(20_000) < 0.4).astype(int)
    changed = symmetric_noise(true, 0.4, seed=0).changed
    assert abs(np.corrcoef(true, changed)[0, 1]) < 0.03


@quick
@given(st.integers(2, 6), seeds)
def test_labels_follow_any_matrix(k, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.dirichlet(np.ones(k), k) * (rng.random((k, k)) < 0.7) + 0.1 * np.eye(k)
    matrix /= matrix.sum(axis=1, keepdims=True)
    true = np.arange(4000 * k) % k
    seen = empirical_transition(true, matrix_noise(true, matrix, seed=seed).labels).to_numpy()
    assert abs(seen - matrix).max() < 0.04 and not seen[matrix == 0].any()


@quick
@given(labelled(), seeds)
def test_a_measured_matrix_can_be_used_again(case, seed):
    classes, labels = case
    flipped = flip_noise(labels, 1, pair_flips(classes)).labels
    table = empirical_transition(labels, flipped, classes=classes)
    assert (table.to_numpy() == flip_matrix(classes, 1, pair_flips(classes))).all()
    assert matrix_noise(labels, table, seed=seed).labels.tolist() == flipped.tolist()


@quick
@given(st.lists(st.integers(0, 3), min_size=1, max_size=20))
def test_group_flips_permute_each_group(groups):
    flips = group_flips(dict(enumerate(groups)))
    assert sorted(flips.values()) == list(range(len(groups)))
    assert all(
        groups[old] == groups[new] and (old != new) == (groups.count(groups[old]) > 1)
        for old, new in flips.items()
    )


@quick
@given(labelled(), rates, seeds)
def test_noise_adds_no_information(case, rate, seed):
    _, labels = case
    noisy = symmetric_noise(labels, rate, seed=seed).labels
    bits = label_information(labels, noisy)
    assert bits == pytest.approx(label_information(noisy, labels), abs=1e-12)
    assert bits <= label_information(labels, labels) + 1e-12


@quick
@given(labelled(), seeds)
def test_balancing_keeps_the_rarest_count_of_each_label(case, seed):
    classes, labels = case
    kept = [label for label, keep in zip(labels, balance_labels(labels, seed=seed), strict=True) if keep]
    assert {kept.count(name) for name in classes} == {min(map(labels.count, classes))}
    assert kept.count(None) == labels.count(None)


def test_down_sampling_favours_no_row():
    labels = np.repeat([0, 1], [8, 4])
    for keep, share in (
        (balance_labels, 4 / 8),
        (lambda y, seed: equalise_noise(y, 0.4, 0.2, seed=seed), 5 / 8),
    ):
        kept = np.mean([keep(labels, seed=seed) for seed in range(500)], axis=0)
        assert abs(kept[:8] - share).max() < 0.09 and kept[8:].all()


@quick
@given(
    st.lists(st.floats(-1e6, 1e6) | st.none(), max_size=30),
    rates,
    st.sampled_from(["gaussian", "gamma", "cauchy"]),
    seeds,
)
def test_additive_noise_moves_the_touched_rows_alone(values, rate, family, seed):
    true = np.array(values, float)
    true.flags.writeable = False
    noisy = additive_noise(true, rate, family, location=10, scale=15, seed=seed)
    np.testing.assert_array_equal(noisy.labels[~noisy.touched], true[~noisy.touched])
    assert (noisy.changed == noisy.touched).all() and np.isfinite(noisy.labels[noisy.touched]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: matrix_noise([0, 1], [[0.5, 0.4], [0, 1]]), "row 0 sums to 0.9"),
        (lambda: matrix_noise([0, 1], [[1, 0, 0], [0, 1, 0]]), "2 × 2"),
        (lambda: matrix_noise([0, 1], [[np.nan, 1], [0, 1]]), "NaN"),
        (lambda: symmetric_noise("cat", 0.5), "sequence"),
        (lambda: symmetric_noise([0, 1], 0.5, seed=-1), "seed"),
        (lambda: symmetric_noise([0, 7], 0.5, classes=3), "'7' are not among"),
        (lambda: flip_noise([0, 1], 0.5, {0: None}), "None"),
        (lambda: replacement_noise([0, 1], [0], 0.5), "others has 1"),
        (lambda: instance_noise([0, 1], 0.5, [np.ones((2, 2)), np.ones((3, 3))]), "one size"),
        (lambda: instance_noise([0, 1], 0.5, [[np.nan], [1]]), "NaN"),
        (lambda: instance_noise([0, 1], 0.5, ["a.png", "b.png"]), "an image"),
        (lambda: additive_noise([1, 2], 0.5, scale=-1), "scale"),
        (lambda: additive_noise([1, 2], 1.5), "from 0 to 1"),
        (lambda: additive_noise([[1, 2]], 0.5), "single column"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
