"""The same rows, in each mix of codes, words and value labels, give one result locally and served, or one refusal."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import local_description, settings
from fedjax_ssp.data.checks.mismatches import value_mismatches
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.policy import Policy
from tests.sites.federation import SOON, Federation, in_background

LABELS = {"sex": {1: "Male", 2: "Female"}, "stage": {1: "Low", 2: "Mid", 3: "High"}, "death": {0: "Alive", 1: "Dead"}}
FILES = {"codes": "codes.csv", "words": "words.csv", "stata": "stata.dta", "spss": "spss.sav"}
MIXES = [list(mix) for size in (2, 3, 4) for mix in itertools.combinations(FILES, size)]
NEWTON = {"method.name": "newton"}
FIT = NEWTON | {"data.label_column": "death", "data.features": ["age", "sex", "stage"], "data.categories": ["stage"]}
TABLE = {"data.label_column": "death", "data.time_column": "days", "data.by": "sex", "data.features": ["age", "stage"]}
TRAIN = {"data.label_column": "death", "data.features": ["age", "sex", "stage"], "model.name": "linear"}


def rows_of(site):
    rng = np.random.default_rng(list(FILES).index(site))
    rows = pd.DataFrame({"age": rng.normal(60, 9, 300).round(1), "days": rng.integers(1, 900, 300)})
    rows = rows.assign(sex=rng.integers(1, 3, 300), stage=rng.integers(1, 4, 300))
    return rows.assign(death=(rng.random(300) < 0.2 + 0.1 * rows.stage - 0.05 * rows.sex).astype(int))


def save(rows, path, labels=LABELS):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".csv":
        (rows.replace(labels) if path.stem == "words" else rows).to_csv(path, index=False)
    else:
        write = pyreadstat.write_dta if path.suffix == ".dta" else pyreadstat.write_sav
        write(rows, str(path), variable_value_labels=labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`mixed` has a site in each format. `alike` has the same rows, all with their labels."""
    folder = tmp_path_factory.mktemp("codings")
    for site, file in FILES.items():
        save(rows_of(site), folder / "mixed" / file)
        save(rows_of(site), folder / "alike" / f"{site}.dta")
    return folder


@pytest.fixture(scope="module")
def sites(folder):
    federation = Federation(folder / "federation", *FILES)
    policy = Policy(auto_approved=["describe", "newton", "train", "evaluate"], allow_small_cells=True)
    standing = {}
    for site, file in FILES.items():
        paths = federation.folder / f"{site}.invitation", federation.folder / site, folder / "mixed" / file
        standing[site] = in_background(join.join, join.Joining(*paths, policy=policy, stays=True))
    yield analyses.ServerAddress(federation.authority.folder, federation.address), federation
    federation.dismiss(standing)


def config(keys, source=None, mix=()):
    return fs.load_config(None, keys | {"runtime.sites": list(mix)} | ({"data.source": str(source)} if source else {}))


def estimates(result):
    return {row["term"]: pytest.approx((row["estimate"], row["std_error"]), rel=1e-4) for row in result.coefficients}


def figures(described):
    counts = [(row["group"], row["column"], row["level_label"], row["count"]) for row in described.rows]
    return counts, described.survival_notes


def table_keys(mix):
    """A site reads its events alone, so words and codes cannot share a curve by default."""
    return TABLE | ({"data.time_column": None} if "words" in mix else {})


def is_settled(mix):
    return mix != ["codes", "words"]


@pytest.mark.parametrize("mix", MIXES, ids="-".join)
def test_a_folder_is_described_as_if_every_file_had_the_labels(folder, mix):
    def described(source):
        return local_description.describe(config(table_keys(mix), folder / source, mix), None, None)

    if is_settled(mix):
        mixed = described("mixed")
        assert figures(mixed) == figures(described("alike")) and not mixed.findings
    else:
        with pytest.raises(fs.InputError, match=r"(?s)column \w+ has .* in site 'words', .* in site 'codes'.*--recode"):
            described("mixed")


@pytest.mark.slow
@pytest.mark.parametrize("mix", [mix for mix in MIXES if len(mix) != 3], ids="-".join)
def test_sites_fit_and_describe_as_the_folder_does(folder, sites, mix, tmp_path):
    server, _ = sites
    keys = table_keys(mix)
    studies = {
        "fit": lambda: analyses.fit(config(FIT, mix=mix), server, tmp_path / "fit"),
        "local fit": lambda: fs.train(config=config(FIT, folder / "mixed", mix)),
        "table": lambda: analyses.describe(config(keys, mix=mix), server, tmp_path / "table"),
    }
    if not is_settled(mix):
        for study in studies.values():
            with pytest.raises(fs.InputError, match=r"(?s)words.*codes.*No value label says which is which.*--recode"):
                study()
        return
    pooled = estimates(fs.train(config=config(FIT, folder / "alike", mix)))
    assert list(pooled)[-3:] == ["sex=female", "stage=mid", "stage=high"]
    for name in ("fit", "local fit"):
        result = studies[name]()
        assert {row["term"]: (row["estimate"], row["std_error"]) for row in result.coefficients} == pooled
        assert not result.summary.get("at_real_sites")
    alike = local_description.describe(config(keys, folder / "alike", mix), None, None)
    assert figures(studies["table"]()) == figures(alike)


