"""Processor time on one thread for large random graphs: to read and encode them, and for a whole fit."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from common import RESULTS, hardware, save
from threadpoolctl import threadpool_limits

import noisyrep
from noisyrep.inputs.encoder import EncoderChoice
from noisyrep.inputs.reading import read_examples
from noisyrep.inputs.registry import representations


def one_graph(n: int, m: int, rng: np.random.Generator) -> dict:
    "Five communities with 32 features, in no order that would help the processor's cache."
    truth = np.arange(n) % 5
    edges = rng.integers(0, n // 5, (2, m)) * 5 + np.arange(m) % 5
    edges[1, ::3] = rng.integers(0, n, len(edges[1, ::3]))
    x = np.eye(5, 32, dtype=np.float32)[truth] + rng.standard_normal((n, 32), np.float32)
    return {"x": x, "edge_index": edges, "y": np.where(rng.random(n) < 0.25, rng.integers(0, 5, n), truth)}


def many_graphs(n: int, m: int, rng: np.random.Generator) -> dict:
    "Graphs of 20 nodes, in two classes that differ in the kinds of these."
    batch, truth = np.arange(n) // 20, np.arange(n // 20) % 2
    edges = rng.integers(0, 20, (2, m)) + 20 * (np.arange(m) % len(truth))
    x = rng.binomial(4, 0.4 + 0.15 * truth[batch])
    return {"x": x, "edge_index": edges, "batch": batch, "y": truth ^ (rng.random(len(truth)) < 0.2)}


def encode(file: Path) -> None:
    "Read, and make every candidate's features."
    examples = read_examples(file)
    for part in representations(examples, EncoderChoice(device="cpu"))[-1]:
        part.transform(examples, "cpu")


def seconds(work, *given, **settings) -> float:
    start = time.process_time()
    work(*given, **settings)
    return time.process_time() - start


CASES = [
    ("nodes", one_graph, 100_000, 500_000),
    ("nodes", one_graph, 100_000, 5_000_000),
    ("nodes", one_graph, 1_000_000, 5_000_000),
    ("graphs", many_graphs, 100_000, 110_000),
    ("graphs", many_graphs, 1_000_000, 1_100_000),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    out, rows, rng = parser.parse_args().out, [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as home, threadpool_limits(1):
        np.savez(file := Path(home) / "data.npz", **many_graphs(400, 400, rng))
        encode(file)  # loads torch
        import torch

        torch.set_num_threads(1)
        for kind, make, n, m in CASES:
            np.savez(file, **make(n, m, rng))
            row = {"kind": kind, "nodes": n, "edges": m, "encode": seconds(encode, file)}
            rows.append(row | {"fit": seconds(noisyrep.fit, file, Path(home) / "run", device="cpu")})
            print(rows[-1], flush=True)
            save([row | {"hardware": hardware()} for row in rows], out / "graph_scale.csv")
