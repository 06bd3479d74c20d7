"""A site reads its table for a study before the approval, to find out whether the answers could expose people.

The study is then answered from the very rows that were read here. If they could not be read, it is not answered.
"""

from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.load import is_a_table
from fedjax_ssp.data.tables.missing import columns_named
from fedjax_ssp.disclosure.differencing import DamagedHistory, Footprint
from fedjax_ssp.disclosure.groups import groups_in
from fedjax_ssp.disclosure.limits import folds_concern
from fedjax_ssp.disclosure.review import Review, review_description, review_evaluation, review_file
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.disclosure.studies import DESCRIBE, EVALUATE, TRAIN
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.disclosure.wording import ShownStudy, approval_text
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs.text import column_name, column_names
from fedjax_ssp.setup.default_model import with_model_for_data
from fedjax_ssp.sites.site.state import SiteState

UNSEEN_EXPRESSIONS = (
    "The study has filters, derived variables or formulas that this site's --config does not have. They are listed "
    "below. Check that none picks out a few people, as bmi * (age != 77) would."
)
UNCHECKED_COLUMNS = (
    "This site's policy forbids some columns, but nothing can keep its own trainer from reading them. Check its code."
)


class Proposal(NamedTuple):
    """A study that the coordinator has asked for, and that the site's policy accepts."""

    kind: StudyName
    config: Config
    place: int = 0  # among the sites, which decides the rows that are held out
    earlier: Encoding | None = None  # of an older run that is being continued


class Findings(NamedTuple):
    """What a site has found in its own table for a study."""

    review: Review = Review()
    footprints: tuple[Footprint, ...] = ()  # to remember, before an answer leaves
    columns: list[str] | None = None  # the features, or None if the data is no table
    table: SiteTable | None = None  # the rows of a description
    file: SiteFile | None = None  # the rows of a regression or of a training run
    error: InputError | None = None  # why the table cannot be read for the study


def review_study(state: SiteState, proposal: Proposal) -> Findings:
    """Read and review the table. An error is returned, since the coordinator must not learn it before the approval."""
    try:
        with as_input_error(f"{state.data.path}: cannot be read for this study"):
            return _review(state, proposal)
    except DamagedHistory:
        raise
    except InputError as error:
        return Findings(error=error)


def concerns_about(state: SiteState, proposal: Proposal, findings: Findings) -> list[str]:
    """Return why a study cannot be approved automatically."""
    concerns = findings.review.concerns(state.policy.allow_small_cells)
    concerns += filter(None, [folds_concern(proposal.config)])
    if state.trainer and (state.policy.forbidden_columns or state.policy.only_columns):
        return [*concerns, UNCHECKED_COLUMNS]
    return [*concerns, UNSEEN_EXPRESSIONS] if state.policy.unseen_expressions(proposal.config) else concerns


def study_in_words(state: SiteState, proposal: Proposal, findings: Findings) -> str:
    """Return the text that the officer approves."""
    study = as_shown(state, proposal, findings)
    return approval_text(study.kind, study.config, state.coordinator, study.columns, study.rare_levels)


def as_shown(state: SiteState, proposal: Proposal, findings: Findings) -> ShownStudy:
    """Return what an approval says of one study."""
    config = with_model_for_data(proposal.config, None if findings.error else findings.columns is not None)
    if findings.error:
        used = f"none yet, since the table cannot be read for it. {' '.join(str(findings.error).split())}"
    elif config.model.trainer:
        used = f"whatever this site's own trainer reads{f' ({state.trainer.origin})' if state.trainer else ''}"
    elif findings.columns is not None:
        used = ", ".join(columns_used(findings.columns, config))
    elif config.data.text_column:
        used = f"the examples in {state.data.path}, with the texts in {config.data.text_column}"
    else:
        used = f"the examples in {state.data.path}"
    return ShownStudy(proposal.kind, config, used, findings.review.rare_levels)


