"""The heart-disease walk-through beside scikit-learn's logistic regression, trained on the same rows in one place."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.setup.experiment import Experiment, prepare
from fedjax_ssp.setup.user_code import UserCode

CONFIG = Path(__file__).resolve().parents[2] / "configs/heart.toml"


def aucs(hospitals: Path, seed: int, model: str) -> list[float]:
    """Of the default method, of `fedavg`, and of the pooled fit, which has the validation rows too."""

    def experiment(method: str) -> Experiment:
        keys = {"data.source": str(hospitals), "seed": seed, "model.name": model, "method.name": method}
        return prepare(fs.load_config(CONFIG, keys), None, UserCode())

    ours, rounds = experiment("nowait_plus"), experiment("fedavg")
    data = rounds.federation.data
    pooled = LogisticRegression(max_iter=1000).fit(data.encoding.finish(data.x[data.rows]), data.y[data.rows])
    federated = [api.run(one, None).summary["auc"] for one in (ours, rounds)]
    return [*federated, roc_auc_score(data.test.y, pooled.decision_function(data.encoding.finish(data.test.x)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hospitals", type=Path, help="the folder with the four processed.*.data files")
    parser.add_argument("--model", default="linear", choices=("linear", "mlp", "table"))
    options = parser.parse_args()
    found = {str(seed): aucs(options.hospitals, seed, options.model) for seed in range(5)}
    found["Mean"] = np.mean(list(found.values()), axis=0).tolist()
    rows = [[seed, *(f"{auc:.3f}" for auc in each)] for seed, each in found.items()]
    print_table(["Seed", "nowait_plus", "fedavg", "Pooled"], rows)


if __name__ == "__main__":
    main()
