"""What a site sends of a model's scores: enough to pool them, and nothing about one person."""

import numpy as np
import pytest
from sklearn import metrics as sk

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.scores import ScoredRows, released_loss_sum, released_tally
from fedjax_ssp.models.objective import Measured, Objective
from fedjax_ssp.scoring.tally import checked_tally, figures, merged


def released(logits, y, rounding=1, ids=None, scores=("auc", "f1")):
    """Return the objective, and a site's tally for a model with these logits."""
    logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
    encoding = Encoding(list(range(logits.shape[1])), (1,), ())
    objective = Objective(None, encoding, None, {"accuracy": None}, scores=scores)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(y)), y]
    measured = Measured({"loss": losses, "accuracy": logits.argmax(1) == y}, logits.argmax(1), logits)
    return objective, released_tally(objective, measured, ScoredRows(y, People(ids, 5), encoding), rounding)


def pooled(answers):
    objective = answers[0][0]
    return figures(objective, merged([checked_tally(objective, tally._asdict()) for _, tally in answers]))


def patients(people, seed=0):
    rng = np.random.default_rng(seed)
    risks = rng.normal(-0.5, 1.5, people)
    return risks, 1 * (rng.logistic(size=people) < risks)


def test_groups_give_nearly_the_exact_scores():
    risks, y = patients(3000)
    row = pooled([released(*part) for part in zip(np.split(risks, 3), np.split(y, 3), strict=True)])
    assert row["loss"] == pytest.approx(sk.log_loss(y, 1 / (1 + np.exp(-risks))))
    expected = {
        "auc": sk.roc_auc_score(y, risks),
        "accuracy": np.mean((risks > 0) == y),
        "f1": sk.f1_score(y, risks > 0),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("cases", [1, 4, 8, 11])
def test_a_site_with_a_few_on_one_side_sends_only_its_summed_loss(cases):
    risks, _ = patients(12)
    objective, tally = released(risks, 1 * (np.arange(12) < cases), rounding=5)
    assert [name for name, array in tally._asdict().items() if array.size] == ["sums", "withheld"]
    assert tally.sums[0, [0, 2]].tolist() == [10, 0]
    large = released(*patients(200))
    alone, together = pooled([large]), pooled([large, (objective, tally)])
    assert together["loss"] == pytest.approx((200 * alone["loss"] + tally.sums[0, 1]) / 210)
    assert (together["auc"], together["accuracy"]) == (alone["auc"], alone["accuracy"])


def test_a_group_has_five_people_however_many_rows_each_has():
    risks, y = (np.repeat(array, 4) for array in patients(40))
    ids = np.repeat(np.arange(40), 4)
    assert (released(risks, y, ids=ids)[1].groups[:, 2] >= 20).all()
    assert released(risks[:16], y[:16], ids=ids[:16])[1] is None


def test_two_evaluations_do_not_show_the_class_of_someone_who_crosses_the_threshold_between_them():
    risks, y = patients(40)
    risks[0] = 1e-3  # exact counts would move by one, up or down by this person's class
    for y[0] in (0, 1):
        before, after = (released(risks - shift, y)[1] for shift in (0, 2e-3))
        assert np.array_equal(before.confusion, after.confusion) and before.sums[0, 2] == after.sums[0, 2]


def test_more_classes_with_a_small_one_send_the_loss_and_the_number_correct():
    logits = np.random.default_rng(0).normal(size=(60, 3))
    y = np.repeat([0, 1, 2], [30, 27, 3])
    objective, tally = released(logits, y)
    assert not tally.confusion.size and not tally.groups.size
    assert pooled([(objective, tally)])["accuracy"] == np.mean(logits.argmax(1) == y)
    y = np.repeat([0, 1, 2], 20)
    logits += 2 * np.eye(3)[y]
    objective, tally = released(logits, y)
    assert (tally.confusion[:, 2] % 5 == 0).all() and (tally.groups[:, 2] >= 5).all()
    expected = sk.roc_auc_score(y, np.exp(logits) / np.exp(logits).sum(1, keepdims=True), multi_class="ovr")
    assert pooled([(objective, tally)])["auc"] == pytest.approx(expected, abs=0.02)


def test_one_extreme_quantity_does_not_follow_from_the_scores():
    encoding = Encoding(None, (1,), ())
    objective = Objective(None, encoding, None, {}, scores=("r2",))

    def sent(extreme):
        y = np.append(np.random.default_rng(0).normal(50_000, 15_000, 39), extreme)
        measured = Measured({"loss": (y - 50_000) ** 2}, np.full(40, 50_000.0), None)
        rows = ScoredRows(y, People(None, 5), encoding)
        tally = released_tally(objective, measured, rows, 1)
        return tally.sums.tolist(), tally.moments.tolist(), released_loss_sum(measured, rows, 1)

    assert sent(2_500_000) == sent(900_000) != sent(60_000)
