"""Exports of corrected data: what changes, what reads back, and what is never touched."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import command
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import read_cells

import noisyrep
from noisyrep import InputError, export
from noisyrep.app import export_images
from noisyrep.base.progress import collect_warnings
from noisyrep.data.cells import write_csv
from noisyrep.inputs.label_files import read_annotated

STORED = Path(__file__).parent / "stored"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def reviews(path, *rows):
    write_csv(pd.DataFrame(rows, columns=["id", "label", "decision"]).assign(reviewer="Ada"), path)
    return path


def labels_of(data, labels=None, column="label"):
    examples = read_annotated(data, labels, "id", [column])[0]
    return dict(zip(examples.ids, examples.labels, strict=True))


@pytest.fixture
def table(blobs, tmp_path):
    "Every fifth label is wrong."
    rows = pd.DataFrame(blobs[0], columns=list("abcde")).assign(kind=blobs[2])[:120]
    rows.insert(0, "id", [f"r{i}" for i in range(120)])
    rows.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.fixture
def run(table, tmp_path):
    decided = [("r0", "007", ""), ("r5", "007", ""), ("r10", "", "unsure"), ("r1", "", "drop")]
    trusted = reviews(tmp_path / "trusted.csv", *decided, ("r15", "NA", ""), ("r15", "007", ""))
    return noisyrep.fit(table, tmp_path / "run", label_column="kind", trusted=trusted)


@pytest.fixture
def fit_photos(photos, encoder, tmp_path):
    def fit(data=photos, out="run", **options):
        return noisyrep.fit(data, tmp_path / out, encoder=encoder, image_size=28, **options)

    return fit


def test_the_modes(run, table, blobs, tmp_path):
    given, truth = labels_of(table, column="kind"), {f"r{i}": name for i, name in enumerate(blobs[1])}
    suspects = {f"r{i}" for i in range(20, 120, 5)}
    by_people = given | {"r0": "007", "r1": None}  # r5 is kept, r10 unsure, and r15 disputed
    assert run.labels.set_index("id").flagged[[*suspects, "r10", "r15"]].all()
    for mode, suffix, expected in (
        ("reviewed", ".csv", by_people),
        ("confident", ".xlsx", by_people | {name: truth[name] for name in suspects}),
        ("drop", ".parquet", by_people | dict.fromkeys(suspects)),
    ):
        done = export(run, out := tmp_path / f"clean{suffix}", mode=mode, min_confidence=0.5)
        assert labels_of(table, out, "kind") == expected
        log = read_cells(done.log, ["id"]).set_index("id")
        assert log.new_label.to_dict() == {k: v or "" for k, v in expected.items() if v != given[k]}
        assert log.loc["r0", ["old_label", "reason", "reviewer"]].tolist() == ["NA", "reviewed", "Ada"]
    sure = run.labels.set_index("id").p_suggested[list(suspects)]
    done = export(run, tmp_path / "sure.jsonl", mode="confident", min_confidence=sure.max())
    assert set(done.changes.id) == {"r0", "r1", *sure.index[sure == sure.max()]}


def test_later_reviews_need_no_refit(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reviews(tmp_path / "later.csv", ("r1", "=new", ""), ("r2", "", "drop"))
    said = command("export run --out clean.tsv --trusted later.csv")
    assert "Wrote 119 examples" in said and "2 relabelled in review" in said
    assert read_cells(tmp_path / "clean.tsv").kind[:2].tolist() == ["007", "=new"]
    assert "'=new" in (tmp_path / "clean.tsv").read_text()
    said = command("predict run table.csv --out new.csv --label-column kind --id-column id")
    assert "24 of 120 labels look wrong" in said


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_the_whole_table_changes_in_its_labels_alone(suffix, blobs, tmp_path):
    table = pd.DataFrame(blobs[0][:60], columns=list("abcde")).assign(label=np.arange(60) % 3, code="007")

    def save(table, path):
        table.to_csv(path, index=False, sep=";", decimal=",") if suffix == ".csv" else table.to_parquet(path)
        return path

    run = noisyrep.fit(data := save(table, tmp_path / f"data{suffix}"), tmp_path / "run")
    trusted = reviews(tmp_path / "trusted.csv", ("0", "", "drop"), ("4", "7", ""))
    done = export(run, tmp_path / f"clean{suffix}", whole_table=True, trusted=trusted)
    table.loc[4, "label"] = 7
    expected = save(table[1:].reset_index(drop=True), tmp_path / f"expected{suffix}")
    pd.testing.assert_frame_equal(read_cells(done.path), read_cells(expected), check_exact=True)
    assert done.changes.new_id.tolist() == ["", "3"]
    save(table.round(1), data)
    with pytest.raises(InputError, match="has no ids"):
        export(run, tmp_path / "again.csv", whole_table=True)


def test_a_folder_of_images(photos, fit_photos, tmp_path):
    train = photos / "train"
    (train / "red/broken.png").write_text("not an image")
    (train / "blue/blue-train2.png").rename(train / "loose.png")
    (train / "blue/blue-train8.png").rename(train / "blue/red-train0.png")
    (train / "red/red-train3.png").rename(train / "red/red-train0.png")
    decided = [("green/red-train0.png", "red", ""), ("red/red-train0.png", "", "drop")]
    trusted = reviews(tmp_path / "trusted.csv", *decided, ("red/red-test0.png", "blue", ""))
    run, before = fit_photos(train, trusted=trusted, test=photos / "test"), contents(photos)
    done = export(run, tmp_path / "clean")
    after, old = contents(done.path), contents(train)
    assert contents(photos) == before and (done.path / "loose.png").stat().st_nlink == 1
    old["red/red-train0~2.png"] = old.pop("green/red-train0.png")
    del old["red/red-train0.png"]
    assert {name: after[name] for name in labels_of(done.path)} == old
    assert labels_of(done.path) == labels_of(done.path, done.path / "labels.csv")
    reasons = done.changes.set_index("id").reason
    assert reasons["loose.png"] == "unlabelled" and reasons["red/broken.png"].startswith("unreadable")
    assert len(reasons) == 5 and (done.test / "blue/red-test0.png").is_file()
    assert len(labels_of(done.test)) == 30

    # Reviews, with their hashes, find the image that the export moved.
    known = noisyrep.app.details.Details.load(run.folder).examples.set_index("id")
    moved = known.loc[["green/red-train0.png"], ["hash"]].assign(label="blue").reset_index()
    write_csv(moved, tmp_path / "hashed.csv")
    again = export(fit_photos(done.path, "second"), tmp_path / "again.csv", trusted=tmp_path / "hashed.csv")
    assert again.changes.id.tolist() == ["red/red-train0~2.png"]
    with pytest.raises(InputError, match="is an input"):
        export(tmp_path / "second", done.path, force=True)


def test_class_names_do_nothing_and_read_back(photos, fit_photos, tmp_path):
    names = ["../x", "a/b", "CON", ".hidden", "a", "A", "=SUM(A1)", "/tmp/x", "labels.csv", "é" * 200]
    ids = list(labels_of(photos / "test"))
    write_csv(pd.DataFrame({"id": ids, "label": names * 3}), tmp_path / "odd.csv")
    run = fit_photos(photos / "test", labels=tmp_path / "odd.csv")
    with collect_warnings() as heard:
        out = export(run, tmp_path / "deep/clean").path
    assert "no reviews" in heard[0] and "--labels" in heard[1]
    assert [path.name for path in out.parent.iterdir()] == ["clean"]
    assert len({name.casefold() for name in labels_of(out).values()}) == len(names)
    written = labels_of(out, out / "labels.csv")
    assert written == labels_of(out / "labels.csv")
    assert {(out / name).read_bytes(): label for name, label in written.items()} == {
        (photos / "test" / name).read_bytes(): label for name, label in zip(ids, names * 3, strict=True)
    }


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.text("aA./\\~2", min_size=1, max_size=4)] * 3), min_size=1, max_size=8))
def test_new_ids_are_distinct_and_stay_inside(examples):
    rows = pd.DataFrame(examples, columns=["path", "given_label", "label"]).drop_duplicates("path")
    rows = rows.assign(id=rows.path, kept=True)
    ids = export_images.new_ids(rows, export_images.class_folders(rows.label))
    assert len({name.casefold() for name in ids}) == len(ids)
    assert all(part and part[0] != "." and "\\" not in part for name in ids for part in name.split("/"))
    assert all(new == old or new not in set(rows.id) for old, new in zip(rows.id, ids, strict=True))


def test_data_that_moved_or_changed(photos, fit_photos, tmp_path):
    run = fit_photos()
    train = photos.rename(tmp_path / "moved") / "train"
    with pytest.raises(InputError, match="--data"):
        export(run, tmp_path / "clean")
    (train / "green/red-train0.png").write_bytes(b"edited")
    (train / "red/red-train3.png").unlink()
    (train / "red/red-train6.png").rename(train / "elsewhere.png")
    options = {"data": train.parent, "mode": "confident", "min_confidence": 0.5}
    with collect_warnings() as heard:
        log = export(run, tmp_path / "clean", **options).changes.set_index("id")
    assert "no longer in the data" in heard[0] and "changed since the fit" in heard[2]
    assert log.reason[["green/red-train0.png", "red/red-train3.png"]].tolist() == [
        "changed since the fit",
        "missing",
    ]
    assert (tmp_path / "clean/train/green/red-train0.png").read_bytes() == b"edited"
    assert log.reason["elsewhere.png"].startswith("relabelled since the fit: was red")
    log = export(run, tmp_path / "clean.csv", **options).changes.set_index("id")
    assert log.reason["green/red-train0.png"] == "changed since the fit"

    shutil.rmtree(run.folder / "details")  # as the earliest runs are
    with pytest.raises(InputError, match="--data"):
        export(run, tmp_path / "old")
    assert export(run, tmp_path / "old", **options).n_examples == 89


@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_stored_runs_export_their_labels(name, tmp_path):
    run = noisyrep.load(shutil.copytree(STORED / name, tmp_path / "run"))
    done = export(run, tmp_path / "clean.csv", mode="drop")
    kept = run.labels[~run.labels.flagged]
    assert sorted(read_cells(done.path).to_numpy().tolist()) == sorted(
        kept[["id", "given_label"]].to_numpy().tolist()
    )


def test_inputs_and_other_files_are_spared(run, table, tmp_path):
    (tmp_path / "link.csv").symlink_to(table)
    (tmp_path / "taken-changes.csv").write_text("mine")
    before = contents(tmp_path)
    for name in ("table.csv", "link.csv", "trusted.csv", "run/labels.csv", "run/model/x.onnx", "run", "."):
        with pytest.raises(InputError, match="would alter"):
            export(run, tmp_path / name, force=True)
    for name, options, message in (
        ("taken.csv", {}, "no earlier export wrote"),
        ("clean", {}, "exports a table"),
        ("clean.npz", {}, "cannot be a .npz file"),
        ("clean.csv", {"mode": "all"}, "Unknown --mode"),
        ("clean.csv", {"min_confidence": 90}, "from 0 to 1"),
        ("clean.csv", {"precision": "int8"}, "applies to a model"),
        ("model.onnx", {"mode": "drop"}, "do not apply"),
        ("model.onnx", {"precision": "bf16"}, "float32 or int8"),
    ):
        with pytest.raises(InputError, match=message):
            export(run, tmp_path / name, **options)
    assert contents(tmp_path) == before


def test_force_and_faults_lose_nothing(photos, fit_photos, tmp_path, monkeypatch):
    run, out = fit_photos(photos / "train"), tmp_path / "exports/clean"
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").touch()
    for name, message in (
        ("mine", "no earlier export wrote"),
        ("photos/train/clean", "an input"),
        ("photos", "an input"),
    ):
        with pytest.raises(InputError, match=message):
            export(run, tmp_path / name, force=True)
    export(run, out)
    before, copy = contents(out.parent), shutil.copyfile
    with pytest.raises(InputError, match="Add --force"):
        export(run, out)

    def full(source, target):
        if "green" in target.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(source, target)

    # What a kill leaves at the worst moment: the earlier export has stepped aside.
    (work := out.with_name(".clean.noisyrep-draft") / "old").mkdir(parents=True)
    with FileLock(work.parent / "lock"), pytest.raises(InputError, match="Another export"):
        export(run, out, force=True)
    out.rename(work / "clean")
    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(shutil, "copyfile", full)
        export(run, out, mode="drop", force=True)
    assert contents(out.parent) == before

    (out / "red/added.png").touch()
    with pytest.raises(InputError, match=r"added\.png"):
        export(run, out, force=True)
    (out / "red/added.png").unlink()
    done = export(run, out, mode="drop", force=True)
    assert len(labels_of(out)) == done.n_examples == 90 - run.summary["n_flagged"] < 90
    assert json.loads((out / ".noisyrep-export.json").read_text())["format_version"] == 1


def test_numbers_keep_their_decimal_commas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).uniform(size=80).round(3)
    values = (10 * x + np.random.default_rng(1).normal(0, 0.1, 80)).round(2)
    values[:3] = 500.5, 7.25, 600.5
    pd.DataFrame({"x": x, "label": values}).to_csv("data.csv", index=False, sep=";", decimal=",")
    assert "80 examples with numbers" in command("fit data.csv --out run --task regression")
    trusted = reviews(tmp_path / "trusted.csv", ("0", "6.125", ""), ("1", "7,250", ""))
    options = {"trusted": trusted, "mode": "confident", "min_confidence": 0.5}
    done = export("run", "clean.parquet", **options)
    fixed = pd.read_parquet(done.path).label
    assert fixed[:2].tolist() == [6.125, 7.25] and abs(fixed[2] - 10 * x[2]) < 0.2
    assert "1" not in set(done.changes.id)
    export("run", "whole.csv", whole_table=True, **options)
    assert pd.read_csv("whole.csv", sep=";", decimal=",").label.tolist() == fixed.tolist()
    with pytest.raises(InputError, match="not numbers"):
        export("run", "other.csv", trusted=reviews(trusted, ("0", "high", "")))
