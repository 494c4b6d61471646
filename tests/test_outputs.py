"""A command replaces only what it wrote, and its outputs are as private as its inputs."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import noisyrep
from noisyrep import InputError
from noisyrep.app.experiment import Experiment, Setting
from noisyrep.app.runner import run_experiment
from noisyrep.app.sweep import sweep
from noisyrep.base.files import cache_folder
from noisyrep.base.outputs import Output

STORED = Path(__file__).parent / "stored"
TINY = {"model": "mlp", "width": 0.02, "epochs": 1, "image_size": 16}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stops(work, name):
    before = contents()
    with pytest.raises(InputError, match=f"{name}.* would be replaced.*--out"):
        work()
    assert contents() == before


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def open_to_others(*places):
    paths = (path for place in map(Path, places) for path in (place, *place.rglob("*")))
    return {path.stat().st_mode & 0o044 for path in paths if not path.name.endswith("lock")}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    "Too wide for a forest, which would only take time."
    truth, home = np.arange(45) % 3, tmp_path_factory.mktemp("fitted")
    x = 9 * np.eye(3, 300)[truth] + np.random.default_rng(0).random((45, 300))
    np.savez(home / "data.npz", features=x, labels=truth)
    pd.DataFrame({"id": range(30), "label": truth[:30]}).to_csv(home / "checked.csv", index=False)
    noisyrep.fit(home / "data.npz", home / "run")
    return home


@pytest.fixture(autouse=True)
def home(fitted, tmp_path, monkeypatch):
    usual = os.umask(0o022)
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    monkeypatch.chdir(tmp_path)
    yield
    assert os.umask(usual) == 0o022


def refit(out="run"):
    return noisyrep.fit("data.npz", out)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    "name", ["details/mine.csv", "model/more/weights.bin", "labels.csv", "model/model.json"]
)
def test_a_file_that_was_added_or_edited_stops_a_fit(name, listed):
    write(f"run/{name}", '{"format_version": 1, "layers": 3}')
    if not listed:
        os.remove("run/.noisyrep-run.json")
        os.utime(f"run/{name}", (later := os.path.getmtime("run/summary.json") + 3600, later))
    stops(refit, name)


def test_another_programs_model_and_labels_beside_a_deployed_one_stay():
    write("theirs/model/model.json", '{"format": "layers-model"}')
    stops(lambda: refit("theirs"), "model/model.json")
    shutil.copytree("run/model", "deployed/model")
    write("deployed/labels.csv")
    stops(lambda: refit("deployed"), "labels.csv")


def test_damage_litter_and_notes_do_not_stop_a_fit():
    before = contents("run/model")
    for name in ("model/model.json", "model/head.safetensors", "details/.DS_Store", "notes.txt"):
        write(f"run/{name}")
    refit()
    assert contents("run/model") == before and Path("run/notes.txt").read_text() == "mine"


def test_a_file_that_arrives_during_the_work_stays():
    with (
        pytest.raises(InputError, match=r"late\.csv"),
        Output(Path("run"), "run", is_folder=True).draft() as draft,
    ):
        write(draft / "details/queue.csv")
        write("run/details/late.csv")
    assert Path("run/details/late.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["run-1", "run-2", "run-3", "run-4", "run-5", "encoder-1"])
def test_a_stored_folder_is_known_as_its_own_kind_only(name):
    folder = Path(shutil.copytree(STORED / name, "old"))
    own, other = ("run", "encoder") if name.startswith("run") else ("encoder", "run")
    Output(folder, own, is_folder=True).check()
    stops(Output(folder, other, is_folder=True).check, "model/")


def test_a_listing_of_format_1_is_read():
    empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    listing = f'{{"format_version": 1, "files": ["probe.csv"], "digests": {{"probe.csv": "{empty}"}}}}'
    write("old/.noisyrep-probe.json", listing)
    write("old/probe.csv", "")
    (output := Output(Path("old"), "probe", is_folder=True)).check()
    write("old/probe.csv")
    stops(output.check, "probe.csv")


FILES = {
    "predicted.csv": lambda out: noisyrep.load("run").predict("data.npz", out),
    "embedded.npz": lambda out: noisyrep.embed("data.npz", out),
    "clean.csv": lambda out: noisyrep.export("run", out, force=True),
    "model.onnx": lambda out: noisyrep.export("run", out, force=True),
}


@pytest.mark.parametrize(("name", "work"), FILES.items())
def test_a_file_is_replaced_only_as_it_was_written(name, work):
    write(name, "id,label\n0,cat\n")
    stops(lambda: work(name), name)
    os.remove(name)
    work(name)
    work(name)
    shutil.rmtree(cache_folder())
    work(name)
    with open(name, "ab") as file:
        file.write(b"45,cat\n")
    stops(lambda: work(name), name)


def test_an_export_does_not_vouch_for_a_neighbour():
    noisyrep.export("run", "clean.csv")
    write("clean-test.csv")
    stops(Output(Path("clean-test.csv"), "export", witness=Path("clean-changes.csv")).check, "clean-test")


@posix
def test_a_link_is_not_ours():
    os.rename("run/model", "kept")
    os.symlink("../kept", "run/model")
    stops(refit, "model")
    os.symlink("nowhere", "link.csv")
    stops(lambda: FILES["predicted.csv"]("link.csv"), "link.csv")


def toy():
    return Experiment("toy", {"smoke": {}}, lambda p: [Setting("a", data=p["data"])], lambda _: {"x": 1})


def test_an_experiment_spares_figures_and_notebooks():
    results = sweep(toy(), "out", device="cpu")
    Figure(figsize=(1, 1)).savefig("out/mine.png")
    stops(lambda: results.figure("mine", lambda *_: None), "mine.png")
    assert results.figure("own", lambda *_: None) and results.figure("own", lambda *_: None)
    write("out/theory.ipynb", '{"cells": []}')
    stops(lambda: run_experiment("theory", "out"), "theory.ipynb")


@posix
@pytest.mark.parametrize(("mode", "expected"), [(0o644, 0o044), (0o640, 0o040), (0o600, 0)])
def test_outputs_are_as_private_as_the_inputs(mode, expected):
    os.chmod("data.npz", mode)
    refit()
    for name, work in FILES.items():
        work(name)
    noisyrep.probe("data.npz", "ranking", trusted="checked.csv", encoder="run")
    noisyrep.load("run").predict(np.ones((1, 300)), "from-the-run.csv")
    assert open_to_others("run", "ranking", "from-the-run.csv", "clean-changes.csv", *FILES) == {expected}


@posix
def test_a_private_folder_counts_unless_the_output_is_in_it_too():
    os.mkdir("own", 0o700)
    shutil.copy("data.npz", "own")
    os.symlink("own/data.npz", "link.npz")
    for data, out, expected in [("own/data", "a", 0), ("link", "b", 0), ("own/data", "own/c", 0o044)]:
        noisyrep.embed(f"{data}.npz", f"{out}.npz")
        assert open_to_others(f"{out}.npz") == {expected}
    sweep(toy(), "out", data="own", device="cpu").figure("plot", lambda *_: None)
    assert open_to_others("out/results.csv", "out/experiment.json", "out/plot.png") == {0}
    assert stat.S_IMODE(os.stat("out/runs").st_mode) == 0o700


@posix
def test_one_private_image_makes_checkpoints_private_in_a_shared_folder(photos, monkeypatch, one_thread):
    paths = sorted((photos / "test").rglob("*.png"))
    paths[3].chmod(0o600)
    pd.DataFrame({"path": paths, "label": "red"}).to_csv("listed.csv", index=False)
    write("shared/notes.txt")
    monkeypatch.setattr("noisyrep.app.pretraining.until_stable", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        noisyrep.pretrain("listed.csv", "shared", **TINY)
    modes = [stat.S_IMODE(os.stat(name).st_mode) for name in ("shared", "shared/.noisyrep-checkpoints")]
    assert modes == [0o755, 0o700]


@posix
def test_the_cache_is_private_also_if_it_was_not():
    cache_folder().chmod(0o755)
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700
