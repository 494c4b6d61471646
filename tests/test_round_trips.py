"""However a table is saved, it gives the same fit, and comes back from an export as it went in."""

import csv
import shutil
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook
from samples import PETS, in_order, pets, saved, text_of

import noisyrep
from noisyrep import InputError, export

TABLE, TRUTH = pets(90)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_table(rng, n=60):
    def gaps(values):
        return pd.Series(values).mask(rng.random(n) < rng.choice([0, 0.1]))

    kind = rng.integers(3, size=n)
    makers = {
        "size": lambda: gaps((rng.normal(3 * kind) * 10.0 ** rng.integers(4)).round(rng.integers(1, 5))),
        "thirds": lambda: (20 + rng.normal(kind)).round(3),
        "count": lambda: gaps(rng.integers(0, 9, n) + 1000 * kind).astype("Int64"),
        "day": lambda: gaps(
            pd.Timestamp("2023-03-01") + pd.to_timedelta(rng.integers(0, rng.choice([12, 300]), n), "D")
        ),
        "paid": lambda: rng.random(n) < 0.5,
        "tint": lambda: gaps(rng.choice(["pâle", "red, dark", 'a "b"', "x;y"], n)),
    }
    table = pd.DataFrame(
        {str(name): makers[name]() for name in rng.choice(list(makers), rng.integers(2, 6), replace=False)}
    )
    if rng.random() < 0.5:
        table.insert(0, "id", [f"{row:03}" for row in rng.permutation(n)])
    if regression := rng.random() < 0.3:
        return table.assign(label=(20 + rng.normal(kind)).round(rng.integers(2, 4))), "regression"
    names = np.array([["élan", "Bär", "vole"], ["0", "1", "2"], ["+", "-x", "a b"]][rng.integers(3)])
    return table.assign(label=names[kind]), "regression" if regression else "classification"


def save_somehow(table, rng):
    "Returns the file, and the flags that say how it is written."
    suffix = rng.choice(["csv", "csv", "csv", "csv", "xlsx", "parquet", "jsonl"])
    path = f"saved.{suffix}"
    if suffix != "csv":
        writers = {
            "xlsx": lambda: table.to_excel(path, index=False, startrow=rng.integers(3)),
            "parquet": lambda: table.to_parquet(path),
            "jsonl": lambda: table.to_json(path, orient="records", lines=True, date_format="iso"),
        }
        writers[suffix]()
        return path, {}
    dates, end = (
        rng.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"]),
        rng.choice(["\n", "\r\n"]),
    )
    options = {
        "sep": rng.choice(list(",;\t|")),
        "decimal": rng.choice(list(".,")),
        "na_rep": rng.choice(["", "NA", "NULL", "#N/A"]),
        "quoting": int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        "float_format": rng.choice([None, "%.4f"]),
    }
    text = rng.choice(["", "Survey of 2023" + end * 2]) + table.to_csv(
        index=False, date_format=str(dates), lineterminator=end, **options
    )
    with open(
        path, "w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
    ) as file:
        file.write(text)
    return path, {"decimal": options["decimal"], "date_order": "mdy" if dates.startswith("%m") else "dmy"}


def cells_of(path):
    if path.endswith(".xlsx"):
        return [[(cell.value, cell.number_format) for cell in row] for row in load_workbook(path).active]
    if path.endswith(".parquet"):
        return (table := pd.read_parquet(path)).dtypes.tolist(), table.to_json(
            double_precision=15, date_format="iso"
        )
    with open(path, "rb") as file:
        return file.read()


def check_random_table(seed):
    rng = np.random.default_rng(seed)
    table, task = random_table(rng)
    path, flags = save_somehow(table, rng)
    try:
        run = noisyrep.fit(path, "run", task=task)
    except InputError as error:
        assert flags and ("--decimal" in str(error) or "--date-order" in str(error))
        run = noisyrep.fit(path, "run", task=task, **flags)
    pd.testing.assert_frame_equal(run.labels, noisyrep.fit(table, "clean", task=task).labels)
    done = export(run, out := path.replace("saved", "out"), whole_table=True)
    if len(done.changes):
        assert (
            set(done.changes.reason) == {"formula guarded"}
            and len(done.changes) == (table.label == "-x").sum()
        )
        assert noisyrep.fit(out, "run", task=task, **flags).labels.equals(run.labels)
    else:
        assert cells_of(out) == cells_of(path)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_table_in_a_random_dialect(seed):
    check_random_table(seed)


