import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import read_cells

import noisyrep
from noisyrep import InputError
from noisyrep.data.cells import write_csv
from noisyrep.data.images import Unreadable, decode
from noisyrep.inputs.reading import read_examples

TABLE = pd.DataFrame(
    {"id": ["01", "02", "03"], "size": [1.5, 2000.25, np.nan], "label": ["NA", "é, è", "007"]}
)
WRITERS = {
    "plain.csv": lambda path: TABLE.to_csv(path, index=False),
    "european.csv": lambda path: TABLE.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "wide.txt": lambda path: TABLE.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "marked.CSV": lambda path: TABLE.to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r"),
    "titled.csv": lambda path: path.write_bytes(
        b"Survey\n\n" + TABLE.rename(columns=str.upper).to_csv(index=False).encode()
    ),
    "sheet.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
    "indexed.parquet": lambda path: TABLE.set_index("id").to_parquet(path),
    "lines.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_a_table_reads_the_same(name, tmp_path):
    WRITERS[name](tmp_path / name)
    features, ids = noisyrep.embed(tmp_path / name)
    assert ids.tolist() == ["01", "02", "03"]
    assert features.tolist() == [[1.5, 0], [2000.25, 0], [1000.875, 1]]
    assert read_examples(tmp_path / name).labels.tolist() == ["NA", "é, è", "007"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".jsonl", ".npz", ".npy", ".zip"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04\x00\x81 damaged"])
def test_a_damaged_file_is_named(suffix, content, tmp_path):
    path = tmp_path / f"data{suffix}"
    path.write_bytes(content)
    with pytest.raises(InputError, match=path.name):
        read_examples(path)


names = st.text(st.sampled_from("'=+-@\"1.e;, \nxé字"), min_size=1, max_size=6).filter(
    lambda s: s == s.strip()
)


@settings(max_examples=150)
@given(st.lists(names, min_size=1, max_size=4))
def test_written_names_come_back_unchanged(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    write_csv(pd.DataFrame({"id": values, "label": values}), path)
    assert read_cells(path, ["id"]).label.tolist() == values
    assert not pd.read_csv(path, dtype=str).label.str.match("[=@].").any()


def test_row_numbers_and_ids_never_become_features(tmp_path):
    table = pd.DataFrame(
        {"customerID": np.arange(40) * 7, "age": np.arange(40) % 9, "label": np.arange(40) // 20}
    )
    table.to_csv(tmp_path / "sorted.csv")
    assert (noisyrep.embed(tmp_path / "sorted.csv")[0] == table[["age"]]).all(axis=None)


def test_a_cell_that_reads_id_is_not_the_header(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,state\n1,2,OR\n3,5,ID\n4,1,ID\n")
    assert list(read_cells(tmp_path / "t.csv", ["id", "label"])) == ["a", "b", "state"]


def test_rows_swallowed_by_a_stray_quote_are_refused(tmp_path):
    (tmp_path / "t.tsv").write_text('id\tnote\n1\t"big\n2\tfine\n3\t12"\n')
    with pytest.raises(InputError, match="line 2 swallows"):
        read_cells(tmp_path / "t.tsv")


def test_new_rows_are_read_as_the_training_rows_were(tmp_path):
    rows = [f"{whole},{i:03}\t{name}" for whole, name in ((0, 1), (1, 2), (1400, 3)) for i in range(400, 420)]
    (tmp_path / "train.tsv").write_text("\n".join(["size\tlabel", *rows]))
    (tmp_path / "new.tsv").write_text("size\tlabel\n1,400\t2.0\n")
    new = noisyrep.fit(tmp_path / "train.tsv", tmp_path / "run").predict(tmp_path / "new.tsv")
    assert (new.label[0], new.given_label[0]) == ("2", "2")


def test_trusted_whole_numbers_with_gaps_join_their_classes(blobs, tmp_path):
    table = pd.DataFrame(blobs[0]).assign(label=np.arange(300) % 3).rename_axis("id")
    table.label.where(table.index < 9).to_csv(tmp_path / "trusted.csv")
    summary = noisyrep.fit(table, tmp_path / "run", trusted=tmp_path / "trusted.csv").summary
    assert (summary["classes"], summary["n_trusted"], summary["n_flagged"]) == (["0", "1", "2"], 9, 0)


def test_splits_are_never_taken_for_classes(photos, caplog):
    examples = read_examples(photos)
    assert examples.labels.tolist() == [name.split("/")[1] for name in examples.ids]
    assert len(examples.ids) == 120 and "splits and not classes" in caplog.text


def encoded(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGB", "TIFF")],
)
def test_image_modes_give_the_same_grey(mode, kind):
    image = Image.new("RGB", (8, 8), (102, 102, 102)).convert(mode)
    assert decode(encoded(image, kind), 8).getpixel((4, 4)) == pytest.approx((102, 102, 102), abs=2)


def test_images_are_turned_upright_and_truncated_ones_refused():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(Image.effect_noise((80, 40), 50), "JPEG", exif=exif)
    assert decode(content, 224).size == (40, 80)
    with pytest.raises(Unreadable, match="truncated"):
        decode(content[: len(content) // 2], 224)
