"""The values that a site has sent in its analyses. Each answer is a file, which the audit log names by its hash."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import printable
from fedjax_ssp.net.trust.certificates import private_folder, write_private
from fedjax_ssp.sites.site.audit import AuditLog, Line
from fedjax_ssp.storage.folder import writing

ANSWERED = "answered"
_NAMES = "Names for the numbers, which were not sent"


def keep_answer(
    study_folder: Path,
    log: AuditLog,
    analysis: str | None,
    question: str,
    outputs: Mapping[str, Mapping[str, Any]],
    names: Mapping[str, Sequence[str]] = {},
) -> None:
    """Store an answer before it leaves. `outputs` has its fields, under the titles by which the approval knows them."""
    content = json.dumps({**outputs, _NAMES: names}, default=lambda array: array.tolist()).encode()
    digest = hashlib.sha256(content).hexdigest()
    path = _path(study_folder, digest)
    private_folder(path.parent)
    with writing(path):
        write_private(path, content)
    in_analysis = {"analysis": analysis} if analysis else {}
    log.record(ANSWERED, study=study_folder.name, **in_analysis, question=question, sha256=digest)


def sent_in_words(study_folder: Path, lines: Sequence[Line]) -> str:
    """Return every value that was sent in a study, by analysis. `lines` are of a log that has passed its check."""
    by_analysis: dict[str, list[Line]] = {}
    for line in lines:
        if line["event"] == ANSWERED and line["study"] == study_folder.name:
            by_analysis.setdefault(line.get("analysis", ""), []).append(line)
    if not by_analysis:
        return (
            "The log has no answer of this study. Of a training run, it has only the kinds and sizes of the messages."
        )
    shown = [f"Study {study_folder.name[:8]}: each answer below matches its hash in the audit log."]
    for analysis, answers in by_analysis.items():
        shown += ["", f"Analysis {analysis}"] if analysis else [""]
        for line in answers:
            shown += _answer_in_words(_path(study_folder, line["sha256"]), line)
    return "\n".join(map(printable, shown))


def _answer_in_words(path: Path, line: Line) -> Iterator[str]:
    from fedjax_ssp.sites.site.sent_labels import labelled  # it imports pandas, and the other commands need none

    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != line["sha256"]:
        raise InputError(
            f"{path}: fails the check against line {line['number']} of the log, since it is gone or changed"
        )
    yield f"  {line['time'][:19].replace('T', ' ')} UTC  the answer to {line['question']}"
    stored = json.loads(content)
    names = stored.pop(_NAMES, {})
    answer = {name.rpartition(".")[2]: value for fields in stored.values() for name, value in fields.items()}
    for title, fields in stored.items():
        yield f"    {title}"
        for name, value in fields.items():
            field = name.rpartition(".")[2]
            yield from _lines(field, labelled(line["question"], field, value, answer, names), " " * 6)


def _lines(name: str, value: Any, indent: str) -> Iterator[str]:
    """Yield a value on one line, or a table of tables with a line for each."""
    if isinstance(value, dict) and any(isinstance(part, dict) for part in value.values()):
        yield f"{indent}{name}:"
        for key, part in value.items():
            yield from _lines(key, part, indent + "  ")
    else:
        yield f"{indent}{name}: {json.dumps(value, ensure_ascii=False)}"


def _path(study_folder: Path, digest: str) -> Path:
    return study_folder / "sent" / f"{digest}.json"
