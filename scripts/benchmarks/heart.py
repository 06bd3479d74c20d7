"""The heart-disease walk-through beside scikit-learn's logistic regression, trained on the same rows in one place."""

import argparse
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

CONFIG = Path(__file__).resolve().parents[2] / "configs/heart.toml"


def federated_and_pooled_auc(hospitals: Path, seed: int) -> tuple[float, float]:
    experiment = prepare(fs.load_config(CONFIG, {"data.source": str(hospitals), "seed": seed}), None, UserCode())
    data = experiment.federation.data
    pooled = LogisticRegression(max_iter=1000).fit(data.x[data.rows], data.y[data.rows])
    return api.run(experiment, None).summary["auc"], roc_auc_score(data.test.y, pooled.decision_function(data.test.x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hospitals", type=Path, help="the folder with the four processed.*.data files")
    folder = parser.parse_args().hospitals
    rows = [[str(seed), *(f"{auc:.3f}" for auc in federated_and_pooled_auc(folder, seed))] for seed in range(5)]
    print_table(["Seed", "Federated", "Pooled"], rows)


if __name__ == "__main__":
    main()
