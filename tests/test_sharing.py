"""A model, its ONNX file and a report hold no more than they must."""

import numpy as np
import onnxruntime
from samples import pets, saved

import noisyrep


def test_no_person_no_folder_and_no_unused_cell(tmp_path):
    rows = np.arange(240)
    table = pets()[0].assign(
        contact=[f"p{row % 6}@example.org" for row in rows],
        surname=[f"Quill{row % 8}" for row in rows],
        town=[f"Hamlet{row % 30}" if row < 60 else "Lyon" for row in rows],
        remark=[f"confided {row}" for row in rows],
    )
    (home := tmp_path / "quillon").mkdir()
    run = noisyrep.fit(saved(table, home / "t.csv"), home / "run")
    model = noisyrep.export(run, tmp_path / "model.onnx").path.read_bytes()
    model += b"".join(path.read_bytes() for path in (run.folder / "model").iterdir())
    assert b"Lyon" in model and b"Hamlet" not in model
    for word in (b"example.org", b"Quill", b"confided", b"quillon"):
        assert word not in model + run.report.read_bytes() + (run.folder / "summary.json").read_bytes()


def test_the_onnx_file_marks_limits_and_gaps_as_the_model_does(tmp_path):
    table = pets()[0]
    table["a"] = table.a.astype(str).mask(table.a < 0, "<0")
    table["kind"] = np.where(table.b > 2, "NA", "x")
    run = noisyrep.fit(table, tmp_path / "run")
    session = onnxruntime.InferenceSession(noisyrep.export(run, tmp_path / "model.onnx").path)
    inputs = {name: table[name].replace("<0", "-1e-12").to_numpy(float) for name in "abcd"}
    found = session.run(None, inputs | {"kind": table.kind.to_numpy(object)})[0]
    assert np.allclose(found, run.predict(table, probabilities=True).filter(like="prob_"), atol=1e-4)
