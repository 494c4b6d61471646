"""The head for classes with each of its parts switched off in turn.

No label is checked. Pairs of a part and a set that the file of results already holds are skipped.
"""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import arguments, cifar, save
from real_sets import REAL, SYNTHETIC, UNSEEN, load
from sklearn.datasets import make_moons
from sklearn.metrics import average_precision_score, f1_score

from noisyrep import RobustClassifier
from noisyrep.heads import classes, classifier, explanations, feature_choice
from noisyrep.heads.constants import CONSTANTS
from noisyrep.heads.logistic import Logistic
from noisyrep.noise.symmetric import symmetric_noise

CIFAR = ["cifar10:worst", "cifar10:flipped40", "cifar10:instance40", "cifar100:confused40"]


def switches() -> dict:
    trial, clusters = feature_choice._try, explanations.clusters

    def straight(x, labels, folds, standardise, gamma):
        return trial(x, labels, folds, standardise, 0)

    def as_given(x, labels, folds, standardise, gamma):
        return trial(x, labels, folds, False, gamma)

    def unrefined(start, noise, penalty):
        return Logistic(start.design, start.weights), noise

    return {
        "nothing": nullcontext(),
        "standardised columns": patch.object(feature_choice, "_try", as_given),
        "radial features": patch.object(feature_choice, "_try", straight),
        "logistic regression": patch.object(explanations, "_refined", unrefined),
        "a pattern of mistakes": patch.object(explanations, "patterned_mistakes", lambda *own: (own, False)),
        "clusters": patch.object(explanations, "clusters", lambda *own: (own[:2], False)),
        "clusters that lead": patch.object(explanations, "clusters", lambda *own: (clusters(*own)[0], False)),
        "rival explanations": patch.object(classes, "CONSTANTS", replace(CONSTANTS, rival_chance=0)),
        "boosted trees": patch.object(classes, "_with_trees", lambda _, *own: (*own, ())),
        "found groups": patch.object(classifier, "find_groups", lambda *_: None),
    }


def simulated(name: str) -> tuple[np.ndarray, ...]:
    "Two moons with 20% noise; or 150 customers of 20 rows, 30% of whom have a wrong label throughout."
    if name == "moons":
        x, truth = make_moons(3000, noise=0.2, random_state=0)
        return (
            x[:1500],
            symmetric_noise(truth[:1500], 0.2, seed=0).labels,
            truth[:1500],
            x[1500:],
            truth[1500:],
        )
    rng, kind = np.random.default_rng(0), np.arange(300) % 3
    x = (3.5 * np.eye(3, 30)[kind] + rng.normal(size=(300, 30))).repeat(20, axis=0)
    x += 0.1 * rng.normal(size=x.shape)
    given, truth = symmetric_noise(kind, 0.3, seed=0).labels.repeat(20), kind.repeat(20)
    return x[:3000], given[:3000], truth[:3000], x[3000:], truth[3000:]


def any_set(data: Path, name: str) -> tuple[np.ndarray, ...]:
    if name in CIFAR:
        source, noise = name.split(":")
        x, labels, *test = cifar(data, source)
        return x, labels[noise].to_numpy(), labels.clean.to_numpy(), *test
    return simulated(name) if name in ("moons", "customers") else load(data, name)


def main() -> None:
    options = arguments(__doc__).parse_args()
    path = options.out / "ablation.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for name in [*REAL, *SYNTHETIC, *UNSEEN[:2], *CIFAR, "moons", "customers"]:
        x, given, truth, x_test, y_test = any_set(options.data, name)
        for part, switch in switches().items():
            if any((row["data"], row["without"]) == (name, part) for row in rows):
                continue
            with switch, warnings.catch_warnings(action="ignore"):
                own = RobustClassifier().fit(x, given)
            scores = {
                "accuracy": own.score(x_test, y_test),
                "suspect_f1": f1_score(given != truth, own.suspect_),
                "precision": average_precision_score(given != truth, np.nan_to_num(own.p_wrong_)),
            }
            rows.append({"data": name, "without": part} | scores)
            print(rows[-1], flush=True)
            save(rows, path)


if __name__ == "__main__":
    main()
