"""How closely an exported ONNX file agrees with its run, on CIFAR-10 images with human labels."""

import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
from common import arguments, hardware, save
from PIL import Image

import noisyrep
from noisyrep.models import encoder as encoders
from noisyrep.models.names import DEFAULT_ENCODER, DEFAULT_PRETRAINED


def unpack(archive: Path, folder: Path, counts: dict[str, int]) -> None:
    "A random sample of each part."
    with tarfile.open(archive) as packed:
        files = [member for member in packed if member.isfile()]
        chosen = []
        for part, count in counts.items():
            own = [member for member in files if part in Path(member.name).parts]
            chosen += [own[i] for i in np.random.default_rng(0).permutation(len(own))[:count]]
        packed.extractall(folder, sorted(chosen, key=lambda member: member.offset), filter="data")


def deployed(path: Path, files: list[Path]) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    size = session.get_inputs()[0].shape[1:3]
    images = np.stack(
        [Image.open(file).convert("RGB").resize(size, Image.Resampling.BICUBIC) for file in files]
    )
    batches = np.array_split(images, len(images) // 16 + 1)
    return np.vstack([session.run(["probabilities"], {"images": batch})[0] for batch in batches])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--train", type=int, default=500, help="the number of images to fit on")
    parser.add_argument("--test", type=int, default=300, help="the number of images to compare on")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack(options.data / "cifar10-images.tar.gz", folder, {"train": options.train, "test": options.test})
        files = sorted(next(folder.rglob("test")).rglob("*.png"))
        truth = [file.parent.name for file in files]
        for encoder, own, written in (
            (DEFAULT_ENCODER, "int8", ("int8", "float32")),
            (DEFAULT_ENCODER, "float32", ("float32", "int8")),
            (DEFAULT_PRETRAINED, "float32", ("float32",)),
        ):
            with patch.object(encoders, "_precision", return_value=own):
                run = noisyrep.fit(next(folder.rglob("train")), folder / "run", encoder=encoder, device="cpu")
            predicted = run.predict(files, probabilities=True, device="cpu")
            for precision in written:
                path = noisyrep.export(run, folder / "model.onnx", precision=precision, force=True).path
                p = deployed(path, files)
                labels = np.array(run.summary["classes"])[p.argmax(axis=1)]
                gap = np.abs(p - predicted.filter(like="prob_").to_numpy()).max(axis=1)
                row = {"encoder": encoder, "run": own, "file": precision, "n": len(files)}
                row |= {"same_label": (labels == predicted.label).mean()}
                row |= {"mean_gap": gap.mean(), "largest_gap": gap.max()}
                row |= {
                    "run_accuracy": (predicted.label == truth).mean(),
                    "file_accuracy": (labels == truth).mean(),
                }
                rows.append(row | {"megabytes": path.stat().st_size / 1e6, "hardware": hardware()})
                print(rows[-1], flush=True)
    save(rows, options.out / "deployment.csv")


if __name__ == "__main__":
    main()
