"""The records of the analyses, and how their results look at a prompt."""

import json

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis.ask import SumQuestion
from fedjax_ssp.analysis.describe import DESCRIBE
from fedjax_ssp.analysis.evaluate import EVALUATE
from fedjax_ssp.analysis.regression import REGRESSION
from fedjax_ssp.analysis.sums import DERIVATIVES, LEVERAGE
from fedjax_ssp.disclosure.studies import STUDIES
from tests.analysis.trials import newton, visits

SCREEN = 24 * 80


@pytest.mark.parametrize("analysis", [DESCRIBE, REGRESSION, EVALUATE], ids=lambda analysis: analysis.name)
def test_an_analysis_asks_just_the_questions_that_its_approval_covers(analysis):
    assert tuple(question.rule for question in analysis.questions) == STUDIES[analysis.name].questions
    for question in analysis.questions:
        assert question.rule.is_sum == isinstance(question, SumQuestion)
        declared = [field for output in question.rule.discloses for field in output.fields]
        assert any(field.startswith(f"{question.rule.name}.") for field in declared)


@pytest.mark.parametrize(
    ("question", "arguments"),
    [
        (DERIVATIVES, {}),
        (DERIVATIVES, {"coefficients": [0.0, 0.0]}),
        (DERIVATIVES, {"coefficients": np.zeros(3)}),
        (DERIVATIVES, {"coefficients": np.zeros(2, int)}),
        (DERIVATIVES, {"coefficients": np.zeros(2), "by_person": "yes"}),
        (DERIVATIVES, {"coefficients": np.zeros(2), "rows": 1}),
        (LEVERAGE, {"coefficients": np.zeros(2), "inverse": np.zeros(2)}),
    ],
)
def test_malformed_arguments_are_refused(question, arguments):
    with pytest.raises(ValueError, match=r"validation error|wrong shape"):
        question.request.model_validate(arguments).require_terms(2)


def test_a_model_and_the_results_of_many_sites_and_columns_fit_a_screen():
    rng = np.random.default_rng(1)
    rows = visits(1200).assign(site=np.arange(1200) % 20, **{f"x{at}": rng.normal(size=1200) for at in range(30)})
    rows["visits"] = np.where(rows.visits > 2, "many", "few")
    data = fs.from_frame(rows, "visits", "site")
    result = newton(rows, "visits", "site")
    table, scores = fs.describe(data), fs.evaluate(result.model, data)

    assert repr(result.model) == (
        "<TrainedModel: logistic regression, 70 parameters, columns ['age', 'ward', 'x0', 'x1', 'x2', 'x3', ...], "
        "classes ['few', 'many']>"
    )
    for shown in map(repr, (result, table, scores)):
        assert len(shown) <= SCREEN and shown.count("\n") < 24
    assert f"{len(table) - 5} more rows" in repr(table) and "19 more sites" in repr(scores)
    assert json.loads(json.dumps([table, scores])) == [table, scores] and len(scores["sites"]) == 20
