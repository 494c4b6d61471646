"""Times each noise generator on a million labels: python benchmarks/noise.py"""

import argparse
from timeit import repeat

import numpy as np

from noisyrep.app.results_store import hardware
from noisyrep.noise.corruption import replacement_noise
from noisyrep.noise.down_sampling import balance_labels
from noisyrep.noise.flips import flip_noise, pair_flips
from noisyrep.noise.instance import instance_noise
from noisyrep.noise.measures import empirical_transition
from noisyrep.noise.numeric import additive_noise
from noisyrep.noise.symmetric import matrix_noise, symmetric_noise
from noisyrep.theory.bayes_rule import symmetric_matrix


def seconds(work, *arguments) -> str:
    return f"{min(repeat(lambda: work(*arguments), number=1, repeat=3)):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--classes", type=int, default=10)
    options = parser.parse_args()
    n, k, rng = options.rows, options.classes, np.random.default_rng(0)
    codes, features = rng.integers(k, size=n), rng.random((n, 32), dtype=np.float32)
    kinds = [np.arange(k), np.array([f"class {number}" for number in range(k)])]
    cases = {
        "symmetric_noise": lambda y, classes: symmetric_noise(y, 0.4),
        "matrix_noise": lambda y, classes: matrix_noise(y, symmetric_matrix(k, 0.4)),
        "flip_noise": lambda y, classes: flip_noise(y, 0.4, pair_flips(classes)),
        "replacement_noise": lambda y, classes: replacement_noise(y, y[::-1], 0.4),
        "instance_noise, 32 features": lambda y, classes: instance_noise(y, 0.4, features),
        "balance_labels": lambda y, classes: balance_labels(y),
        "empirical_transition": lambda y, classes: empirical_transition(y, y[::-1]),
    }
    print(f"Seconds for {n:,} labels of {k} classes, best of three, on {hardware('cpu')}\n")
    print("| function | numbers | text |\n| --- | --- | --- |")
    for name, work in cases.items():
        print(f"| {name} | {' | '.join(seconds(work, classes[codes], classes) for classes in kinds)} |")
    print(f"| additive_noise | {seconds(additive_noise, codes, 0.4, 'gamma')} | |")


if __name__ == "__main__":
    main()