@pytest.mark.slow
def test_sites_train_and_score_in_the_shared_labels(folder, sites):
    server, federation = sites
    model = federation.serve(TRAIN | {"stop.updates": 8}).result(SOON).model
    assert model._encoding.classes == ["Alive", "Dead"]
    assert [column.order for column in model._encoding.tabular.columns[1:]] == [
        ["male", "female"],
        ["low", "mid", "high"],
    ]

    model = fs.train(config=config(FIT | {"data.features": ["age", "stage"]}, folder / "alike")).model
    served = analyses.evaluate(model, settings.for_validation(model, {"data.by": "sex"}), [], server, None)
    for scores in (served, fs.evaluate(model, folder / "mixed", overrides={"data.by": "sex"})):
        everyone = pd.concat(map(rows_of, FILES))
        counts = {value: row["examples"] for value, row in scores["subgroups"].items()}
        assert counts == everyone.sex.map(LABELS["sex"]).value_counts().to_dict()
        assert scores["loss"] == pytest.approx(fs.evaluate(model, folder / "alike")["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"model.formula": "death ~ age", "data.where": ["sex == 'Female'"]}, "as in sex == 1"),
        ({"model.formula": "death ~ age + C(sex) + I(age * (sex == 'Female'))"}, "as in sex == 1"),
        ({"model.formula": "death ~ age", "data.time_column": "days", "data.positive": ["Dead"]}, "only bare codes"),
    ],
)
def test_a_rehearsal_says_what_a_site_with_bare_codes_cannot_read(folder, keys, refusal):
    result = fs.train(config=config(NEWTON | keys, folder / "mixed", ["codes", "stata"]))
    (finding,) = result.summary["at_real_sites"]
    assert finding.startswith("Site 'codes' would refuse") and refusal in finding


@pytest.mark.parametrize("run", [fs.train, fs.describe])
def test_labels_that_conflict_are_refused(folder, tmp_path, run):
    keys = {"data.label_column": "death", "data.features": ["age", "sex"]}
    shutil.copy(folder / "mixed" / "stata.dta", tmp_path)
    save(rows_of("spss"), tmp_path / "spss.sav", LABELS | {"sex": {1: "M", 2: "F"}})
    with pytest.raises(fs.InputError, match=r"(?s)code 1 for M in .*spss.*Male in .*stata.*levels = \{ sex = \[1, 2\]"):
        run(config=config(keys, tmp_path))

    save(rows_of("spss"), tmp_path / "spss.sav", LABELS | {"sex": {1: "Female", 2: "Male"}})
    shutil.copy(folder / "mixed" / "codes.csv", tmp_path)
    with pytest.raises(fs.InputError, match=r"its meaning in .*codes.* is unknown"):
        run(config=config(keys, tmp_path))


def test_a_column_behind_an_expression_has_one_unit(tmp_path):
    files = {site: tmp_path / f"{site}.csv" for site in ("kg", "lb")}
    for unit, path in files.items():
        rows = rows_of("codes")
        rows.assign(weight=[f"{age + 9:.1f} {unit}" for age in rows.age[::-1]]).to_csv(path, index=False)
    heavy = {"data.label_column": "death", "data.features": ["age"], "data.where": ["weight > 65"]}
    with pytest.raises(fs.InputError, match="reads the column weight, which at site 'lb' has another unit"):
        fs.describe(config=config(heavy, tmp_path))
    keys = config(heavy)
    summaries = {site: SiteFile(keys, str(path), 0, b"", Consent()).summary() for site, path in files.items()}
    assert "weight has another unit than kg" in value_mismatches(summaries, keys.data)["lb"]

    model = fs.train(config=config(NEWTON | {"model.formula": "death ~ age + log(weight)"}, files["kg"])).model
    assert len(model.predict(pd.read_csv(files["kg"]))) == 300
    with pytest.raises(fs.InputError, match="weight must be in kg, as in training"):
        model.predict(pd.read_csv(files["lb"]))
    with pytest.raises(fs.InputError, match="weight is in lb, but in training in kg"):
        fs.evaluate(model, files["lb"])


@pytest.mark.parametrize("typed", ["Female.", "\uff26emale"])
def test_a_cell_that_is_nearly_the_compared_text_is_refused(tmp_path, typed):
    rows = rows_of("words").replace(LABELS)
    rows.loc[3, "sex"] = typed
    rows.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(fs.InputError, match="line 5: sex must not be nearly 'Female'"):
        fs.train(config=config(NEWTON | {"model.formula": "death ~ I(sex == 'Female')"}, tmp_path / "rows.csv"))
