"""The benchmarks' readers on miniatures, their downloads from a server on loopback, and their batches."""

import hashlib
import io
import os
import pickle
import shutil
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import miniatures
import numpy as np
import pandas as pd
import pytest
import requests
import torch
from torchvision import datasets as torchvision_sets

import noisyrep
from noisyrep import InputError
from noisyrep.data import batches, small_sets
from noisyrep.data.benchmarks import BENCHMARKS, load_benchmark
from noisyrep.data.downloads import download, unpack
from noisyrep.data.parts import PARTS, Preprocessing
from noisyrep.data.pickles import read_pickle
from noisyrep.inputs.reading import read_examples


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def get(url, real=requests.get, **options):
        assert url.startswith("http://127.0.0.1:"), f"a test asked for {url}"
        return real(url, **options)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(requests, "get", get)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return miniatures.everything(tmp_path_factory.mktemp("sets"))


@pytest.fixture
def server():
    "Serves `files`, notes what was `asked`, and breaks off halfway while `cut` is set."
    state = SimpleNamespace(files={}, asked=[], cut=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path[1:])
            if (content := state.files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if state.cut else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        state.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


def leftovers(folder):
    return [path.name for path in folder.rglob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_part_pairs_images_with_their_labels(name, sets, monkeypatch):
    monkeypatch.setenv("NOISYREP_DATASETS", str(sets))
    benchmark = load_benchmark(name)
    parts = [part for own in PARTS if (part := getattr(benchmark, own)) is not None]
    assert len({own for part in parts for own in part.ids}) == sum(map(len, parts))
    colours = miniatures.COLOURS[:, [0, 0, 0]] if name == "fashion-mnist" else miniatures.COLOURS
    for part in parts:
        images = batches.images_from_part(part, Preprocessing(28, [0] * 3, [1] * 3))
        seen = 255 * next(images.batches([torch.arange(len(images))], augment=False)).mean((2, 3)).numpy()
        truth = part.original_labels if name == "cifar-easy" else part.true_labels
        right = np.abs(seen - colours[part.labels if truth is None else truth]).max(axis=1) < 4
        assert right.mean() == (44 / 56 if name == "clothing1m" and part is benchmark.train else 1)

    images, own = batches.images_from_part(benchmark.train, benchmark.preprocessing), benchmark.preprocessing
    assert next(images.batches([torch.arange(2)], augment=True, views=2)).shape == (4, 3, own.size, own.size)
    examples = read_examples(name)
    assert list(examples.labels) == [benchmark.classes[label] for label in benchmark.train.labels]
    assert examples.ids == [f"train-{row}" for row in range(len(images))]


def test_each_name_has_its_own_human_labels(sets):
    for j, name in enumerate(("aggre", "random1", "random2", "random3", "worst")):
        train = load_benchmark(f"cifar10n-{name}", sets).train
        assert list(np.flatnonzero(train.labels != train.true_labels)) == list(range(j, 100, 5))


@pytest.mark.parametrize("n_classes", [10, 100])
def test_cifar_is_read_as_torchvision_reads_it(n_classes, sets, monkeypatch):
    monkeypatch.setattr(torchvision_sets.cifar, "check_integrity", lambda *_: True)
    ours = load_benchmark(f"cifar{n_classes}", sets)
    for part in (ours.train, ours.test):
        theirs = getattr(torchvision_sets, f"CIFAR{n_classes}")(sets, train=part is ours.train)
        assert np.array_equal(part.images, theirs.data)
        assert (list(part.labels), ours.classes) == (theirs.targets, theirs.classes)


def test_a_pickle_from_python_2_is_read(tmp_path):
    "The published CIFAR files spell bytes as Python 2's strings."
    (tmp_path / "batch").write_bytes(
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xf0tbs."
    )
    assert read_pickle(tmp_path / "batch", "data")[0].tolist() == [[7, 240]]


@pytest.mark.parametrize("file", ["cifar-10-batches-py/data_batch_3", "CIFAR-10_human.pt"])
def test_a_hostile_pickle_is_refused(file, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    miniatures.cifar(tmp_path)
    if file.endswith(".pt"):
        torch.save(Hostile(), tmp_path / file)
    else:
        (tmp_path / file).write_bytes(pickle.dumps(Hostile()))
    with pytest.raises(InputError, match=r"asks to run .*mkdir"):
        load_benchmark("cifar10n-worst", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_clothing1m_in_its_other_layout_and_with_a_damaged_list(tmp_path):
    miniatures.clothing1m(tmp_path, texts="annotations", images="")
    clothes = load_benchmark("clothing1m", tmp_path)
    assert [len(clothes.part(name)) for name in PARTS[:4]] == [56, 14, 14, 14]
    (tmp_path / "clothing1m/annotations/clean_label_kv.txt").write_text("images/0/00/0.jpg 14")
    with pytest.raises(InputError, match="a class below 14"):
        load_benchmark("clothing1m", tmp_path)


def test_webvision_keeps_50_classes_and_loads_without_imagenet(sets, tmp_path):
    assert {len(load_benchmark("webvision", sets).part(name)) for name in ("clean", "extra_test")} == {50}
    miniatures.webvision(tmp_path, imagenet=False)
    web = load_benchmark("webvision", tmp_path)
    assert (len(web.classes), len(web.train), len(web.test), web.extra_test) == (50, 50, 50, None)
    with pytest.raises(InputError, match=r"imagenet.val needs a folder"):
        web.part("extra_test")


@pytest.mark.parametrize("name", ["clothing1m", "webvision", "dogcat"])
def test_a_set_on_request_says_how_to_get_it(name, tmp_path):
    with pytest.raises(InputError, match="https://") as error:
        load_benchmark(name, tmp_path)
    assert str(tmp_path / name) in str(error.value)


@pytest.mark.parametrize(("fault", "message"), [("hash", "has the md5"), ("cut", "broke"), ("gone", "404")])
def test_a_failed_download_leaves_nothing_and_a_rerun_works(fault, message, server, tmp_path):
    content = bytes(range(256)) * 100
    arguments = f"{server.url}/file", tmp_path / "file", f"md5:{md5(content)}"
    server.files = {"hash": {"file": content[::-1]}, "cut": {"file": content}, "gone": {}}[fault]
    server.cut = fault == "cut"
    with pytest.raises(InputError, match=message):
        download(*arguments)
    assert not leftovers(tmp_path)

    server.files, server.cut = {"file": content}, False
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: download(*arguments).read_bytes(), range(3))) == {content}
    assert len(server.asked) == 2
    (tmp_path / "usual").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "usual").stat().st_mode  # others may share it
    (tmp_path / "file").write_bytes(b"damaged")
    assert download(*arguments).read_bytes() == content


@pytest.mark.parametrize("member", ["../out", "{}/out", "set/../../out", "set\\..\\..\\out", "set/link"])
def test_an_archive_cannot_write_outside_its_folder(member, tmp_path):
    entry = tarfile.TarInfo(member.format(tmp_path))
    if member.endswith("link"):
        entry.type, entry.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("set/fine"), io.BytesIO())
        archive.addfile(entry, io.BytesIO())
    with pytest.raises(InputError, match="Cannot unpack"):
        unpack(tmp_path / "set.tar", tmp_path / "set")
    assert leftovers(tmp_path) == ["set.tar"]


