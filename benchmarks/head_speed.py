"""Seconds to fit 50,000 × 384 features, for noisyrep and for cleanlab. Run it on an idle machine.

cleanlab gets its quickest C, and the quicker of one BLAS thread and all of them.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

from common import arguments, cifar, cleanlab, hardware, save
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from noisyrep import RobustClassifier


def seconds(work: Callable[[], object], threads: int | None = None) -> float:
    with threadpool_limits(threads):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def main() -> None:
    options, rows = arguments(__doc__).parse_args(), []
    x, labels, *_ = cifar(options.data, "cifar10")
    for noise in ("clean", "aggre", "worst", "instance40"):
        given = labels[noise].to_numpy()
        own = median(seconds(partial(RobustClassifier().fit, x, given)) for _ in range(3))
        peer = min(seconds(partial(cleanlab, normalize(x), given, 1), threads) for threads in (1, None))
        rows.append(
            {"noise": noise, "noisyrep": own, "cleanlab": peer, "ratio": peer / own, "hardware": hardware()}
        )
        print(rows[-1], flush=True)
    save(rows, options.out / "head_speed.csv")


if __name__ == "__main__":
    main()
