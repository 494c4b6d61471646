"""Speed, memory and accuracy of the tuned encoder, beside the stock recipe. Run it on an idle machine.

The stock recipe is AutoImageProcessor and AutoModel of transformers, in float32 and batches of 32. Loading
it is not timed, while the times of noisyrep include everything.
"""

import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, hardware, save
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import normalize

from noisyrep import embed
from noisyrep.models.checkpoints import find_checkpoint
from noisyrep.models.names import DEFAULT_ENCODER


def stock(folder: Path, paths: list[Path], **sizing) -> tuple[np.ndarray, float]:
    "Features, and images per second."
    import torch
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(folder), AutoModel.from_pretrained(folder).eval()
    start, parts = time.perf_counter(), []
    with torch.inference_mode():
        for first in range(0, len(paths), 32):
            images = [Image.open(path).convert("RGB") for path in paths[first : first + 32]]
            parts.append(model(**processor(images, return_tensors="pt", **sizing)).pooler_output.numpy())
    return np.vstack(parts), len(paths) / (time.perf_counter() - start)


def whole_command(home: Path) -> float:
    command = [Path(sys.executable).with_name("noisyrep"), "fit", "cifar10-images/train"]
    start = time.perf_counter()
    subprocess.run([*command, "--test", "cifar10-images/test", "--out", "run"], cwd=home, check=True)
    return time.perf_counter() - start


def measure(data: Path, home: Path) -> dict:
    from huggingface_hub.constants import HF_HOME

    weights = find_checkpoint(DEFAULT_ENCODER).folder
    os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(home / "first cache")}
    with tarfile.open(data / "cifar10-images.tar.gz") as archive:
        archive.extractall(home, filter="data")
    paths = sorted(home.glob("cifar10-images/*/*/*"))

    cold, cached = whole_command(home), whole_command(home)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    encoder = json.loads((home / "run/summary.json").read_text())["settings"]["encoder"]
    _, stock_rate = stock(weights, paths[::24])

    os.environ["XDG_CACHE_HOME"] = str(home / "second cache")
    sample, size = sorted(home.glob("cifar10-images/train/*/*"))[::2], encoder["image_size"]
    start = time.perf_counter()
    tuned, _ = embed(sample, image_size=size)
    tuned_rate = len(sample) / (time.perf_counter() - start)
    exact, equal_rate = stock(weights, sample, size={"shortest_edge": size}, do_center_crop=False)
    clean = pd.read_csv(data / "cifar10-labels.csv", index_col="id").clean.rename(lambda id: Path(id).name)
    truth = clean[[path.name for path in sample]].to_numpy()
    scores = [
        cross_val_score(LogisticRegression(C=10, max_iter=1000), normalize(x), truth).mean()
        for x in (tuned, exact)
    ]
    return {
        "hardware": hardware(),
        "precision": encoder["precision"],
        "image_size": size,
        "command_images_per_s": len(paths) / cold,
        "stock_images_per_s": stock_rate,
        "command_ratio": len(paths) / cold / stock_rate,
        "peak_gb": peak,
        "cached_seconds": cached,
        "tuned_images_per_s": tuned_rate,
        "equal_size_images_per_s": equal_rate,
        "equal_size_ratio": tuned_rate / equal_rate,
        "tuned_accuracy": scores[0],
        "equal_size_accuracy": scores[1],
    }


def main() -> None:
    options = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as home:
        row = measure(options.data, Path(home))
    print(pd.Series(row).to_string())
    save([row], options.out / "image_speed.csv")


if __name__ == "__main__":
    main()