def test_public_sets_are_downloaded_once_into_the_cache(server, sets, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "cifar", "gztar", sets, "cifar-10-batches-py")
    fashion = {path.name: path.read_bytes() for path in sets.glob("FashionMNIST/raw/*")}
    cifar, human = (tmp_path / archive).read_bytes(), (sets / "CIFAR-10_human.pt").read_bytes()
    server.files = {"cifar.tar.gz": cifar, "CIFAR-10_human.pt": human, **fashion}
    monkeypatch.delenv("NOISYREP_DATASETS", raising=False)
    for owner, name, value in (
        (torchvision_sets.CIFAR10, "url", f"{server.url}/cifar.tar.gz"),
        (torchvision_sets.CIFAR10, "tgz_md5", md5(cifar)),
        (torchvision_sets.FashionMNIST, "mirrors", [f"{server.url}/"]),
        (torchvision_sets.FashionMNIST, "resources", [(name, md5(own)) for name, own in fashion.items()]),
        (small_sets, "CIFAR_N_URL", server.url),
        (small_sets, "CIFAR_N_HASHES", {10: f"md5:{md5(human)}"}),
        (small_sets, "SYSTEM_FASHION", tmp_path / "absent"),
    ):
        monkeypatch.setattr(owner, name, value)
    for name in ("cifar10n-worst", "fashion-mnist") * 2:
        assert np.array_equal(load_benchmark(name).train.labels, load_benchmark(name, sets).train.labels)
    assert sorted(server.asked) == sorted(server.files)

    monkeypatch.setattr(small_sets, "SYSTEM_FASHION", sets / "FashionMNIST/raw")
    assert len(load_benchmark("fashion-mnist", tmp_path / "empty").train) == 40
    assert len(server.asked) == 6