def columns_used(features: list[str] | None, config: Config) -> list[str]:
    """Return the columns of the site's own table that a study reads, with those behind its expressions."""
    if not features:
        return []
    expressions = config.expressions
    named = [*features, *column_names([config.data.label_column, config.data.time_column, config.data.by])]
    return expressions.variables.raw_columns([*named, *expressions.raw_columns])


def _review(state: SiteState, proposal: Proposal) -> Findings:
    kind, config = proposal.kind, proposal.config
    if not is_a_table(state.data.path, config):
        return _without_a_table(state, kind)
    if kind == TRAIN.name and config.privacy.level == "example":  # whose noise covers any difference of one person
        return Findings(columns=state.data.read(config, state.consent()).tabular.names)
    if kind == DESCRIBE.name:
        return _review_description(state, config)
    if kind == EVALUATE.name:
        return _review_evaluation(state, config)
    return _review_split(state, proposal)


def _review_description(state: SiteState, config: Config) -> Findings:
    table = _as_described(state, config)
    review = review_description(table, config, state.history, state.secret)
    return Findings(review, _footprints(review), table.data.tabular.names, table=table)


def _as_described(state: SiteState, config: Config) -> SiteTable:
    data = _table(state, DESCRIBE.name, config)
    return SiteTable(data, np.arange(len(data.train.y)), config, config.privacy.smallest_cell)


def _review_evaluation(state: SiteState, config: Config) -> Findings:
    """Only the model settles how the rows are read. They are reviewed again, and remembered, once it has come."""
    config = _without_other_missing_codes(config)
    data = _table(state, EVALUATE.name, config)
    subgroups = []
    if config.data.by:  # without a model, only a description reads that column
        table = _as_described(state, config)
        scored, described = data.tabular.row_identities, table.data.tabular.row_identities
        assert scored is not None and described is not None
        subgroups = [np.flatnonzero(np.isin(scored, described[rows])) for rows in groups_in(table).values()]
    return Findings(review_evaluation(data, subgroups, config, state.history, state.secret), (), data.tabular.names)


def _table(state: SiteState, kind: StudyName, config: Config) -> Dataset:
    data = state.data.read(config, state.consent(), describes=kind == DESCRIBE.name)
    if not data.is_table:
        raise _only_for_tables(state, kind)
    return data


def _review_split(state: SiteState, proposal: Proposal) -> Findings:
    kind, config, place, earlier = proposal
    consent = state.consent()
    files = [state.data.split(config, consent, place)]
    if earlier and kind == TRAIN.name:  # an older run trains by its own rules, but its summary may follow today's
        files.append(state.data.split(config, consent, place, earlier))
    if not all(file.is_table for file in files):
        return _without_a_table(state, kind)
    reviews = [review_file(file, config, state.history, state.secret) for file in files]
    differences = tuple(dict.fromkeys(sentence for review in reviews for sentence in review.differences))
    review = reviews[0]._replace(differences=differences)
    return Findings(review, _footprints(*reviews), files[0].table.columns, file=files[-1])


def _footprints(*reviews: Review) -> tuple[Footprint, ...]:
    return tuple(review.footprint for review in reviews if review.footprint)


def _without_other_missing_codes(config: Config) -> Config:
    """Drop the codes of columns that a model does not use. It was trained on another table, so these may be absent."""
    missing = config.data.missing
    if not isinstance(missing, dict):
        return config
    used = columns_used(column_names(config.data.features), config)
    unused = set(columns_named(missing)) - set(used)
    kept = {column: codes for column, codes in missing.items() if column_name(column) not in unused}
    return config.model_copy(update={"data": config.data.model_copy(update={"missing": kept})})


def _without_a_table(state: SiteState, kind: StudyName) -> Findings:
    """Only training takes other data, such as images or texts. The rules against differencing are about tables."""
    if kind != TRAIN.name:
        raise _only_for_tables(state, kind)
    return Findings()


def _only_for_tables(state: SiteState, kind: StudyName) -> InputError:
    return InputError(f"{state.data.path}: {kind} is for tables")
