"""Properties of the readers, and their answer to damaged files. Every draw is seeded."""

import csv
import io
import logging
import re
import unicodedata
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import read_cells

from noisyrep import InputError
from noisyrep.data.cells import write_csv
from noisyrep.data.columns import encode_table, plan_columns
from noisyrep.data.ids import match_ids
from noisyrep.data.images import Unreadable, decode
from noisyrep.data.notation import number_readings
from noisyrep.inputs.reading import read_examples

PIECES = [*"'=+-@\"1.e;,|\\/ \t\r\n\x1a\x1f\x85\xa0\ufeffxé字", "e\u0301", "id", "label", "sep=", "NA", "007"]
names = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


def stripped(name):
    return pd.Series([name], dtype="string[pyarrow]").str.strip()[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@settings(max_examples=60)
@given(st.lists(st.tuples(names.filter(str.strip), names.map(stripped)), min_size=1, max_size=4))
@example([("id", "label"), ("sep=;", "id")])
@example([("1", "a;id\nb;id\nc;id")])
@example([(" =1", "'=1"), ("\t'", "'"), ("a\r\n", "a\rb")])
def test_our_files_read_back_and_hold_no_formula(folder, rows):
    write_csv(pd.DataFrame(rows, columns=["id", "label"]), path := folder / "own.csv")
    assert list(read_cells(path, ["id", "label"]).itertuples(index=False, name=None)) == rows
    with path.open(encoding="utf-8", newline="") as file:
        for cell in (cell for row in csv.reader(file) for cell in row if re.match(r" *[-=+@\t\r]", cell)):
            assert not re.search(
                r"[=@].*\S|\w[-+=]|[a-df-z字(]", cell.strip().replace("e-", "e").replace("e+", "e"), re.S
            )


words = st.text(st.sampled_from('ab1é€ ,;"\t\n'), min_size=1, max_size=5).map(str.strip).filter(bool)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(words, words), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], [["Survey, spring"]], [["Survey", ""], [], ["made", "1 May"]]]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_dialect_gives_the_same_cells(folder, rows, delimiter, encoding, end, titles, quoting):
    lines = []
    for row in [*titles, ["ID", " Label"], *rows, ["", ""]]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n"))
    (path := folder / "dialect.csv").write_bytes(end.join(lines).encode(encoding))
    assert list(read_cells(path, ["id", "label"]).itertuples(index=False, name=None)) == rows


@settings(max_examples=40)
@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=4),
    st.sampled_from([".", ".,", ",", ",.", ", "]),
)
def test_numbers_read_alike_in_every_locale(cents, marks):
    local = str.maketrans({".": marks[0], ",": marks[1:]})
    text = pd.Series([f"{value / 100:,.2f}".translate(local) for value in cents])
    for usual in ".,":
        assert number_readings(text).values(usual) == pytest.approx(np.array(cents) / 100, rel=1e-12)


paths = st.lists(st.sampled_from(["a", "b", "é", "1"]), min_size=1, max_size=3).map("/".join)
FORMS = [
    str,
    "./{}".format,
    "C:/data/{}".format,
    lambda name: name.replace("/", "\\"),
    lambda name: name[:-4],
]
FORMS.append(lambda name: unicodedata.normalize("NFD", name))


@settings(max_examples=100)
@given(st.lists(paths, min_size=1, max_size=8, unique=True), st.sampled_from(FORMS), st.integers(1, 8))
def test_no_label_moves_to_a_namesake(stems, form, listed):
    ids = [stem + ".png" for stem in stems]
    rows = match_ids([form(name) for name in ids[:listed]], ids)
    for own, row in enumerate(rows):
        is_tail = any(
            other.endswith("/" + ids[own]) for other in ids
        )  # then a longer path may stay unmatched
        assert row == own or (row == -1 and is_tail and form(ids[own]).startswith("C:"))


def damaged(content, rng, count):
    "Copies with a few bytes changed, put in or cut out."
    for _ in range(count):
        copy = bytearray(content)
        for place in rng.integers(len(content), size=rng.integers(1, 4)):
            piece = PIECES[rng.integers(len(PIECES))].encode() if rng.random() < 0.6 else rng.bytes(1)
            copy[place : place + rng.choice([0, len(piece), len(piece), 9])] = piece
        yield bytes(copy)


TABLE = pd.DataFrame(
    {
        "id": ["01", "b", "c"],
        "x": [1.5, None, 3],
        "day": ["1/2/2024 3:04", "", "3/14/2024"],
        "label": list("aéa"),
    }
)
WRITERS = {
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "tsv": lambda path: TABLE.to_csv(path, sep="\t", decimal=",", encoding="utf-16"),
    "jsonl": lambda path: TABLE.assign(v=[[1], [2], [{}]], m=[{"a": 1}] * 3).to_json(
        path, orient="records", lines=True
    ),
    "xlsx": lambda path: TABLE.to_excel(path),
    "parquet": lambda path: TABLE.to_parquet(path, compression=None),
    "npz": lambda path: np.savez(path, features=np.eye(3), ids=list("abc"), noisyrep='{"format_version": 1}'),
    "npy": lambda path: np.save(path, np.eye(3)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_is_read_or_refused(suffix, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    WRITERS[suffix](path := tmp_path / f"data.{suffix}")
    for content in damaged(path.read_bytes(), np.random.default_rng(0), 15):
        path.write_bytes(content)
        with suppress(InputError):
            examples = read_examples(path)
            x = examples.content
            x = encode_table(x, plan_columns(x)) if isinstance(x, pd.DataFrame) else x
            assert len(examples.ids) == len(examples.labels) == len(x) and np.isfinite(x).all()


CELLS = [
    *"0.,-+e()%$ :/",
    "1",
    "12",
    "234",
    "2024",
    "Jan",
    "PM",
    "yes",
    "inf",
    "1e999",
    "٣",
    "½",
    "1/2/2024",
    "\n",
]
columns = st.lists(st.lists(st.sampled_from(CELLS), max_size=5).map("".join), min_size=1, max_size=4)


@settings(max_examples=50)
@given(columns, columns)
def test_any_column_gives_finite_features_of_the_planned_width(train, new):
    with suppress(InputError):
        plan = plan_columns(pd.DataFrame({"x": train * 2}))
        x = encode_table(pd.DataFrame({"x": new}), plan)
        assert x.shape == (len(new), plan[0].width) and np.isfinite(x).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "TIFF"])
def test_a_damaged_image_is_rgb_or_unreadable(kind):
    (exif := Image.Exif())[0x0112] = 6
    image = Image.linear_gradient("L").resize((9, 7)).convert("I;16" if kind in ("PNG", "TIFF") else "L")
    image.save(content := io.BytesIO(), kind, exif=exif)
    for copy in damaged(content.getvalue(), np.random.default_rng(0), 20):
        with suppress(Unreadable):
            assert decode(copy, 8).mode == "RGB"
