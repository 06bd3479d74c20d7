"""A site's side of `describe`, `newton` and `evaluate`. Its public methods are the orders that it answers."""

import json
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import TypeAdapter, validate_call

from fedjax_ssp.analysis import new_rows
from fedjax_ssp.analysis.description import DESCRIPTION
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.local import whole
from fedjax_ssp.analysis.sums import DERIVATIVES, LEVERAGE, TERMS, Summed
from fedjax_ssp.analysis.validation import VALIDATION, TestRows
from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.deploy.worker import Answer
from fedjax_ssp.disclosure.regression import RARE_CODES_REFUSAL, size_refusal
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.question import Holder
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.site.state import SiteState


class Analyst:
    orders: tuple[str, ...]
    columns: list[str] | None

    def __init__(self, home: SiteState, config: Config) -> None:
        self._home, self._config = home, config

    def opened(self) -> Answer:
        return {}

    def finish(self) -> Answer:
        return {}

    def _model(self, encoding: str, weights: Any) -> TrainedModel:
        if not (read := TypeAdapter(Encoding).validate_json(encoding)).table:
            raise ValueError("the model takes no table")
        network = build_network(self._config, read)
        return TrainedModel(network, wire.tree_like(network.start, weights), read, self._config)

    def _scored(self, model: TrainedModel, rows: TestRows) -> Answer:
        answer = VALIDATION.ask(Holder(held_out=rows), model)
        self._home.scores = dict(answer.scores) if answer else {}
        return {"answer": answer and answer._asdict()}


class Describer(Analyst):
    orders = (DESCRIPTION.name, "finish")

    def __init__(self, home: SiteState, config: Config) -> None:
        super().__init__(home, config)
        self._table = home.table_to_describe(config)
        self.columns = self._table.columns

    def describe(self) -> Answer:
        answer = DESCRIPTION.ask(Holder(self._table), None)
        return {"answer": answer and answer._asdict()}


class Validator(Analyst):
    """It scores the model that was approved, and no other."""

    orders = (VALIDATION.name, "finish")

    def __init__(self, home: SiteState, config: Config, digest: str | None) -> None:
        super().__init__(home, config)
        self._digest, self._study, self.columns = digest, home.study, config.data.features

    @validate_call
    def score(self, encoding: str, model: Any) -> Answer:
        trained, home, config = self._model(encoding, model), self._home, self._config
        if model_digest(encoding, model) != self._digest or trained.columns != self.columns:
            raise Declined("the coordinator has sent another model than the one that it named")
        if home.hash_of(config, "evaluate", self._digest) != self._study:
            raise Declined("this site's table has changed since the study was approved")
        own = config.model_copy(update={"data": config.data.model_copy(update={"source": str(home.data)})})
        data, left_out = new_rows.read_for(trained, None, own, home.policy.consent())
        return self._scored(trained, TestRows(whole(data), left_out, config.privacy.smallest_cell))


class Fitter(Analyst):
    orders = (TERMS.name, DERIVATIVES.name, LEVERAGE.name, VALIDATION.name, "finish")

    def __init__(self, home: SiteState, config: Config, place: int, run: str) -> None:
        super().__init__(home, config)
        self._guards = home.guards(config, run)
        self._file = home.policy.own_file(config, home.data, place, home.secret, int)
        if not self._file.is_table:
            raise InputError(f"{home.data}: newton is for tables")
        self.columns, self._agreed = self._file.own_rows().data.columns, ""
        self._may_expose_rare_levels = home.may_expose_rare_levels(config)

    def opened(self) -> Answer:
        return {"summary": json.dumps(self._file.summary())}

    @validate_call
    def terms(self, encoding: str) -> Answer:
        self._require_agreed(encoding)
        return self._part_of(TERMS)

    @validate_call
    def derivatives(self, encoding: str, coefficients: Any, by_person: bool) -> Answer:
        self._require_agreed(encoding)
        coefficients = self._checked(coefficients, axes=1)
        if not self._may_expose_rare_levels:
            raise Declined(RARE_CODES_REFUSAL)
        return self._part_of(DERIVATIVES, coefficients=coefficients, by_person=by_person)

    @validate_call
    def leverage(self, encoding: str, coefficients: Any, inverse: Any) -> Answer:
        self._require_agreed(encoding)
        return self._part_of(LEVERAGE, coefficients=self._checked(coefficients, 1), inverse=self._checked(inverse, 2))

    @validate_call
    def score(self, encoding: str, model: Any) -> Answer:
        self._require_agreed(encoding)
        file = self._file
        rows = TestRows(file.held_out_rows(), {}, file.smallest_cell, has_small_cell=file.rounding > 1)
        return self._scored(self._model(encoding, model), rows)

    @validate_call
    def finish(self, encoding: str, model: Any) -> Answer:  # type: ignore[override]
        self._require_agreed(encoding)
        trained = self._model(encoding, model)
        self._home.keep(OwnModel(trained._variables, self._config, trained._encoding, None, False, self._home.scores))
        return {}

    def _part_of(self, question: Summed, **given: Any) -> Answer:
        """Return this site's part of a sum, masked under secure aggregation."""
        sample = self._sample
        with np.errstate(all="ignore"):
            totals = question.ask(sample, **given)
        summands = (guard.summand(totals) for guard in self._guards)
        return {"answer": next(filter(None, summands), {"totals": totals})}

    def _checked(self, array: Any, axes: int) -> np.ndarray:
        return wire.tree_like(np.zeros((self._sample.x.shape[1],) * axes), {"0": array})

    def _require_agreed(self, encoding: str) -> None:
        if self._agreed not in ("", encoding):
            raise Declined("the coordinator has changed the terms of the regression")
        self._agreed = encoding

    @cached_property
    def _sample(self) -> Sample:
        encoding, config = TypeAdapter(Encoding).validate_json(self._agreed), self._config
        self._file.require_fit(encoding)
        if any(len(column.knots or ()) > config.data.bins + bool(config.data.bins) for column in encoding.table or ()):
            raise Declined("data.bins: the coordinator has sent more ramps than its config has")
        design = Design.of(encoding, config)
        sample = design.sample(self._file.own_rows(), self._file.smallest_cell)
        if refusal := size_refusal(len(sample.y), len(design.terms), sample.protected):
            raise Declined(refusal)
        return sample
