"""Counts the rows of a study from those that are read to those that are used, as `flow.csv` lists them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

ALL = "all"
READ = "rows read"
USED = "rows used"
TEST = "test split"
VALIDATION = "validation split"
# Rows that these steps take are set aside for scoring, and so are not left out.
SPLITS = (TEST, VALIDATION)
Rows = list[dict[str, Any]]


class Excluded(NamedTuple):
    """The rows of one site that the reader has left out."""

    criteria: list[int]  # for each of `criteria_steps`
    unlabelled: int = 0
    fewest_people: int = 0  # behind any one of those counts that is not 0, or else 0


class Flow(NamedTuple):
    """One site's rows. They add up to the rows read."""

    steps: Mapping[str, int]  # the rows that each step takes, in order
    used: int
    is_rounded: bool = False


def criteria_steps(criteria: Iterable[str]) -> list[str]:
    """Return two steps for each criterion of `data.where`: the rows that fail it, and those that cannot be judged."""
    texts = (" ".join(criterion.split()) for criterion in criteria)
    return [step for text in texts for step in (f"not met: {text}", f"unknown: {text}")]


def by_step(criteria: Iterable[str], counts: Sequence[int] | None) -> dict[str, int]:
    """Name the counts of `Excluded.criteria`."""
    named: Counter[str] = Counter()
    for step, count in zip(criteria_steps(criteria), counts or (), strict=False):
        named[step] += count
    return dict(named)


def combined(flows: Iterable[Flow]) -> Flow:
    steps: Counter[str] = Counter()
    flows = list(flows)
    for flow in flows:
        steps.update(flow.steps)
    return Flow(dict(steps), sum(flow.used for flow in flows), any(flow.is_rounded for flow in flows))


def left_out(flows: Iterable[Flow]) -> dict[str, int]:
    """Return a summary's `rows_left_out`."""
    return {step: rows for step, rows in combined(flows).steps.items() if rows and step not in SPLITS}


def flow_rows(flows: Mapping[str, Flow], whole: Flow | None = None) -> Rows:
    """Return the rows of `flow.csv`: each site's, and then those of the whole, which by default is their sum.

    Every criterion has a row. Another step has one only if it takes some row at some site.
    """
    whole = whole or combined(flows.values())
    steps = [step for step, rows in whole.steps.items() if rows or step.startswith("not met: ")]
    rows = []
    for site, flow in [*((site, flow) for site, flow in flows.items() if site not in ("", ALL)), (ALL, whole)]:
        remaining = flow.used + sum(flow.steps.values())
        for step in (READ, *steps, USED):
            excluded = flow.steps.get(step, 0)
            remaining -= excluded
            rows.append(
                {"site": site, "step": step, "excluded": excluded, "remaining": remaining, "rounded": flow.is_rounded}
            )
    return rows
