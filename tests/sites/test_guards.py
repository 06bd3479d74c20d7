"""A site against a coordinator that misbehaves, and a coordinator against a site that does."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.config import flatten
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import Summary, read_summary
from fedjax_ssp.errors import Declined
from fedjax_ssp.net import wire
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.site.data import SiteData
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from fedjax_ssp.sites.site.policy import Policy
from tests.deploy.test_messages import JSON
from tests.helpers import write
from tests.sites.federation import KEYS, TABLES, site_state

SERVED = fs.load_config(None, KEYS | {"runtime.engine": "sites"})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "os:system") for key in ("model.name", "model.loss", "method.name")),
        *((key, ["os:system"]) for key in ("model.metrics", "data.augment")),
        *((key, "/etc/passwd") for key in ("data.source", "data.test", "fleet.table", "model.start_from")),
        ("data.source", "tfds:huggingface:somebody/code"),
        ("runtime.module_folder", "/tmp"),
        ("model.pretrained", "somebody/model"),
        ("model.pretrained", "/etc"),
        ("model.options", {"weights": ["../secrets"]}),
    ],
)
def test_a_site_refuses_a_config_that_names_code_or_a_path(key, value):
    sections, (section, name) = for_sites(SERVED).model_dump(), key.split(".")
    sections[section][name] = value
    with pytest.raises(Declined, match=key):
        Policy().accept(json.dumps(sections))


def test_a_site_accepts_what_it_has_allowed_and_no_path_is_sent(tmp_path):
    (tmp_path / "there/bert").mkdir(parents=True), (tmp_path / "here/bert").mkdir(parents=True)
    config = SERVED.replace(
        model={"loss": "mine:loss", "pretrained": str(tmp_path / "there/bert"), "start_from": "earlier"},
        runtime={"module_folder": "."},
    )
    sent = for_sites(config)
    assert not any("/" in str(value) for value in flatten(sent).values())
    accepted = Policy(allowed=("mine:loss", str(tmp_path / "here/bert"))).accept(sent.model_dump_json())
    assert accepted.model.pretrained == str(tmp_path / "here/bert")
    with pytest.raises(Declined, match=r"data\.label_column"):
        Policy(data=fs.Config(data={"label_column": "ward"}).data).accept(for_sites(SERVED).model_dump_json())


@pytest.mark.parametrize("kind", ["work", "finish", "_save", "__init__", None])
def test_a_site_follows_no_order_out_of_turn(kind, tmp_path):
    site = SiteEndpoint(site_state(tmp_path, tmp_path / "none.csv"))
    with pytest.raises(fs.RunError, match="out of turn"):
        site.answer(wire.encode({"call": 0, "kind": kind, "arguments": {}}))


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("site") / "north.csv", TABLES["north"].to_csv(index=False))
    return json.dumps(SiteData(Path(path), b"secret").split(SERVED, Policy().consent(), 0).summary())


@given(st.data())
def test_a_summary_is_refused_or_does_no_harm(summary, data):
    fields = node = json.loads(summary)
    while True:
        place = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[place], list | dict) and node[place] and data.draw(st.booleans())):
            break
        node = node[place]
    node[place] = data.draw(JSON)
    try:
        encoding = agree({"true": read_summary(summary), "false": read_summary(json.dumps(fields))}, SERVED.data)[
            1
        ].encoding
    except ValueError as error:
        assert isinstance(error, fs.InputError) or "summary" in str(error).lower() or "validation" in str(error)
    else:
        assert np.isfinite([*encoding.arrays.mean, *encoding.arrays.deviation]).all()


def test_a_coordinator_cannot_have_a_row_told_as_the_header(tmp_path):
    rows = "".join(f"patient {at},{40 + at}.5,{'ab'[at % 2]}\n" for at in range(30))
    path, config = (
        Path(write(tmp_path / "rows.csv", "name,age,ward\n" + rows)),
        SERVED.replace(data={"label_column": "patient 3"}),
    )
    with pytest.raises(fs.InputError, match="looks like a row") as caught:
        SiteData(path, b"secret").split(config, Policy().consent(), 0)
    assert not isinstance(caught.value, Declined)


@pytest.mark.parametrize("labels", [[None], [[1]], [], ["a", 1]])
def test_labels_of_no_one_kind_are_refused(summary, labels):
    fields = Summary(*json.loads(summary))._replace(labels=labels)
    with pytest.raises(ValueError, match="no file has"):
        read_summary(json.dumps(fields))
