"""Test accuracy of the robust head on all rows, and on the rows that `fit --down-sample` keeps."""

from common import arguments, cifar, save

from noisyrep import RobustClassifier
from noisyrep.noise.down_sampling import balance_labels

CASES = [("cifar10", "instance60"), ("cifar10", "instance40"), ("cifar100", "confused40")]


def main() -> None:
    options, rows = arguments(__doc__).parse_args(), []
    for data, noise in CASES:
        x, labels, *test = cifar(options.data, data)
        given = labels[noise].to_numpy()
        kept = balance_labels(given, seed=0)
        rows.append(
            {
                "data": data,
                "noise": noise,
                "kept": kept.mean(),
                "accuracy": RobustClassifier().fit(x, given).score(*test),
                "down_sampled": RobustClassifier().fit(x[kept], given[kept]).score(*test),
            }
        )
        print(rows[-1], flush=True)
    save(rows, options.out / "down_sampling.csv")


if __name__ == "__main__":
    main()
