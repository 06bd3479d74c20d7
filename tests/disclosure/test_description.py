"""Counts, means, histograms and survival curves: near the truth, and about nobody in particular."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter

import fedjax_ssp as fs
from fedjax_ssp.analysis import local_description, settings
from fedjax_ssp.data.survival import kaplan_meier, life_table
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.schema.histograms import knots
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.means import capped, released_mean
from fedjax_ssp.disclosure.quantiles import released_histogram
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.disclosure.survival import released_life_table
from tests.analysis.trials import trial
from tests.disclosure.cohorts import OUTLIER, cohort, small_site
from tests.helpers import visits

EVERYONE = People(None, 5)


def described(rows, **sections):
    """Return what each site would send, and Table 1."""
    data = fs.from_frame(rows, "died", "site" if "site" in rows else None)
    answers = local_description.describe(fs.Config(**sections), data, None)
    table = answers.rows
    return answers.sites, pd.DataFrame(table).fillna({"level": ""}).set_index(["site", "column", "level"]).sort_index()


def beside_a_large_site(rows):
    return pd.concat([rows.assign(site="small"), cohort(403).assign(site="large")])


def test_a_small_cell_rounds_every_count_of_its_site_and_the_totals_are_still_there():
    rows = beside_a_large_site(small_site())
    _, table = described(rows)
    small, large, whole = (table.loc[site] for site in ("small", "large", "all"))
    assert small.rounded.all() and whole.rounded.all() and not large.rounded.any()
    assert (small["count"] % 5 == 0).all() and (small.missing.dropna() % 5 == 0).all()
    assert large.loc["therapy"]["count"].to_dict() == {
        "": 403,
        "insulin": 134,
        "none": 135,
        "oral": 134,
    }
    for level, count in rows.therapy.value_counts().items():
        assert abs(whole.loc["therapy", level]["count"] - count) <= 2
    assert (whole["count"] == small["count"] + large["count"]).all()


@pytest.mark.parametrize("cell", ["rare", "events", "missing"])
def test_what_a_site_sends_does_not_show_the_size_of_a_small_cell(cell):
    def counts(size):
        (sent,) = described(small_site(**{cell: size}, people=61))[0].values()
        return json.dumps([sent.table.rows, sent.table.given, sent.missing, sent.levels, sent.unnamed])

    assert counts(1) == counts(2) != counts(8)


def test_a_rare_level_is_not_named_unless_the_study_lists_it():
    assert "insulin" not in json.dumps(described(small_site())[0])
    _, table = described(small_site(rare=4), data={"levels": {"therapy": ["oral", "none", "insulin", "pump"]}})
    assert table.loc["all", "therapy"]["count"].to_dict() == {"": 60, "none": 30, "oral": 30, "insulin": 5, "pump": 0}


def test_rare_flags_in_several_columns_do_not_fix_each_others_counts():
    def sent(people, hypertension, diabetes):
        place = np.arange(people)
        rows = pd.DataFrame({"hypertension": place < hypertension, "diabetes": place < diabetes, "died": place % 2})
        answers, table = described(rows)
        return answers["all"].levels, table.loc["all", "diabetes", ""]["mean"]

    assert sent(211, 3, 4) == sent(212, 4, 7) and sent(211, 3, 4)[0]["diabetes"] == {"0": 205, "1": 5}
    assert np.isnan(sent(211, 3, 2)[1])  # and not 0, with an SD of 0


def test_levels_that_are_not_named_are_counted_only_if_they_are_many_together():
    def unnamed(*rare):
        rows = pd.DataFrame({"ward": np.repeat(["lung", "burns", "eye"], [50, *rare]), "died": 0})
        return described(rows)[0]["all"].unnamed

    assert (unnamed(4, 0), unnamed(4, 4)) == ({}, {"ward": 10})


def test_a_cell_counts_people_and_not_rows():
    rows = visits(40).rename(columns={"label": "died"})
    rows["ward"] = np.repeat(["skin"] * 2 + ["heart"] * 8 + ["lung"] * 30, 6)
    assert described(rows)[1].loc["all", "ward"]["count"].to_dict() == {
        "": 240,
        "heart": 50,
        "lung": 180,
    }
    assert described(rows, privacy={"smallest_cell": 2})[1].loc["all", "ward", "skin"]["count"] == 12


def test_an_outlier_leaves_no_trace_but_the_mark():
    rows = small_site()
    sent, table = described(rows)
    assert described(rows.replace(OUTLIER, 900_000.0))[0] == sent
    income, capped = table.loc["all", "income", ""], rows.income.clip(upper=rows.income.nlargest(2).min())
    assert income.approximate and [income["mean"], income.sd] == [round(capped.mean(), -3), round(capped.std(), -3)]


@given(st.integers(20, 400), st.integers(-6, 6), st.integers(0, 1000))
def test_a_mean_is_rounded_to_the_first_power_of_ten_at_or_above_sd_over_n(people, magnitude, seed):
    values = np.random.default_rng(seed).uniform(3, 4, people) * 10.0**magnitude
    step = next(10.0**power for power in itertools.count(-12) if 10.0**power >= values.std(ddof=1) / people)
    released = released_mean(values, EVERYONE)
    assert [released.mean, released.sd] == pytest.approx(
        np.round(np.array([values.mean(), values.std(ddof=1)]) / step) * step
    )


def test_a_mean_of_codes_cannot_be_solved_for_a_rare_one():
    means = [released_mean(np.repeat([0.0, 1, 2], [150, 49, rare]), EVERYONE) for rare in (1, 2, 3, 4)]
    assert len(set(means)) == 1 and means[0].mean == 0.25
    assert released_mean(np.repeat([0.0, 777.5], [57, 3]), EVERYONE) is None


@given(st.integers(5, 300), st.integers(1, 3), st.integers(0, 1000))
def test_a_histogram_has_rounded_counts_no_small_cell_and_no_extreme(size, each, seed):
    rng = np.random.default_rng(seed)
    values = np.repeat(rng.lognormal(size=size).round(seed % 4) * (rng.random(size) < 0.8), each)
    edges, counts = released_histogram(values, People(np.repeat(np.arange(size), each), 5), 20)
    exact = np.histogram(values, [-np.inf, *edges, np.inf])[0]
    assert exact.min() >= 5 * each and (np.cumsum(counts) == 5 * np.round(exact.cumsum() / 5)).all()
    assert all(values.min() < edge < values.max() for edge in edges)


def test_knots_follow_the_pooled_quantiles_and_one_value_takes_one_share():
    rng = np.random.default_rng(0)
    parts = [rng.normal(mean, 1, size) for mean, size in ((10, 4000), (12, 2000))]
    found = knots([released_histogram(part, EVERYONE, 32) for part in parts], 8)
    assert found[1:-1] == pytest.approx(np.quantile(np.concatenate(parts), np.arange(1, 8) / 8), abs=0.15)
    mostly_zero = np.append(np.zeros(9000), parts[1][:1000])
    assert len(knots([released_histogram(mostly_zero, EVERYONE, 32)], 8)) >= 7


@given(st.integers(5, 200), st.floats(0, 1))
def test_a_life_table_has_rounded_counts_and_does_not_show_the_longest_times(size, share):
    rng = np.random.default_rng(size)
    y = np.copysign(rng.exponential(300, size), share - rng.random(size))
    table = released_life_table(y, EVERYONE, 5)
    assert table.is_sound() and not (np.array([table.rows, *table.events, *table.censored]) % 5).any()
    assert (np.abs(y) > table.step * (len(table.events) - 1)).sum() >= 5
    beyond = np.abs(y) > table.step * len(table.events)
    assert released_life_table(np.where(beyond, 1e6 * y, y), EVERYONE, 5) == table


def lifelines_at(y, times):
    fitter = KaplanMeierFitter().fit(np.abs(y), ~np.signbit(y))
    return fitter.survival_function_at_times(np.array(times) * (1 + 1e-9)).to_numpy()


def random_study(seed):
    """Return each site's signed times, with a random hazard, visit schedule, cured share and follow-up."""
    rng = np.random.default_rng(seed)
    smallest, largest = [(40, 100), (100, 400), (400, 3000)][rng.integers(3)]
    scale, shape = 10 ** rng.uniform(0, 3.5), 10 ** rng.uniform(-0.5, 0.9)
    visit, cured, follow_up = rng.choice([0, 0, scale / 50, scale / 6]), rng.choice([0, 0.5, 0.9]), rng.integers(4)
    sites = []
    for people in rng.integers(smallest, largest, rng.integers(1, 7)):
        end = scale * rng.uniform(0.5, 3)
        events = np.where(rng.random(people) < cured, np.inf, scale * rng.weibull(shape, people))
        ends = [
            np.full(people, end),
            rng.uniform(0, end, people),
            rng.exponential(end, people).clip(max=3 * end),
            rng.uniform(end / 2, end, people) * (rng.random(people) < 0.6),
        ][follow_up]
        if visit:
            events, ends = (np.ceil(times / visit) * visit for times in (events, ends))
        sites.append(np.where(events <= ends, events, -ends))
    return sites


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)])
def test_kaplan_meier_is_within_the_manuals_bound_of_lifelines(seeds):
    errors = []
    for seed in seeds:
        sites = random_study(seed)
        curve = kaplan_meier([released_life_table(y, EVERYONE, 5) for y in sites])
        if len(curve["time"]) > 1:
            error = np.abs(lifelines_at(np.concatenate(sites), curve["time"]) - curve["survival"])[1:]
            assert (error <= 0.02 + 3 * np.sqrt(len(sites)) / np.array(curve["at_risk"][1:])).all(), seed
            errors.append((np.mean([*map(len, sites)]), error.max()))
    assert len(errors) >= 0.9 * len(seeds)
    for size, own in pd.DataFrame(errors).groupby(lambda row: np.digitize(errors[row][0], [100, 400]))[1]:
        print(
            ["40 to 100", "100 to 400", "400 to 3,000"][size], len(own), own.quantile([0.5, 0.95, 1]).round(3).tolist()
        )


