"""Does fine-tuning beat the frozen path? Both go through `fit`, with one encoder at one input size.

The 10,000 training images carry CIFAR-10N's `worst` human labels, of which 41% are wrong. The 2,000 test
images are only scored. The defaults suit a CPU; with a GPU, try --image-size 224 --epochs 10.
"""

import logging
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, hardware, save

import noisyrep
from noisyrep.models.names import DEFAULT_ENCODER


def measure(data: Path, home: Path, encoder: str, image_size: int, epochs: int) -> list[dict]:
    with tarfile.open(data / "cifar10-images.tar.gz") as archive:
        archive.extractall(home, filter="data")
    train, test = home / "cifar10-images/train", home / "cifar10-images/test"
    clean = pd.read_csv(data / "cifar10-labels.csv", index_col="id").clean.rename(lambda id: Path(id).name)
    rows, right = [], {}
    for path, training in (("frozen", {}), ("finetune", {"epochs": epochs})):
        start = time.process_time()
        run = noisyrep.fit(train, home / path, path=path, encoder=encoder, image_size=image_size, **training)
        seconds, predicted = time.process_time() - start, run.predict(test)
        right[path] = (predicted.label == predicted.given_label).to_numpy(float)
        gain = right[path] - right["frozen"]
        truth = clean[[Path(id).name for id in run.labels.id]].to_numpy()
        rows.append(
            {
                "path": path,
                "encoder": encoder,
                "image_size": image_size,
                "epochs": training.get("epochs", 0),
                "wrong_after_correction": float((run.labels.suggested_label != truth).mean()),
                "test_accuracy": right[path].mean(),
                "gain": gain.mean(),
                "gain_standard_error": gain.std() / np.sqrt(len(gain)),  # paired, over the test images
                "cpu_seconds": seconds,  # the second fit finds the frozen features in the cache
                "hardware": hardware(),
            }
        )
        print(pd.Series(rows[-1]).to_string(), end="\n\n", flush=True)
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--image-size", type=int, default=98)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("noisyrep").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as home:
        rows = measure(options.data, Path(home), options.encoder, options.image_size, options.epochs)
    save(rows, options.out / "finetune.csv")


if __name__ == "__main__":
    main()