def test_a_name_serves_as_data(sets, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("NOISYREP_DATASETS", str(sets))
    monkeypatch.chdir(tmp_path)
    run = noisyrep.fit("cifar10n-worst", "run", test="cifar10n-worst:test", encoder=encoder, image_size=28)
    rows = run.labels.id.str.removeprefix("train-").astype(int)
    assert list(run.labels.given_label) == [miniatures.CIFAR10_CLASSES[(i + (i % 5 == 4)) % 10] for i in rows]
    assert len(run.predict("cifar10:test")) == 20 and run.summary["n_test"] == 2 * len(run.summary["classes"])
    assert len(noisyrep.embed("clothing1m:clean", encoder=encoder, image_size=28)[0]) == 14
    with pytest.raises(InputError, match="Use train, test"):
        run.predict("cifar10:clean")


def test_batches_do_not_depend_on_the_threads(sets, monkeypatch):
    train, scaled = load_benchmark("dogcat", sets).train, batches._scaled

    def epoch(threads, seed=0):
        monkeypatch.setattr(batches, "cpu_count", lambda: threads)
        images = batches.images_from_part(train, Preprocessing(24, crop="resized"))
        torch.manual_seed(seed)
        stream = images.batches(torch.randperm(len(images)).split(7), augment=True, views=2)
        return torch.cat([torch.nn.functional.dropout(x) for x in stream])

    first = epoch(1)
    monkeypatch.setattr(batches, "_scaled", lambda *own: time.sleep(os.urandom(1)[0] / 1e5) or scaled(*own))
    assert torch.equal(epoch(6), first) and not torch.equal(epoch(6, seed=1), first)


@pytest.mark.parametrize("most_bytes", [0, 2**31])
def test_empty_batches_and_evaluation_draw_nothing(most_bytes):
    images = batches.images_from_pictures(miniatures.pixels([0, 1]), Preprocessing(32), most_bytes=most_bytes)
    state = torch.get_rng_state()
    assert not list(images.batches([], augment=True))
    assert next(images.batches([torch.arange(0)], augment=True, views=2)).shape == (0, 3, 32, 32)
    assert torch.equal(*images.batches([torch.arange(2)] * 2, augment=False))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_real_human_labels(real_data):
    paths = {n: real_data / f"CIFAR-{n}_human.pt" for n in (10, 100)}
    if not all(path.exists() for path in paths.values()):
        pytest.skip("put CIFAR-10_human.pt and CIFAR-100_human.pt into NOISYREP_DATA to check them")
    for n, path in paths.items():
        assert f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" == small_sets.CIFAR_N_HASHES[n]
    clean, *human = read_pickle(paths[10], "clean_label", *miniatures.HUMAN_KEYS)
    assert [(labels != clean).sum() for labels in human] == [4505, 8617, 9061, 8820, 20104]
    names = pd.read_csv(real_data / "cifar10-labels.csv").clean
    assert list(names) == [miniatures.CIFAR10_CLASSES[label] for label in clean]
    assert np.not_equal(*read_pickle(paths[100], "clean_label", "noisy_label")).sum() == 20100
