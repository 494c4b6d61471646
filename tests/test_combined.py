"""Kinds of input, tasks and sources of data are independent choices."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from test_text import tickets

import noisyrep


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hub_file(path, columns, features):
    note = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(note), path)


def two_topics(n=150):
    "Texts with one topic or two, and their numbers."
    bodies = tickets(2 * n)[0].body
    second = np.arange(n) % 2 == 0
    texts = [bodies[i] + (" " + bodies[n + i + 1 - 3 * (i == n - 1)] if second[i] else "") for i in range(n)]
    return texts, [sorted({i % 3, (i + 1) % 3 if second[i] else i % 3}) for i in range(n)]


def reviews(truth):
    names = np.array(["billing", "delivery", "login"])
    labels = [";".join(names[own]) for own in truth[::10]]
    pd.DataFrame({"id": range(0, len(truth), 10), "label": labels}).to_csv("reviews.csv", index=False)
    return "reviews.csv"


def test_tags_on_text_in_a_file_of_the_hub_come_back_as_its_numbers():
    texts, truth = two_topics()
    given = [own[:1] if i % 10 == 0 else own for i, own in enumerate(truth)]
    names = {"names": ["billing", "delivery", "login"], "_type": "ClassLabel"}
    hub_file("d.parquet", {"text": texts, "label": given}, {"label": {"feature": names, "_type": "List"}})
    run = noisyrep.fit("d.parquet", "run", task="multilabel", encoder="ngrams")
    assert run.labels.id[:10].astype(int).isin(range(0, 150, 10)).all()
    noisyrep.export(run, "mended.parquet", trusted=reviews(truth))
    assert pq.read_table("mended.parquet").to_pydict() == {"text": texts, "label": truth}


def test_tags_on_text_from_label_studio():
    texts, truth = two_topics()
    names = np.array(["billing", "delivery", "login"])

    def task(i, own):
        answer = {
            "from_name": "topic",
            "to_name": "text",
            "type": "choices",
            "value": {"choices": [*names[own]]},
        }
        return {"id": i, "data": {"text": texts[i]}, "annotations": [{"completed_by": 1, "result": [answer]}]}

    given = [own[:1] if i % 10 == 0 else own for i, own in enumerate(truth)]
    Path("d.json").write_text(json.dumps([task(i, own) for i, own in enumerate(given)]))
    run = noisyrep.fit("d.json", "run", task="multilabel", encoder="ngrams")
    noisyrep.export(run, "mended.json", trusted=reviews(truth))
    tasks = json.loads(Path("mended.json").read_text())
    found = [own["annotations"][-1]["result"][0]["value"]["choices"] for own in tasks]
    assert found == [[*names[own]] for own in truth]


def test_an_archive_of_texts():
    table, _ = tickets(60)
    for row in table.itertuples():
        Path("mail", row.label).mkdir(parents=True, exist_ok=True)
        Path("mail", row.label, f"{row.id}.txt").write_text(row.body)
    plain = noisyrep.fit("mail", "plain", encoder="ngrams").labels
    run = noisyrep.fit(shutil.make_archive("mail", "zip", "mail"), "run", encoder="ngrams")
    pd.testing.assert_frame_equal(run.labels, plain)
    assert table.body[0] in run.report.read_text("utf-8")


def test_text_beside_embedded_images(encoder, monkeypatch):
    monkeypatch.setattr("noisyrep.models.checkpoints._fetch_all", lambda *_: 1 / 0)
    monkeypatch.setattr("noisyrep.inputs.sentences.DEFAULT_TEXT_ENCODER", "nobody/nothing")
    (table, truth), pictures = tickets(60), []
    for pixels in np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        pictures.append({"bytes": file.getvalue(), "path": None})
    hub_file(
        "d.parquet",
        {"image": pictures, "caption": table.body.tolist(), "label": truth},
        {"image": {"_type": "Image"}},
    )
    run = noisyrep.fit("d.parquet", "run", encoder=encoder, image_size=28)
    assert (run.predict("d.parquet").label == truth).mean() > 0.9


def test_tags_on_sounds_that_are_embedded_in_a_table():
    import soundfile

    rng, time, clips = np.random.default_rng(0), np.arange(4000) / 16_000, []
    truth = np.c_[np.arange(60) % 2, np.arange(60) % 3 == 0]
    for low, high in truth:
        tones = low * np.sin(2000 * time) + high * np.sin(20_000 * time) + rng.normal(0, 0.05, 4000)
        soundfile.write(file := io.BytesIO(), tones / 3, 16_000, format="WAV")
        clips.append({"bytes": file.getvalue(), "path": None})
    labels = [";".join(np.array(["hum", "whine"])[own > 0]) for own in truth]
    hub_file("d.parquet", {"audio": clips, "label": labels}, {"audio": {"_type": "Audio"}})
    run = noisyrep.fit("d.parquet", "run", task="multilabel", encoder="spectrogram")
    assert run.predict("d.parquet").label[1:4:2].tolist() == ["hum", "hum;whine"]
    assert "data:audio" in run.report.read_text("utf-8")
