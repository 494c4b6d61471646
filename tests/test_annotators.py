"""Several annotators: their files, and their consensus."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import noisyrep
from noisyrep import RobustClassifier
from noisyrep.base.errors import InputError
from noisyrep.base.progress import collect_warnings
from noisyrep.data.votes import Votes, plurality
from noisyrep.heads.class_names import encode_labels
from noisyrep.heads.label_scores import TopK
from noisyrep.heads.labels import Labels
from noisyrep.inputs.label_files import read_annotated
from noisyrep.inputs.reading import read_examples
from noisyrep.tasks.consensus import find_consensus


def listed(examples, votes):
    triples = zip(votes.rows, votes.annotators, votes.labels, strict=True)
    return {(examples.ids[row], votes.names[who], label) for row, who, label in triples}


def written(folder, text, name="votes.csv"):
    (folder / name).write_text(text)
    return folder / name


def as_votes(table):
    rows, who = np.nonzero(pd.notna(table))
    return Votes(rows, who, table[rows, who], [f"annotator {number}" for number in range(table.shape[1])])


def judged(x, table, trusted=None):
    given = plurality(votes := as_votes(table), list(map(str, range(len(x)))))
    fitted = RobustClassifier().fit(x, given, trusted)
    return given, fitted, find_consensus(fitted, votes, encode_labels(given, trusted)[1])


def test_long_and_wide_files_and_tables_give_the_same_votes(tmp_path):
    wide = pd.DataFrame(
        {"id": [*"012"], "Ann": ["007", "NA", ""], "Bo": ["007", "", ""], "Cy": ["x", "NA", ""]}
    )
    long = wide.melt("id", var_name="Annotator", value_name="label").sample(frac=1, random_state=0)
    for table, columns in (wide, ["ann", "Bo", "Cy", "Ann"]), (long, ["label"]):
        table.to_csv(tmp_path / "votes.csv", index=False)
        table.assign(size=table.id + ".5").to_csv(tmp_path / "table.csv", index=False)
        for data, labels in (np.eye(3), tmp_path / "votes.csv"), (tmp_path / "table.csv", None):
            examples, votes = read_annotated(data, labels, "id", columns)
            assert dict(zip(examples.ids, examples.labels, strict=True)) == {"0": "007", "1": "NA", "2": None}
            assert {(name, who.lower(), label) for name, who, label in listed(examples, votes)} == {
                ("0", "ann", "007"),
                ("0", "bo", "007"),
                ("0", "cy", "x"),
                ("1", "ann", "NA"),
                ("1", "cy", "NA"),
            }
        assert examples.content.to_dict("list") == {"size": [f"{name}.5" for name in examples.ids]}


def test_without_annotators_nothing_changes(tmp_path):
    data = written(tmp_path, "id,size,label\na,1,x\nb,2,y\nc,3,\n", "data.csv")
    old, (new, votes) = read_examples(data), read_annotated(data)
    assert (votes, new.ids, list(new.labels)) == (None, old.ids, list(old.labels))
    assert new.content.equals(old.content)


def test_repeats_spellings_and_unnamed_votes(tmp_path):
    rows = ["0,A,dog"] * 3 + ["0,B,Cat", "0,C,cat", "1,A,dog", "1,A,cat", "1,,fox", "9,A,dog"]
    path = written(tmp_path, "\n".join(["id,annotator,label", *rows, *(f"2,W{i},cat" for i in range(10))]))
    with collect_warnings() as heard:
        examples, votes = read_annotated(np.eye(3), path)
    assert list(examples.labels[1:]) == ["fox", "cat"]
    assert [vote for vote in listed(examples, votes) if vote[0] == "1"] == [("1", "(unnamed)", "fox")]
    assert all(part in text for part, text in zip(["'9'", "A on 1"], heard, strict=True))
    run = noisyrep.fit(np.eye(3), tmp_path / "run", labels=path)
    assert run.labels.set_index("id").given_label["0"] == "cat"


def test_a_long_table_keeps_only_what_describes_the_example(tmp_path):
    path = written(tmp_path, "id;size;seconds;annotator;label\na;;3;A;x\na;1,5;9;B;x\nb;2,5;4;A;y\n")
    with collect_warnings() as heard:
        examples, _ = read_annotated(path)
    assert examples.content.to_dict("list") == {"size": ["1,5", "2,5"]} and "'seconds'" in heard[0]
    assert examples.format.decimal == ","


def test_tables_of_images(tmp_path):
    for name in "ab":
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
    wide = written(tmp_path, "id,A,B,C,D,E\na.png,x,x,x,y,\nb.png,y,,,,\n", "wide.csv")
    long = written(tmp_path, "file,annotator,label\na.png,A,x\nb.png,A,y\na.png,B,x\n")
    for examples, _ in read_annotated(wide, label_columns=[*"ABCDE"]), read_annotated(long):
        assert examples.content == [tmp_path / "a.png", tmp_path / "b.png"]
        assert list(examples.labels) == ["x", "y"]


def test_odd_input(tmp_path):
    with pytest.raises(InputError, match="--labels"):
        read_annotated(np.eye(2), label_columns=["A", "B"])
    with pytest.raises(InputError, match="no column 'C'"):
        read_annotated(np.eye(2), written(tmp_path, "id,A,B\n0,x,y\n"), label_columns=["A", "C"])
    with pytest.raises(InputError, match="no id"):
        read_annotated(written(tmp_path, "id,size,annotator,label\n,1,A,x\n,2,A,y\n"))
    examples, votes = read_annotated(np.eye(2), written(tmp_path, "id,annotator,label\n0,A,\n"))
    assert list(examples.labels) == [None, None] and not votes.overlap


def test_one_vote_each_leaves_the_verdicts_and_gives_the_rates(blobs):
    x, truth, given = blobs
    table = np.full((300, 3), None)
    table[np.arange(300), np.arange(300) % 2] = given
    given[1::2] = table[1::2, 1] = truth[1::2]
    _, fitted, found = judged(x, table)
    assert found.scored is fitted
    assert [own["n"] for own in found.annotators] == [150, 150]
    assert [own["error_rate"] for own in found.annotators] == pytest.approx([0.2, 0], abs=0.02)


def test_trusted_labels_gaps_and_rare_classes(blobs):
    x, truth, given = blobs
    table, trusted = np.c_[given, np.roll(given, 3), truth].astype(object), np.full(300, None)
    table[1], trusted[1] = "NA", "007"  # against all votes and the features
    table[2], table[3], table[4, 0], table[6, 1:] = None, "rare", "stray", None
    table[7], trusted[7] = None, "None"
    with collect_warnings() as heard:
        given, fitted, found = judged(x, table, trusted)
    new = found.scored
    assert list(new.suggested_[[1, 2, 3, 4, 7]]) == ["007", truth[2], "rare", truth[4], "None"]
    assert new.p_wrong_[1] == new.p_suggested_[1] == 1 and np.isnan(new.p_wrong_[[2, 7]]).all()
    assert len(heard) == 1 and "'stray'" in heard[0]
    assert (new.flagged_ == (new.suggested_ != given))[pd.notna(given)].all()
    assert new.transition_.sum(axis=1) == pytest.approx(1) and new.class_sizes_.sum() == pytest.approx(298)
    assert new.noise_rate_ == pytest.approx(np.nanmean(new.p_wrong_)) and new.p_wrong_ is not fitted.p_wrong_


def test_annotators_who_copy_each_other_do_not_outvote_clear_features(blobs):
    x, truth, _ = blobs
    rng = np.random.default_rng(0)
    copied = np.where(rng.random(300) < 0.25, rng.permutation(truth), truth)
    _, _, found = judged(x + rng.normal(size=x.shape), np.tile(copied[:, None], 9).astype(object))
    assert (found.scored.suggested_ != truth).mean() < 0.03


def test_hundreds_of_classes_and_annotators_in_little_memory():
    rng, n, k, crowd = np.random.default_rng(0), 3000, 300, 600
    truth, rows, who = np.arange(n) % k, np.arange(n).repeat(3), rng.integers(crowd, size=3 * n)
    said = np.where(
        rng.random(3 * n) < np.where(who % 2, 0.6, 0.05), rng.integers(k, size=3 * n), truth[rows]
    )
    votes = Votes(rows, who, said, list(map(str, range(crowd))))
    given, fitted = plurality(votes, list(map(str, range(n)))).astype(int), RobustClassifier()
    fitted.classes_, fitted.choices_, fitted.outlier_ = (
        np.arange(k),
        {"cluster_weight": 0.0},
        np.zeros(n, bool),
    )
    fitted._top_k = TopK.of(rng.dirichlet(np.full(k, 50), n).T)  # the features know nothing
    tracemalloc.start()
    found = find_consensus(fitted, votes, Labels(given, np.full(n, -1), k))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # a matrix for each annotator would take 216 MB
    assert (found.scored.suggested_ != truth).mean() < 0.75 * (given != truth).mean()


def test_the_target_on_cifar_10n(real_data):
    columns = ["random1", "random2", "random3"]
    examples, votes = read_annotated(
        real_data / "cifar10-train.npz", real_data / "cifar10-labels.csv", "id", columns
    )
    fitted = RobustClassifier().fit(examples.content, examples.labels)
    found = find_consensus(fitted, votes, encode_labels(examples.labels, None)[1])
    truth = pd.read_csv(real_data / "cifar10-labels.csv", index_col="id").clean[examples.ids]
    errors = (found.scored.suggested_ != truth).mean()
    assert errors <= 0.028 and found.summary["error_rate"] == pytest.approx(errors, abs=0.01)
