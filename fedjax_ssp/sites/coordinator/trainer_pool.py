"""The sites of a run in which each brings its own trainer. The first ones tell the coordinator what the model is."""

import json
import logging
import time
from collections.abc import Mapping
from typing import Any

from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.deploy.coordinator import unmeasured_fleet, without_examples
from fedjax_ssp.deploy.pool import START_SECONDS
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.network import require_room
from fedjax_ssp.net import wire
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import Federation
from fedjax_ssp.setup.trainer_keys import keys_for_trainers, needed_parts
from fedjax_ssp.setup.trainers import Trainers
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.sites.coordinator.pool import SECONDS_TO_HEAR, RosterChanged
from fedjax_ssp.sites.coordinator.training_pool import SiteTrainingPool
from fedjax_ssp.sites.messages import SendWeights, StudyOpened
from fedjax_ssp.trainers.description import Description, read_description
from fedjax_ssp.trainers.weights import Arrays, TrainerModel, Weight, difference, shapes_of

_log = logging.getLogger(__name__)


class TrainerPool(SiteTrainingPool):
    """The roster has each site's description, and in place of the summary of a table, one with only its counts."""

    def experiment(self, as_given: Config, config: Config, founders: Mapping[str, Summary], is_new: bool) -> Experiment:
        """Build the experiment from these sites' trainers. The first site gives the first weights."""
        roster = self._roster
        described = {f"The trainer of site {name!r}": roster.trainers[name] for name in founders}
        keys = keys_for_trainers(as_given, config, UserCode(), described)
        first = next(iter(founders))
        weights = roster.trainers[first].weights
        if not roster.founders:
            roster.note_first_weights(self._first_weights(first, weights))
        trainers = Trainers(TrainerModel(weights, roster.first_weights), described)
        summaries = roster.summaries | dict(founders)
        data = trainers.data([summaries[name].training_examples if name in summaries else 0 for name in roster.names])
        federation = Federation(with_keys(config, keys), list(roster.names), unmeasured_fleet(len(roster.names)), data)
        experiment = without_examples(federation, trainers.dataset(), UserCode(), trainers)
        if is_new:  # the sites have approved the study without these
            roster.note_keys_before_links({key: flatten(self._config)[key] for key in keys})
        return experiment

    def _first_weights(self, name: str, weights: list[Weight]) -> Arrays:
        """Fetch a site's weights. If that fails, begin again with the sites that are left."""
        device, like = self._place_of(name), shapes_of(weights)
        self._transport.accept_arrays_of(nbytes(like))
        call = self.calls.ask(device, SendWeights(), START_SECONDS)
        self.calls.wait_for([call])
        if call.failure:
            self.fail(device, call.failure)
            raise RosterChanged
        try:
            arrays = wire.tree_like(like, call.answer and call.answer.weights)
            if spoilt := TrainerModel(weights, arrays).first_not_finite():
                raise ValueError(f"{spoilt} is not finite")
        except ValueError as error:
            self._turn_away(device, f"its first weights cannot be used: {error}")
            time.sleep(SECONDS_TO_HEAR)
            raise RosterChanged from error
        _log.info("The run starts from the weights of site %r.", name)
        return arrays

    def _check_table(self, device: int, answer: StudyOpened) -> None:
        name = self.records[device].name
        try:
            description = read_description(json.loads(answer.trainer))
            require_room(sum(weight.nbytes for weight in description.weights))
        except (ValueError, RecursionError) as error:
            why = error if isinstance(error, InputError) else "the description of its trainer cannot be read"
            self._turn_away(device, str(why))
            return
        if problem := self._trainer_objection(name, description):
            self._turn_away(device, problem)
            return
        self._roster.note_trainer(name, description)
        self._take_in(device, _counts_of(description))

    def _size_of(self, summary: Summary) -> str:
        return f"{summary.training_examples:,} training examples"

    def _trainer_objection(self, name: str, description: Description) -> str | None:
        """Return why a site with this trainer cannot join a run that has started."""
        if not (self._experiment and self._experiment.trainers):
            return None
        if how := difference(description.weights, self._experiment.trainers.model.weights):
            return f"this site's weights differ from the run's: {how}"
        needed = needed_parts(self._experiment.config, UserCode())
        if lacking := [part for part in needed if part not in description.parts]:
            return f"its trainer has no {lacking[0]}, which the run has used from its start"
        if name not in self._roster.summaries:
            return self._why_too_late(name)
        before = self._roster.summaries[name].training_examples
        return None if description.examples == before else f"it had {before:,} examples when it joined this run"

    def _turn_away_misfits(self, tables: dict[str, Summary]) -> bool:
        """Turn away the sites whose weights differ from the commonest, or at a tie from the first site's."""
        weights = {name: sorted(self._roster.trainers[name].weights) for name in tables}
        layouts = list(weights.values())
        usual = max(weights, key=lambda name: layouts.count(weights[name]))
        misfits = {name: how for name, own in weights.items() if (how := difference(own, weights[usual]))}
        for name, how in misfits.items():
            self._turn_away(self._place_of(name), f"this site's weights differ from those of site {usual!r}: {how}")
        return bool(misfits)


def _counts_of(description: Description) -> Summary:
    trained, tested = description.examples, description.test_examples
    counts: dict[str, Any] = {"examples": trained + tested, "training_examples": trained, "evaluated_examples": tested}
    form: dict[str, Any] = {
        "digest": "",
        "test_is_held_out": False,
        "input_shape": (1,),
        "label_shape": (),
        "pixels": False,
    }
    empty: dict[str, Any] = dict.fromkeys(Summary._fields) | Summary._field_defaults | {"label_numbers": {}}
    return Summary(**empty)._replace(**form, **counts)
