"""The head beside cleanlab and plain logistic regression, without and with an audit of 100 rows.

python benchmarks/real_noise.py --data DIR
"""

import numpy as np
from common import arguments, cleanlab, logistic, save
from real_sets import REAL, SYNTHETIC, load
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler

from noisyrep import RobustClassifier

DRAWS = 10


def peers(x, given, wrong, x_test, y_test):
    if not np.allclose(np.linalg.norm(x, axis=1), 1, atol=0.01):
        scale = StandardScaler().fit(x).transform
        x, x_test = scale(x), scale(x_test)
    c = max((0.3, 3, 30), key=lambda c: cross_val_score(logistic(c), x, given, cv=3).mean())
    peer = cleanlab(x, given, c)
    issues = peer.get_label_issues()
    return {
        "plain_accuracy": logistic(c).fit(x, given).score(x_test, y_test),
        "cleanlab_accuracy": peer.score(x_test, y_test),
        "cleanlab_f1": f1_score(wrong, issues.is_label_issue),
        "cleanlab_precision": average_precision_score(wrong, -issues.label_quality),
    }


def audited(x, given, truth, x_test, y_test):
    wrong, found = given != truth, []
    for draw in range(DRAWS):
        audit, row = np.random.default_rng(draw).permutation(len(x)) < 100, []
        for mask in (None, audit):
            own = RobustClassifier().fit(x, given, np.where(audit, truth, None), audit=mask)
            row += [
                own.score(x_test, y_test),
                *(f1_score(wrong[~audit], marks[~audit]) for marks in (own.flagged_, own.suspect_)),
            ]
        found.append([*row, own.noise_range_[0] <= wrong.mean() <= own.noise_range_[1]])
    means = np.mean(found, axis=0)
    return {
        "trusted_accuracy": means[0],
        "trusted_f1": means[1:3].max(),
        "audit_accuracy": means[3],
        "audit_f1": means[4:6].max(),
        "covered": means[6],
    }


def main():
    options, rows = arguments(__doc__).parse_args(), []
    for name in (*REAL, *SYNTHETIC):
        x, given, truth, x_test, y_test = load(options.data / "sets" / name)
        own, wrong = RobustClassifier().fit(x, given), given != truth
        row = {
            "data": name,
            "wrong": wrong.mean(),
            "low": own.noise_range_[0],
            "high": own.noise_range_[1],
            "accuracy": own.score(x_test, y_test),
            "suspect_f1": f1_score(wrong, own.suspect_),
            "precision": average_precision_score(wrong, own.p_wrong_),
        }
        rows.append(row | peers(x, given, wrong, x_test, y_test) | audited(x, given, truth, x_test, y_test))
        save(rows, options.out / "real_noise.csv")


if __name__ == "__main__":
    main()
