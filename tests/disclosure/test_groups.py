"""A description by group: neither a group's figures nor their difference from the site's shows a few people."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.analysis import local_description
from fedjax_ssp.analysis.description import DESCRIPTION
from fedjax_ssp.data.dataset import Reading
from fedjax_ssp.disclosure.cells import People, rounded, rounded_shares
from fedjax_ssp.disclosure.groups import other_rows, summed_rows, values_to_sum
from fedjax_ssp.disclosure.means import capped, has_a_mean
from fedjax_ssp.disclosure.quantiles import released_bars
from fedjax_ssp.disclosure.tables import SiteTable
from tests.disclosure.cohorts import cohort

ROWS = cohort(203).assign(arm=np.resize(["drug", "placebo"], 203))


def sent(rows, **keys):
    config = fs.load_config(None, {"data.by": "arm"} | keys)
    return local_description.describe(config, fs.from_frame(rows, "died"), None).sites["all"]


def counts_in(description):
    for part in (description, *description.groups.values()):
        yield from part.missing
        yield from (count for levels in part.levels.values() for count in levels.values())
    yield from (count for group in description.groups.values() for count in (group.rows, *group.given))
    yield description.table.rows


def with_first(rows, people, **values):
    return rows.assign(**{name: rows[name].mask(rows.index < people, value) for name, value in values.items()})


def test_counts_are_exact_where_no_cell_is_small():
    description = sent(ROWS)
    assert not description.is_rounded and [group.rows for group in description.groups.values()] == [102, 101]


@pytest.mark.parametrize(
    "rows",
    [
        with_first(ROWS, 2, arm=None),
        with_first(ROWS, 4, arm="pilot"),
        with_first(ROWS, 7, therapy="pump"),
        with_first(ROWS, 7, age=np.nan),
        with_first(with_first(ROWS, 12, arm=None, therapy="oral", died=0), 2, died=1),
    ],
    ids=["no group", "a rare group", "a level in a group", "missing in a group", "a level among the rest"],
)
def test_a_small_cell_anywhere_rounds_every_count(rows):
    description = sent(rows)
    assert description.is_rounded and not any(count % 5 for count in counts_in(description))
    assert "pilot" not in json.dumps(description)


@pytest.mark.parametrize("arm", [None, "pilot"])
@pytest.mark.parametrize("keys", [{}, {"data.levels": {"arm": ["drug", "placebo", "pilot"]}}], ids=["", "listed"])
def test_the_values_of_a_few_people_outside_the_groups_change_nothing(arm, keys):
    rows = with_first(ROWS, 3, arm=arm)
    description = sent(rows, **keys)
    assert description == sent(with_first(rows, 3, income=61_000.0, age=80.0), **keys)
    assert "income" in description.capped and set(description.groups) == {"drug", "placebo"}


def test_a_value_that_dominates_only_its_group_is_capped_in_the_whole_too():
    rows = ROWS.assign(income=np.where(ROWS.arm == "drug", ROWS.income / 100, ROWS.income))
    description = sent(with_first(rows, 1, income=30_000.0))
    assert description == sent(with_first(rows, 1, income=70_000.0))
    assert description.capped == description.groups["drug"].capped == ["income"]


def test_the_few_values_of_a_group_do_not_follow_from_the_whole():
    rows = ROWS.assign(income=ROWS.income.where((ROWS.arm == "placebo") | (ROWS.index < 4)))
    assert sent(rows) == sent(rows.assign(income=rows.income.mask(rows.index == 0, 90_000.0)))


@given(st.integers(5, 60), st.integers(1, 2), st.integers(0, 1000))
def test_every_part_that_follows_by_subtraction_could_have_a_mean_itself(size, each, seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_cauchy(size * each) * (rng.random(size * each) < rng.random())
    values[rng.random(len(values)) < 0.2] = np.nan
    people = People(np.repeat(np.arange(size), each), 5)
    arms = rng.integers(4, size=size).repeat(each)
    groups = [np.flatnonzero(arms == arm) for arm in range(3)]
    summed = values_to_sum(values, people, groups)

    def is_safe(places):
        given = places[~np.isnan(summed[places])]
        part = summed[given], people.take(given)
        return has_a_mean(*part) and (capped(*part) == part[0]).all()

    rest = other_rows(len(values), [places for places in groups if is_safe(places)])
    assert np.isnan(summed[rest]).all() or is_safe(rest)


@given(st.integers(5, 400), st.integers(1, 3), st.integers(0, 1000))
def test_the_bars_for_quartiles_have_rounded_counts_and_no_value_of_a_few(size, each, seed):
    rng = np.random.default_rng(seed)
    personal = rng.lognormal(size=size).round(seed % 6) * (rng.random(size) < 0.8)
    bars = released_bars(np.repeat(personal, each), People(np.repeat(np.arange(size), each), 5))
    assert bars.is_sound() and not any(count % 5 for count in bars.counts)
    assert all(min((personal <= edge + 1e-4).sum(), (personal > edge).sum()) >= 5 for edge in bars.edges)
    assert all((personal == value).sum() >= 5 for value in bars.shared if value is not None)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(0, 2))
def test_rounded_shares_add_up_and_do_not_show_a_rest_of_one_or_two(shares, rest):
    found = np.array(rounded_shares(shares, sum(shares) + rest, 5))
    assert found.sum() == rounded(sum(shares) + rest, 5) and not (found % 5).any() and (abs(found - shares) < 5).all()


def test_the_log_rank_sums_need_five_events_and_five_people_in_a_group():
    def sums(events, pilots):
        rows = with_first(ROWS.assign(died=1 * (ROWS.index >= len(ROWS) - events)), pilots, arm="pilot")
        return sent(rows, **{"data.time_column": "days"}).log_rank

    assert sums(4, 0) == sums(1, 0) == ([], [], [], False)
    assert sums(5, 4).groups == ["drug", "placebo"] and sums(5, 5).groups == ["drug", "pilot", "placebo"]


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["headers"].update(age="Income"),
        lambda fields: fields["groups"]["drug"][1].pop(),
        lambda fields: fields["groups"]["drug"][3]["therapy"].update(other=5),
        lambda fields: fields["bars"]["age"][0].reverse(),
        lambda fields: fields["log_rank"][1].append(1.0),
        lambda fields: fields["log_rank"][2][0].__setitem__(0, float("nan")),
    ],
)
def test_the_coordinator_refuses_figures_that_no_table_has(change):
    description = sent(ROWS, **{"data.time_column": "days"})
    fields = json.loads(json.dumps(description._asdict()))
    assert DESCRIPTION.read(fields, None) == description
    change(fields)
    with pytest.raises(ValueError, match="no table has"):
        DESCRIPTION.read(fields, None)


def test_a_value_that_is_capped_in_its_group_counts_as_left_out_for_differencing():
    rows = with_first(ROWS.assign(income=np.where(ROWS.arm == "drug", ROWS.income / 100, ROWS.income)), 1, income=3e4)
    config = fs.load_config(None, {"data.by": "arm"})
    data = fs.from_frame(rows, "died").read(config, Reading(describes=True))
    table = SiteTable(data, np.arange(len(rows)), config, 5)
    groups, is_summed = summed_rows(table)
    assert [*map(len, groups)] == [203, 102, 101] and (~is_summed).sum() == 1
    assert table.values("income")[~is_summed[table.columns.index("income")]].tolist() == [3e4]
