"""Table 1 against pandas, and what it must not show."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.analysis import local
from fedjax_ssp.cli import main
from fedjax_ssp.data.histograms import histogram, knots
from fedjax_ssp.data.small_cells import People
from fedjax_ssp.data.survival import kaplan_meier, life_table
from tests.analysis.trials import trial
from tests.helpers import patients, visits, write_sites

ROWS = patients(900)


def table_of(frame, label="ill", **sections):
    rows = fs.describe(fs.from_frame(frame, label, "hospital" if "hospital" in frame else None), fs.Config(**sections))
    return pd.DataFrame(rows).fillna({"level": ""}).set_index(["site", "column", "level"]).sort_index()


def test_it_equals_pandas_and_covers_rows_with_no_label(tmp_path):
    rows = ROWS.assign(ill=ROWS.ill.mask(ROWS.index % 20 == 0))
    table = table_of(rows)
    for site, own in [*rows.groupby("hospital"), ("all", rows)]:
        assert [*table.loc[site, "age", ""]] == pytest.approx(
            [own.age.count(), own.age.isna().sum(), own.age.mean(), own.age.std()]
        )
        for column in ("ward", "ill"):
            assert table.loc[site, column]["count"].to_dict() == {"": own[column].count(), **own[column].value_counts()}
    command = ["describe", "--data.source", write_sites(tmp_path / "sites", rows), "--data.label_column", "ill"]
    assert main([*command, "--out", str(tmp_path / "table")]) == 0
    from_files = pd.read_csv(tmp_path / "table/table1.csv").fillna({"level": ""}).set_index(table.index.names)
    pd.testing.assert_frame_equal(from_files.sort_index(), table)
    assert (tmp_path / "table/report.html").read_text().count("<svg") == 2
    (tmp_path / "report.html").write_text("mine")
    assert main([*command, "--out", str(tmp_path)]) == 2 and (tmp_path / "report.html").read_text() == "mine"


@given(st.lists(st.integers(0, 12), min_size=4, max_size=4), st.booleans())
def test_no_small_cell_is_shown_or_follows_by_subtraction(counts, is_text):
    values = ["a", "b", "c", None] if is_text else [1, 2, 3, np.nan]
    north = pd.DataFrame(
        {"kind": np.repeat(np.array(values, object), [30 + counts[0], *counts[1:]]), "hospital": "north"}
    )
    rows = pd.concat([north, pd.DataFrame({"kind": values * 10, "hospital": "south"})]).assign(ill=0).infer_objects()
    described, table = local.describe(fs.Config(), fs.from_frame(rows, "ill", "hospital"), None)
    told, size = described.sites["north"], len(north)
    shown = [*told.levels["kind"].values(), *[size - told.table.given[0]] * ("kind" not in told.inexact)]
    has_small_cell = any(0 < count < 5 for count in counts[1:])
    assert all(not 0 < count < 5 for count in (*shown, size - sum(shown))) and (sum(shown) < size) == has_small_cell
    assert "kind" not in told.table.histograms and not (has_small_cell and told.table.moments[0][0])
    for level in {row["level"] for row in table}:
        cells = {row["site"]: row["count"] for row in table if (row["column"], row["level"]) == ("kind", level)}
        assert (cells["all"] is None) == (cells["north"] is None) if cells else True


def test_whoever_knows_the_rule_cannot_tell_a_small_cells_size():
    def sent(*counts):
        rows = pd.DataFrame({"ward": np.repeat(["lung", "heart", "burns"], counts), "ill": 0})
        (told,) = local.describe(fs.Config(), fs.from_frame(rows, "ill"), None)[0].sites.values()
        return json.dumps(
            [told.table.given, told.table.categories["ward"], told.levels["ward"], told.hidden.get("ward")]
        )

    def could_be(counts, small):
        rest = sum(counts) - small
        firsts = range(rest) if rest < 20 else (counts[0], rest - counts[1], rest // 2, rest - 5)
        return any(sent(first, rest - first, small) == sent(*counts) for first in firsts)

    for counts in [(100, 5, 1), (20, 20, 4), (100, 30, 2)]:
        assert all(could_be(counts, small) for small in (1, 2, 3, 4))
    # Two named levels leave no room for more.
    assert all(could_be((5, 5, 3), small) for small in (1, 2)) and could_be((5, 5, 1), 3)
    assert json.loads(sent(100, 30, 2))[2] == {"lung": 100}


@pytest.mark.parametrize("values", [[0, 1, 2], ["a", "b", "c"]])
def test_a_common_level_keeps_its_row_when_its_count_is_hidden(values):
    rows = fs.describe(fs.from_frame(pd.DataFrame({"kind": np.repeat(values, [90, 20, 2]), "ill": 0}), "ill"))
    counts = {row["level"]: row["count"] for row in rows if (row["site"], row["column"]) == ("all", "kind")}
    assert counts == {None: 112, str(values[0]): 90, str(values[1]): None}


def test_times_are_never_levels():
    with pytest.raises(fs.InputError, match=r"data\.time_column: holds times"):
        table_of(ROWS, data={"time_column": "age", "categories": ["age"]})


def test_a_cell_counts_people_and_not_rows():
    rows = visits(40).assign(ward=np.repeat(["skin"] * 2 + ["heart"] * 8 + ["lung"] * 30, 6))
    assert table_of(rows, "label").loc["all", "ward"]["count"].fillna(-1).to_dict() == {
        "": 240,
        "heart": -1,
        "lung": 180,
    }
    assert table_of(rows, "label", privacy={"smallest_cell": 2}).loc["all", "ward", "heart"]["count"] == 48


def test_it_points_out_units_codes_and_missing_values():
    rng = np.random.default_rng(0)
    rows = ROWS.assign(glucose=rng.normal(100, 15, 900), weight=rng.normal(75, 12, 900), sex=rng.integers(2, size=900))
    assert not local.describe(fs.Config(), fs.from_frame(rows, "ill", "hospital"), None)[0].findings
    west = rows.hospital == "west"
    changes = {
        "glucose": rows.glucose / 18,
        "weight": rows.weight * 2.2,
        "sex": rows.sex + 1,
        "ward": rows.ward.str[0],
        "age": rows.age.where(rows.smokes),
    }
    rows = rows.assign(**{name: rows[name].mask(west, values) for name, values in changes.items()})
    found = local.describe(fs.Config(), fs.from_frame(rows, "ill", "hospital"), None)[0].findings
    assert {(one.site, one.column) for one in found} == {("west", name) for name in changes}
    with pytest.raises(fs.InputError, match=r"'west' differs: its column glucose has mean 5\.5"):
        fs.train(data=fs.from_frame(rows, "ill", "hospital"))


@given(st.integers(5, 300), st.integers(1, 3), st.integers(0, 1000))
def test_a_histogram_has_no_small_cell_and_no_extreme(size, each, seed):
    rng = np.random.default_rng(seed)
    values = np.repeat(rng.lognormal(size=size).round(seed % 4) * (rng.random(size) < 0.8), each)
    people = People(np.repeat(np.arange(size), each), 5)
    edges, counts = histogram(values, people, 20, len(values))
    assert counts == np.histogram(values, [-np.inf, *edges, np.inf])[0].tolist() and min(counts) >= 5 * each
    assert all(values.min() < edge < values.max() for edge in edges)


def test_knots_follow_the_pooled_quantiles_and_one_value_takes_one_share():
    rng = np.random.default_rng(0)
    parts = [rng.normal(mean, 1, size) for mean, size in ((10, 4000), (12, 2000))]
    found = knots([histogram(one, People(None, 5), 32, len(one)) for one in parts], 8)
    assert found[1:-1] == pytest.approx(np.quantile(np.concatenate(parts), np.arange(1, 8) / 8), abs=0.15)
    mostly_zero = np.append(np.zeros(9000), parts[1][:1000])
    assert len(knots([histogram(mostly_zero, People(None, 5), 32, 10_000)], 8)) >= 7


def test_kaplan_meier_on_a_coarse_grid_is_near_that_of_lifelines(tmp_path):
    rows = trial("rotterdam").assign(hospital=lambda rows: rows.year // 5).drop(columns="year")
    fs.describe(fs.from_frame(rows, "death", "hospital"), fs.Config(data={"time_column": "dtime"}), out=tmp_path)
    curve = pd.read_csv(tmp_path / "kaplan_meier.csv").query("site == 'all'")
    exact = pytest.importorskip("lifelines").KaplanMeierFitter().fit(rows.dtime, rows.death).predict(curve.time)
    assert 8 < len(curve) < 40 and np.abs(curve.survival - exact.to_numpy()).max() < 0.02


@given(st.integers(1, 200), st.floats(0, 1))
def test_a_life_table_has_no_small_step_and_no_exact_time(size, share):
    rng = np.random.default_rng(size)
    y = np.copysign(rng.exponential(300, size), share - rng.random(size))
    table = life_table(y, People(None, 5))
    if table.has_few_events:
        assert 0 < (y > 0).sum() < 5 and [count for _, count in table.events] == [2]
    for series, total in [(table.events, (y > 0).sum()), (table.censored, (y < 0).sum())][table.has_few_events :]:
        steps = np.diff([0, *(count for _, count in series), total])
        assert not ((steps > 0) & (steps < 5)).any() or not any(count for _, count in series)
        assert all((abs(y) > end).sum() >= 5 and end not in abs(y) for end, _ in series)
    assert table.is_sound() and json.dumps(kaplan_meier([table]), allow_nan=False)


def test_sites_with_a_few_events_do_not_lift_the_whole_curve():
    rng, people, mean = np.random.default_rng(0), People(None, 5), 3000
    times, ends = rng.exponential(mean, (300, 40)), rng.uniform(50, 200, (300, 40))
    tables = [life_table(y, people) for y in np.where(times < ends, times, -ends)]
    curve = kaplan_meier(tables)
    np.testing.assert_allclose(curve["survival"], np.exp(-np.array(curve["time"]) / mean), 0, 0.01)
    assert kaplan_meier([one for one in tables if one.has_few_events])["time"] == [0]


@pytest.mark.parametrize(("first", "last", "day", "alive"), [(1, 30, 50, 0.7), (301, 365, 300, 1), (1, 90, 350, 0.7)])
def test_a_time_without_events_stays_level(first, last, day, alive):
    curve = kaplan_meier([life_table(np.append(np.linspace(first, last, 60), [-365.0] * 140), People(None, 5))])
    assert curve["survival"][curve["time"].index(day)] == pytest.approx(alive)
