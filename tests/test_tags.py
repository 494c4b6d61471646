"Tags, from every form that they are written in, through review, to exports."

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import command
from PIL import Image
from samples import read_cells
from sklearn.base import clone
from test_report import opened
from test_review_page import current, enter, press, saved

import noisyrep
from noisyrep import InputError, RobustMultiLabelClassifier
from noisyrep.data.tag_labels import NO_TAGS
from noisyrep.inputs.config import FitConfig
from noisyrep.inputs.dataset import read_dataset
from noisyrep.noise.tag_flips import tag_noise
from noisyrep.tasks.classification import Classification

TAGS, N = np.array(["beach", "crowd", "sun set"]), 160
RNG = np.random.default_rng(0)
TRUE = RNG.random((N, 3)) < 0.4
GIVEN = tag_noise(TRUE, 0.15, 0.04).labels
X = pd.DataFrame((7 * TRUE + RNG.uniform(-1, 1, (N, 3))).round(3), columns=["a", "b", "c"])
TABLE = X.assign(id=[f"r{row}" for row in range(N)])
WRONG = (GIVEN != TRUE).any(axis=1)


def lists(matrix):
    return [TAGS[row].tolist() for row in matrix]


def joined(matrix, separator=";"):
    return [separator.join(own) for own in lists(matrix)]


def fit(data, out="run", **settings):
    return noisyrep.fit(data, out, task="multilabel", **settings)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tags")
    TABLE.assign(label=joined(GIVEN)).to_csv(folder / "t.csv", index=False)
    return fit(folder / "t.csv", folder / "run")


def test_missing_and_surplus_tags_are_found(run):
    rows = read_cells(run.folder / "labels.csv").set_index("id").loc[TABLE.id]
    assert rows.given_label.tolist() == joined(GIVEN) and rows.suggested_label.tolist() == joined(TRUE)
    assert ((rows.flagged == "true") == WRONG).all()
    pairs = pd.read_csv(run.folder / "details/tags.csv")
    assert list(pairs) == ["id", "tag", "given", "p_wrong", "flagged"]
    expected = {(f"r{row}", TAGS[tag], GIVEN[row, tag]) for row, tag in np.argwhere(GIVEN != TRUE)}
    assert set(pairs[pairs.flagged][["id", "tag", "given"]].itertuples(index=False, name=None)) == expected
    low, high = run.summary["noise_range"]
    assert low < WRONG.mean() < high and run.summary["noise_basis"] == "model"


