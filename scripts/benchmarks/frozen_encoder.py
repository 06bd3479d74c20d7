"""Banking77's baseline: logistic regression on frozen MiniLM's embeddings, with all the rows in one place.

python scripts/benchmarks/frozen_encoder.py train.csv test.csv
"""

import sys

import jax
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.preprocessing import normalize

from fedjax_ssp.data.tokens import tokenise
from fedjax_ssp.inputs import hub
from fedjax_ssp.models.transformers import Transformer, mean_of_tokens
from fedjax_ssp.models.weights import read_encoder

NAME, TOKENS, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 32, 128


def embeddings(texts: list[str]) -> np.ndarray:
    model = Transformer.from_config(hub.model_config(NAME))
    base = jax.device_put(read_encoder(NAME, model.family)[0])
    embed = jax.jit(lambda base, ids: mean_of_tokens(model.hidden_states(base, ids), ids))
    ids = tokenise(NAME, texts, TOKENS)
    return normalize(np.concatenate([embed(base, ids[at : at + BATCH]) for at in range(0, len(ids), BATCH)]))


if __name__ == "__main__":
    train, test = map(pd.read_csv, sys.argv[1:])
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [10, 30, 100, 300]}, cv=folds)
    search.fit(embeddings(train.text.tolist()), train.category)
    accuracy = search.score(embeddings(test.text.tolist()), test.category)
    print(f"Test accuracy {accuracy:.1%}, with {search.best_params_} chosen on the training rows")
