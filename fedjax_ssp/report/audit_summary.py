"""Sums up a site's audit log for a data protection officer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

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
        details = [line.get("reason"), "by " + line["decider"] if "decider" in line else None]
        details += ["with the columns " + ", ".join(line["columns"])] if line.get("columns") else []
        events.setdefault(study, Counter())[text := ", ".join(filter(None, [event, *details]))] += 1
        times.setdefault((study, text), line["time"][:19].replace("T", " "))
    text_lines = [f"The log passes its check: {len(lines):,} lines, of which the last has the hash {last_hash}."]
    for study, own in events.items():
        sent = ", ".join(f"{count:,} {kind}" for (of, kind), count in messages.items() if of == study)
        text_lines += ["", titles.get(study, f"Study {study[:8]}")] * bool(own or sent)
        text_lines += [
            f"  {times[study, text]} UTC  {text}" + f" ({count:,} times)" * (count > 1) for text, count in own.items()
        ]
        text_lines += [f"  Sent {size(sizes[study])} in these messages: {sent}"] * bool(sent)
    return "\n".join(text_lines)
