"""Seconds to fit the head, beside cleanlab; and its time and memory for a million rows. Use an idle machine.

cleanlab has C = 1, which is its quickest, and the quicker of one BLAS thread and all of them. On banking77
it is also timed at C = 30, which cross-validation chooses there.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from common import arguments, cifar, cleanlab, hardware, save
from real_sets import load
from scale import synthetic
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from noisyrep import RobustClassifier


def seconds(work: Callable[[], object], threads: int | None = None) -> float:
    with threadpool_limits(threads):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def cases(data: Path) -> Iterator[tuple]:
    x, labels, *_ = cifar(data, "cifar10")
    for noise in ("clean", "aggre", "worst", "instance40"):
        yield f"CIFAR-10 {noise}", x, labels[noise].to_numpy(), [1]
    yield "banking77", *load(data, "banking77")[:2], [1, 30]
    yield "500 classes of 40 rows", *synthetic(20_000, 500, seed=0)[:2], [1]


def beside_cleanlab(data: Path) -> Iterator[dict]:
    for name, x, given, penalties in cases(data):
        own = median(seconds(partial(RobustClassifier().fit, x, given)) for _ in range(3))
        for c in penalties:
            peer = min(seconds(partial(cleanlab, normalize(x), given, c), threads) for threads in (1, None))
            yield {"data": name, "C": c, "noisyrep": own, "cleanlab": peer, "ratio": peer / own}


def growth() -> Iterator[dict]:
    "Memory is that of the features and the most that the fit allocates beside them, in a second fit."
    for rows in (50_000, 1_000_000):
        x, given, _ = synthetic(rows, 10, seed=0)
        took = seconds(fit := partial(RobustClassifier().fit, x, given))
        tracemalloc.start()
        fit()
        yield {"rows": rows, "seconds": took, "memory": 1 + tracemalloc.get_traced_memory()[1] / x.nbytes}
        tracemalloc.stop()


def main() -> None:
    options = arguments(__doc__).parse_args()
    for name, measured in (("head_growth", growth()), ("head_speed", beside_cleanlab(options.data))):
        rows = []
        for row in measured:
            print(row, flush=True)
            rows.append(row | {"hardware": hardware()})
        save(rows, options.out / f"{name}.csv")


if __name__ == "__main__":
    main()
