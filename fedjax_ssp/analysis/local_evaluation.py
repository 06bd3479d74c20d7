"""Scores a finished model on data that this machine holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_ssp.analysis import folders, language, new_rows, settings
from fedjax_ssp.analysis.evaluate import EVALUATE, Evaluation
from fedjax_ssp.analysis.flows import left_out_at
from fedjax_ssp.analysis.local_ask import MAX_SITES, LocalAsk, all_rows_of, by_site, site_names
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.disclosure import lone_files, rehearsal
from fedjax_ssp.disclosure.scores import findings_on_scores
from fedjax_ssp.disclosure.subgroups import findings_on_subgroups
from fedjax_ssp.models.trained import TrainedModel


def evaluate_file(model: TrainedModel, path: Path, overrides: Mapping[str, Any], out: Path | None) -> Evaluation:
    """Score a finished model on a file or a folder. `overrides` are the keys that say how to read it."""
    if model._is_language_model:
        return language.evaluate(model, path, overrides, out)
    return evaluate(model, settings.for_validation(model, overrides, path), None, out)


def evaluate(model: TrainedModel, config: Config, given: Dataset | Frames | None, out: Path | None) -> Evaluation:
    """Score a finished model on labelled rows."""
    folders.require_free(out, folders.VALIDATION)
    data, left_out = new_rows.read_for(model, given, config)
    min_cell_size = rehearsal.min_cell_size_at_sites(config)
    sites = {site: TestRows(rows, {}, min_cell_size) for site, rows in rehearsal.sites_in(data).items()}
    labelled = {site: rows.labelled(model) for site, rows in sites.items()}
    at_real_sites = findings_on_scores(labelled)
    at_real_sites += findings_on_subgroups({site: rows.subgroups(labelled[site]) for site, rows in sites.items()})
    at_real_sites += lone_files.read_alone(data, config, lambda *site: new_rows.read_for(model, None, *site))[1]
    test = all_rows_of(data)
    by_name = {
        site: rows._replace(left_out=left_out_at(site, data, model._encoding, config))
        for site, rows in by_test_site(test).items()
    }
    return EVALUATE.run(LocalAsk(model, out, by_name, at_real_sites, TestRows(test, left_out)), config)


def by_test_site(test: OwnRows) -> dict[str, TestRows]:
    """Return the test rows of each site, or nothing if there are too many sites to list."""
    names = site_names(test)
    if len(names) > MAX_SITES:
        return {}
    return {name: TestRows(rows) for name, rows in by_site(test, names).items()}
