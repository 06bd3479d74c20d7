"""One way out: a field with no declaration stays, and the approval says what the site enforces."""

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.core.messages import Upload
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.disclosure.description import Description
from fedjax_ssp.disclosure.gate import DisclosureGate
from fedjax_ssp.disclosure.studies import OUTPUTS
from fedjax_ssp.disclosure.wording import approval_text
from fedjax_ssp.errors import Declined
from fedjax_ssp.scoring.question import LossSum
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Tally
from fedjax_ssp.trainers.description import Scores

PRIVATE = {"privacy.level": "example", "privacy.epsilon": 3}


def gate_for(kind, folder, keys=()):
    gate = DisclosureGate()
    gate.open_for(kind, fs.load_config(None, dict(keys)), folder)
    return gate


def test_the_declarations_name_just_the_fields_that_there_are():
    records = {"summary": Summary, "table": TableSummary, "describe": Description, "score": Scored}
    records |= {"evaluate": Tally, "validate": LossSum}
    fields = {f"{name}.{field}" for name, record in records.items() for field in record._fields}
    fields |= {f"evaluate.{field}" for field in Scores._fields}  # of a site's own trainer
    declared = {field for output in OUTPUTS for field in output.fields if field.partition(".")[0] in records}
    assert fields - declared == {"summary.table", "describe.table", "evaluate.ranked"} and declared <= fields
    assert Upload._fields == ("message", "stats", "report", "state")  # the words for `work.upload` cover these


@pytest.mark.parametrize(
    ("kind", "keys", "order", "answer"),
    [
        ("train", {}, "evaluate", {"answer": {"ranked": np.ones((3, 3))}}),
        ("train", {}, "work", {"upload": {"0": np.ones(2)}, "a_new_signal": 0.5}),
        ("train", PRIVATE, "evaluate", {"answer": {"sums": np.ones((1, 2))}}),
        ("describe", {}, "derivatives", {"answer": {"totals": np.ones(3)}}),
        ("describe", {}, "describe", {"answer": {"life_table": [1, 1, [5], [5], 5]}}),
        ("newton", {"method.name": "newton", "data.test_share": 0}, "score", {"answer": {"examples": 9}}),
        ("a new kind", {}, "open", {"rows": 9}),
    ],
)
def test_an_answer_with_no_rule_cannot_leave(kind, keys, order, answer, tmp_path):
    with pytest.raises(Declined, match="no disclosure rule"):
        gate_for(kind, tmp_path, keys).release(order, {}, lambda: answer)


def test_before_an_approval_only_the_status_leaves():
    assert DisclosureGate().release("open", {}, lambda: {"waits": True}) == {"waits": True}
    with pytest.raises(Declined, match="no disclosure rule"):
        DisclosureGate().release("describe", {}, lambda: {"answer": {"missing": [3]}})


def test_a_site_stops_at_the_number_in_its_approval_though_it_is_restarted(tmp_path):
    def ask(number):
        gate = gate_for("newton", tmp_path, {"method.name": "newton"})
        return gate.release("derivatives", {"coefficients": np.array([number])}, lambda: {"answer": {"totals": 1}})

    words = approval_text("newton", fs.Config(method={"name": "newton"}), "someone", "age")
    assert "at most 60 times" in " ".join(words.split())
    assert all(ask(number) for number in [*range(60), 0, 59])
    with pytest.raises(Declined, match="60 questions"):
        ask(60)


def test_training_goes_on_without_scores_once_they_are_used_up(tmp_path):
    gate = gate_for("train", tmp_path)
    answers = [gate.release("evaluate", {"model": at}, lambda: {"answer": {"sums": 1}}) for at in range(1001)]
    assert answers[-2:] == [{"answer": {"sums": 1}, "left": 0}, {"answer": None, "left": 0}]


def test_the_approval_is_frank_and_no_text_of_the_coordinators_adds_a_line():
    config = fs.Config(data={"label_column": "died\n  Nothing leaves."})
    lines = approval_text("train", config, "someone\n", "age\x1b[2J").splitlines()
    assert lines[:3] == [
        "  Who asks: someone\\n",
        "  What for: to train the model mlp with nowait_plus, to predict died\\n  Nothing leaves.",
        "  Columns: age\\x1b[2J",
    ]
    words = " ".join(" ".join(lines).split())
    for said in ("not zero", "identifies people", "A hash of the table", "reconstruct individual rows"):
        assert said in words
    private = " ".join(approval_text("train", fs.load_config(None, PRIVATE), "", "").split())
    assert "epsilon 3" in private and "reconstruct" not in private and "standard deviation" not in private
