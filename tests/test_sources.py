"""Data where people keep it: it reads as the plain folder does, and is exported in its own form."""

import io
import json
import os
import shutil
import tarfile
import wave
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import command
from PIL import Image
from samples import pets

from noisyrep import InputError, embed, export, fit, probe
from noisyrep.base.files import cache_folder
from noisyrep.data.archives import unpacking
from noisyrep.data.tables import TableFormat
from noisyrep.inputs.kind import InputKind
from noisyrep.inputs.label_files import read_annotated
from noisyrep.inputs.registry import KINDS, content_hashes
from noisyrep.inputs.trusted import read_reviews

NAMES = ["red", "green", "blue"]
REVIEWS = "id,label,decision\n{},red,\n{},,drop\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(data, **options):
    return read_annotated(data, **options)[0]


def listed(folder):
    "The first file is a red one that is labelled green."
    files = sorted(folder.glob("*/*.png"), key=lambda file: (file.name != "red-train0.png", file.name))
    return pd.DataFrame(
        {"file": files, "name": [own.name for own in files], "label": [own.parent.name for own in files]}
    )


def hub_table(rows):
    features = {"image": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in rows.file]
    numbers = [NAMES.index(name) if name else -1 for name in rows.label]
    return pa.table(
        {"image": images, "label": numbers},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )


def contents(folder):
    return {
        own.relative_to(folder).as_posix(): own.read_bytes()
        for own in Path(folder).rglob("[!.]*")
        if own.is_file()
    }


def differing(one, other):
    return {name for name, _ in contents(one).items() ^ contents(other).items()}


def reviews(*ids):
    Path("trusted.csv").write_text(REVIEWS.format(*ids))
    return "trusted.csv"


def left_behind():
    return list(cache_folder().glob(".noisyrep-scratch-*"))


def test_a_hub_file_is_its_folder_and_is_written_back(photos, encoder):
    rows = listed(photos / "train")
    rows.loc[2, "label"] = ""
    pq.write_table(table := hub_table(rows), "hub.parquet", row_group_size=20)
    examples, files = read("hub.parquet"), read(rows.file.tolist())
    assert (examples.kind, examples.ids, examples.labels[2]) == ("images", rows.name.tolist(), None)
    assert content_hashes(examples).equals(content_hashes(files))

    run = fit("hub.parquet", "run", encoder=encoder)
    assert sorted(run.summary["classes"]) == sorted(NAMES) and "data:image/" in run.report.read_text("utf-8")
    cached = [own.read_bytes() for own in sorted(cache_folder().rglob("*.sqlite"))]
    assert run.predict(rows.file.tolist()).label.equals(run.predict("hub.parquet").label)
    assert cached == [own.read_bytes() for own in sorted(cache_folder().rglob("*.sqlite"))]

    command(f"export run --out clean.parquet --trusted {reviews(*rows.name[:2])}")
    clean, wanted = pq.read_table("clean.parquet"), table.to_pylist()
    assert clean.schema.equals(table.schema, check_metadata=True)
    assert clean.to_pylist() == [wanted[0] | {"label": 0}, *wanted[2:]]
    with pytest.raises(InputError, match="only Parquet can hold"):
        export(run, "all.csv", whole_table=True)


def test_shards_keep_their_splits_apart(photos, encoder):
    (data := Path("hub/data")).mkdir(parents=True)
    train, test = listed(photos / "train"), listed(photos / "test")
    parts = {"train-00000-of-00002": train[:50], "train-00001-of-00002": train[50:]}
    parts |= {"test-00000-of-00001": test.assign(label=""), "validation-00000-of-00001": test[:20]}
    for name, rows in parts.items():
        pq.write_table(hub_table(rows), data / f"{name}.parquet")
    shutil.copy(train.file[0], "hub/logo.png")
    run = fit("hub", "run", encoder=encoder)
    assert len(run.labels) == 90 and run.summary["settings"]["test"].startswith("validation")
    with pytest.raises(InputError, match="holds several tables"):
        run.predict("hub")

    Path("trusted.csv").write_text(
        f"id,label,decision,split\n{train.name[60]},pink,,\n{test.name[0]},,drop,test\n"
    )
    Path("hub").rename("moved")
    export(run, "clean", trusted="trusted.csv", data="moved")
    assert contents("clean").keys() == {*contents("moved"), "changes.csv"}
    assert read("clean/data/train-*.parquet").labels.tolist() == [
        *train.label[:60],
        "pink",
        *train.label[61:],
    ]
    assert [pq.read_metadata(own).num_rows for own in sorted(Path("clean/data").iterdir())] == [
        30,
        50,
        40,
        19,
    ]


