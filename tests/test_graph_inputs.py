"""Nodes of one graph, and many graphs, from the files to the export."""

import base64
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import command
from torch_geometric.data import Batch, Data

import noisyrep
from noisyrep import InputError
from noisyrep.app.trainer import Trainer, train_networks
from noisyrep.app.training_plan import plan_for
from noisyrep.inputs.config import FitConfig
from noisyrep.inputs.reading import read_examples
from noisyrep.tasks.targets import Targets

STORED = Path(__file__).parent / "stored" / "graphs-8"
pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def communities(seed=0, n=300):
    "Three communities whose features are too weak alone. Every tenth label is wrong."
    rng, truth = np.random.default_rng(seed), np.arange(n) % 3
    edges = rng.integers(0, n // 3, (2, 3 * n)) * 3 + np.arange(3 * n) % 3
    x = (np.eye(3, 6)[truth] + rng.normal(size=(n, 6))).round(3)
    return {"x": x, "edge_index": edges, "y": (truth + (np.arange(n) % 10 == 0)) % 3}, truth


def molecules(seed=0, n=120):
    "Chains and rings of three kinds of atom. Every tenth label is wrong."
    rng, ring = np.random.default_rng(seed), np.arange(n) % 2
    sizes = rng.integers(7, 12, n)
    batch, ends = np.repeat(np.arange(n), sizes), sizes.cumsum() - 1
    inner = np.flatnonzero(np.diff(batch) == 0)
    edges = np.c_[[inner, inner + 1], np.array([ends, ends - sizes + 1])[:, ring == 1]]
    x, y = rng.choice([6, 7, 8], (len(batch), 1)), ring ^ (np.arange(n) % 20 < 2)
    return {"x": x, "edge_index": edges, "batch": batch, "y": y}, ring


def saved(name, arrays, **changes):
    np.savez(name, **{key: own for key, own in (arrays | changes).items() if own is not None})
    return name


def as_tu(folder, arrays):
    (folder := Path(folder)).mkdir()
    files = {"A": arrays["edge_index"].T + 1, "graph_indicator": arrays["batch"] + 1}
    files |= {"node_labels": arrays["x"], "graph_labels": arrays["y"]}
    files["edge_labels"] = arrays["batch"][arrays["edge_index"][0]]
    for name, array in files.items():
        np.savetxt(folder / f"TOY_{name}.txt", array, "%d", ", ")
    return folder


def as_objects(arrays):
    batch, edges = arrays["batch"], torch.tensor(arrays["edge_index"])
    whole = Data(torch.tensor(arrays["x"]), edges)
    parts = [whole.subgraph(torch.tensor(batch == number)) for number in range(len(arrays["y"]))]
    return [
        Data(own.x, own.edge_index, y=torch.tensor([y])) for own, y in zip(parts, arrays["y"], strict=True)
    ]


def as_tables(arrays):
    ids = np.array([f"n{row}" for row in range(len(arrays["x"]))])
    pd.DataFrame(ids[arrays["edge_index"].T], columns=["source", "target"]).to_csv("edges.csv", index=False)
    return pd.DataFrame(arrays["x"]).add_prefix("f").assign(id=ids, label=arrays["y"])


def found_share(run, arrays, truth):
    wrong, flagged = set(np.flatnonzero(arrays["y"] != truth)), run.labels.id[run.labels.flagged]
    flagged = {int(name.lstrip("n")) for name in flagged}
    return len(wrong & flagged) / len(wrong | flagged)


def drawings_of(run):
    page = run.report.read_text("utf-8")
    return [base64.b64decode(own).decode() for own in re.findall(r"image/svg\+xml;base64,([^\"]+)", page)]


def test_nodes_go_the_whole_way():
    arrays, truth = communities()
    saved("graph.npz", arrays, edge_weight=np.arange(900))
    command(f"fit graph.npz --test {saved('new.npz', communities(1)[0], y=truth)} --out run")
    run = noisyrep.load("run")
    assert found_share(run, arrays, truth) > 0.8 and run.summary["test_accuracy"] > 0.9
    scores = {own["name"]: own["score"] for own in run.summary["representations"]}
    assert scores["spread-features"] > scores["own-features"] + 0.15
    assert "edge_weight" in run.summary["warnings"][0] and "neighbours: " in drawings_of(run)[0]

    command("embed new.npz --encoder run --out new-features.npz")
    pd.testing.assert_frame_equal(run.predict("new-features.npz"), run.predict("new.npz"))
    with pytest.raises(InputError, match=r"takes the nodes of a graph|features a row"):
        run.predict(arrays["x"])

    reviews = run.queue.query("split == 'train'")
    reviews = reviews.assign(label=truth[reviews.id.astype(int)], decision="label")
    reviews.loc[reviews.index[0], "decision"], dropped = "drop", int(reviews.id.iloc[0])
    reviews.to_csv("reviews.csv", index=False)
    command("export run --trusted reviews.csv --out mended.npz")
    mended, kept = np.load("mended.npz"), np.arange(300) != dropped
    assert mended["y"].dtype == truth.dtype and (mended["y"] == truth[kept]).mean() > 0.98
    assert np.array_equal(mended["x"], arrays["x"][kept])
    old_edges = arrays["edge_index"][:, mended["edge_weight"]]
    assert np.array_equal(mended["ids"].astype(int)[mended["edge_index"]], old_edges)

    views = ["own-features", "spread-features"]
    ranked = noisyrep.probe("graph.npz", trusted="reviews.csv", encoder=views)
    assert ranked.encoder.tolist() == views[::-1]


def test_no_label_and_no_habit_of_listing_edges_changes_the_features():
    arrays, truth = communities()
    edges = arrays["edge_index"]
    untidy = np.c_[edges[::-1], edges[:, :50], [[4], [4]]].T.astype(float)
    other = saved("other.npz", arrays, x=None, features=arrays["x"], edge_index=untidy, y=truth)
    data = Data(torch.tensor(arrays["x"]), torch.tensor(edges), y=torch.tensor(truth))
    expected = noisyrep.embed(saved("graph.npz", arrays))[0]
    for same in (other, data, [data]):
        np.testing.assert_allclose(noisyrep.embed(same)[0], expected, atol=1e-6)


def test_a_table_of_nodes_with_held_out_ones():
    arrays, truth = communities()
    table = as_tables(arrays)
    table.to_csv("nodes.csv", index=False)
    table[:200].to_csv("train.csv", index=False)
    table[200:].assign(label=truth[200:]).to_csv("test.csv", index=False)
    table[200:].assign(label=truth[200:])[["id", "label"]].to_csv("ids.csv", index=False)
    command("fit train.csv --edges edges.csv --test test.csv --encoder spread-features --out apart")
    command("fit nodes.csv --edges edges.csv --test ids.csv --encoder spread-features --out within")
    for run in map(noisyrep.load, ("apart", "within")):
        assert set(run.labels.id) == set(table.id[:200])
        assert run.summary["n_test"] == 100 and run.summary["test_accuracy"] > 0.9
    assert '"cells":' in run.report.read_text("utf-8") and drawings_of(run)

    command("predict within nodes.csv --edges edges.csv --out all.csv")
    assert (pd.read_csv("all.csv").label == truth).mean() > 0.9
    with pytest.raises(InputError, match="a table with --edges"):
        run.predict("nodes.csv")
    done = noisyrep.export(run, "mended.csv", whole_table=True, mode="confident", min_confidence=0.5)
    assert set(done.changes.reason) == {"confident"} and len(pd.read_csv("mended.csv")) == 300
    with pytest.raises(InputError, match="an input"):
        noisyrep.export(run, "edges.csv", force=True)
    with pytest.raises(InputError, match="other features"):
        noisyrep.fit(table, "no", edges="edges.csv", test=as_tables(communities(1)[0]))


@pytest.mark.parametrize("gap", [np.nan, -1])
def test_the_same_graph_with_other_nodes_labelled(gap):
    (arrays, truth), held = communities(), np.arange(300) >= 200
    test = saved("test.npz", arrays, y=np.where(held, truth, gap))
    train = saved("train.npz", arrays, y=np.where(held, gap, arrays["y"]))
    summary = noisyrep.fit(train, "run", test=test, encoder="spread-features").summary
    assert (summary["n_examples"], summary["n_test"], summary["n_unlabelled"]) == (200, 100, 0)
    with pytest.raises(InputError, match="holds out all labelled nodes"):
        noisyrep.fit(test, "run", test=test)


def test_cliques_are_no_copies_or_groups_and_lone_nodes_no_outliers():
    arrays, truth = communities()
    clique = np.where(np.arange(300) < 270, np.arange(300) // 18 * 3 + truth, -np.arange(300))
    graph = saved("graph.npz", arrays, edge_index=np.array(np.nonzero(clique[:, None] == clique)), y=truth)
    summary = noisyrep.fit(graph, "run", encoder="spread-features").summary
    assert summary["duplicates"]["n_groups"] == summary["head"]["n_groups"] == 0 and summary["n_outliers"] < 3
    assert "30 of 300 nodes have no edge" in summary["warnings"][0]


def test_numbers_on_nodes_and_on_graphs():
    arrays, _ = communities()
    links = read_examples(saved("graph.npz", arrays)).content.graph.links
    values, mistyped = links @ arrays["x"][:, 0] / links.sum(axis=1).clip(1), np.arange(300) % 30 == 0
    run = noisyrep.fit(saved("graph.npz", arrays, y=values + 5 * mistyped), "run", task="regression")
    assert set(run.labels.id[:10].astype(int)) == set(np.flatnonzero(mistyped))

    arrays, _ = molecules()
    mass, mistyped = np.bincount(arrays["batch"], arrays["x"][:, 0]), mistyped[:120]
    run = noisyrep.fit(saved("set.npz", arrays, y=mass + 30 * mistyped), "run", task="regression")
    noisyrep.export(run, "mended.npz", mode="confident")
    np.testing.assert_allclose(np.load("mended.npz")["y"], mass, atol=1.5)


def test_graphs_go_the_whole_way():
    arrays, truth = molecules()
    new = molecules(1, 40)
    run = noisyrep.fit(as_tu("toy", arrays), "run", test=as_objects(new[0] | {"y": new[1]}))
    assert found_share(run, arrays, truth) > 0.8 and run.summary["test_accuracy"] > 0.9
    assert len(run.summary["representations"]) == 5 and "edges: " in drawings_of(run)[0]
    expected = run.predict(saved("new.npz", new[0]))
    pd.testing.assert_frame_equal(run.predict(Batch.from_data_list(as_objects(new[0]))), expected)

    command("export run --mode drop --out mended")
    kept = np.setdiff1d(np.arange(120), run.labels.id[run.labels.flagged].astype(int))
    before, after = read_examples("toy"), read_examples("mended")
    assert np.array_equal(after.content.fingerprints, before.content.fingerprints[kept])
    assert np.array_equal(after.labels, before.labels[kept])
    assert np.array_equal(np.unique(np.loadtxt("mended/TOY_edge_labels.txt")), kept)
    with pytest.raises(InputError, match="form that was read"):
        noisyrep.export(run, "mended.npz")


def test_tu_numbers_may_be_written_as_floats_but_no_line_is_passed_over():
    arrays, _ = molecules(n=4)
    expected = read_examples(as_tu("toy", arrays)).content.fingerprints
    np.savetxt("toy/TOY_A.txt", arrays["edge_index"].T + 1, delimiter=",", newline="\r\n")
    assert np.array_equal(read_examples("toy").content.fingerprints, expected)
    for text, message in (("#N/A, 2\n2, 3", "Cannot read"), ("0, 1", "counts 1, 2, 3")):
        Path("toy/TOY_A.txt").write_text(text)
        with pytest.raises(InputError, match=message):
            read_examples("toy")


def test_an_empty_graph_is_skipped_and_a_copy_is_found():
    graphs = as_objects(molecules()[0])
    mirrored = Data(graphs[3].x.flip(0), len(graphs[3].x) - 1 - graphs[3].edge_index, y=1 - graphs[3].y)
    pd.DataFrame({"id": range(10, 30), "label": molecules()[1][10:30]}).to_csv("test.csv", index=False)
    empty = Data(y=torch.tensor([0]), num_nodes=0)
    run = noisyrep.fit([*graphs, mirrored, empty], "run", encoder="subtrees", test="test.csv")
    assert (run.summary["n_examples"], run.summary["n_test"]) == (101, 20)
    assert run.summary["skipped"] == [{"id": "121", "reason": "it has no nodes"}]
    copies = pd.read_csv("run/details/duplicates.csv")
    assert copies.id[copies.group == 1].tolist() == [3, 120] and set(copies.kind) == {"exact"}


def test_a_gnn_is_trained_and_stored():
    (arrays, ring), (new, truth) = molecules(n=60), molecules(1, 40)
    arrays["x"], new["x"] = (
        arrays["x"] + 2 * ring[arrays["batch"], None],
        new["x"] + 2 * truth[new["batch"], None],
    )
    test = saved("new.npz", new, y=truth)
    command(f"fit {saved('set.npz', arrays)} --test {test} --path scratch --method gce --epochs 3 --out run")
    run = noisyrep.load("run")
    assert run.summary["settings"]["network"]["name"] == "max-sum-gnn"
    assert (run.predict(test).label.astype(int) == truth).mean() > 0.8
    with pytest.raises(InputError, match="may have memorised"):
        noisyrep.fit("set.npz", "again", encoder="run")
    with pytest.raises(InputError, match="dividemix blends pairs of examples"):
        noisyrep.fit("set.npz", "again", path="scratch", method="dividemix")


@pytest.mark.parametrize("method", ["coteaching", "l2r"])
def test_methods_with_two_networks_or_a_look_ahead_take_graphs(method, tmp_path):
    examples = read_examples(saved("set.npz", molecules(n=24)[0]))
    plan = plan_for(
        examples, FitConfig("set.npz", "run", path="scratch", method=method, epochs=2, width=0.25)
    )
    targets = Targets.of(examples.labels, np.where(np.arange(24) < 8, examples.labels, None))
    trainer = Trainer(plan, examples.content, targets, tmp_path)
    networks, _ = train_networks(trainer, targets.labels, np.arange(24))
    assert networks[0].body[0].first.mlp[0].bias.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_index": np.array([[0], [5000]])}, "lead to none of its"),
        ({"edge_index": np.array([["a"], ["b"]])}, "whole numbers"),
        ({"edge_index": np.zeros((3, 3), int)}, "two ends of each"),
        ({"edge_index": np.array([[0], [100]])}, "join two graphs"),
        ({"batch": None}, "add 'batch'"),
        ({"batch": None, "x": None}, "no features"),
        ({"batch": None, "x": np.zeros((0, 3))}, "no nodes"),
        ({"batch": molecules()[0]["batch"] + 1}, "count them from 0"),
        ({"batch": molecules()[0]["batch"] * 10**9}, "Most graphs"),
        ({"x": np.ones((5, 1))}, "have features, and"),
        ({"x": np.nan * molecules()[0]["x"]}, "NaN"),
    ],
)
def test_bad_arrays_are_refused_with_their_cause(changes, message):
    with pytest.raises(InputError, match=message):
        noisyrep.fit(saved("bad.npz", molecules()[0], **changes), "run")


@pytest.mark.parametrize("name", ["nodes", "graphs"])
def test_stored_models_predict_as_they_did(name):
    "Never regenerated. They also hold the colours and the fingerprints to their values."
    folder = Path(shutil.copytree(STORED / name, name))
    expected = pd.read_csv(folder / "predictions.csv", dtype={"id": str, "label": str})
    found = noisyrep.load(folder).predict(folder / "new.npz")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=0.02)
    marks = read_examples(folder / "new.npz").content.fingerprints[:3].tolist()
    assert marks == json.loads((folder / "fingerprints.json").read_text())
