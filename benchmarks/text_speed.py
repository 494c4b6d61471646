"""Embedding text beside sentence-transformers' `encode`: speed, cost in accuracy, growth and memory."""

import logging
import os
import tempfile
import time
import tracemalloc

import numpy as np
import pandas as pd
from common import arguments, hardware, logistic, save
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer

import noisyrep
from noisyrep.inputs.sentences import DEFAULT_TEXT_ENCODER


def ours(texts: list[str], encoder: str = DEFAULT_TEXT_ENCODER) -> np.ndarray:
    return noisyrep.embed(pd.DataFrame({"text": texts}), encoder=encoder)[0]


def timed(work, *given) -> tuple[float, np.ndarray]:
    "With an empty cache. Ours pays for loading its network, and the peer does not."
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        start, x = time.perf_counter(), work(*given)
        return time.perf_counter() - start, x


def beside_peer(peer: SentenceTransformer, table: pd.DataFrame, name: str) -> dict:
    "Accuracy is that of logistic regression on the true labels of one half, scored on the other."
    (theirs, exact), (own, x) = (timed(work, table.text.tolist()) for work in (peer.encode, ours))
    halves, truth = np.arange(len(table)) % 2 == 0, table.clean.to_numpy(str)

    def accuracy(z: np.ndarray) -> float:
        scores = (
            logistic(30).fit(z[half], truth[half]).score(z[~half], truth[~half]) for half in (halves, ~halves)
        )
        return 100 * np.mean(list(scores))

    row = {"case": name, "texts": len(table), "seconds": own, "peer_seconds": theirs, "ratio": theirs / own}
    return row | {
        "cosine": (x * exact).sum(axis=1).mean(),
        "accuracy": accuracy(x),
        "peer_accuracy": accuracy(exact),
    }


def growth(texts: list[str], encoder: str, name: str) -> dict:
    "Time, and memory beyond the result, for all texts over those for a tenth."
    (few, _), (many, _), extra = (
        *(timed(ours, own, encoder) for own in (texts[: len(texts) // 10], texts)),
        [],
    )
    for own in texts[: len(texts) // 2], texts:
        tracemalloc.start()
        size = timed(ours, own, encoder)[1].nbytes
        extra.append((tracemalloc.get_traced_memory()[1] - size) / 1e6)
        tracemalloc.stop()
    return {
        "case": name,
        "texts": len(texts),
        "seconds": many,
        "growth": many / few,
        "extra_mb_half": extra[0],
        "extra_mb": extra[1],
    }


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    logging.disable(logging.WARNING)
    peer, rows = SentenceTransformer(DEFAULT_TEXT_ENCODER, device="cpu"), []
    for work in peer.encode, ours:
        work([f"Warming up for the {i}th time" for i in range(64)])
    tables = {
        name: pd.read_csv(options.data / "sets" / name / "train.csv") for name in ("banking77", "noisyag_med")
    }
    for name, size in ("banking77", 6000), ("noisyag_med", 2000):
        rows.append(beside_peer(peer, tables[name][:size], name))
    rows.append(growth(tables["banking77"].text[:6000].tolist(), DEFAULT_TEXT_ENCODER, "ten times the texts"))
    print(pd.DataFrame(rows).round(3).to_string())
    save([row | {"hardware": hardware()} for row in rows], options.out / "text_speed.csv")
