"""Runs the analyses of a plan that are not finished yet, on local files or at the sites."""

import datetime
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedjax_ssp.analysis import local, local_description, local_evaluation
from fedjax_ssp.config import KEYS, changed_keys, load_config
from fedjax_ssp.data.sources.load import device_tables
from fedjax_ssp.disclosure.rehearsal import log_findings
from fedjax_ssp.disclosure.studies import DESCRIBE, REGRESSION
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.paths import file_digest, local_path
from fedjax_ssp.net import wire
from fedjax_ssp.protocols.page import write_protocol_report
from fedjax_ssp.protocols.plan import Plan, PlannedAnalysis, naming, read_plan
from fedjax_ssp.protocols.preflight import require_columns_and_terms
from fedjax_ssp.protocols.record import AnalysisRecord, Record
from fedjax_ssp.storage.folder import locked, refuse_links
from fedjax_ssp.storage.saved_model import load_model

if TYPE_CHECKING:  # a rehearsal needs no extra
    from fedjax_ssp.sites.coordinator.session import ServerAddress

_log = logging.getLogger(__name__)


def run_protocol(path: Path, out: Path, server: "ServerAddress | None") -> dict[str, Path]:
    """Run or continue the plan in `path`, and write its report. Return each analysis's folder."""
    plan = read_plan(path, is_served=server is not None)
    new = Record(heading=plan.heading, is_served=plan.is_served, analyses=[*map(_record_of, plan.analyses)])
    with locked(out):
        refuse_links([out / analysis.name for analysis in plan.analyses])
        record = new.continuing(out)
        _require_current(plan, record)
        if server is None:
            pairs = zip(plan.analyses, record.analyses, strict=True)
            require_columns_and_terms([analysis for analysis, progress in pairs if not progress.is_finished])
        record.write(out)
        try:
            if server is None:
                descriptions = [analysis.config for analysis in plan.analyses if analysis.kind == DESCRIBE.name]
                must_round = local_description.sites_that_round(descriptions)
                _run_each(plan, record, out, lambda analysis: _rehearse(analysis, out, must_round))
            elif not record.is_closed:
                from fedjax_ssp.protocols.served import at_sites

                with at_sites(plan, record, out, server) as ask_sites:
                    _run_each(plan, record, out, ask_sites)
        except (InputError, RunError):
            if record.has_results:
                with suppress(InputError, RunError):  # which would hide why the protocol has stopped
                    write_protocol_report(out)
            raise
        write_protocol_report(out)
    return {analysis.name: out / analysis.name for analysis in plan.analyses}


def _require_current(plan: Plan, record: Record) -> None:
    if datetime.date.today() <= plan.heading.expires or all(analysis.is_finished for analysis in record.analyses):
        return
    expired = f"expires: the plan has expired, on {plan.heading.expires}"
    if plan.is_served:
        raise InputError(f"{expired}. With a later date, the sites must approve it anew.")
    log_findings([f"Every site would refuse. {expired}."])


def _run_each(plan: Plan, record: Record, out: Path, run: Callable[[PlannedAnalysis], None]) -> None:
    for number, (analysis, progress) in enumerate(zip(plan.analyses, record.analyses, strict=True), 1):
        place = f"Analysis {number} of {len(plan.analyses)}, {analysis.name}"
        if progress.is_finished and (out / analysis.name).is_dir():
            _log.info("%s, is finished already.", place)
            continue
        _log.info("%s.", place)
        with naming(f"analysis {analysis.name}"):
            run(analysis._replace(model=load_model(out / analysis.of)) if analysis.of else analysis)
        progress.is_finished = True
        record.write(out)


def _rehearse(analysis: PlannedAnalysis, out: Path, must_round: set[str]) -> None:
    folder = out / analysis.name
    if analysis.kind == DESCRIBE.name:
        local_description.describe(analysis.config, None, folder, must_round)
    elif analysis.kind == REGRESSION.name:
        local.fit(analysis.config, None, folder)
    else:
        assert analysis.model and analysis.source
        local_evaluation.evaluate_file(
            analysis.model, local_path(analysis.source, "data.source"), analysis.keys, folder
        )


def _record_of(analysis: PlannedAnalysis) -> AnalysisRecord:
    config = analysis.config
    keys = {
        key: value
        for key, value in changed_keys(config).items()
        if key == "runtime.sites" or (KEYS[key].in_approval and KEYS[key].holds != "path")
    }
    return AnalysisRecord(
        name=analysis.name,
        kind=analysis.kind,
        keys=json.loads(json.dumps(keys)),  # as they are when they are read back
        of=analysis.of,
        model=wire.digest(wire.arrays(analysis.model._variables)) if analysis.model else None,
        data=[] if config.is_served else _digests(analysis.source, config.data.test),
    )


def _digests(*sources: str | None) -> list[str]:
    """Return the digests of the tables on this machine that a rehearsal reads."""
    files: list[Path] = []
    for source in filter(None, sources):
        if Path(source).is_file():
            files.append(Path(source))
        elif Path(source).is_dir():
            files += (device_tables(load_config(None, {"data.source": source})) or {}).values()
    return [file_digest(file) for file in files]