class Dataset:
    "What we use of `datasets.Dataset`."

    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def with_format(self, name):
        return {"arrow": self.table}[name]


def test_a_dataset_without_names_is_reviewed_by_content(photos, encoder):
    table = hub_table(listed(photos / "train"))
    table = table.set_column(
        0, "image", pa.array([own | {"path": None} for own in table["image"].to_pylist()])
    )
    run, hashes = fit(data := Dataset(table), "run", encoder=encoder), content_hashes(read(data))
    pd.read_csv(reviews(0, 1)).assign(hash=hashes[:2]).to_csv("trusted.csv", index=False)
    with pytest.raises(InputError, match="as data="):
        export(run, "clean.parquet", whole_table=True)
    export(run, "clean.parquet", trusted="trusted.csv", data=data)
    assert pq.read_table("clean.parquet").schema.metadata == table.schema.metadata
    again = read_reviews([Path("trusted.csv")], clean := read("clean.parquet")).examples
    assert len(again) == 89 and clean.labels[0] == "red" and "drop" not in set(again.decision)


def test_a_frame_of_images(photos, encoder):
    rows = listed(photos / "train")
    frame = pd.DataFrame({"id": rows.name, "photo": rows.file, "label": rows.label})
    assert content_hashes(read(frame.assign(photo=rows.file.map(Path.read_bytes)))).equals(
        content_hashes(read(frame))
    )
    frame["photo"] = pd.Series([*map(Image.open, rows.file)], dtype=object)
    export(fit(frame, "run", encoder=encoder), "clean.parquet", trusted=reviews(*rows.name[:2]), data=frame)
    clean = read("clean.parquet")
    assert clean.labels.tolist() == ["red", *rows.label[2:]]
    assert Image.open(io.BytesIO(clean.content[0])).tobytes() == frame.photo[0].tobytes()


def test_embedded_files_go_to_the_kind_that_has_their_suffix(monkeypatch):
    class Clips(InputKind):
        name, encoders, suffixes = "clips", [], (".wav",)

    monkeypatch.setitem(KINDS, "clips", Clips())
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
    examples = read(
        pd.DataFrame({"audio": [{"bytes": file.getvalue(), "path": None}, None], "label": [0, 1]})
    )
    assert (examples.kind, examples.content) == ("clips", [file.getvalue(), b""])
    assert read(pd.DataFrame({"outline": [b"\x01\x80", b"\x01\x81"], "kg": [1, 2]})).kind == "table"


