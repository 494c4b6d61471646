"""Time, peak memory and F1 of the whole `noisyrep fit` on large data, and the memory of `noisyrep embed`.

Each command runs in a process of its own. Run it on an idle Linux machine. Cases that the file of results
already holds are skipped, so an interrupted run goes on; delete the file to measure them again.

The features are synthetic. Classes come in families of five that overlap, and differ in size and in spread.
Of the labels, 15% go to another class of the family and 15% to any class. The images are 16 px of noise, and
their encoder is a tiny DINOv2 with random weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import RESULTS, hardware, save
from PIL import Image
from sklearn.metrics import f1_score

WIDTH, HIDDEN, FAMILY, ENCODER_WIDTH = 384, 96, 5, 32
CASES = {  # rows and classes; images have none
    "100k": (100_000, 100),
    "1m": (1_000_000, 100),
    "classes": (200_000, 5000),
    "images-10k": (10_000, 0),
    "images-100k": (100_000, 0),
}
# The kernel's count for a child process starts at its parent's, but VmHWM starts afresh.
MEASURED = """
import atexit, pathlib
from noisyrep.cli.commands import main
atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
main()
"""


def synthetic(rows: int, classes: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    "Features, given labels and true labels. The classes depend on their number alone."
    world, rng = np.random.default_rng(classes), np.random.default_rng([seed, rows])
    families = world.normal(size=(classes // FAMILY + 1, HIDDEN))[np.arange(classes) // FAMILY]
    means = (0.55 * families + 0.36 * world.normal(size=(classes, HIDDEN))).astype(np.float32)
    spreads, shares = world.uniform(0.85, 1.15, classes), world.uniform(1, 2, classes)
    mixing = (world.normal(size=(HIDDEN, WIDTH)) * np.geomspace(0.3, 0.06, HIDDEN)[:, None]).astype(
        np.float32
    )
    truth = rng.choice(classes, rows, p=shares / shares.sum())
    x = np.empty((rows, WIDTH), np.float32)
    for start in range(0, rows, 10_000):
        own = truth[start : start + 10_000]
        hidden = means[own] + spreads[own, None] * rng.standard_normal((len(own), HIDDEN), np.float32)
        blur = 0.4 * rng.standard_normal((len(own), WIDTH), np.float32)
        x[start : start + 10_000] = hidden.astype(np.float32) @ mixing + blur
    sibling = (truth // FAMILY * FAMILY + (truth + rng.integers(1, 3, rows)) % FAMILY) % classes
    luck = rng.random(rows)
    return x, np.select([luck < 0.15, luck < 0.3], [sibling, rng.integers(classes, size=rows)], truth), truth


def measured(folder: Path, line: str) -> dict:
    start, before = time.perf_counter(), os.times()
    settings = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    subprocess.run([sys.executable, "-c", MEASURED, *line.split()], cwd=folder, env=settings, check=True)
    seconds, after = time.perf_counter() - start, os.times()
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return {"seconds": seconds, "cpu_seconds": sum(after[2:4]) - sum(before[2:4]), "peak_gb": peak / 1e9}


def fit(folder: Path, rows: int, classes: int) -> dict:
    x, _, truth = synthetic(max(1000, rows // 10), classes, seed=1)
    np.savez(folder / "test.npz", features=x, labels=truth)
    x, given, truth = synthetic(rows, classes, seed=0)
    np.savez(folder / "train.npz", features=x, labels=given)
    del x
    cost = measured(folder, "fit train.npz --test test.npz --out run")
    table = pd.read_csv(folder / "run" / "labels.csv", usecols=["id", "flagged"])
    summary = json.loads((folder / "run" / "summary.json").read_text())
    return cost | {
        "features_gb": rows * WIDTH * 4 / 1e9,
        "f1": f1_score((given != truth)[table.id], table.flagged),
        "accuracy": summary["test_accuracy"],
        "noise_rate": summary["noise_rate"],
        "true_rate": np.mean(given != truth),
    }


def embed(folder: Path, rows: int) -> dict:
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=ENCODER_WIDTH, num_hidden_layers=2, num_attention_heads=2, image_size=56
    )
    Dinov2Model(config).save_pretrained(folder / "encoder")
    for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(rows, 16, 16, 3), dtype="u1")):
        (place := folder / "images" / str(row % 100)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{row}.bmp")
    cost = measured(folder, "embed images --encoder encoder --out features.npz")
    return cost | {"features_gb": rows * ENCODER_WIDTH * 4 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--size", type=float, default=1.0, help="multiplies the rows, and the 5,000 classes")
    parser.add_argument("--case", action="append", choices=CASES, help="by default all")
    options = parser.parse_args()
    path = options.out / "scale.csv"
    done = pd.read_csv(path).to_dict("records") if path.exists() else []
    for case in options.case or CASES:
        rows, classes = CASES[case]
        rows, classes = (
            round(rows * options.size),
            round(classes * options.size) if classes > 100 else classes,
        )
        if any((row["case"], row["rows"]) == (case, rows) for row in done):
            continue
        with tempfile.TemporaryDirectory() as name:
            found = fit(Path(name), rows, classes) if classes else embed(Path(name), rows)
        done.append({"case": case, "rows": rows, "classes": classes, **found, "hardware": hardware()})
        print(done[-1], flush=True)
        save(done, path)


if __name__ == "__main__":
    main()
