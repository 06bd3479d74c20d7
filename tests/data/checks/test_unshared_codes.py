"""A code that only one site names is pointed out, unless it is just the rare side of a yes-or-no column."""

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs


@pytest.mark.parametrize(
    ("own", "others", "is_pointed_out"),
    [(["low", "high"], ["low"], False), (["l", "h"], ["low"], True), (["low", "h"], ["low", "high"], True)],
)
def test_a_code_of_one_site(own, others, is_pointed_out, tmp_path):
    for site, codes in {"a": own, "b": others, "c": others}.items():
        pressure = np.resize(codes, 60).astype(object)
        pressure[0] = "high"  # one person, so only a site with more of them may name it
        rows = pd.DataFrame({"pressure": pressure, "ill": np.resize(["no", "no", "yes"], 60)})
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
    config = fs.load_config(None, {"data.source": str(tmp_path), "data.label_column": "ill"})
    fs.describe(config=config, out=tmp_path / "table")
    assert ("has codes that no other site names" in (tmp_path / "table/report.html").read_text()) == is_pointed_out
