"""The analyses on data that this machine holds. Each device answers for itself, as a site would."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import folders, new_rows, settings
from fedjax_ssp.analysis.description import DESCRIPTION, Described
from fedjax_ssp.analysis.likelihoods import DERIVATIVES
from fedjax_ssp.analysis.regression import ROWS_A_TERM, Regression, is_too_small
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.analysis.validation import VALIDATION, Validation
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Reading, natural_order
from fedjax_ssp.data.federated import federate
from fedjax_ssp.data.frames import Frames
from fedjax_ssp.data.sources import device_tables, find_data, read_data
from fedjax_ssp.data.table_question import OwnRows
from fedjax_ssp.errors import InputError
from fedjax_ssp.features import refuse_use
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.question import Holder
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.run import Result

_SMALL_SITES, _MAX_SITES = "small sites together", 1000
_log = logging.getLogger(__name__)


def whole(data: Dataset, smallest_cell: int = 1) -> OwnRows:
    return OwnRows(data, np.arange(len(data.train.y)), rarest=smallest_cell)


def describe(
    config: Config, given: Dataset | Frames | None, out: Path | None
) -> tuple[Described, list[dict[str, Any]]]:
    """Each file of a folder is read by itself, so that one which differs is described and not refused."""
    config = settings.for_description(config)
    folders.require_free(out, folders.DESCRIPTION)

    def read(keys: dict[str, Any]) -> OwnRows:
        data = read_data(given, with_keys(config, keys), Reading(describes=True))
        if not data.is_table or isinstance(given, Dataset):
            raise InputError("describe: is for tables, and for what from_frame returns")
        return whole(data, config.privacy.smallest_cell)

    if given is None and not config.data.device_column and (files := device_tables(config)):
        sites = {name: read({"data.source": str(path)}) for name, path in files.items()}
    else:
        every = read({})
        sites = _by_device(every) or {ALL: every}
        if len(small := [name for name, own in sites.items() if own.people.are_few(own.rows >= 0)]) > 1:
            sites[_SMALL_SITES] = every._replace(rows=np.concatenate([sites.pop(name).rows for name in small]))
    described = DESCRIPTION.put({name: Holder(own) for name, own in sites.items()}, config.data, config.data)
    return described, folders.finish_description(described, config, out)


def fit(config: Config, given: Dataset | Frames | None, out: Path | None) -> Result:
    config = settings.for_newton(config)
    if not (data := find_data(given, config)).is_table:
        raise InputError("method.name: newton names its terms by a table's columns. Give a table, or from_frame.")
    names = data.device_names() or [*map(str, range(config.data.devices or 1))]
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {data.origin} names {len(names)} devices")
    refuse_use(with_keys(config, {"data.devices": len(names)}), "newton")
    spread = federate(data, config.data, np.ones(len(names)), config.seed, False, {})
    log_columns(spread.encoding)
    regression = Regression(config, spread, names, data.digest(), out)
    parts = np.split(spread.rows, spread.offsets[1:])
    holders = {
        name: Holder(regression.design.sample(OwnRows(data, rows))) for name, rows in zip(names, parts, strict=True)
    }
    if len(names) > 1 and (small := [name for name, one in holders.items() if is_too_small(one.training)]):
        _log.warning(
            "As real sites, these would refuse, with under %d rows a term: %s.", ROWS_A_TERM, ", ".join(small[:12])
        )

    def validate(model: TrainedModel) -> Validation:
        if data.test:
            return _validated(model, whole(replace(data, train=data.test)))
        return _validated(model, OwnRows(data, np.setdiff1d(np.arange(len(data.train.y)), spread.rows)))

    return regression.run(lambda point: DERIVATIVES.put(holders, point, regression.design), validate, {})


def evaluate(model: TrainedModel, config: Config, given: Dataset | Frames | None, out: Path | None) -> dict[str, Any]:
    folders.require_free(out, folders.VALIDATION)
    return folders.finish_validation(_validated(model, whole(new_rows.read_for(model, given, config))), out)


def _validated(model: TrainedModel, own: OwnRows) -> Validation:
    """One holder has all the rows, so that the whole's scores are exact."""
    sites = {name: Holder(held_out=part) for name, part in _by_device(own, or_none=True).items()}
    of_sites = VALIDATION.put(sites, model, model._encoding).sites
    return VALIDATION.put({ALL: Holder(held_out=own)}, model, model._encoding)._replace(sites=of_sites)


def _by_device(own: OwnRows, or_none: bool = False) -> dict[str, OwnRows]:
    if own.data.train.device is None:
        return {}
    devices = own.data.train.device[own.rows]
    if len(names := natural_order(np.unique(devices).tolist())) <= _MAX_SITES:
        return {name: own._replace(rows=own.rows[devices == name]) for name in names}
    if not or_none:
        raise InputError(f"describe: takes up to {_MAX_SITES:,} sites, but {own.data.origin} names {len(names):,}")
    return {}
