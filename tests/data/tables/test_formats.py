"""One table gives one result, however it was saved and however large it is."""

import functools
import gzip

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.cli import main


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "patient": [f"P{at // 2}" for at in range(rows)],
            "weight": rng.normal(75, 12, rows).round(2),
            "visits": rng.integers(2000, size=rows),
            "ward": rng.choice(["heart", "lung, left", "Öre"], rows),
            "code": rng.choice(["0389", "389", "V45"], rows),
            "label": rng.choice(["ill", "well"], rows),
        }
    )
    return frame.assign(weight=frame.weight.mask(rng.random(rows) < 0.1), ward=frame.ward.mask(frame.index % 9 == 0))


def as_text(frame, path, encoding="utf-8", title="", **options):
    text = (title + frame.to_csv(index=False, **options)).encode(encoding)
    path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)


def with_value_labels(write, frame, path):
    codes, names = frame.ward.factorize()
    labels = {"ward": dict(enumerate(names))}
    coded = frame.assign(ward=np.where(codes < 0, np.nan, codes))
    if write is pyreadstat.write_sav:
        write(coded.fillna({"weight": 999}), path, variable_value_labels=labels, missing_ranges={"weight": [999]})
    else:
        write(coded, path, variable_value_labels=labels)


WRITERS = {
    "csv": as_text,
    "csv.gz": as_text,
    "txt": functools.partial(as_text, sep=";", decimal=",", encoding="utf-16"),
    "tsv": functools.partial(as_text, sep="\t", decimal=",", lineterminator="\r\n"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=10_000),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "dta": functools.partial(with_value_labels, pyreadstat.write_dta),
    "sav": functools.partial(with_value_labels, pyreadstat.write_sav),
    "xpt": lambda frame, path: pyreadstat.write_xport(frame, path),
}


def reading(path):
    data = fs.load_data(fs.Config(data={"source": str(path)}))
    by_name = np.argsort(data.tabular.names)
    x = np.nan_to_num(data.train.x[:, by_name], nan=-1).round(9)  # SAS keeps IBM's floats
    return x.tolist(), data.train.y.tolist(), data.train.group.tolist(), data.tabular.categories, data.group_column


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("rows", [60, pytest.param(80_000, marks=pytest.mark.slow)])
def test_every_format_holds_the_tables_values(suffix, rows, tmp_path):
    """The larger one is past Arrow's block, Parquet's row group, pandas' chunk and our own threshold for threads."""
    rows = min(rows, 15_000) if suffix == "xlsx" else rows  # openpyxl reads cell by cell, so only our threshold counts
    frame, path = table(rows), tmp_path / f"rows.{suffix}"
    WRITERS[suffix](frame, path)
    x, y, _, categories, group = reading(path)
    assert categories == {"ward": ["heart", "lung, left", "öre"], "code": ["0389", "389", "v45"]} and group == "patient"
    codes = {name: pd.Categorical(frame[name].str.lower(), known).codes for name, known in categories.items()}
    expected = frame.assign(**codes).fillna(-1)[["code", "visits", "ward", "weight", "label"]]
    assert sorted((*row, label) for row, label in zip(x, y, strict=True)) == sorted(expected.itertuples(index=False))


def test_one_table_written_in_many_ways_gives_one_result(tmp_path):
    @settings(max_examples=40)
    @given(
        seed=st.integers(0, 10**6),
        marks=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", "."), (",", ",")]),
        options=st.fixed_dictionaries(
            {
                "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
                "lineterminator": st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
                "na_rep": st.sampled_from(["", "NA", "?", "n/a", " "]),
                "quoting": st.sampled_from([0, 1, 2]),
                "title": st.sampled_from(["", "Our patients\n\n"]),
            }
        ),
        suffix=st.sampled_from(["csv", "csv.gz", "txt"]),
        header=st.sampled_from([str, str.upper, " {} ".format]),
    )
    def check(seed, marks, options, suffix, header):
        frame, rng = table(50, seed), np.random.default_rng(seed)
        as_text(frame, tmp_path / "clean.csv")
        other = frame.sample(frac=1, random_state=seed)[rng.permutation(frame.columns)].rename(columns=header)
        as_text(other, tmp_path / f"other.{suffix}", sep=marks[0], decimal=marks[1], **options)
        assert reading(tmp_path / f"other.{suffix}") == reading(tmp_path / "clean.csv")

    check()


@pytest.mark.parametrize(("late", "kinds"), [("0389", {"a": ["0389", "1", "2"]}), ("1.5", {}), ("n/a", {})])
def test_a_cell_far_below_the_top_counts_as_one_at_the_top_does(late, kinds, tmp_path):
    (tmp_path / "a.csv").write_text("a,label\n" + "1,x\n2,y\n" * 20_000 + f"{late},x\n")
    assert fs.load_data(fs.Config(data={"source": str(tmp_path / "a.csv")})).tabular.categories == kinds


@pytest.mark.parametrize("suffix", ["csv.gz", "jsonl", "dta", "sav", "sas7bdat", "xpt"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    (path := tmp_path / f"rows.{suffix}").write_bytes(b"\x1f\x8b{ no table")
    with pytest.raises(fs.InputError, match=path.name):
        reading(path)


@pytest.mark.slow
def test_a_large_table_of_numbers_trains_and_predicts(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(60_000, 4))
    pd.DataFrame(x).add_prefix("x").assign(label=(x[:, 0] > 0) * 1).to_csv(path := tmp_path / "a.csv", index=False)
    assert main(["train", "--data.source", str(path), "--stop.updates", "200", "--out", str(tmp_path / "run")]) == 0
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), str(path)]) == 0
    assert np.mean(np.array(capsys.readouterr().out.split()[1:], int) == (x[:, 0] > 0)) > 0.95


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        *((pd.Series(["é ", None, "1.0"], dtype=kind), ["é ", "", "1.0"]) for kind in (None, object, "string[python]")),
        (pd.Series(["a", 1.0, True], dtype=object), ["a", "1", "True"]),
        (pd.array([True, None, False]), ["True", "", "False"]),
        (pd.Categorical([3.0, None, 1.5]), ["3", "", "1.5"]),
        (pd.to_datetime(["2020-01-02", None, "2020-01-02"]), ["2020-01-02 00:00:00", "", "2020-01-02 00:00:00"]),
    ],
)
def test_a_frames_column_is_written_as_text_whatever_its_type(column, cells):
    frame = pd.DataFrame({"x": column, "label": [0, 1, 0]}).set_axis([5, 5, 2])
    assert fs.from_frame(frame).train.cells["x"].tolist() == cells
