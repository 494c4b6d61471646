"""A label reaches its own example, or none."""

import shutil
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import PETS, in_order, pets, saved

import noisyrep
from noisyrep import InputError
from noisyrep.inputs.label_files import read_annotated
from noisyrep.inputs.reading import read_examples

TABLE, TRUTH = pets()
NAMES, LABELS = [f"{i + 1}.png" if i % 2 else f"é {i + 1}.png" for i in range(12)], list(PETS) * 4


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shade, folder in enumerate(("may/shots", "june/shots")):
        (tmp_path / folder).mkdir(parents=True)
        for i, name in enumerate(NAMES):
            Image.new("RGB", (4, 4), (i, shade, 0)).save(tmp_path / folder / name)


def labels_from(columns, data="june/shots", **options):
    examples = read_annotated(data, saved(columns, "labels.csv"), **options)[0]
    found = dict(zip(examples.ids, examples.labels, strict=True))
    return [found[name] for name in NAMES]


@pytest.mark.parametrize(
    "spell",
    [
        quote,
        "shots/{}".format,
        "june/shots/{}".format,
        "D:\\old\\shots\\{}".format,
        "https://example.org/shots/{}?size=2".format,
        lambda name: "/data/upload/7/0badc0de-" + quote(name),
        lambda name: "/data/local-files/?d=shots/" + quote(name),
    ],
)
def test_a_respelt_path_is_matched_whatever_its_column(spell):
    assert labels_from({"id": range(12, 0, -1), "image": list(map(spell, NAMES)), "label": LABELS}) == LABELS


@pytest.mark.parametrize("folder", ["other", "may/shots", "/elsewhere/may/shots", "D:\\other"])
def test_the_same_names_in_another_folder_are_other_images(folder):
    with pytest.raises(InputError, match="another folder"):
        labels_from({"id": [f"{folder}/{name}" for name in NAMES], "label": LABELS})


def test_a_file_may_list_both_folders_or_a_copy():
    shutil.copytree("june/shots", "june/copy")
    assert labels_from({"id": [f"copy/{name}" for name in NAMES], "label": LABELS}) == LABELS
    ids = [f"{folder}/{name}" for folder in ("other", "shots") for name in NAMES]
    assert labels_from({"id": ids, "label": ["no"] * 12 + LABELS}) == LABELS


def test_a_column_for_each_class():
    columns = pd.get_dummies(LABELS, dtype=float).assign(image=[name[:-4] for name in NAMES])
    assert labels_from(columns.assign(image=NAMES)) == labels_from(columns) == LABELS
    assert read_examples(saved(columns.assign(image=NAMES), "june/shots/all.csv")).labels.tolist() == LABELS
    with pytest.raises(InputError, match="several classes"):
        labels_from(columns.assign(hare=1))


def test_paths_from_another_machine_are_found_or_stop(tmp_path):
    table = pd.DataFrame(
        {"path": [f"C:\\x\\june\\shots\\{name}" for name in NAMES], "kb": range(12), "label": LABELS}
    )
    assert read_examples(saved(table, tmp_path / "t.csv")).content == [
        tmp_path / "june/shots" / name for name in NAMES
    ]
    with pytest.raises(InputError, match="lead to no file"):
        read_examples(saved(table.replace("shots", "gone", regex=True), "t.csv"))


def test_a_list_of_paths_and_classes(tmp_path):
    (tmp_path / "list.txt").write_text(
        "".join(f"june/shots/{name} {i % 2}\n" for i, name in enumerate(NAMES[1::2]))
    )
    for examples in (read_examples("list.txt"), read_annotated("june", "list.txt")[0]):
        assert sorted(label for label in examples.labels if label) == list("000111")
        assert len(examples.content) in (6, 12)


def test_a_table_s_own_key():
    saved(TABLE.assign(AnimalNo=[*range(1, 240), 239]), "t.csv")
    by_id = saved({"id": range(1, 41), "label": TRUTH[:40]}, "by_id.csv")
    with pytest.raises(InputError, match="--id-column 'AnimalNo'"):
        noisyrep.fit("t.csv", "run", trusted=by_id)
    saved(TABLE.assign(AnimalNo=range(1, 241)), "t.csv")
    assert noisyrep.fit("t.csv", "run", trusted=by_id, id_column="AnimalNo").summary["n_trusted"] == 40
    for columns in ({"animalno": range(1, 41)}, {"id": range(40)}):
        run = noisyrep.fit("t.csv", "run", trusted=saved(columns | {"label": TRUTH[:40]}, "trusted.csv"))
        assert in_order(run).suggested_label[:40].tolist() == TRUTH[:40].tolist()


def test_an_export_of_labels_fits_a_table_with_a_shuffled_index():
    TABLE.sample(frac=1, random_state=0).to_csv("t.csv")
    run = noisyrep.fit("t.csv", "run")
    labels = noisyrep.export(run, "labels.csv").path
    assert noisyrep.fit("t.csv", "again", labels=labels).labels.equals(run.labels)


@pytest.mark.parametrize("option", ["trusted", "labels"])
def test_row_numbers_stop_once_rows_have_moved(option):
    options = {option: saved({"id": range(240), "label": TRUTH}, "file.csv")}
    noisyrep.fit(TABLE, "run", **options)
    noisyrep.fit(pd.concat([TABLE, pets(5, seed=1)[0]]), "run", **options)
    with pytest.raises(InputError, match="names rows by their numbers"):
        noisyrep.fit(pd.concat([pets(5, seed=2)[0], TABLE]), "run", **options)


@pytest.mark.parametrize("numbered_anew", [False, True])
def test_reviews_follow_their_rows_or_stop(numbered_anew):
    def data(table):
        return table.assign(id=range(len(table))) if numbered_anew else table

    queue = noisyrep.fit(data(TABLE), "run").queue[:20]
    trusted, later = saved(queue.assign(label="new"), "trusted.csv"), pd.concat([pets(5, seed=1)[0], TABLE])
    found = in_order(noisyrep.fit(data(later), "again", trusted=trusted))
    assert set(found.index[(found.suggested_label == "new") & (found.p_suggested == 1)]) == set(
        queue.id.astype(int) + 5
    )
    with pytest.raises(InputError, match="names rows by their numbers"):
        noisyrep.fit(later.round(2), "third", trusted=trusted)


def test_reviews_of_other_images_under_the_same_names(encoder):
    options = {"labels": saved({"id": NAMES, "label": LABELS}, "labels.csv"), "encoder": encoder}
    trusted = saved(noisyrep.fit("may/shots", "run", **options).queue.assign(label="hare"), "trusted.csv")
    with pytest.raises(InputError, match="not those that were reviewed"):
        noisyrep.fit("june/shots", "run", trusted=trusted, **options)


def test_votes_under_other_names():
    np.save("x.npy", TABLE[list("abcd")])
    votes = pd.DataFrame(
        {
            "task": [*range(240)] * 3,
            "worker": np.repeat([*"xyz"], 240),
            "label": [*TRUTH, *TABLE.label, *TRUTH],
        }
    )
    run = noisyrep.fit("x.npy", "run", labels=saved(votes, "votes.csv"), id_column="task")
    assert (in_order(run).given_label == TRUTH).all() and len(run.summary["annotators"]) == 3
    with pytest.raises(InputError, match="'annotator'"):
        noisyrep.fit(
            "x.npy",
            "run",
            labels=saved(votes.rename(columns={"worker": "who"}), "votes.csv"),
            id_column="task",
        )
