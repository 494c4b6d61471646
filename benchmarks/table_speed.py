"""Times reading a table into features. With --against, also in a checkout that makes the same features."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import RESULTS, hardware, save

TIMED = """
import sys, time
from noisyrep import embed
start = time.perf_counter()
features, _ = embed(sys.argv[1])
print(time.perf_counter() - start, features.sum())
"""


def tables(folder, rows):
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(rows, 10)).round(4)).add_prefix("x")
    numbers["label"] = rng.choice(["cat", "dog", "héron"], rows)
    mixed = numbers.assign(
        x0=numbers.x0.mask(rng.random(rows) < 0.1),
        town=rng.choice([f"town {i}" for i in range(30)], rows),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1000, size=rows), "D"),
    )
    european = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "cp1252"}
    for name, table, options in (
        ("numbers", numbers, {}),
        ("mixed", mixed, {"na_rep": "NA"}),
        ("European", mixed, european),
    ):
        table.to_csv(path := folder / f"{name}.csv", index=False, **options)
        yield name, path
    mixed.to_parquet(path := folder / "mixed.parquet")
    yield "Parquet", path


def timed(checkout, path):
    env = os.environ | {"PYTHONPATH": str(checkout)}
    said = subprocess.check_output([sys.executable, "-c", TIMED, path], env=env, cwd=checkout, text=True)
    return tuple(map(float, said.split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    args, found = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, path in tables(Path(folder), args.rows):
            ours, total = timed(Path(__file__).resolve().parent.parent, path)
            found.append({"table": name, "rows": args.rows, "seconds": ours})
            if args.against:
                theirs, other = timed(args.against.resolve(), path)
                assert np.isclose(total, other, rtol=1e-9), "the two read other values"
                found[-1] |= {"other_seconds": theirs, "speed_up": theirs / ours}
    save([row | {"hardware": hardware()} for row in found], args.out / "table_speed.csv")
    print(pd.DataFrame(found).round(2))


if __name__ == "__main__":
    main()
