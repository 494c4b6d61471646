"""Near copies: which kinds are found, how many CIFAR has of its own, and what the search costs."""

import io
import tarfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from common import arguments, cifar, hardware, save
from PIL import Image, ImageEnhance, ImageOps
from threadpoolctl import threadpool_limits

from noisyrep import embed
from noisyrep.heads.duplicates import duplicate_groups
from noisyrep.review.duplicates import Split, list_duplicates


def jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


EDITS = {
    "15% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "1 px cropped from each side": lambda image: image.crop((1, 1, 31, 31)),
    "enlarged to 64 px": lambda image: image.resize((64, 64), Image.Resampling.BILINEAR),
    "shrunk to 28 px": lambda image: image.resize((28, 28), Image.Resampling.LANCZOS),
    "mirrored": ImageOps.mirror,
    "JPEG, quality 95": lambda image: jpeg(image, 95),
    "JPEG, quality 75": lambda image: jpeg(image, 75),
}


def edited(data: Path) -> list[dict]:
    "The share of edited test images that join their original, among so many training images."
    with tarfile.open(data / "cifar10-images.tar.gz") as archive:
        files = {m.name: archive.extractfile(m).read() for m in archive if "/test/" in m.name and m.isfile()}
    images = [Image.open(io.BytesIO(files[name])).convert("RGB") for name in sorted(files)[::13]]
    x = 8 * embed(images + [edit(image) for edit in EDITS.values() for image in images], image_size=168)[0]
    (originals, *copies), others, n, rows = (
        np.split(x, len(EDITS) + 1),
        cifar(data, "cifar10")[0],
        len(images),
        [],
    )
    for name, own in zip(EDITS, copies, strict=True):
        for size in (1000, 50_000):
            groups = duplicate_groups(np.vstack([originals, own, others[:size]]))
            found = (groups[:n] == groups[n : 2 * n]).mean()
            rows.append({"edit": name, "copies": n, "among": size, "found": found})
    return rows


def natural(data: Path, name: str) -> dict:
    x, labels, x_test, y_test = cifar(data, name)
    parts = (x, labels.clean.to_numpy()), (x_test, y_test)
    table = list_duplicates(*(Split(own, np.arange(len(own)), y) for own, y in parts))
    return {
        "data": name,
        "examples": len(x) + len(x_test),
        "groups": table.group.nunique(),
        "listed": len(table),
        "conflicts": table.group[table.conflict].nunique(),
        "leaked": (table.leak & (table.split == "test")).sum(),
    }


def cost(n: int, copied: float) -> dict:
    "On normal features, of which a share are copies of others, moved by a fifth of their length."
    rng, count = np.random.default_rng(0), int(copied * n)
    x = rng.standard_normal((n, 384), np.float32)
    x[:count] *= 0.2
    x[:count] += x[n - count :]
    tracemalloc.start()
    start, groups = time.process_time(), duplicate_groups(x)
    seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = (groups[:count] == groups[n - count :]).sum()
    return {
        "rows": n,
        "copies": count,
        "found": found,
        "false": n - (groups.max() + 1) - found,
        "cpu_seconds": seconds,
        "megabytes": peak / 1e6,
        "hardware": hardware(),
    }


def main() -> None:
    options = arguments(__doc__).parse_args()
    save(edited(options.data), options.out / "duplicates_edited.csv")
    own = [natural(options.data, name) for name in ("cifar10", "cifar100")]
    save(own, options.out / "duplicates_natural.csv")
    with threadpool_limits(1):
        costs = [cost(50_000, 0.01), cost(50_000, 0.5), cost(10**6, 0.01)]
    save(costs, options.out / "duplicates_speed.csv")


if __name__ == "__main__":
    main()