def hard_studies():
    rng = np.random.default_rng(0)
    yield np.r_[rng.integers(1, 31, 300), 1800 + np.arange(3), -rng.integers(2200, 2900, 697)] * 1.0, 365
    events, ends = np.ceil(rng.exponential(3, 2000)), rng.integers(1, 7, 2000) * 1.0
    yield np.where(events <= ends, events, -ends), 5
    yield 365 * np.where(events <= ends, events, -ends), 5 * 365 + 10
    events, ends = np.ceil(rng.exponential(400, 2000)), rng.uniform(300, 1500, 2000) * (rng.random(2000) < 0.5)
    yield np.where(events <= ends, events, -ends), 100
    events = np.ceil(259 * 1.15 * rng.weibull(9, 900))
    yield np.where(events <= 259, events, -259), 260


@pytest.mark.parametrize(("y", "time"), list(hard_studies()), ids=range(5))
def test_late_deaths_tied_visits_early_dropouts_and_a_fixed_end(y, time):
    curve = kaplan_meier([released_life_table(y, EVERYONE, 1)])
    assert curve["time"][-1] >= time
    assert np.interp(time, curve["time"], curve["survival"]) == pytest.approx(lifelines_at(y, [time])[0], abs=0.01)


def test_a_curve_from_exact_counts_at_tied_times_is_that_of_lifelines():
    y, _ = list(hard_studies())[1]
    curve = kaplan_meier([life_table(y)])
    np.testing.assert_allclose(curve["survival"], lifelines_at(y, curve["time"]), 1e-12)