def flat(rows, folder, name="metadata.csv"):
    Path(folder).mkdir(parents=True)
    for file in rows.file:
        shutil.copy(file, folder)
    table = pd.DataFrame({"file_name": rows.name, "camera": np.arange(len(rows)) // 3, "label": rows.label})
    path = Path(folder, name)
    table.to_csv(path, index=False) if name.endswith("csv") else table.to_json(
        path, orient="records", lines=True
    )


def test_every_command_takes_a_packed_folder_with_metadata(photos, encoder):
    name = "metadata.jsonl"
    flat((rows := listed(photos / "train"))[:-1], "set/train", name)
    flat(listed(photos / "test"), "set/test")
    shutil.copy(rows.file[89], "set/train")
    shutil.make_archive("set", "zip", "set")
    embed("set.zip/test", "x.npz", encoder=encoder)
    assert sorted(read("x.npz").labels) == sorted(NAMES * 10)
    truth = pd.DataFrame({"id": rows.name, "label": rows.name.str.split("-").str[0]})
    truth[::4].to_json("true.json", orient="records")
    assert probe("set.zip", trusted="true.json", encoder=encoder).accuracy[0] > 0.9

    run = fit("set.zip", "run", encoder=encoder)
    assert run.report.stat().st_mode == Path("set.zip").stat().st_mode
    assert run.summary["metrics"]["accuracy"] > 0.9
    Path("trusted.csv").write_text(REVIEWS.format(*rows.name[:2]) + f"{rows.name[89]},red,\n")
    export(run, "clean.zip", trusted="trusted.csv")
    shutil.unpack_archive("clean.zip", "clean")
    assert differing("set", "clean") == {f"train/{name}", f"train/{rows.name[1]}"} and not left_behind()
    clean = read("clean/train")
    wanted = dict(zip(rows.name, ["red", *rows.label[1:-1], "red"], strict=True))
    del wanted[rows.name[1]]
    assert dict(zip(clean.ids, clean.labels, strict=True)) == wanted


def test_metadata_above_the_splits_may_hold_numbers_and_groups(photos, encoder):
    files = sorted(photos.rglob("*.png"))
    table = {
        "file_name": [own.relative_to(photos).as_posix() for own in files],
        "camera": np.arange(120) // 2,
    }
    table["redness"] = [np.asarray(Image.open(own))[..., 0].mean().round(2) for own in files]
    pd.DataFrame(table).to_csv(photos / "metadata.csv", index=False)
    run = fit(
        photos, "run", encoder=encoder, task="regression", label_column="redness", group_column="camera"
    )
    assert len(run.labels) == 90 and run.summary["test_error"]["mae"] < 20
    Path("trusted.csv").write_text(
        f"id,label,split\n{table['file_name'][0][5:]},1.5,test\n{table['file_name'][30][6:]},2.5,\n"
    )
    export(run, "clean", trusted="trusted.csv")
    assert differing(photos, "clean") == {"metadata.csv", "changes.csv"}
    assert pd.read_csv("clean/metadata.csv").redness[[0, 30]].tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    "stray",
    [
        "",
        "file_name,camera\nred/red-train3.png,a\n",
        "file_name,label\nx.png,\n",
        "key,label\nsource,web\n",
        "file_name,label\nx.png,owl\n",
        "\0\1",
    ],
)
def test_a_stray_metadata_file_changes_nothing(stray, photos):
    before = read(photos / "train")
    (photos / "train/metadata.csv").write_text(stray)
    pd.DataFrame({"kg": [1]}).to_parquet(photos / "train/notes.parquet")
    after = read(photos / "train")
    assert (after.ids, after.labels.tolist()) == (before.ids, before.labels.tolist())


def test_an_archive_is_its_folder_and_is_written_back(photos, encoder):
    (archive := Path(shutil.make_archive("packed", "gztar", photos.parent, "photos"))).chmod(0o600)
    run, plain = fit(archive, "run", encoder=encoder), read(photos / "train")
    known = pd.read_parquet("run/details/examples.parquet").query("split == 'train'")
    assert (known.id.tolist(), known.hash.tolist()) == (plain.ids, content_hashes(plain).tolist())

    export(run, out := Path("clean.tgz"), trusted=reviews("green/red-train0.png", "red/red-train3.png"))
    shutil.unpack_archive(out, "found", filter="data")
    moved = {"green/red-train0.png", "red/red-train0.png", "red/red-train3.png", "labels.csv"}
    assert differing(photos, "found/photos") == {f"train/{name}" for name in moved}
    assert not left_behind() and not any(b"noisyrep-scratch" in own for own in contents("run").values())
    assert {own.stat().st_mode & 0o077 for own in (out, run.report)} == {0}
    with pytest.raises(InputError, match="would alter"):
        export(run, archive, force=True)


def write_tar(*members):
    with tarfile.open("bad.tar", "w") as archive:
        for name, settings in members:
            member = tarfile.TarInfo(name)
            for key, value in settings.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(b"x" * member.size))
    return Path("bad.tar")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("../../out.png", {}, "outside its folder"),
        ("..\\out.png", {}, "outside its folder"),
        ("{here}/out.png", {}, "outside its folder"),
        ("link.png", {"type": tarfile.SYMTYPE, "linkname": "a.png"}, "is a link"),
        ("link.png", {"type": tarfile.LNKTYPE, "linkname": "a.png"}, "is a link"),
        ("a.png", {}, "twice"),
        ("d/" * 200 + "a.png", {}, "past the limits"),
        ("b.png", {"pax_headers": {"note": "x" * 2**21}}, "has a header of"),
    ],
    ids=range(8),
)
def test_a_bad_tar_file_is_refused(name, settings, message, tmp_path):
    with pytest.raises(InputError, match=f"bad.tar.*{message}"):
        fit(write_tar(("a.png", {}), (name.format(here=tmp_path), settings)), "run")
    assert os.listdir() == ["bad.tar"] and not left_behind()


def test_other_bad_archives(photos, monkeypatch):
    os.truncate(write_tar(("a.png", {"size": 9}), ("b.png", {"size": 9})), 1024)
    with pytest.raises(InputError, match="cut short"):
        fit("bad.tar", "run")
    with zipfile.ZipFile("bomb.zip", "w") as archive:
        archive.writestr("a.png", b"")
        archive.infolist()[0].file_size = 2**29
    with pytest.raises(InputError, match="100 times its own size"):
        fit("bomb.zip", "run")
    zipfile.ZipFile("empty.zip", "w").close()
    with pytest.raises(InputError, match=r"no images in empty\.zip\."):
        fit("empty.zip", "run")

    private = next(photos.rglob("*.png"))
    with zipfile.ZipFile("table.zip", "w") as archive:
        archive.write(private, "a.png")
        archive.writestr("list.csv", f"file,label\na.png,a\n{private},b\n{'../' * 30}{private},c\n")
    with unpacking():
        assert [own.exists() for own in read("table.zip/list.csv").content] == [True, False, False]
        assert [own.stat().st_mode & 0o077 for own in left_behind()] == [0]
    assert not left_behind()


