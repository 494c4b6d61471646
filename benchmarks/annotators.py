"""The consensus of several annotators, beside the majority vote and cleanlab's multiannotator.

All three start from the same votes, and a seed decides the ties, the folds and the simulated annotators.
cleanlab gets held-out probabilities of logistic regression on the majority vote, with whichever of two C
gives it the better consensus, which favours it.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from cleanlab.multiannotator import get_label_quality_multiannotator
from common import arguments, cifar, logistic, save
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, cross_val_predict, train_test_split
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from noisyrep import RobustClassifier
from noisyrep.data.votes import Votes, plurality
from noisyrep.heads.labels import Labels
from noisyrep.tasks.consensus import find_consensus

HUMAN = ["random1", "random2", "random3"]


def simulated(truth: np.ndarray, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    "Tables with a column for each annotator, and -1 for a gap."
    rng, n, k = np.random.default_rng(seed), len(truth), truth.max() + 1

    def wrong(rate: float | np.ndarray) -> np.ndarray:
        return np.where(rng.random(n) < rate, (truth + rng.integers(1, k, n)) % k, truth)

    yield "unequal", np.c_[wrong(0.1), wrong(0.3), wrong(0.5)]
    yield "careful", np.c_[wrong(0.02), wrong(0.02), wrong(0.02)]
    lure = wrong(0.25)
    misled = [np.where((lure != truth) & (rng.random(n) < 0.5), lure, wrong(0.08)) for _ in range(3)]
    yield "misled", np.column_stack(misled)
    rates, crowd = rng.beta(2, 5, 200), np.full((n, 200), -1)
    for share in (1, 0.5, 0.5, 0.5):
        who, asked = rng.integers(200, size=n), rng.random(n) < share
        crowd[asked, who[asked]] = wrong(rates[who])[asked]
    yield "crowd", crowd


def cases(data: Path, seeds: int) -> Iterator[tuple]:
    x, labels, *test = cifar(data, "cifar10")
    for seed in range(seeds):
        yield "cifar10", "human", seed, labels[HUMAN].to_numpy(), x, labels.clean.to_numpy(), *test
    x, labels, *test = cifar(data, "cifar100")
    for name, table in simulated(truth := labels.clean.to_numpy(), seed=1):
        yield "cifar100", name, 1, table, x, truth, *test
    for seed in range(seeds):
        x, x_test, truth, y_test = train_test_split(*load_digits(return_X_y=True), random_state=seed)
        for name, table in simulated(truth, seed):
            yield "digits", name, seed, table, x, truth, x_test, y_test


def peer(
    x: np.ndarray, table: np.ndarray, given: np.ndarray, seed: int, c: float
) -> tuple[np.ndarray, float]:
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    p = cross_val_predict(logistic(c), normalize(x), given, cv=folds, method="predict_proba")
    found = get_label_quality_multiannotator(
        np.where(table < 0, np.nan, table),
        p.astype(np.float64),
        return_detailed_quality=False,
        return_annotator_stats=False,
        verbose=False,
    )["label_quality"]
    return found.consensus_label.to_numpy(), 1 - found.consensus_quality_score.mean()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options, results, rates = parser.parse_args(), [], []
    for data, kind, seed, table, x, truth, x_test, y_test in cases(options.data, options.seeds):
        rows, who = np.nonzero(table >= 0)
        names = HUMAN if kind == "human" else [str(number) for number in range(table.shape[1])]
        votes = Votes(rows, who, table[rows, who], names)
        given = plurality(votes, [f"{seed} {row}" for row in range(len(x))]).astype(int)
        fitted = RobustClassifier(seed).fit(x, given)
        found = find_consensus(fitted, votes, Labels(given, np.full(len(x), -1), len(fitted.classes_)))
        theirs, their_estimate = min(
            (peer(x, table, given, seed, c) for c in (1, 10)), key=lambda own: (own[0] != truth).mean()
        )
        true_rates = [(votes.labels != truth[rows])[who == own].mean() for own in np.unique(who)]
        pairs = list(zip(found.annotators, true_rates, strict=True))
        rates += [{"seed": seed, **own, "true_rate": rate} for own, rate in pairs if kind == "human"]
        results.append(
            {
                "data": data,
                "annotators": kind,
                "seed": seed,
                "majority": (given != truth).mean(),
                "cleanlab": (theirs != truth).mean(),
                "cleanlab_estimate": their_estimate,
                "head_alone": (fitted.suggested_ != truth).mean(),
                "consensus": (found.scored.suggested_ != truth).mean(),
                "estimate": found.summary["error_rate"],
                "rate_error": np.mean([abs(own["error_rate"] - rate) for own, rate in pairs]),
                "accuracy": fitted.score(x_test, y_test),
                "refitted_accuracy": RobustClassifier(seed)
                .fit(x, found.scored.suggested_)
                .score(x_test, y_test),
            }
        )
        print(results[-1], flush=True)
    save(results, options.out / "annotators.csv")
    save(rates, options.out / "annotator_rates.csv")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="cleanlab")
    with threadpool_limits(1):
        main()