FORMS = {
    "lists.jsonl": lambda tags: {"label": lists(tags)},
    "lists.parquet": lambda tags: {"label": lists(tags)},
    "commas.csv": lambda tags: {"label": joined(tags, ", ")},
    "crosses.csv": lambda tags: dict(zip(TAGS, np.where(tags.T, "x", None), strict=True)),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_run_and_is_written_back(name, run):
    def write(tags, path):
        table = TABLE.assign(**FORMS[name](tags))
        lines = partial(table.to_json, orient="records", lines=True)
        {".csv": table.to_csv, ".parquet": table.to_parquet}.get(Path(name).suffix, lines)(path, index=False)

    def read(path):
        readers = {".csv": read_cells, ".parquet": pd.read_parquet}
        return readers.get(Path(name).suffix, lambda own: pd.read_json(own, lines=True))(Path(path)).to_json()

    write(GIVEN, name)
    write(TRUE, f"true-{name}")
    own = fit(name, label_column=[*FORMS[name](TRUE)])
    assert own.labels.p_wrong.equals(run.labels.p_wrong)
    done = noisyrep.export(own, f"out-{name}", mode="confident", min_confidence=0, whole_table=True)
    assert read(done.path) == read(f"true-{name}") and len(done.changes) == WRONG.sum()
    assert own.predict(done.path).p_wrong.max() < 0.5
    if name == "lists.jsonl":
        noisyrep.export(own, "flat.csv", mode="confident", min_confidence=0, whole_table=True)
        assert read_cells(Path("flat.csv")).label.tolist() == joined(TRUE)


def test_label_files_and_feature_files():
    np.savez("x.npz", features=X, ids=TABLE.id.to_numpy(str), labels=GIVEN)
    numbered = read_dataset(FitConfig("x.npz", "run"), tags=True).train.labels
    assert numbered.tolist() == [";".join(map(str, np.flatnonzero(row))) or NO_TAGS for row in GIVEN]
    TABLE[["id"]].assign(label=lists(GIVEN)).explode("label")[1:].to_csv("long.csv", index=False)
    pd.DataFrame(GIVEN, TABLE.id, TAGS)[1:].to_csv("wide.csv")
    for name in ("long.csv", "wide.csv"):
        given = read_dataset(FitConfig("x.npz", "run", labels=name), tags=True).train.labels
        assert given[1:].tolist() == [own or NO_TAGS for own in joined(GIVEN)[1:]]
    assert given[0] is None
    with pytest.raises(InputError, match="--task multilabel"):
        noisyrep.fit("x.npz", "classes")


def test_no_tags_is_not_no_label(caplog):
    labels = np.array(joined(GIVEN), object)
    labels[:4] = "?"
    TABLE.assign(label=labels).to_csv("t.csv", index=False)
    first, second, third = np.flatnonzero((labels != "") & (labels != "?"))[:3]
    Path("trusted.csv").write_text(f"id,label,decision\nr{first},[],\nr{second},,label\nr{third},,\n")
    own = fit("t.csv", trusted="trusted.csv")
    assert (own.summary["n_unlabelled"], own.summary["n_trusted"]) == (4, 2) and "not answered" in caplog.text
    rows = own.labels.set_index("id").loc[TABLE.id]
    assert rows.p_wrong.isna().tolist() == rows.given_label.isna().tolist() == (labels == "?").tolist()
    assert rows.suggested_label[:4].tolist() == joined(TRUE)[:4]
    labels[[first, second]] = ""
    for whole in (False, True):
        done = noisyrep.export(own, f"{whole}.csv", whole_table=whole)
        assert read_cells(done.path).label.tolist() == labels.tolist()
    assert done.changes.new_label.tolist() == ["(no tags)"] * 2
    kept = ~rows.flagged | rows.index.isin([f"r{first}", f"r{second}"])
    assert read_cells(noisyrep.export(own, "d.csv", mode="drop").path).id.tolist() == [*rows.index[kept]]
    blank = read_dataset(FitConfig("False.csv", "run", unlabelled=""), tags=True).train.labels
    assert pd.isna(blank).tolist() == np.isin(labels, ["", "?"]).tolist()


def test_an_audit_and_test_data_give_evidence():
    TABLE.assign(label=joined(GIVEN))[:120].to_csv("t.csv", index=False)
    truth = TABLE.assign(label=joined(TRUE))
    truth.assign(source="audit", decision="label")[:40].to_csv("audit.csv", index=False)
    truth.loc[N - 1, "label"] = "beach;snow"
    truth[120:].to_csv("test.csv", index=False)
    said = command("fit t.csv --task multilabel --trusted audit.csv --test test.csv --out run")
    summary = noisyrep.load("run").summary
    assert "with 3 tags" in said and "micro F1" in said and summary["noise_basis"] == "audit"
    assert summary["noise_range"][0] < WRONG[:120].mean() < summary["noise_range"][1]
    assert summary["n_test"] == 39 and summary["metrics"]["micro_f1"] > 0.97
    assert any("scored: 'snow'" in warning for warning in summary["warnings"])
    accuracy = fit("t.csv", "audited", trusted="audit.csv").summary["evidence"]["accuracy"]
    assert accuracy["source"] == "audit" and [own["class"] for own in accuracy["recall"]] == [*TAGS]

    command("probe t.csv --trusted audit.csv --encoder run --out probe")
    assert pd.read_csv("probe/probe.csv").accuracy[0] > 0.8
    assert set(TAGS) <= set(json.loads(Path("probe/probe.json").read_text())["classes"])


def test_features_that_say_nothing_give_no_assurance():
    own = fit(TABLE.assign(label=joined(RNG.permutation(GIVEN))))
    assert (own.summary["noise_basis"], own.summary["noise_rate"]) == ("none", None)
    assert own.labels.p_wrong.isna().all() and not own.labels.flagged.any()
    assert own.predict(TABLE.assign(label=joined(GIVEN))).p_wrong.isna().all()


def test_predictions_and_onnx_agree(run, caplog):
    import onnxruntime

    labels = ["Beach;snow", "?", *joined(GIVEN)[2:]]
    found = run.predict(TABLE.assign(label=labels), "p.csv", probabilities=True)
    assert "scored: 'snow'" in caplog.text and found.p_wrong[:2].isna().all()
    assert ((found.p_wrong > 0.5) == WRONG)[2:].all() and found.label.tolist() == joined(TRUE)
    assert found.missing_tags[2:].tolist() == joined(TRUE & ~GIVEN)[2:]
    assert read_cells(Path("p.csv")).given_label[1:].tolist() == labels[1:]
    session = onnxruntime.InferenceSession(noisyrep.export(run, "m.onnx").path)
    new = pd.DataFrame(RNG.uniform(-3, 10, (200, 3)), columns=X.columns)
    p, tags = session.run(["probabilities", "tags"], {name: new[name].to_numpy() for name in new})
    expected = run.predict(new, probabilities=True)
    assert (
        np.allclose(p, expected.filter(like="prob_"), atol=1e-4) and joined(tags) == expected.label.tolist()
    )


def test_a_stored_model_still_predicts():
    stored = Path(__file__).parent / "stored/run-8-tags"
    noisyrep.load(stored).predict(stored / "new.csv", "p.csv", probabilities=True)
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), pd.read_csv(stored / "predictions.csv"), atol=1e-4)