def test_a_json_array_changes_in_its_labels_alone():
    records = pets(60)[0].reset_index(names="id").to_dict("records")
    Path("pets.json").write_text(json.dumps(records))
    Path("trusted.csv").write_text("id,label,decision\n0,,drop\n1,owl,\n")
    command("fit pets.json --out run")
    for indent in (None, 2):
        Path("pets.json").write_text(json.dumps(records, indent=indent))
        command("export run --out clean.json --trusted trusted.csv --force")
        assert Path("clean.json").read_text() == json.dumps(
            [records[1] | {"label": "owl"}, *records[2:]], indent=indent
        )
    pd.DataFrame(records).to_csv("pets.csv", index=False)
    export("run", "labels.json", data="pets.csv")
    assert json.loads(Path("labels.json").read_text())[0] == {"id": "0", "label": records[0]["label"]}


def annotation(who, answer, **more):
    kind, value = ("choices", [answer]) if isinstance(answer, str) else ("number", answer)
    result = [{"id": "x", "from_name": "what", "to_name": "image", "type": kind, "value": {kind: value}}]
    return {"completed_by": who, "result": result, "was_cancelled": False, "lead_time": 2.5} | more


def test_label_studio_as_data_and_as_labels(photos, encoder):
    rows, tasks = listed(photos / "train"), []
    for number, (file, name, label) in enumerate(rows.itertuples(index=False)):
        served = (
            f"/data/upload/1/0a1b2c3d-{name}"
            if number % 2
            else f"/data/local-files/?d=train/{file.parent.name}/{name}"
        )
        made = [annotation(who, label) for who in (1, 2)[: 2 - number % 2]] + [
            annotation(3, "pink", was_cancelled=True)
        ]
        tasks.append(
            {"id": 500 + number, "annotations": made[-1:] if number == 9 else made, "data": {"image": served}}
        )
    (photos / "project.json").write_text(json.dumps(tasks))
    examples, votes = read_annotated(photos / "project.json")
    assert examples.content == rows.file.tolist() and votes.names == ["1", "2"]
    assert examples.labels.tolist() == [*rows.label[:9], None, *rows.label[10:]]

    paths = (rows.label + "/" + rows.name).tolist()
    for data, labels, ids in (
        (photos / "project.json", None, range(500, 590)),
        (photos / "train", photos / "project.json", paths),
    ):
        run = fit(data, "run", labels=labels, encoder=encoder)
        Path("trusted.csv").write_text(REVIEWS.format(*ids[:2]) + f"{ids[3]},red,\n{ids[9]},red,\n")
        export(run, out := photos / "clean.json", trusted="trusted.csv", force=True)
        clean = json.loads(out.read_text())
        assert [own["id"] for own in clean if own not in tasks] == [500, 503, 509] and len(clean) == 89
        assert (
            clean[0]["annotations"][:3] == tasks[0]["annotations"]
            and clean[0]["annotations"][3]["ground_truth"]
        )
        assert clean[2]["annotations"] == [annotation(1, "red"), tasks[3]["annotations"][1]]
        assert read(out).labels[[0, 2, 8]].tolist() == ["red"] * 3
    assert len(read(photos / "project.json", annotators=False).ids) == 90  # as predict reads it


def test_label_studio_with_numbers_and_several_questions(caplog):
    tasks = [
        {"id": 9 + n, "data": {"cm": n % 50}, "annotations": [annotation(1, n % 50 * 2.0 + n % 3)]}
        for n in range(100)
    ]
    Path("project.json").write_text(json.dumps(tasks))
    Path("trusted.csv").write_text("id,label\n9,0.25\n")
    export(fit("project.json", "run", task="regression"), "clean.json", trusted="trusted.csv")
    assert json.loads(Path("clean.json").read_text()) == [
        tasks[0] | {"annotations": [annotation(1, 0.25)]},
        *tasks[1:],
    ]

    tasks[0]["annotations"][0]["result"].append(annotation(1, 3)["result"][0] | {"from_name": "age"})
    Path("project.json").write_text(json.dumps(tasks))
    assert pd.isna(read("project.json").labels).all() and "Name one with --label-column" in caplog.text
    examples = read("project.json", label_columns=["age"], how=TableFormat(quantities=True))
    assert (examples.labels[0], list(examples.content)) == ("3", ["cm"])