def reviews(*rows):
    return saved(pd.DataFrame(rows, columns=["id", "label", "decision"]), "trusted.csv")


def test_signs_and_numbers_stay_and_formulas_are_logged():
    table = TABLE.replace({"hare": "+", "lynx": "-"}).assign(note=["=A1", *[""] * 89])
    run = noisyrep.fit(saved(table, "t.csv", sep=";", decimal=","), "run")
    done = export(run, "e.csv", whole_table=True, trusted=reviews((5, "new", ""), (6, "", "drop")))
    table.loc[0, "note"], table.loc[5, "label"] = "'=A1", "new"
    assert done.path.read_bytes() == cells_of(saved(table.drop(6), "expected.csv", sep=";", decimal=","))
    assert done.changes.reason.tolist() == ["formula guarded", "reviewed", "dropped in review"]


@pytest.mark.parametrize("formula", [False, True])
def test_a_workbook_keeps_its_types_and_sheets(formula):
    book = Workbook()
    book.active.append(["Survey"])
    for row in (
        [*TABLE, "seen", "paid"],
        *([*row, datetime(2024, 1, 2), True] for row in TABLE.to_numpy().tolist()),
    ):
        book.active.append(row)
    book.create_sheet("Notes").append(["=Sheet!A9" if formula else "kept"])
    book.save("t.xlsx")
    export(
        noisyrep.fit("t.xlsx", "run"),
        "e.xlsx",
        whole_table=True,
        trusted=reviews((1, "=new", ""), (2, "", "drop")),
    )
    expected, found = [list(row) for row in book.active.values], load_workbook("e.xlsx")
    expected[3][4], expected[4:5] = "=new", [[None] * 7] * formula
    assert [list(row) for row in found.active.values] == expected and found.active["E4"].data_type == "s"
    with zipfile.ZipFile("t.xlsx") as old, zipfile.ZipFile("e.xlsx") as new:
        assert old.read("xl/worksheets/sheet2.xml") == new.read("xl/worksheets/sheet2.xml")


def test_text_becomes_numbers_in_a_format_that_has_them():
    table = TABLE.assign(code="007", count=range(90), label=pd.factorize(TABLE.label)[0])
    run = noisyrep.fit(saved(table, "t.csv", sep=";", decimal=","), "run")
    pd.testing.assert_frame_equal(
        pd.read_parquet(export(run, "e.parquet", whole_table=True).path), table, check_dtype=False
    )
    assert pd.read_excel(export(run, "e.xlsx", whole_table=True).path, dtype={"code": str}).equals(table)


@pytest.mark.parametrize("wrap", [pd.Categorical, lambda labels: [[own] for own in labels]])
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_typed_labels_keep_their_type(suffix, wrap):
    def write(labels, path):
        table = TABLE.assign(label=wrap(labels))
        table.to_parquet(path) if suffix == "parquet" else table.to_json(path, orient="records", lines=True)
        return path

    def read(path):
        return pd.read_parquet(path) if suffix == "parquet" else pd.read_json(path, lines=True)

    run = noisyrep.fit(write(TABLE.label, f"t.{suffix}"), "run")
    done = export(run, f"e.{suffix}", whole_table=True, trusted=reviews((0, "wolf", "")))
    pd.testing.assert_frame_equal(read(done.path), read(write(["wolf", *TABLE.label[1:]], f"x.{suffix}")))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("ids", [False, True])