def test_tags_without_the_flag_are_named_and_classes_with_marks_are_not(caplog):
    for labels in (joined(GIVEN), joined(GIVEN, ", "), lists(GIVEN), [*map(str, lists(GIVEN))]):
        with pytest.raises(InputError, match="--task multilabel"):
            noisyrep.fit(TABLE.assign(label=labels), "run")
    for label, separator in (
        (joined(GIVEN), ""),
        (np.where(GIVEN[:, 0], "tench, Tinca", "R&D; other"), None),
    ):
        config = FitConfig(TABLE.assign(label=label), "run", label_separator=separator)
        Classification().check_labels(read_dataset(config), config)
    assert not caplog.text


def test_bad_input_is_refused():
    Path("commas.csv").write_text('id,label\nr1,"beach,crowd"\n')
    table = TABLE.assign(label=joined(GIVEN))
    for data, settings, message in [
        (table, {"trusted": "commas.csv"}, "Separate them by ';'"),
        (table.replace("beach;crowd", "beach|crowd"), {}, "one separator throughout"),
        (table, {"label_column": ["a", "b"]}, "holds 1 or 0"),
        (table, {"label_column": "a"}, "different tags"),
        (TABLE.join(pd.DataFrame(GIVEN, columns=TAGS)), {}, "if each tag has a column"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(data, **settings)
    with pytest.raises(InputError, match="Add --task multilabel"):
        noisyrep.fit(table, "run", label_separator=";")


def test_copies_and_groups_do_not_vouch_for_a_wrong_tag():
    copies = TABLE.assign(
        label=joined(GIVEN), **dict(zip(TAGS, GIVEN.T, strict=True)), shop=np.arange(N) // 4
    )
    own = fit(copies, group_column="shop")
    assert own.summary["n_flagged"] >= 0.9 * WRONG.sum() and own.summary["head"]["n_units"] == N // 4
    wide = np.c_[X, RNG.normal(size=(N, 40))]
    model = clone(RobustMultiLabelClassifier()).fit(np.tile(wide, (3, 1)), np.tile(GIVEN, (3, 1)))
    assert model.choices_["n_units"] == N and model.flagged_[:N][GIVEN != TRUE].mean() > 0.9
    assert (pickle.loads(pickle.dumps(model)).predict(wide) == model.predict(wide)).all()


def test_images_in_folders(encoder):
    for row, (true, label) in enumerate(zip(TRUE[:60], joined(GIVEN), strict=False)):
        (folder := Path("photos", label or "[]")).mkdir(parents=True, exist_ok=True)
        pixels = 150 * true + 40 + RNG.integers(0, 40, (12, 12, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{row}.png")
    own = fit("photos", encoder=encoder)
    rows = own.labels.id.str.extract(r"(\d+)\.png")[0].astype(int)
    assert (own.labels.flagged == WRONG[rows]).mean() > 0.85
    noisyrep.embed("photos", "x.npz", encoder=encoder, task="multilabel")
    assert (
        own.predict("x.npz").set_index("id").given_label[own.labels.id].tolist()
        == own.labels.given_label.tolist()
    )
    with pytest.raises(InputError, match="Tags have no folders"):
        noisyrep.export(own, "sorted")


def test_a_reviewer_toggles_single_tags(browser, run, tmp_path):
    page, given = opened(browser, run.report), dict(zip(TABLE.id, map(set, lists(GIVEN)), strict=True))
    assert page.locator("#noisiest tr").count() == 4
    press(page, "r f")
    first = current(page)
    press(page, "1 2 2")
    page.click("#tags [title='sun set']")
    expected = {first: given[first] ^ {"beach", "sun set"}}
    assert current(page) == first
    assert {
        own.get_attribute("title") for own in page.locator("#tags [aria-pressed=true]").all()
    } == expected[first]
    press(page, "Enter")
    expected[second := current(page)] = set()
    for tag in given[second] or ["beach"] * 2:
        enter(page, "p", tag)
    press(page, "Enter")
    expected[current(page)] = given[current(page)] | {"snow"}
    enter(page, "n", "snow")
    press(page, "Enter")
    expected[current(page)] = set(TAGS[TRUE[int(current(page)[1:])]])
    press(page, "a")
    press(page, "k")
    done = noisyrep.export(run, "out.csv", trusted=saved(page, tmp_path))
    page.close()
    rows = read_cells(done.path).itertuples()
    assert (
        len(expected) == 4 and {row.id: set(row.label.split(";")) - {""} for row in rows} == given | expected
    )
