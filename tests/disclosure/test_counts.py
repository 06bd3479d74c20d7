"""A count as the outcome: the few people whose count is above 0 are protected as those with an event are."""

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.analysis.local_ask import all_rows_of
from fedjax_ssp.analysis.new_rows import read_for
from fedjax_ssp.analysis.validation import SCORE
from fedjax_ssp.analysis.validation import TestRows as Rows
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.disclosure.wording import approval_text
from tests.analysis.trials import newton, visits

ROWS = visits(303)
POISSON = {"model.family": "poisson", "data.group_column": "none"}


def with_counts_for(people, rows=ROWS):
    """Return the rows with a count above 0 for only so many people."""
    return rows.assign(visits=np.where(np.arange(len(rows)) < people, 2, 0))


def sent_scores(rows):
    model = newton(ROWS, "visits", "site", **POISSON).model
    data, _ = read_for(model, fs.from_frame(rows, "visits"), settings.for_validation(model, {}))
    return SCORE.answer(Rows(all_rows_of(data), {}, 5), model)


def test_a_site_where_few_have_a_count_sends_only_its_loss():
    few, enough = sent_scores(with_counts_for(4)), sent_scores(with_counts_for(5))
    assert (list(few.scores), few.weights, few.examples, few.is_withheld) == (["loss"], (), 305, True)
    assert (set(enough.scores), enough.examples) == ({"loss", "squared_error", "r2"}, 303)


def test_the_answer_does_not_show_whether_one_person_or_four_have_a_count():
    one, four = sent_scores(with_counts_for(1)), sent_scores(with_counts_for(4))
    assert one._replace(scores={}, groups=None) == four._replace(scores={}, groups=None)


def test_one_extreme_count_does_not_show_in_the_scores():
    first, second = (sent_scores(ROWS.assign(visits=ROWS.visits.mask(ROWS.index == 0, count))) for count in (612, 874))
    assert first.is_capped and (first.scores, first.weights) == (second.scores, second.weights)


@pytest.mark.parametrize(("people", "rows_sent"), [(4, 305), (5, 303)])
def test_a_site_where_few_have_a_count_rounds_its_counts(people, rows_sent, tmp_path):
    with_counts_for(people).drop(columns="site").to_csv(tmp_path / "site.csv", index=False)
    config = fs.load_config(None, POISSON | {"method.name": "newton", "data.label_column": "visits"})
    file = SiteFile(settings.for_newton(config), str(tmp_path / "site.csv"), 0, b"secret", Consent())
    assert file.summary().examples == rows_sent


@pytest.mark.parametrize(("people", "is_refused"), [(4, True), (5, False)])
def test_a_rate_that_comes_from_the_counts_of_a_few_people_is_refused(people, is_refused):
    rows = ROWS[["site", "ward", "visits"]].copy()
    rows.loc[rows.ward == "skin"] = with_counts_for(people, rows[rows.ward == "skin"])
    findings = " ".join(newton(rows, "visits", "site", **POISSON).summary.get("at_real_sites", ()))
    assert ("would refuse. privacy.smallest_cell: a regression on ward alone" in findings) == is_refused


def test_the_approval_names_the_family_and_the_rule():
    keys = POISSON | {"method.name": "newton", "data.label_column": "visits", "data.test_share": 0.2}
    words = " ".join(approval_text("newton", fs.load_config(None, keys), "someone", "age").split())
    assert "to fit a poisson regression of visits" in words and "people with a count above 0 are protected" in words
