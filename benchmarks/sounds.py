"""Sounds: accuracy on ESC-10 beside cleanlab, speed beside the stock Whisper recipe, and growth.

Times are CPU seconds, so run it with OMP_NUM_THREADS=1. Memory is measured on Linux.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from common import arguments, cleanlab, hardware, logistic, save
from scale import measured
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score

import noisyrep
from noisyrep.inputs.sound_encoders import DEFAULT_SOUND_ENCODER
from noisyrep.models.checkpoints import find_checkpoint

ENCODERS = (DEFAULT_SOUND_ENCODER, "spectrogram")


def clips(data: Path) -> pd.DataFrame:
    table = pd.read_csv(data / "sets/esc10/train.csv")
    return table.assign(file=[str(data.absolute() / "sets/esc10" / name) for name in table.file])


def accuracy(data: Path, home: Path):
    "Fold 5 is the test part."
    table = clips(data)
    train, test = table[table.fold < 5], table[table.fold == 5]
    train[["id", "file"]].assign(label=train.noisy).to_csv(home / "train.csv", index=False)
    test[["id", "file"]].assign(label=test.clean).to_csv(home / "test.csv", index=False)
    wrong = (train.noisy != train.clean).set_axis(train.id)
    for encoder in (None, *ENCODERS):
        run = noisyrep.fit(home / "train.csv", home / "run", test=home / "test.csv", encoder=encoder)
        chosen = [own["name"] for own in run.summary.get("representations") or [] if own["chosen"]]
        yield {
            "method": "noisyrep" if encoder else "noisyrep, with defaults",
            "representation": encoder or chosen[0],
            "accuracy": run.summary["test_accuracy"],
            **{
                f"f1_{own}": f1_score(wrong[run.labels.id], run.labels[own]) for own in ("flagged", "suspect")
            },
        }

    parts = {name: noisyrep.embed(table.file.tolist(), encoder=name)[0] for name in ENCODERS}
    learn, classes = (table.fold < 5).to_numpy(), pd.Index(sorted(set(train.noisy)))
    parts = {name: (x - x[learn].mean(0)) / np.linalg.norm(x[learn].std(0)) for name, x in parts.items()}
    given = classes.get_indexer(train.noisy)
    for name, x in (parts | {" + ".join(parts): np.hstack(list(parts.values())) / 2**0.5}).items():
        c = max((0.3, 3, 30), key=lambda c: cross_val_score(logistic(c), x[learn], given).mean())
        peer = cleanlab(x[learn], given, c)
        yield {
            "method": "cleanlab",
            "representation": name,
            "accuracy": np.mean(classes[peer.predict(x[~learn])] == test.clean),
            "f1_flagged": f1_score(wrong, peer.get_label_issues().is_label_issue),
        }


def speed(data: Path, home: Path):
    "Both sides decode, and are warm. Ours also builds its graph and fills an empty cache."
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    folder, files = find_checkpoint(DEFAULT_SOUND_ENCODER).folder, clips(data).file.tolist()
    model, extractor = (
        WhisperModel.from_pretrained(folder).encoder,
        WhisperFeatureExtractor.from_pretrained(folder),
    )

    @torch.inference_mode()
    def stock(paths):
        samples = [soundfile.read(path, dtype="float32")[0] for path in paths]
        return model(**extractor(samples, sampling_rate=16_000, return_tensors="pt")).last_hidden_state.mean(
            1
        )

    def rate(embed, paths):
        start = time.process_time()
        embed(paths)
        return len(paths) / (time.process_time() - start)

    long = [home / f"{i}.flac" for i in range(60)]
    for path, six in zip(long, np.reshape(files[:360], (60, 6)), strict=True):
        soundfile.write(path, np.concatenate([soundfile.read(own)[0] for own in six])[:480_000], 16_000)
    stock(files[:1])
    noisyrep.embed(files.pop())
    for seconds, paths in ((5, files), (30, long)):
        ours, theirs = rate(noisyrep.embed, paths), rate(stock, paths[:8])
        yield {
            "seconds": seconds,
            "ours": ours,
            "stock": theirs,
            "ratio": ours / theirs,
            "hardware": hardware(),
        }


def tones(folder: Path, count: int, samples: int) -> None:
    rng = np.random.default_rng(0)
    for row in range(count):
        (place := folder / str(row % 10 if rng.random() < 0.8 else rng.integers(10))).mkdir(
            parents=True, exist_ok=True
        )
        wave = 0.3 * np.sin((0.1 + 0.05 * (row % 10) + rng.normal(0, 0.01)) * np.arange(samples, dtype=float))
        soundfile.write(place / f"{row}.wav", wave + rng.normal(0, 0.05, samples), 16_000)


def growth(data: Path, home: Path):
    "Whole commands on noisy tones, each in a process of its own with an empty cache."
    for line, count, seconds in (
        *(("fit", count, 1) for count in (300, 3000)),
        *(("embed --encoder spectrogram", count, 0.1) for count in (4000, 40_000)),
        *(("embed", 1, seconds) for seconds in (180, 1800)),
    ):
        with tempfile.TemporaryDirectory(dir=home) as name:
            tones(Path(name) / "clips", count, int(16_000 * seconds))
            cost = measured(Path(name), f"{line} clips --out {'run' if line == 'fit' else 'x.npz'}")
            output = sum(path.stat().st_size for path in Path(name).glob("x.npz")) / 1e6 or None
        yield {
            "command": line,
            "clips": count,
            "seconds_each": seconds,
            "cpu_seconds": cost["cpu_seconds"],
            "peak_mb": 1000 * cost["peak_gb"],
            "output_mb": output,
        }


def main() -> None:
    parser, parts = arguments(__doc__), {part.__name__: part for part in (accuracy, speed, growth)}
    parser.add_argument("--part", action="append", choices=parts, help="by default all")
    options = parser.parse_args()
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    for name in options.part or parts:
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            rows = list(parts[name](options.data, Path(os.environ["XDG_CACHE_HOME"])))
        print(pd.DataFrame(rows).to_string())
        save(rows, options.out / f"sound_{name}.csv")


if __name__ == "__main__":
    main()
