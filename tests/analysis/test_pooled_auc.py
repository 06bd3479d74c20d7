"""The AUC and PR-AUC that are pooled from the risk groups of real sites, against scikit-learn on all the rows."""

import numpy as np
import pytest
from sklearn import metrics as sk

from fedjax_ssp.analysis.pooled_scores import Pooling
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.scores import ScoredRows, released_scores
from fedjax_ssp.models.families.logistic import LOGISTIC
from fedjax_ssp.report.formatting import score_notes
from fedjax_ssp.scoring.scored import Scored

ENCODING = Encoding([0, 1], (1,), ())


def four_sites(people, seed):
    """Return each site's log-odds and outcomes. The risks are skewed, and about one person in six has the outcome."""
    rng = np.random.default_rng(seed)
    sites = []
    while len(sites) < 4:
        risks = rng.normal(-2.8, 0.3) + rng.exponential(size=people // 4)
        y = 1 * (rng.logistic(size=len(risks)) < risks)
        if y.sum() >= 5:
            sites.append((risks, y))
    return sites


def reference(risks, y):
    return {"auc": sk.roc_auc_score(y, risks), "pr_auc": sk.average_precision_score(y, risks)}


def pooled(sites, in_groups=True):
    answers = {}
    for name, (risks, y) in zip("abcd", sites, strict=False):
        groups = np.column_stack([risks, y, np.ones(len(y)), np.zeros(len(y))])
        exact = Scored(len(y), reference(risks, y), groups, (1.0,))
        answers[name] = released_scores(exact, ScoredRows(y, People(None, 5), ENCODING), True) if in_groups else exact
    return Pooling(ENCODING, LOGISTIC).of_all(answers)


@pytest.mark.parametrize(("people", "bounds"), [(200, [0.03, 0.05]), (700, [0.005, 0.015])])
def test_nine_studies_in_ten_are_within_the_manuals_bounds(people, bounds):
    errors = []
    for seed in range(60):
        sites = four_sites(people, seed)
        scores, exact = pooled(sites), reference(*map(np.concatenate, zip(*sites, strict=True)))
        errors.append([scores[name] - exact[name] for name in exact])
        assert scores["auc_low"] < scores["auc"] < scores["auc_high"]
    assert (np.quantile(np.abs(errors), 0.9, axis=0) < bounds).all()
    assert np.abs(np.mean(errors, axis=0)).max() < 0.005


def test_only_an_estimate_is_marked_as_one():
    sites = four_sites(200, 0)
    assert "are estimates" in " ".join(score_notes(pooled(sites)))
    assert "auc_estimated" not in pooled(sites[:1]) | pooled(sites, in_groups=False)
