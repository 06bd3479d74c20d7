"""Compares how the files of one folder write their categories, and how they write the study's event."""

from collections.abc import Callable, Sequence

from fedjax_ssp.data.checks.codings import Coding, are_codes, are_words, require_one_coding
from fedjax_ssp.data.tables.cells import typed_categories
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.plan import ReadingPlan
from fedjax_ssp.data.tables.schema.column import MAX_DECLARED_CATEGORIES
from fedjax_ssp.data.tables.value_labels import Use, with_value_labels
from fedjax_ssp.errors import Declined


def require_matching_files(plan: ReadingPlan, tables: Sequence[Table], use_of: Callable[[str], Use | None]) -> None:
    """Refuse what the coordinator would, if each file were a site's."""
    if len(tables) < 2 or plan.public:
        return
    names = {*plan.categories, *filter(None, [plan.by]), *(name for table in tables for name in table.coded)}
    if plan.label and not plan.time and plan.keys.task != "regression":
        names.add(plan.label)
    for name in sorted(name for name in names if name not in (plan.device, plan.group, plan.text)):
        if (use := use_of(name)) is None or plan.is_computed(name):
            continue
        codings = {}
        for table in tables:
            if name in table.cells and name not in table.computed:
                (alone,), labels = with_value_labels([table], {name: use}.get, [name])
                codings[str(table.path)] = Coding(_levels(plan, alone, name), labels.get(name, {}))
        require_one_coding(name, codings, plan.keys)


def require_event_as_named(plan: ReadingPlan, table: Table, label: str) -> None:
    """Refuse a site's bare codes if `data.positive` has only words, and the reverse. Every row would be censored."""
    positive = plan.keys.positive
    if not positive or plan.public:
        return
    levels = _levels(plan, table, label)
    if are_words(positive) and are_codes(levels):
        has, example = "bare codes", "1"
    elif are_codes(positive) and are_words(levels):
        has, example = "words", "WORD"
    else:
        return
    where = "this site's table" if plan.consent else table.path
    raise Declined(
        f"data.positive: {label} holds only {has} in {where}, so no row there would have the event. Name its own "
        f"event too, as in {config_line('data.positive', [*positive, example])}, or let the site recode the column "
        "with fedjax-ssp policy --recode."
    )


def _levels(plan: ReadingPlan, table: Table, name: str) -> list[str]:
    if len(table.distinct(name)[1]) > MAX_DECLARED_CATEGORIES:
        return []
    return sorted({*typed_categories(table, name, plan.missing_codes(name), corrects_case=False)[0]})
