"""CIFAR-10N `worst` with dinov2-base at 224 px, beside the default encoder, on a subset of the images."""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, save

from noisyrep import RobustClassifier, embed

ENCODERS = {"facebook/dinov2-base": 224, "facebook/dinov2-small": 168}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--train", type=int, default=1000, help="images, of 10,000")
    parser.add_argument("--test", type=int, default=500, help="images, of 2,000")
    options, rows = parser.parse_args(), []
    clean = pd.read_csv(options.data / "cifar10-labels.csv", index_col="id").clean.rename(
        lambda id: Path(id).name
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(options.data / "cifar10-images.tar.gz") as archive,
    ):
        archive.extractall(folder, filter="data")
        parts = [Path(folder, "cifar10-images", part) for part in ("train", "test")]
        for part, count in zip(parts, (options.train, options.test), strict=True):
            for path in np.random.default_rng(0).permutation(sorted(part.rglob("*.png")))[count:]:
                path.unlink()
        for encoder, size in ENCODERS.items():
            (x, ids), (x_test, test_ids) = (embed(part, encoder=encoder, image_size=size) for part in parts)
            given, y_test = ([Path(id).parent.name for id in own] for own in (ids, test_ids))
            labels = {"worst": given, "true": clean[[Path(id).name for id in ids]].to_numpy()}
            scores = {name: RobustClassifier().fit(x, y).score(x_test, y_test) for name, y in labels.items()}
            rows.append({"encoder": encoder, "px": size, "n_train": len(x), "n_test": len(x_test)} | scores)
    save(rows, options.out / "larger_encoder.csv")


if __name__ == "__main__":
    main()
