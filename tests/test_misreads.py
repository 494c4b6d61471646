"""Tables that could be read in two ways give the right result, or stop and name the flag."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import command
from openpyxl import load_workbook
from samples import PETS, in_order, pets, saved

import noisyrep
from noisyrep import InputError
from noisyrep.data.tables import TableFormat
from noisyrep.inputs.reading import read_examples

STORED = Path(__file__).parent / "stored"
TABLE, TRUTH = pets()
GAPS = np.arange(240) % 4 == 0


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda data, **options: noisyrep.fit(data, "run", **options)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return noisyrep.fit(TABLE, tmp_path_factory.mktemp("clean"))


@pytest.mark.parametrize("spoil", [lambda labels: -1, lambda labels: labels + "."])
def test_test_labels_that_name_no_class_give_no_figure(spoil, fit):
    fresh = pets(60, seed=1)[0]
    summary = fit(TABLE, test=fresh.assign(label=spoil(fresh.label))).summary
    assert "test_accuracy" not in summary
    assert summary["evidence"]["accuracy"] is summary["evidence"]["noise_rate"] is None


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_copies_of_training_rows_are_not_scored(task, fit):
    train, fresh = (
        own.assign(label=own.a + own.d**2) if task == "regression" else own for own in (TABLE, pets(50, 1)[0])
    )
    alone, mixed = (
        fit(train, test=test, task=task).summary for test in (fresh, pd.concat([train[:50], fresh]))
    )
    assert mixed["n_test"] == 50 and mixed["evidence"]["accuracy"]["model"] == pytest.approx(
        alone["evidence"]["accuracy"]["model"]
    )


@pytest.mark.parametrize("mark", ["-1", "nan", "NULL", "#N/A", "NA", "?"])
def test_marks_for_a_missing_label_are_no_class(mark, fit):
    run = fit(saved(TABLE.assign(label=TABLE.label.mask(GAPS, mark)), "t.csv"))
    assert run.summary["classes"] == list(PETS) and (in_order(run).given_label.isna() == GAPS).all()
    assert run.predict("t.csv").given_label.isna().sum() == GAPS.sum()


@pytest.mark.parametrize("name", ["-1", "NA", "null", "None"])
def test_a_class_with_such_a_name_stays(name, fit, clean):
    run = fit(saved(TABLE.replace({"hare": name}), "t.csv"))
    assert name in run.summary["classes"] and run.summary["n_flagged"] == clean.summary["n_flagged"]


def test_a_mark_that_the_inputs_cannot_judge_needs_the_flag(fit):
    saved(TABLE[["d"]].assign(label=np.arange(240) % 3 - 1), "t.csv")
    with pytest.raises(InputError, match="--unlabelled"):
        fit("t.csv")
    assert "2 classes" in command("fit t.csv --out run --unlabelled -1")
    assert fit("t.csv", unlabelled="").summary["classes"] == ["-1", "0", "1"]


def test_marks_in_annotators_columns_and_trusted_files(fit):
    votes = {name: np.where(np.arange(240) % 3 == turn, TRUTH, "NA") for turn, name in enumerate("xyz")}
    trusted = saved({"id": [0, 1], "label": ["NA", TRUTH[1]]}, "trusted.csv")
    run = fit(TABLE.drop(columns="label").assign(**votes), label_column=list("xyz"), trusted=trusted)
    assert (in_order(run).given_label == TRUTH).all() and run.summary["n_trusted"] == 1


def test_the_inputs_decide_between_spellings(fit, clean):
    run = fit(TABLE.assign(label=TABLE.label.mask(GAPS, TABLE.label.str.upper())))
    assert run.labels.equals(clean.labels) and "HARE into hare" in " ".join(run.summary["warnings"])
    rare = TABLE.assign(label=TRUTH).replace({"hare": "c"})
    rare.loc[:5, ["d", "label"]] = 9, "C"
    assert fit(rare).summary["classes"] == ["C", "c", "lynx", "vole"]


def test_labels_and_features_share_one_decimal_mark(fit):
    values = (20 + TABLE.a).round(3)
    options = {"sep": ";", "float_format": "%.3f"}
    run = fit(saved({"x": TABLE.a, "label": values}, "t.csv", **options), task="regression")
    assert in_order(run).given_label.tolist() == values.tolist()
    assert pd.read_csv(noisyrep.export(run, "e.csv").path).label.tolist() == values.tolist()
    saved({"x": TABLE.a.round().astype(int), "label": values}, "t.csv", **options)
    with pytest.raises(InputError, match="--decimal"):
        fit("t.csv", task="regression")
    for mark, factor in ((".", 1), (",", 1000)):
        run = fit("t.csv", task="regression", decimal=mark)
        for found in (in_order(run), run.predict("t.csv")):
            assert found.given_label.tolist() == pytest.approx((factor * values).tolist())


def test_a_doubt_that_changes_nothing_stops_nothing(fit):
    table = TABLE.assign(pay=[f"{40 + i % 50},{i % 7}25" for i in range(240)], day="01/02/2024")
    run = fit(saved(table, "t.csv"))
    assert noisyrep.embed("t.csv")[0][0, 4] == 40025
    assert len(run.predict(saved(table.assign(other=["01/02/2024", "03/04/2024"] * 120), "new.csv"))) == 240


def test_dates_are_read_as_in_the_fit(fit):
    days = np.arange(240) % 12 + 1
    table = pd.DataFrame({"on": [f"05/{day:02}/2023" for day in days], "label": np.where(days > 6, "b", "a")})
    with pytest.raises(InputError, match="--date-order"):
        fit(saved(table, "t.csv"))
    for order, odd in (("mdy", "25/05/2023"), ("dmy", "05/25/2023")):
        later = saved(pd.concat([table, pd.DataFrame({"on": [odd]})]), "later.csv")
        assert (fit("t.csv", date_order=order).predict(later).label[:240] == table.label).all()


def test_percentages_are_fractions(fit):
    shares = np.arange(240) % 60
    table = pd.DataFrame({"share": shares / 100, "label": np.where(shares < 30, "a", "b")})
    table.to_excel("t.xlsx", index=False)
    run = fit("t.xlsx")
    assert run.predict(saved(table.assign(share=[f"{own}%" for own in shares]), "t.csv")).equals(
        run.predict("t.xlsx")
    )
    with pytest.raises(InputError, match="per cent signs"):
        fit("t.csv").predict(table.assign(share=shares * 10))


def test_values_beyond_a_limit_are_numbers_with_a_mark():
    x = noisyrep.embed(pd.DataFrame({"level": ["<0.5", "0.5", "2.25", "> 90", "<0.5", "7"]}))[0]
    assert x[:, 0] == pytest.approx([0.5, 0.5, 2.25, 90, 0.5, 7])
    assert x[:, 1:].T.tolist() == [[1, 0, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0]]


@pytest.mark.parametrize("word", ["", "Total"])
def test_a_row_of_totals_changes_nothing(word, fit):
    table = TABLE.sort_values("label").assign(Nr=range(1, 241))
    footer = pd.DataFrame(
        [TABLE[list("abcd")].sum().to_dict() | {"label": word}, {"a": "Source: field notes"}]
    )
    assert fit(saved(pd.concat([table, footer]), "t.csv")).labels.equals(fit(table).labels)


def test_merged_cells_and_like_sheets(fit):
    table = TABLE.sort_values("label", ignore_index=True)
    with pd.ExcelWriter("t.xlsx") as book:
        TABLE[:50].to_excel(book, sheet_name="May", index=False)
        table.to_excel(book, sheet_name="June", index=False)
    book = load_workbook("t.xlsx")
    for rows in table.groupby("label").indices.values():
        book["June"].merge_cells(f"E{rows[0] + 2}:E{rows[-1] + 2}")
    book.save("t.xlsx")
    for options in ({}, {"sheet": "July"}):
        with pytest.raises(InputError, match="--sheet"):
            fit("t.xlsx", **options)
    run = fit("t.xlsx", sheet="june")
    assert (
        in_order(run).given_label.tolist()
        == run.predict("t.xlsx").given_label.tolist()
        == table.label.tolist()
    )


def test_tables_with_no_header_or_a_short_one(fit, clean):
    TABLE.to_csv("r.tsv", sep="\t", index_label=False)
    assert fit("r.tsv").labels.equals(clean.labels)
    run = fit(saved(TABLE, "t.csv", header=False))
    assert run.labels.equals(clean.labels)
    assert (
        run.predict(saved(TABLE[list("abcd")], "new.csv", header=False)).label == clean.predict(TABLE).label
    ).all()
    saved(TABLE.assign(size=["big", "small"] * 120), "t.csv", header=False)
    with pytest.raises(InputError, match=r"no header.*--label-column"):
        fit("t.csv")
    assert fit("t.csv", label_column="field5").summary["classes"] == list(PETS)


def test_years_and_wavelengths_are_a_header(tmp_path):
    for names in ([2019, 2020, 2021, 2022], [4000, 3998, 3996, 3994], range(4)):
        table = TABLE[list("abcd")].set_axis(names, axis=1)
        assert len(read_examples(saved(table, tmp_path / "t.csv")).ids) == 240


def test_labels_as_lists(fit):
    TABLE.assign(label=[[] if gap else [own] for own, gap in zip(TABLE.label, GAPS, strict=True)]).to_json(
        "t.jsonl", orient="records", lines=True
    )
    assert fit("t.jsonl").labels.equals(fit(TABLE.assign(label=TABLE.label.mask(GAPS))).labels)
    with pytest.raises(InputError, match="Give each example one"):
        fit(TABLE.assign(label=[["hare", "lynx"]] * 240))


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["zając", "ryś", "łoś"]),
        ("cp1250", ["kočka", "pes", "sova"]),
        ("cp1251", ["заяц", "рысь", "лось"]),
        ("cp1254", ["tavşan", "vaşak", "kuş"]),
        ("gbk", ["兔子", "山猫", "田鼠"]),
    ],
)
def test_other_code_pages_are_never_garbled(encoding, names, fit):
    path = saved(TABLE.replace(dict(zip(PETS, names, strict=True))), "t.csv", encoding=encoding)
    with pytest.raises(InputError, match="--encoding"):
        fit(path)
    run = fit(path, encoding=encoding, trusted=saved({"id": [0], "label": names[:1]}, "trusted.csv"))
    assert run.summary["classes"] == sorted(names) and set(run.predict(path).given_label) == set(names)


@pytest.mark.parametrize(
    "names",
    [
        ["lièvre", "lynx", "élan"],
        ["Hase", "Bär", "Wühlmaus"],
        ["ñu", "león", "ratón"],
        ["€5", "£3", "25°C"],
        ["blå", "grøn", "rød"],
    ],
)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_western_text_needs_no_flag(encoding, names, tmp_path):
    table = TABLE.replace(dict(zip(PETS, names, strict=True))).rename(columns={"a": "BMI in m²"})
    assert (
        read_examples(saved(table, tmp_path / "t.csv", encoding=encoding)).labels.tolist()
        == table.label.tolist()
    )


def test_a_huge_label_stops_with_its_row(fit):
    with pytest.raises(InputError, match=r"row 3 has 300,000 characters, and the limit is 1,000"):
        fit(saved(TABLE.assign(label=["a", "b", "x" * 300_000] * 80)[:3], "t.csv"))


def test_a_table_that_is_far_wider_than_long(tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 1500)).round(2)
    path = saved(
        pd.DataFrame(x).add_prefix("g").assign(label=["a", "b"] * 6), tmp_path / "t.csv", sep=";", decimal=","
    )
    assert (noisyrep.embed(path)[0] == x).all()


@pytest.mark.parametrize("options", [{"encoding": "latin-99"}, {"decimal": ";"}, {"date_order": "ymd"}])
def test_unknown_flags_are_refused(options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        TableFormat(**options)


@pytest.mark.parametrize("name", ["run-1-table", "run-6", "run-7", "run-8"])
def test_stored_models_read_tables_as_they_were_fitted_to(name, tmp_path):
    "Never regenerated. The first took 31% for 31, <0.5 for a gap, and the day for the first part of a date."
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    found, expected = (
        noisyrep.load(folder).predict(folder / "new.csv"),
        pd.read_csv(folder / "predictions.csv", dtype={"id": str}),
    )
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)
    assert json.loads((folder / "model/model.json").read_text())["format_version"] == int(name[4])
    embedded = noisyrep.load(folder).predict(folder / "features.npz")  # of the training rows, or the new ones
    assert embedded.confidence.mean() == pytest.approx(expected.confidence.mean(), abs=0.06)


def test_rows_near_their_mean_are_no_totals(tmp_path):
    places = pd.DataFrame(
        {"lat": 48.85 + TABLE.a / 1000, "lon": 2.35 + TABLE.b / 10000, "label": TABLE.label}
    )
    assert len(read_examples(saved(places, tmp_path / "t.csv")).ids) == 240


def test_typed_values_are_read_at_the_size_of_the_training_labels(fit):
    table = TABLE.assign(label=(20 + TABLE.a).round(2))
    saved(table, "t.csv", sep=";", decimal=",")
    trusted = saved({"id": [0], "label": ["24.738"]}, "trusted.csv", sep=";")
    assert in_order(fit("t.csv", task="regression", trusted=trusted)).suggested_label[0] == 24.738
    saved(table.assign(label=[f"{value}%" for value in table.label]), "t.csv")
    with pytest.raises(InputError, match="per cent signs"):
        fit("t.csv", task="regression", trusted=trusted)


@pytest.mark.parametrize("names", [("-1", "1", "NA"), ("none", "mild", "?")])
def test_a_mark_beside_two_classes_of_which_one_looks_like_a_mark(names, fit):
    labels = np.where(GAPS, names[2], np.where(TRUTH == "hare", *names[:2]))
    assert fit(TABLE.assign(label=labels)).summary["classes"] == sorted(names[:2])


def test_a_few_dates_in_two_orders_stop(fit):
    run = fit(TABLE.assign(on=[f"{row % 28 + 1}/05/2021" for row in range(240)]))
    with pytest.raises(InputError, match="--date-order"):
        run.predict(TABLE[:4].assign(on=["05/02/2021", "05/03/2021", "05/04/2021", "05/14/2021"]))
