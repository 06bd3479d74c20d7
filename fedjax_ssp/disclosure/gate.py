"""The way out of a site, for answers and for refusals. An answer passes only if each of its fields is declared."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.findings import UnsettledGuess
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.disclosure.limits import QuestionCounter
from fedjax_ssp.disclosure.studies import STUDIES, outputs_of
from fedjax_ssp.errors import Declined, InputError, MissingColumn
from fedjax_ssp.net import wire

Answer = dict[str, Any]
# These go with answers of several kinds.
_OF_ANY_ANSWER = ("epsilon", "in_all", "left")


class NeedsOfficer(InputError):
    """A study cannot be approved automatically. The message says why, and so stays at the site."""


class DisclosureGate:
    """Checks every answer on its way out of a site. Until a study is approved, only the site's status passes."""

    def __init__(self) -> None:
        self._declared = _titles_by_field("", Config())
        self._counter: QuestionCounter | None = None
        self._optional: set[str] = set()

    def open_for(self, kind: str, config: Config, study_folder: Path) -> None:
        """Let the outputs of an approved study pass."""
        self._declared = _titles_by_field(kind, config)
        if study := STUDIES.get(kind):
            self._counter = QuestionCounter(study_folder, study.limits(config))
            self._optional = {question.name for question in study.questions if question.is_optional}

    def release(self, order: str, arguments: dict[str, Any], compute: Callable[[], Answer]) -> Answer:
        """Compute the answer to an order, and return it if it may leave. Otherwise raise `Declined`."""
        answer = self._within_limit(order, arguments, compute)
        if undeclared := sorted(set(fields_in(order, answer)) - self._declared.keys()):
            raise Declined(f"no disclosure rule of this study covers {undeclared[0]}, so it cannot leave this site")
        return answer

    def by_output(self, order: str, answer: Answer) -> dict[str, dict[str, Any]]:
        """Return the fields of a released answer, under the titles of the outputs that declare them."""
        outputs: dict[str, dict[str, Any]] = {}
        for name, value in _fields(order, answer):
            if name in self._declared and value is not None:  # any other field is empty
                outputs.setdefault(self._declared[name], {})[name] = value
        return outputs

    def _within_limit(self, order: str, arguments: dict[str, Any], compute: Callable[[], Answer]) -> Answer:
        """Count the question against the approval's limit, and compute the answer only if it is within that."""
        counter = self._counter
        if counter is None or order not in counter.limits:
            return compute()
        is_allowed = counter.spend(order, wire.digest(arguments))
        if order in self._optional:
            return (compute() if is_allowed else {"answer": None}) | {"left": counter.left(order)}
        if not is_allowed:
            raise Declined(
                f"this site has answered the {counter.limits[order]} questions for {order} that its approval covers. "
                "To allow as many again, its officer must approve the study anew."
            )
        return compute()


def fields_in(order: str, answer: Answer) -> dict[str, Any]:
    """Return each field of an answer that holds something, by the name under which it must be declared."""
    return {name: value for name, value in _fields(order, answer) if not _is_empty(value)}


def reason_for_coordinator(error: Exception) -> str:
    """Return the reason that the coordinator gets for an error. Most messages could quote a cell or a path."""
    if isinstance(error, MissingColumn):
        return error.for_coordinator()
    if isinstance(error, UnsettledGuess):
        return "it must say which of its rows are one person's, with a flag of join. Its own screen says which"
    if isinstance(error, NeedsOfficer):
        return "the study could expose a few of its people, so it needs its officer's approval. Its own screen says how"
    return str(error) if isinstance(error, Declined) else "it cannot go on, and its own screen says why"


def _titles_by_field(kind: str, config: Config) -> dict[str, str]:
    """Return the names of all the fields that may leave in a study, each with the title of its output."""
    return {field: output.title for output in outputs_of(kind, config) for field in output.fields}


def _fields(record: str, values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each field, with nested summaries and tables opened up."""
    for name, value in values.items():
        if name == "summary":
            yield from _fields(name, Summary(*json.loads(value))._asdict())
        elif name == "table" and value:
            yield from _fields(name, TableSummary(*value)._asdict())
        elif name == "answer" and isinstance(value, dict):
            yield from _fields(record, value)
        else:
            yield name if name in _OF_ANY_ANSWER else f"{record}.{name}", value


def _is_empty(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.size
    return not value
