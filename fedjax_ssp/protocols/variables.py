"""Gives each analysis of a plan only the shared derived variables that it uses."""

import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fedjax_ssp.config import Config, changed_keys, given_keys
from fedjax_ssp.config.whole import validate
from fedjax_ssp.inputs.text import column_name, column_names

if TYPE_CHECKING:
    from fedjax_ssp.protocols.plan import PlannedAnalysis

_DERIVE = "data.derive"
_log = logging.getLogger(__name__)


def without_unused_variables(analyses: list["PlannedAnalysis"], shared: Mapping[str, Any]) -> list["PlannedAnalysis"]:
    """Return the analyses without those variables, whose columns a site would otherwise read, or refuse, for nothing.

    A regression and the evaluations of its model keep the same variables, since the model brings them along.
    """
    used: dict[str, set[str]] = {}
    for analysis in analyses:
        used.setdefault(analysis.of or analysis.name, set()).update(_used_variables(analysis.config))
    unused = [name for name in shared.get(_DERIVE, {}) if not any(column_name(name) in own for own in used.values())]
    if unused:
        _log.warning("data.derive: no analysis uses %s.", ", ".join(unused))

    def narrowed(analysis: "PlannedAnalysis") -> "PlannedAnalysis":
        idle = set(column_names(shared.get(_DERIVE, {}))) - used[analysis.of or analysis.name]
        derive = {name: text for name, text in analysis.config.data.derive.items() if column_name(name) not in idle}
        if analysis.run or derive == analysis.config.data.derive:
            return analysis
        keys = analysis.keys | {_DERIVE: derive} if _DERIVE in analysis.keys else analysis.keys
        return analysis._replace(keys=keys, config=validate(given_keys(analysis.config) | {_DERIVE: derive}))

    return [*map(narrowed, analyses)]


def _used_variables(config: Config) -> set[str]:
    found = config.expressions
    if not config.data.features:  # then every variable is a feature
        return set(found.variables)
    named = [name for key, value in changed_keys(config).items() if key != _DERIVE for name in _texts_in(value)]
    named += [config.data.label_column, *(name for part in found.of_model + found.conditions for name in part.columns)]
    return set(found.variables.used_by(column_names(named)))


def _texts_in(value: Any) -> Iterator[str]:
    """Yield whatever may name a column in a key's value: a text, a list's items or a table's keys."""
    for item in value if isinstance(value, list | tuple | dict) else [value]:
        if isinstance(item, str):
            yield item.partition("=")[0]  # as in stage=3
