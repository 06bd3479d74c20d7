"""Table 1 against pandas. What it must not show is in `tests/disclosure`."""

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import local_description
from fedjax_ssp.cli import main
from tests.helpers import patients, write_sites

ROWS = patients(900)


def table_of(frame, label="ill", **sections):
    rows = fs.describe(fs.from_frame(frame, label, "hospital" if "hospital" in frame else None), fs.Config(**sections))
    return pd.DataFrame(rows).fillna({"level": ""}).set_index(["site", "column", "level"]).sort_index()


def test_it_equals_pandas_and_covers_rows_with_no_label(tmp_path):
    rows = ROWS.assign(ill=ROWS.ill.mask(ROWS.index % 20 == 0))
    table, unprotected = table_of(rows), table_of(rows, privacy={"smallest_cell": 1})
    assert not table.rounded.any()
    for site, own in [*rows.groupby("hospital"), ("all", rows)]:
        expected = [own.age.count(), own.age.isna().sum(), own.age.mean(), own.age.std()]
        figures = ["count", "missing", "mean", "sd"]
        assert [*unprotected.loc[site, "age", ""][figures]] == pytest.approx(expected)
        # An SD of 20 over 200 to 2,000 people is rounded to tenths.
        assert [*table.loc[site, "age", ""][figures]] == pytest.approx(expected, abs=0.1 if site == "all" else 0.05)
        for column in ("ward", "ill"):
            assert table.loc[site, column]["count"].to_dict() == {"": own[column].count(), **own[column].value_counts()}
    command = ["describe", "--data.source", write_sites(tmp_path / "sites", rows), "--data.label_column", "ill"]
    assert main([*command, "--out", str(tmp_path / "table")]) == 0
    from_files = pd.read_csv(tmp_path / "table/table1.csv").fillna({"level": ""}).set_index(table.index.names)
    from_files, table = (part.sort_index().astype(object).fillna(-1) for part in (from_files, table))
    pd.testing.assert_frame_equal(from_files, table, check_exact=False)
    assert (tmp_path / "table/report.html").read_text().count("<svg") == 2
    (tmp_path / "report.html").write_text("mine")
    assert main([*command, "--out", str(tmp_path)]) == 2 and (tmp_path / "report.html").read_text() == "mine"


def described_files(rows, folder, **keys):
    config = {"data.source": write_sites(folder, rows), "data.label_column": "ill", "privacy.smallest_cell": 1}
    table = pd.DataFrame(fs.describe(config=fs.load_config(None, config | keys)))
    return table[table.column == "ill"].set_index("site")


@pytest.mark.parametrize("highest", [0, 8])
@pytest.mark.parametrize("keys", [{}, {"data.task": "regression"}], ids=["auto", "regression"])
def test_a_count_with_few_values_at_one_site_is_a_quantity_at_all(highest, keys, tmp_path):
    counts = ROWS.index.to_numpy() % 23
    rows = ROWS.assign(ill=np.where(ROWS.hospital == "north", counts % (highest + 1), counts))
    table = described_files(rows, tmp_path / "sites", **keys)
    for site, own in [*rows.groupby("hospital"), ("all", rows)]:
        assert [*table.loc[site, ["count", "mean", "sd"]]] == pytest.approx([len(own), own.ill.mean(), own.ill.std()])


def test_a_low_count_has_a_mean_under_its_family(tmp_path):
    rows = ROWS.assign(ill=ROWS.index % 9)
    table = described_files(rows, tmp_path / "sites", **{"method.name": "newton", "model.family": "poisson"})
    assert table.loc["all", "mean"] == pytest.approx(4)


def test_a_site_with_a_quantity_gets_no_counts_for_another_sites_words(tmp_path):
    rows = ROWS.assign(ill=np.where(ROWS.hospital == "north", ROWS.ill, (ROWS.index % 23).astype(str)))
    table = described_files(rows, tmp_path / "sites")
    assert table.level.isna().all() and table.loc["all", "count"] == len(rows) and table.loc["all", "approximate"]


def test_a_code_for_the_event_that_no_site_has_is_refused():
    with pytest.raises(fs.InputError, match=r"data\.positive: no row of any site has the label 'yse'"):
        table_of(ROWS, data={"time_column": "age", "positive": ["yes", "yse"]})


def test_times_are_never_levels():
    with pytest.raises(fs.InputError, match=r"data\.time_column: holds times"):
        table_of(ROWS, data={"time_column": "age", "categories": ["age"]})


def test_it_points_out_units_codes_and_missing_values():
    rng = np.random.default_rng(0)
    rows = ROWS.assign(glucose=rng.normal(100, 15, 900), weight=rng.normal(75, 12, 900), sex=rng.integers(2, size=900))
    assert not local_description.describe(fs.Config(), fs.from_frame(rows, "ill", "hospital"), None).findings
    west = rows.hospital == "west"
    changes = {
        "glucose": rows.glucose / 18,
        "weight": rows.weight * 2.2,
        "sex": rows.sex + 1,
        "ward": rows.ward.str[0],
        "age": rows.age.where(rows.smokes),
    }
    rows = rows.assign(**{name: rows[name].mask(west, values) for name, values in changes.items()})
    found = local_description.describe(fs.Config(), fs.from_frame(rows, "ill", "hospital"), None).findings
    assert {(one.site, one.column) for one in found} == {("west", name) for name in changes}
    with pytest.raises(fs.InputError, match=r"'west' differs: its column glucose has mean 5\.5"):
        fs.train(data=fs.from_frame(rows, "ill", "hospital"))
