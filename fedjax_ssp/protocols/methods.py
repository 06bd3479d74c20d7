"""The methods of a protocol in words, from its configs and from what its analyses have found out."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.studies import DESCRIBE, REGRESSION
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.protocols.record import AnalysisRecord, Record

_MODELS = {
    "linear": "a linear regression",
    "logistic": "a logistic regression",
    "poisson": "a Poisson regression",
    "cox": "a Cox proportional hazards model",
}


def outcome(config: Config) -> str | None:
    """Return an analysis's outcome as the plan spells it, or None if it names none."""
    if formula := config.expressions.formula:
        event, time = formula.outcome.text, formula.time and formula.time.text
    elif "label_column" in config.data.model_fields_set:
        event, time = config.data.label_column, config.data.time_column
        if not time and column_name(event) == column_name(config.data.by or ""):  # it only stands in for a label
            return None
    else:
        return None
    if config.data.positive:
        event += f" = {_listed(config.data.positive, 'or')}"
    return f"{event}, at the time in {time}" if time else event


def methods(record: Record, sites: Sequence[str], summaries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return a paragraph on the sites and the cohort, and one on the analyses. `summaries` are by analysis."""
    configs = [analysis.config for analysis in record.analyses]
    shared = [criterion for criterion in configs[0].data.where if all(criterion in c.data.where for c in configs)]
    setting = [_setting(record.is_served, sites, configs)]
    if shared:
        setting.append(f"Rows were eligible if they met {_listed(shared)}.")
    definitions = dict.fromkeys(f"{name} = {text}" for c in configs for name, text in c.data.derive.items())
    if definitions:
        setting.append(f"These variables were derived: {'; '.join(definitions)}.")
    analyses = [_analysis(analysis, shared, summaries.get(analysis.name, {})) for analysis in record.analyses]
    return [" ".join(setting), " ".join(analyses)]


def _setting(is_served: bool, sites: Sequence[str], configs: Sequence[Config]) -> str:
    where = f" at {len(sites)} site{'s' * (len(sites) != 1)}" if sites else ""
    if not is_served:
        return f"This is a rehearsal: the analyses ran on one machine, with all the rows{where.replace(' at', ' of')}."
    smallest = min(config.privacy.smallest_cell for config in configs)
    text = (
        f"The data stayed{where}, each of which approved the protocol and sent only summaries. A site with a count of "
        f"1 to {smallest - 1} people rounded its counts to multiples of {smallest}."
    )
    fits = [config for config in configs if config.is_exact_fit]
    if fits and all(config.privacy.secure_sum for config in fits):
        text += " The sums that fit the regressions were combined by secure aggregation."
    return text


def _analysis(analysis: AnalysisRecord, shared: Sequence[str], summary: Mapping[str, Any]) -> str:
    config = analysis.config
    if analysis.kind == DESCRIBE.name:
        sentences = _description(config)
    elif analysis.kind == REGRESSION.name:
        sentences = _regression(config, summary)
    else:
        model = f"the model of \u201c{analysis.of}\u201d" if analysis.of else "a model that was fitted elsewhere"
        sentences = [f"scored {model}{_scoring(config)}."]
    if own := [criterion for criterion in config.data.where if criterion not in shared]:
        sentences.append(f"It was restricted to the rows with {_listed(own)}.")
    if config.runtime.sites:
        sentences.append(f"It used the data of {_listed(config.runtime.sites)}.")
    if not analysis.is_finished:
        sentences.append("It is not finished.")
    return f"\u201c{analysis.name}\u201d {' '.join(sentences)}"


def _description(config: Config) -> list[str]:
    by = config.data.by
    sentences = [f"described the cohort{f' by {by}' if by else ''}."]
    if config.data.time_column:
        compared = ", and compared by a log-rank test that is stratified by site" if by else ""
        sentences.append(f"Survival was estimated by the Kaplan\u2013Meier method from rounded counts{compared}.")
    return sentences


def _regression(config: Config, summary: Mapping[str, Any]) -> list[str]:
    keys = config.model
    family = summary.get("family", keys.family)
    terms = _listed(config.data.features) if config.data.features else "all the other columns"
    model = f"with the formula {keys.formula}" if keys.formula else f"of {outcome(config) or 'label'} on {terms}"
    strata = ", stratified by site," if family == "cox" and summary.get("devices", 0) > 1 else ""
    fit = (
        f"a ridge penalty of {keys.ridge:g}" if keys.ridge else "maximum partial likelihood" if family == "cox" else ""
    )
    fit = fit or ("least squares" if family == "linear" else "maximum likelihood")
    sentences = [f"was {_MODELS.get(str(family), 'a regression')}{strata} {model}, fitted by {fit}."]
    if config.data.bins:
        sentences.append(f"Each numeric column was a linear spline of up to {config.data.bins} pieces.")
    if keys.offset:
        sentences.append(f"Its offset was {keys.offset}.")
    if keys.weights:
        sentences.append(f"Rows were weighted by {keys.weights}.")
    if keys.propensity:
        sentences.append(
            "Rows were weighted by the stabilised inverse probability of their treatment, from the logistic regression "
            f"{keys.propensity}."
        )
    missing = "Missing values had terms of their own" if keys.missing_values == "mark" else "It used complete cases"
    robust = ", and standard errors were robust" if summary.get("standard_errors") == "robust" else ""
    sentences.append(f"{missing}{robust}.")
    if keys.site_estimates:
        sentences.append(f"Each site also estimated {_listed(keys.site_estimates)} by itself.")
    if config.data.test_where or config.data.test_share:
        rows = f"the rows with {config.data.test_where}" if config.data.test_where else ""
        sentences.append(f"It was tested on {rows or f'a random {config.data.test_share:.0%}'}{_scoring(config)}.")
    if config.eval.leave_site_out:
        sentences.append("It was validated by leaving out each site in turn.")
    return sentences


def _scoring(config: Config) -> str:
    by = f", also by {config.data.by}" if config.data.by else ""
    threshold = config.eval.threshold
    return by + ("" if threshold is None else f", with sensitivity and specificity at a risk of {threshold:g}")


def _listed(items: Sequence[str], conjunction: str = "and") -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
