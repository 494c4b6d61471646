"""The head beside cleanlab and a plain model, on noise beyond CIFAR.

    python benchmarks/real_noise.py --data DIR PART

`peers` and `alone` score each method without checked labels. `audit` draws 100 rows to check, ten times.
`coverage` asks how often the range then holds the truth. `verified` counts the errors that people confirmed
in two published test sets, and `outliers` looks for foreign sentences. Sets that a file of results already
holds are skipped; delete it to measure them again.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, logistic, save
from real_sets import REAL, SYNTHETIC, TABLES, UNSEEN, load
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve, roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from noisyrep import RobustClassifier, find_wrong_labels


def quality(model, x_test: np.ndarray, y_test: np.ndarray) -> dict:
    p = model.predict_proba(x_test)
    return {
        "accuracy": np.mean(p.argmax(axis=1) == y_test),
        "auc": roc_auc_score(y_test, p[:, 1] if p.shape[1] == 2 else p, multi_class="ovr"),
    }


def peers(data: Path, name: str) -> dict:
    "Boosted trees on tables; else logistic regression, with C chosen on the given labels."
    from cleanlab.classification import CleanLearning

    x, given, truth, x_test, y_test = load(data, name)
    if name in TABLES:
        model = HistGradientBoostingClassifier(early_stopping=True, random_state=0)
    else:
        if not np.allclose(np.linalg.norm(x, axis=1), 1, atol=0.01):
            x, x_test = map(StandardScaler().fit(x).transform, (x, x_test))
        model = max(map(logistic, (0.3, 3, 30)), key=lambda own: cross_val_score(own, x, given, cv=3).mean())
    found = {f"plain_{key}": value for key, value in quality(model.fit(x, given), x_test, y_test).items()}
    issues = (peer := CleanLearning(model, seed=0).fit(x, given)).get_label_issues()
    return found | {
        **{f"cleanlab_{key}": value for key, value in quality(peer, x_test, y_test).items()},
        "cleanlab_f1": f1_score(given != truth, issues.is_label_issue),
        "cleanlab_precision": average_precision_score(given != truth, -issues.label_quality),
    }


def alone(data: Path, name: str) -> dict:
    x, given, truth, x_test, y_test = load(data, name)
    own, wrong = RobustClassifier().fit(x, given), given != truth
    return quality(own, x_test, y_test) | {
        "n_test": len(y_test),
        "wrong": wrong.mean(),
        "low": own.noise_range_[0],
        "high": own.noise_range_[1],
        "suspect_f1": f1_score(wrong, own.suspect_),
        "precision": average_precision_score(wrong, own.p_wrong_),
        "outliers": own.outlier_.mean(),
    }


def audit(data: Path, name: str) -> dict:
    x, given, truth, x_test, y_test = load(data, name)
    wrong, found = given != truth, []
    for draw in range(10):
        drawn = np.random.default_rng(draw).permutation(len(x)) < 100
        own = RobustClassifier().fit(x, given, np.where(drawn, truth, None), audit=drawn)
        f1 = [f1_score(wrong[~drawn], marks[~drawn]) for marks in (own.flagged_, own.suspect_)]
        scaled = StandardScaler(with_std=name == "music_genre").fit(x).transform
        probe = logistic(1 if name == "music_genre" else 10).fit(scaled(x[drawn]), truth[drawn])
        covered = own.noise_range_[0] <= wrong.mean() <= own.noise_range_[1]
        found.append([own.score(x_test, y_test), probe.score(scaled(x_test), y_test), covered, *f1])
    accuracy, probe, covered, *f1 = np.mean(found, axis=0)
    return {"accuracy": accuracy, "f1": max(f1), "probe_accuracy": probe, "covered": covered}


def coverage(data: Path, name: str) -> dict:
    """The head is fitted once, without the audits, and each of them then settles its rows.

    The range after a real refit also holds the refit's own rate, so it is wider if anything.
    """
    from noisyrep.heads.noise_range import noise_range

    x, given, truth, *_ = load(data, name)
    own, wrong, ranges = RobustClassifier().fit(x, given), given != truth, []
    for draw in range(100):
        drawn = np.random.default_rng(draw).permutation(len(x)) < 100
        disputed = own._top_k.classes[:, 0] != given
        known = noise_range(np.where(drawn, wrong, own.p_wrong_), disputed, drawn, drawn, informative=False)
        ranges.append((known.low, known.high))
    low, high = np.array(ranges).T
    return {"covered": np.mean((low <= wrong.mean()) & (wrong.mean() <= high)), "width": np.mean(high - low)}


def verified(data: Path, name: str) -> dict:
    stored = np.load(data / "sets" / name / "probs.npz")
    table = find_wrong_labels(stored["given"], pred_probs=stored["probs"])
    suspects = table.id[table.suspect].to_numpy()
    return {
        "suspects": len(suspects),
        "verified_among_them": stored["verified_wrong"][suspects].sum(),
        "cleanlab_flags": stored["checked"].sum(),
        "verified": stored["verified_wrong"].sum(),
    }


def outliers(data: Path, name: str) -> dict:
    "2% of banking77 is replaced by sentences of the named set."
    (x, given, *_), rng = load(data, "banking77"), np.random.default_rng(0)
    foreign = rng.permutation(len(x)) < 0.02 * len(x)
    x[foreign] = rng.permutation(load(data, name)[0])[: foreign.sum()]
    distances = NearestNeighbors(n_neighbors=10).fit(x).kneighbors()[0].mean(axis=1)
    precision, recall, _ = precision_recall_curve(foreign, distances)
    return {
        "f1": f1_score(foreign, RobustClassifier().fit(x, given).outlier_),
        "best_threshold_f1": (2 * precision * recall / (precision + recall + 1e-12)).max(),
    }


PARTS = {
    "peers": (peers, REAL + SYNTHETIC + UNSEEN),
    "alone": (alone, REAL + SYNTHETIC + UNSEEN),
    "audit": (audit, REAL),
    "coverage": (coverage, REAL + SYNTHETIC + UNSEEN),
    "verified": (verified, ["labelerrors_cifar10", "labelerrors_imdb"]),
    "outliers": (outliers, ["noisyag_med", "sentiment_mturk", "wrench_trec", "wrench_youtube"]),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("part", choices=PARTS)
    options = parser.parse_args()
    (measure, names), path = PARTS[options.part], options.out / f"real_{options.part}.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for name in (name for name in names if name not in {row["data"] for row in rows}):
        with warnings.catch_warnings(action="ignore"):
            rows.append({"data": name} | measure(options.data, name))
        print(rows[-1], flush=True)
        save(rows, path)


if __name__ == "__main__":
    main()