def test_there_is_no_curve_where_rounding_would_hide_most_events():
    rng = np.random.default_rng(0)
    times, ends = rng.exponential(3000, (300, 40)), rng.uniform(50, 200, (300, 40))
    tables = [released_life_table(y, EVERYONE, 5) for y in np.where(times < ends, times, -ends)]
    assert kaplan_meier(tables)["time"] == [0]


def test_the_curve_of_a_real_trial(tmp_path):
    rows = trial("rotterdam").assign(site=lambda rows: rows.year // 5).drop(columns="year")
    fs.describe(fs.from_frame(rows, "death", "site"), fs.Config(data={"time_column": "dtime"}), out=tmp_path)
    curve = pd.read_csv(tmp_path / "kaplan_meier.csv").query("site == 'all' and at_risk >= 100")
    exact = lifelines_at(np.copysign(rows.dtime, rows.death - 0.5), curve.time)
    assert len(curve) > 80 and np.abs(curve.survival - exact).max() < 0.02


@pytest.mark.parametrize(
    ("costs", "sent"),
    [([1137.25, 1200.5, 1333.5, 1400.25, 1555.75, 1600.5], 0.0), ([1137.25, *[1200.5] * 5], 1200.5)],
    ids=["nobody's value", "the value of five"],
)
def test_what_stands_in_for_a_withheld_mean(costs, sent, tmp_path):
    pd.DataFrame({"age": [50, 61, 47, 72, 58, 66], "cost": costs}).to_csv(tmp_path / "site.csv", index=False)
    config = fs.load_config(None, {"method.name": "newton", "data.label_column": "cost", "data.task": "regression"})
    file = SiteFile(settings.for_newton(config), str(tmp_path / "site.csv"), 0, b"secret", Consent())
    assert file.summary().target_mean_and_variance[0] == sent


@given(st.lists(st.tuples(st.sampled_from([0, 3, 7, 40, -2, 2**62]), st.integers(-1, 2)), min_size=1, max_size=12))
def test_people_are_counted_whatever_their_ids_are(rows):
    ids, codes = np.array(rows).T
    by_code = [len({person for person, own in rows if own == code}) for code in range(codes.max() + 1)]
    for people in (People(ids, 5), People(ids.astype(np.uint64), 5)):
        assert people.total(len(rows)) == len(set(ids))
        assert people.count(codes == 2) == len(set(ids[codes == 2]))
        assert people.count_each(codes).tolist() == by_code


def test_capping_passes_over_the_gaps_between_peoples_numbers():
    values = np.array([1.0, 3, 1, 3, 90])
    assert capped(values, People(np.array([1, 4, 6, 4, 9]), 5)).tolist() == [1, 3, 1, 3, 3]
    assert capped(values, People(np.full(5, 7), 5)).tolist() == [1, 3, 1, 3, 90]
