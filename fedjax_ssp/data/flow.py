"""Counts the rows of a study from those that are read to those that are used, as `flow.csv` lists them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

ALL = "all"
READ = "rows read"
MISSING_VALUE = "missing value"
TEST = "test split"
VALIDATION = "validation split"
USED = "rows used"
# The rows that these steps take are set aside for scoring, and so are not left out.
SPLITS = (TEST, VALIDATION)
_NOT_MET = "not met: "
_UNKNOWN = "unknown: "

Rows = list[dict[str, Any]]


class Excluded(NamedTuple):
    """The rows of one site that the reader has left out."""

    ineligible: Sequence[int] = ()  # for each criterion, those that fail it, and those in which it is unknown
    unlabelled: int = 0
    fewest_people: int = 0  # behind any of those counts that is not 0


class Flow(NamedTuple):
    """One site's rows. The steps' and the used ones add up to the rows read."""

    steps: Mapping[str, int]  # the rows that each step takes, in order
    used: int
    is_rounded: bool = False
    incomplete: int = 0  # of the used rows, those with a missing value

    def complete_cases(self) -> "Flow":
        """Return the flow of a fit that leaves out the rows with a missing value."""
        return Flow({**self.steps, MISSING_VALUE: self.incomplete}, self.used - self.incomplete, self.is_rounded)


def by_criterion(criteria: Iterable[str], ineligible: Sequence[int] | None = None) -> dict[str, int]:
    """Name the counts of `Excluded.ineligible`, given `data.where`."""
    texts = [" ".join(criterion.split()) for criterion in criteria]
    steps = [step for text in texts for step in (f"{_NOT_MET}{text}", f"{_UNKNOWN}{text}")]
    named = dict.fromkeys(steps, 0)
    for step, count in zip(steps, ineligible or (), strict=False):
        named[step] += count
    return named


def total_ineligible(excluded: Mapping[str, Excluded]) -> list[int] | None:
    """Return the sum of the sites' `Excluded.ineligible`, or None if no row is."""
    counts = [sum(column) for column in zip(*(site.ineligible for site in excluded.values()), strict=True)]
    return counts if any(counts) else None


def combined(flows: Iterable[Flow]) -> Flow:
    flows = list(flows)
    steps: Counter[str] = Counter()
    for flow in flows:
        steps.update(flow.steps)
    is_rounded = any(flow.is_rounded for flow in flows)
    return Flow(dict(steps), sum(flow.used for flow in flows), is_rounded, sum(flow.incomplete for flow in flows))


def ineligible_rows(flows: Mapping[str, Flow], criteria: Iterable[str]) -> dict[str, int]:
    """Return the entries that `data.where` adds to a summary's `rows_left_out`."""
    steps = combined(flows.values()).steps
    return {step: steps[step] for step in by_criterion(criteria) if steps.get(step)}


def count_ineligible(left_out: Mapping[str, int]) -> int:
    """Return how many of a summary's `rows_left_out` are due to `data.where`."""
    return sum(rows for step, rows in left_out.items() if step.startswith((_NOT_MET, _UNKNOWN)))


def flow_of(summary: Mapping[str, Any], criteria: Iterable[str], is_rounded: bool) -> Flow:
    """Return the flow that a summary's `rows_read` and `rows_left_out` give."""
    left_out = summary["rows_left_out"]
    return Flow(by_criterion(criteria) | left_out, summary["rows_read"] - sum(left_out.values()), is_rounded)


def flow_rows(flows: Mapping[str, Flow], whole: Flow | None = None) -> Rows:
    """Return the rows of `flow.csv`: each site's, and then those of the whole, which by default is their sum.

    Every criterion has a row. Another step has one only if it takes some row somewhere.
    """
    whole = whole or combined(flows.values())
    steps = [
        step for step, rows in combined([whole, *flows.values()]).steps.items() if rows or step.startswith(_NOT_MET)
    ]
    rows = []
    for site, flow in [*((site, flow) for site, flow in flows.items() if site not in ("", ALL)), (ALL, whole)]:
        remaining = flow.used + sum(flow.steps.values())
        for step in (READ, *steps, USED):
            excluded = flow.steps.get(step, 0)
            remaining -= excluded
            counts = {"excluded": excluded, "remaining": remaining, "rounded": flow.is_rounded}
            rows.append({"site": site, "step": step, **counts})
    return rows
