"""Sums up a site's audit log for a data protection officer."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedjax_ssp.inputs.text import printable
from fedjax_ssp.report.formatting import size


@dataclass
class _StudyLines:
    """The lines of the log that belong to one study."""

    title: str
    events: Counter[str] = field(default_factory=Counter)  # by their words
    first_times: dict[str, str] = field(default_factory=dict)
    messages: Counter[str] = field(default_factory=Counter)  # by their kind
    sent_bytes: int = 0

    def shown(self) -> list[str]:
        lines = []
        for words, count in self.events.items():
            repeats = f" ({count:,} times)" if count > 1 else ""
            lines.append(f"  {self.first_times[words]} UTC  {words}{repeats}")
        if self.messages:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.messages.items())
            lines.append(f"  Sent {size(self.sent_bytes)} in these messages: {kinds}")
        return ["", self.title, *lines] if lines else []


def audit_summary(lines: Sequence[Mapping[str, Any]], last_hash: str, only: str | None = None) -> str:
    """Return the events and messages of each study, or `only` of that one, for a log that has passed its check."""
    if not lines:
        return "The log is empty: this site has met no study since it began to keep one."
    current = _StudyLines("Outside any study")  # a message belongs to the study that was last asked for
    studies = {"": current}
    for line in lines:
        if line["event"] == "sent":
            current.messages[line["kind"]] += 1
            current.sent_bytes += line["bytes"]
            continue
        if line["event"] == "answered":  # which `audit --sent` shows
            continue
        name = line.get("study") or ""
        study = studies.setdefault(name, _StudyLines(f"Study {name[:8]}"))
        if line["event"] == "asked":
            study.title = f"Study {name[:8]}: {line['kind']}, asked by {line['by']}"
            current = study
        words = _in_words(line)
        study.events[words] += 1
        study.first_times.setdefault(words, line["time"][:19].replace("T", " "))
    shown = [f"The log passes its check: {len(lines):,} lines, of which the last has the hash {last_hash}."]
    for name, study in studies.items():
        if only in (None, name):
            shown += study.shown()
    return "\n".join(map(printable, shown))


def _in_words(line: Mapping[str, Any]) -> str:
    parts = [f"{line['event']} the analysis {line['analysis']}" if "analysis" in line else line["event"]]
    if "old" in line:
        for name, old in line["old"].items():
            before, after = (json.dumps(value, ensure_ascii=False) for value in (old, line["new"][name]))
            parts.append(f"{name} from {before} to {after}")
    elif line.get("reason"):
        parts.append(line["reason"])
    if "decider" in line:
        parts.append(f"by {line['decider']}")
    if "user" in line:
        parts.append(f"as the user {line['user']}")
    if "sudo_user" in line:
        parts.append(f"through sudo from {line['sudo_user']}")
    if "despite" in line:
        parts.append(f"despite this warning: {line['despite']}")
    if line.get("columns"):
        parts.append("with the columns " + ", ".join(line["columns"]))
    return ", ".join(parts)
