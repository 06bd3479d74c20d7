"""A site's side of `describe`, `newton` and `evaluate`. Its public methods are the orders that it answers."""

import hashlib
import json
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import TypeAdapter, validate_call

from fedjax_ssp.analysis import new_rows
from fedjax_ssp.analysis.description import DESCRIPTION
from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.likelihoods import DERIVATIVES, Point
from fedjax_ssp.analysis.local import whole
from fedjax_ssp.analysis.regression import ROWS_A_TERM, is_too_small
from fedjax_ssp.analysis.validation import VALIDATION
from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.small_cells import People
from fedjax_ssp.data.table_question import OwnRows
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.deploy.sites.home import Home
from fedjax_ssp.deploy.worker import Answer
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.question import Holder


def model_digest(encoding: str, model: Any) -> str:
    return hashlib.sha256(wire.encode({"encoding": encoding, "model": model})).hexdigest()


class Analyst:
    orders: tuple[str, ...]
    columns: list[str] | None

    def __init__(self, home: Home, config: Config) -> None:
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

    def _scored(self, model: TrainedModel, rows: OwnRows) -> Answer:
        answer = VALIDATION.ask(Holder(held_out=rows), model)
        self._home.scores = dict(answer.scores) if answer else {}
        return {"answer": answer and answer._asdict()}


class Describer(Analyst):
    orders = (DESCRIPTION.name, "finish")

    def __init__(self, home: Home, config: Config) -> None:
        super().__init__(home, config)
        if not (data := home.read(config, describes=True)).is_table:
            raise InputError(f"{home.data}: describe is for tables")
        self._rows, self.columns = whole(data, config.privacy.smallest_cell), data.columns

    def describe(self) -> Answer:
        answer = DESCRIPTION.ask(Holder(self._rows), self._config.data)
        return {"answer": answer and answer._asdict()}


class Validator(Analyst):
    """It scores the model that was approved, and no other."""

    orders = (VALIDATION.name, "finish")

    def __init__(self, home: Home, config: Config, digest: str | None) -> None:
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
        data = new_rows.read_for(trained, None, own, home.policy.consent())
        return self._scored(trained, whole(data, config.privacy.smallest_cell))


class Fitter(Analyst):
    orders = (DERIVATIVES.name, VALIDATION.name, "finish")

    def __init__(self, home: Home, config: Config, place: int, run: str) -> None:
        super().__init__(home, config)
        self._guards = home.guards(config, run)
        self._file = home.policy.own_file(config, home.data, place, home.secret, int)
        if not self._file.is_table:
            raise InputError(f"{home.data}: newton is for tables")
        self.columns, self._agreed = self._file.own_rows().data.columns, ""

    def opened(self) -> Answer:
        return {"summary": json.dumps(self._file.summary())}

    @validate_call
    def derivatives(self, encoding: str, coefficients: Any, by_person: bool) -> Answer:
        self._require_agreed(encoding)
        design, holder = self._prepared
        beta = wire.tree_like(np.zeros(len(design.terms)), {"0": coefficients})
        with np.errstate(all="ignore"):
            answer = DERIVATIVES.ask(holder, Point(design.family, beta, by_person))
        summands = (guard.summand(answer.totals) for guard in self._guards)
        return {"answer": next(filter(None, summands), answer._asdict())}

    @validate_call
    def score(self, encoding: str, model: Any) -> Answer:
        self._require_agreed(encoding)
        return self._scored(self._model(encoding, model), self._file.held_out_rows())

    @validate_call
    def finish(self, encoding: str, model: Any) -> Answer:  # type: ignore[override]
        self._require_agreed(encoding)
        trained = self._model(encoding, model)
        self._home.keep(OwnModel(trained._variables, self._config, trained._encoding, None, False, self._home.scores))
        return {}

    def _require_agreed(self, encoding: str) -> None:
        if self._agreed not in ("", encoding):
            raise Declined("the coordinator has changed the terms of the regression")
        self._agreed = encoding

    @cached_property
    def _prepared(self) -> tuple[Design, Holder]:
        encoding, config = TypeAdapter(Encoding).validate_json(self._agreed), self._config
        self._file.require_fit(encoding)
        if any(len(column.knots or ()) > config.data.bins + bool(config.data.bins) for column in encoding.table or ()):
            raise Declined("data.bins: the coordinator has sent more ramps than its config has")
        design, rows = Design.of(encoding, config), self._file.own_rows()
        sample = design.sample(rows)
        if is_too_small(sample) or People(sample.people, rows.rarest).are_few(np.ones(len(sample.y), bool)):
            raise Declined(
                f"this site has under {ROWS_A_TERM} usable rows for each of the {len(design.terms)} terms, or too few "
                "people. See data.features, model.missing_values and runtime.sites."
            )
        return design, Holder(sample)