def test_labels_mended_by_hand_stand(ids, whole):
    table = TABLE.assign(id=[f"r{row}" for row in range(90)]) if ids else TABLE.copy()
    run = noisyrep.fit(saved(table, "t.csv"), "run")
    first, second = np.flatnonzero(TABLE.label != TRUTH)[:2]
    table.loc[first, "label"] = "by hand"
    added = pets(2, seed=1)[0].assign(**{"id": ["n1", "n2"]} if ids else {})
    saved(pd.concat([added, table]), "t.csv")
    done = export(run, "e.csv", mode="confident", min_confidence=0.5, whole_table=whole)
    found = text_of(done.path).label
    assert found[[0, 1, first + 2, second + 2]].tolist() == [*added.label, "by hand", TRUTH[second]]
    assert f"relabelled since the fit: was {TABLE.label[first]}" in set(done.changes.reason)


def test_a_label_file_that_was_mended_stands_and_is_logged():
    run = noisyrep.fit(
        saved(TABLE, "t.csv"), "run", labels=saved({"id": range(90), "label": TRUTH}, "labels.csv")
    )
    saved({"id": range(90), "label": (now := ["by hand", *TRUTH[1:]])}, "labels.csv")
    done = export(run, "e.csv", whole_table=True)
    assert text_of(done.path).label.tolist() == now
    assert done.changes.id.astype(int).tolist() == np.flatnonzero(TABLE.label != now).tolist()


def test_marks_and_spellings_stay_in_the_user_s_table():
    table = TABLE.assign(label=["NULL", TRUTH[1].upper(), *TRUTH[2:]])
    run = noisyrep.fit(saved(table, "t.csv"), "run")
    assert in_order(run).given_label.isna()[0] and run.summary["classes"] == list(PETS)
    assert cells_of(str(export(run, "e.csv", whole_table=True).path)) == cells_of("t.csv")
    done = export(run, "labels.csv")
    assert text_of(done.path).label[:2].tolist() == ["NULL", TRUTH[1]] and done.changes.reason.tolist() == [
        "spelling"
    ]


@pytest.mark.parametrize("listed", [False, True])
def test_a_folder_of_splits_keeps_all_its_parts(listed, photos, encoder, tmp_path):
    def files(folder):
        paths = (path for path in folder.rglob("[!.]*") if path.is_file() and path.suffix != ".csv")
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    shutil.copytree(photos / "test", photos / "val")
    (photos / "LICENSE").write_text("ours")
    ids = [name for name in files(photos) if name.startswith("train")]
    labels = (
        saved({"id": ids, "label": [name.split("/")[1] for name in ids]}, "labels.csv") if listed else None
    )
    run = noisyrep.fit(photos, "run", encoder=encoder, image_size=28, labels=labels)
    if not listed:
        (photos / "train/green/red-train0.png").rename(photos / "train/blue/red-train0.png")
    trusted = reviews(("train/red/red-train3.png", "blue", ""))
    expected = files(photos)
    expected["train/blue/red-train3.png"] = expected.pop("train/red/red-train3.png")
    assert files(export(run, "clean", trusted=trusted).path) == expected


def test_a_renamed_class_and_marks_in_reviews_do_not_come_back():
    run = noisyrep.fit(saved(TABLE, "t.csv"), "run")
    saved(TABLE.replace({"hare": "rabbit"}), "t.csv")
    done = export(run, "e.csv", mode="confident", min_confidence=0.5, trusted=reviews((1, "NA", "")))
    assert set(text_of(done.path).label) == {"rabbit", "lynx", "vole"}


def test_tied_votes_keep_their_label_when_rows_shift():
    table = TABLE.drop(columns="label").assign(x=TRUTH, y=np.roll(TRUTH, 1))
    run = noisyrep.fit(saved(table, "t.csv"), "run", label_column=["x", "y"])
    saved(table[1:], "t.csv")
    assert text_of(export(run, "e.csv").path).label.tolist() == in_order(run).given_label[1:].tolist()


def test_a_label_file_moves_with_its_data(tmp_path):
    (old := tmp_path / "old").mkdir()
    labels = saved({"id": range(90), "label": TRUTH}, old / "labels.csv")
    run = noisyrep.fit(saved(TABLE, old / "t.csv"), "run", labels=labels)
    saved({"id": range(90), "label": ["by hand", *TRUTH[1:]]}, old.rename("new") / "labels.csv")
    assert text_of(export(run, "e.csv", data="new/t.csv").path).label[0] == "by hand"
