"""Sums up a site's audit log for a data protection officer."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_ssp.inputs.text import printable
from fedjax_ssp.report.formatting import size


def audit_summary(lines: Sequence[Mapping[str, Any]], last_hash: str) -> str:
    if not lines:
        return "The log is empty: this site has met no study since it began to keep one."
    events: dict[str, Counter[str]] = {"": Counter()}
    times: dict[tuple[str, str], str] = {}
    messages, sizes, titles, current = Counter[tuple[str, str]](), Counter[str](), {"": "Outside any study"}, ""
    for line in lines:
        study, event = line.get("study", ""), line["event"]
        if event == "asked":
            current, titles[study] = study, f"Study {study[:8]}: {line['kind']}, asked by {line['by']}"
        if event == "sent":
            messages[current, line["kind"]] += 1
            sizes[current] += line["bytes"]
            continue
        events.setdefault(study, Counter())[text := _in_words(line)] += 1
        times.setdefault((study, text), line["time"][:19].replace("T", " "))
    text_lines = [f"The log passes its check: {len(lines):,} lines, of which the last has the hash {last_hash}."]
    for study, own in events.items():
        sent = ", ".join(f"{count:,} {kind}" for (of, kind), count in messages.items() if of == study)
        text_lines += ["", titles.get(study, f"Study {study[:8]}")] * bool(own or sent)
        text_lines += [
            f"  {times[study, text]} UTC  {text}" + f" ({count:,} times)" * (count > 1) for text, count in own.items()
        ]
        text_lines += [f"  Sent {size(sizes[study])} in these messages: {sent}"] * bool(sent)
    return "\n".join(map(printable, text_lines))


def _in_words(line: Mapping[str, Any]) -> str:
    parts = [line["event"]]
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
    if line.get("columns"):
        parts.append("with the columns " + ", ".join(line["columns"]))
    return ", ".join(parts)
