"""The cost of reading the same images from each form that they may be kept in.

The images are those of CIFAR-10's test part in the archive that prepare.py makes. `cpu_s` is the least
processor time of three readings, each with unpacking and the hash of every image. `same` says whether the
hashes and labels are those of the plain folder.
"""

import argparse
import json
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from common import RESULTS, hardware, save

from noisyrep.data.archives import unpacking
from noisyrep.inputs.label_files import read_annotated
from noisyrep.inputs.registry import content_hashes


def task(path: str, label: str) -> dict:
    answer = {"from_name": "what", "to_name": "image", "type": "choices", "value": {"choices": [label]}}
    return {"data": {"image": f"/data/local-files/?d={path}"}, "annotations": [{"result": [answer]}]}


def forms(folder: Path, work: Path) -> dict[str, Path]:
    files = sorted(folder.glob("*/*"))
    paths, labels = [own.relative_to(folder).as_posix() for own in files], [own.parent.name for own in files]
    (flat := work / "flat").mkdir()
    for number, file in enumerate(files):
        shutil.copy(file, flat / f"{number}.png")
    listed = {"file_name": [f"{number}.png" for number in range(len(files))], "label": labels}
    pd.DataFrame(listed).to_csv(flat / "metadata.csv", index=False)

    numbers, names = pd.factorize(pd.Series(labels))
    about = {"info": {"features": {"label": {"names": names.tolist(), "_type": "ClassLabel"}}}}
    images = [{"bytes": own.read_bytes(), "path": own.name} for own in files]
    table = pa.table({"image": images, "label": numbers}, metadata={"huggingface": json.dumps(about)})
    pq.write_table(table, work / "hub.parquet", 100)
    (folder.parent / "project.json").write_text(
        json.dumps([*map(task, (f"test/{own}" for own in paths), labels)])
    )
    return {
        "folders by class": folder,
        "metadata.csv": flat,
        "Hugging Face Parquet": work / "hub.parquet",
        "Label Studio": folder.parent / "project.json",
        "zip": Path(shutil.make_archive(str(work / "packed"), "zip", folder)),
        "tar.gz": Path(shutil.make_archive(str(work / "packed"), "gztar", folder)),
    }


def read(data: Path) -> tuple[float, list[tuple[str, str]]]:
    start = time.process_time()
    with unpacking():
        examples = read_annotated(data)[0]
        found = sorted(zip(content_hashes(examples), examples.labels, strict=True))
    return time.process_time() - start, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data, rows = parser.parse_args().data, []
    with tempfile.TemporaryDirectory() as name, tarfile.open(data / "cifar10-images.tar.gz") as archive:
        archive.extractall(name, (own for own in archive if "/test/" in own.name), filter="data")
        wanted = read(folder := Path(name, "cifar10-images/test"))[1]
        for form, place in forms(folder, Path(name)).items():
            times, found = zip(*(read(place) for _ in range(3)), strict=True)
            row = {"form": form, "images": len(found[0]), "cpu_s": min(times), "same": found[0] == wanted}
            rows.append(row | {"hardware": hardware()})
    save(rows, RESULTS / "sources.csv")


if __name__ == "__main__":
    main()
