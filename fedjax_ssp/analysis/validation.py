"""A finished model's scores on rows that it has not seen: at each site, pooled, and by subgroup."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis.ask import Ask
from fedjax_ssp.analysis.pooled_scores import ROW_COUNTS, Answers, Pooling, without
from fedjax_ssp.analysis.site_scores import CALIBRATION, NO_VALUE, SCORE, LineRequest, TestRows
from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.codings import Coding, level_of, require_one_coding, shared_labels
from fedjax_ssp.data.tables.levels import listed_levels
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.scoring.calibration import LineSums
from fedjax_ssp.scoring.tally import Row

__all__ = ["SCORE", "TestRows", "Validation", "table_of", "validate"]


class Validation(NamedTuple):
    """A model's scores."""

    scores: Row  # of all the sites together
    sites: dict[str, Row]
    curves: dict[str, Any]  # for the report

    @property
    def tables(self) -> dict[str, list[Row]]:
        """The rows of each CSV file, by its name without the ending."""
        tables = {
            "decision_curve": self.curves.get("decision_curve"),
            "subgroups": table_of("group", self.scores.get("subgroups", {})),
        }
        return {name: rows for name, rows in tables.items() if rows}


def validate(ask: Ask[Any], model: TrainedModel, config: Config | None = None) -> Validation:
    """Return a model's scores at each site and pooled. If one machine has all the rows, the pooled ones are exact.

    `config` is the study's, if that is not the model's own.
    """
    config = config or model._config
    pooling = Pooling(model._encoding, model._family, config.eval.threshold)

    def exact_sums(line: np.ndarray) -> dict[str, LineSums | None]:
        return ask.each(CALIBRATION, model, LineRequest(intercept=float(line[0]), slope=float(line[1])))

    answers = ask.each(SCORE, model)
    sites = pooling.of_each(answers)
    all_rows = ask.pooled(SCORE, model)
    answers = all_rows or answers
    scores = pooling.of_all(answers, None if all_rows or config.privacy.secure_sum else exact_sums)
    if sum(row.get("rows_read", 0) for row in sites.values()) != scores["rows_read"]:
        # Some of the rows that were left out are known only for all the sites together.
        sites = {site: without(row, *ROW_COUNTS) for site, row in sites.items()}
    if config.eval.threshold is not None:
        scores["threshold"] = config.eval.threshold
    if config.data.by and not config.is_exact_fit:
        subgroups = pooling.of_subgroups(
            _in_shared_labels(answers, config), listed_levels(config.data).get(column_name(config.data.by), [])
        )
        in_none = scores["examples"] - sum(row["examples"] for row in subgroups.values())
        scores |= {"by": config.data.by, "subgroups": subgroups, "rows_in_no_subgroup": max(in_none, 0)}
    return Validation(scores, sites, pooling.curves(answers, scores) | {"scores": scores, "site_scores": sites})


def _in_shared_labels(answers: Answers, config: Config) -> Answers:
    """Return the answers with each bare code of `data.by` as another site's value label, or refuse a mismatch."""
    scored = {site: answer for site, answer in answers.items() if answer}
    codings = {
        f"site {site!r}": Coding([value for value, _ in answer.subgroups if value != NO_VALUE], answer.value_labels)
        for site, answer in scored.items()
    }
    require_one_coding(column_name(config.data.by or ""), codings, config.data)
    labels = shared_labels(answer.value_labels for answer in scored.values())
    return {
        site: answer._replace(subgroups=tuple((level_of(value, labels), part) for value, part in answer.subgroups))
        for site, answer in scored.items()
    }


def table_of(title: str, rows: dict[str, Row]) -> list[Row]:
    """Return named rows of scores as a table whose rows all have the same columns. The names come under `title`."""
    rows = {name: without(row, *ROW_COUNTS, "values_filled_in") for name, row in rows.items()}
    blank = dict.fromkeys(column for row in rows.values() for column in row)
    return [{title: name} | blank | row for name, row in rows.items()]
