"""What the config and a site's policy say about each column, before any cell is read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.config.formula import SITE, model_categories, model_columns
from fedjax_ssp.data.checks.identifiers import reason_by_name
from fedjax_ssp.data.dataset import Reading
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.levels import listed_levels
from fedjax_ssp.data.tables.missing import codes_for, columns_named
from fedjax_ssp.data.tables.schema.public import PublicSchema, declared_in
from fedjax_ssp.errors import InputError, MissingColumn, suggest
from fedjax_ssp.expressions.expression import Expression
from fedjax_ssp.expressions.variables import Variables
from fedjax_ssp.inputs.text import column_name, column_names

# Tables by the device that each belongs to. A single table with the rows of all devices is under None.
Tables = dict[str | None, Table]


@dataclass(frozen=True)
class TableSet:
    """The training and the test tables. They are read together, so that a category has one code in all."""

    train: Tables
    test: Tables
    unfiltered: "TableSet | None" = None  # with the rows that `data.where` has excluded

    @cached_property
    def all(self) -> list[Table]:
        """The tables in the order in which a column's values are joined."""
        return [*self.train.values(), *self.test.values()]

    @property
    def rows(self) -> int:
        return sum(len(table.cells) for table in self.all)

    @property
    def training_rows(self) -> int:
        return sum(len(table.cells) for table in self.train.values())

    def replaced(self, tables: Sequence[Table]) -> "TableSet":
        """Return the set with these tables in the place of `all`."""
        train = dict(zip(self.train, tables[: len(self.train)], strict=True))
        return TableSet(train, dict(zip(self.test, tables[len(self.train) :], strict=True)), self.unfiltered)


@dataclass(frozen=True)
class ReadingPlan:
    """The role of each column. Every name is in the form that `column_name` gives."""

    origin: str  # how messages name the data
    config: Config
    how: Reading
    public: PublicSchema | None  # under example-level privacy, where nothing may be detected from the values
    names: Collection[str]  # all the training tables' columns, and then `derived`
    label: str | None  # None for next-token prediction
    time: str | None
    text: str | None
    device: str  # which need not be there
    group: str | None  # if a key or a site's flag names one
    features: Collection[str]  # `data.features`
    categories: Collection[str]  # the columns that some key makes categorical
    levels: dict[str, list[str]]  # `data.levels`
    ignored: Collection[str]  # by `data.ignore_columns`, by `data.features`, or by a site's policy
    by: str | None  # `data.by`, where it is obeyed
    derived: Sequence[str]  # the variables that become columns
    expressions: Sequence[Expression]  # all that must fit the tables
    adds_site: bool  # whether the column `site` is read, and the training tables lack it
    # At a site, the identifier columns of the whole table. A filter must not make one look harmless.
    identifiers: Mapping[str, str] = field(default_factory=dict)

    @property
    def keys(self) -> DataConfig:
        return self.config.data

    @property
    def consent(self) -> Consent | None:
        return self.how.consent

    @property
    def group_setting(self) -> str | None:
        """The setting that overrules what the table shows about people. At a site, only the site's own does."""
        return self.consent.group_column if self.consent else self.keys.group_column

    @property
    def may_guess(self) -> bool:
        """Whether the values alone may decide that a column names people. For fitting a regression, they may not."""
        return not self.config.is_exact_fit or self.how.describes or self.how.model is not None

    @property
    def compares_labels(self) -> bool:
        """Whether one row's label may change how another's is read. At a site with example-level privacy, none may."""
        return not (self.public and self.consent)

    @property
    def has_coordinators_names(self) -> bool:
        """Whether a site's table is read under the column names that the coordinator gives in `data.columns`."""
        return bool(self.consent and self.keys.columns and not self.consent.names_columns)

    @cached_property
    def variables(self) -> Variables:
        return self.config.expressions.variables

    @property
    def test_where(self) -> Expression | None:
        """The condition of the test rows. A description has no test split, and passes over it as over a share."""
        return None if self.how.describes else self.config.expressions.test_where

    @property
    def no_numbers(self) -> set[str]:
        """The columns that say nothing of a file's decimal mark."""
        if self.text:
            return {name for name in self.names if name != self.label}
        return {*self.ignored, *self.categories, self.device, *filter(reason_by_name, self.names)}

    def is_computed(self, name: str) -> bool:
        """Return whether this is a derived variable, and more than another name for a column of the file."""
        return self.variables.original(name) in self.variables

    def missing_codes(self, name: str) -> list[str]:
        return [] if self.is_computed(name) else codes_for(self.keys.missing, name)

    def forbids(self, name: str) -> bool:
        """Return whether a site's policy forbids a column. A variable is judged by the columns that it reads."""
        is_added = name in self.variables or (name == SITE and self.adds_site)
        return bool(self.consent and not is_added and self.consent.forbids(name))


def make_plan(origin: str, train: Tables, config: Config, how: Reading) -> ReadingPlan:
    """Return the role of each column of the training tables."""
    keys = config.data
    consent = how.consent
    public = declared_in(config)
    label = None if keys.task == "next_token" else column_name(keys.label_column)
    time = column_name(keys.time_column) if keys.time_column else None
    text = column_name(keys.text_column) if keys.text_column else None
    device = column_name(keys.device_column or "device")
    group_setting = (consent.group_column if consent else None) or keys.group_column
    group = column_name(group_setting) if group_setting and group_setting != "none" else None
    of_fit = {} if how.model else model_columns(config)  # a fitted model needs neither weights nor a propensity
    features = dict.fromkeys([*column_names(keys.features), *of_fit] if keys.features else ()).keys()
    levels = listed_levels(keys)

    by = column_name(keys.by) if keys.by and (how.describes or how.model) else None
    variables, conditions = config.expressions.variables, config.expressions.conditions

    # A model needs only its own variables, and new rows need not have the columns behind the others.
    wanted = (how.model.tabular.names or ()) if how.model else features or column_names(keys.derive)
    used = {*wanted, *features, *of_fit, *filter(None, [label, time, by])}
    derived = [name for name in variables if name in used]
    read = [*derived, *(name for condition in conditions for name in condition.columns)]
    expressions = [*(variables.used_by(read) if how.model else variables).values(), *conditions]
    in_files = [name for table in train.values() for name in table.columns]
    adds_site = SITE not in in_files and SITE in variables.raw_columns([*used, *read])
    added = [SITE] if adds_site else []
    names = dict.fromkeys([*in_files, *added, *derived]).keys()

    categories = {*column_names(keys.categories), *levels, *filter(variables.levels, derived)}
    categories.update(name for name in model_categories(config) if name in of_fit)
    categories.update(added, [by] if by and how.describes else [])
    if public:
        categories.update(public.categories)
    if device in features and not how.model:  # its values are names, unless a model has taken them for numbers
        categories.add(device)
    ignored = set(column_names(keys.ignore_columns))
    if not (features or how.describes or how.model):  # what a derived outcome is made of would give it away
        # Nor is what an offset or a weight is made of a term, so its missing values must leave no row out.
        no_terms = [part.name for part in (config.expressions.offset, config.expressions.weights) if part]
        behind = variables.used_by(filter(None, [label, time, *no_terms]))
        ignored.update(name for variable in behind.values() for name in variable.columns if name not in of_fit)
    if adds_site and SITE not in used:
        ignored.add(SITE)
    for name in names - {label, time, text, device}:
        is_forbidden = consent and name in in_files and consent.forbids(name)
        if name and ((features and name not in features) or is_forbidden):
            ignored.add(name)
    if by and how.describes:
        ignored.discard(by)
    return ReadingPlan(
        *(origin, config, how, public, names, label, time, text, device, group),
        *(features, categories, levels, ignored, by, derived, expressions, adds_site),
    )


def require_named_columns(plan: ReadingPlan) -> None:
    """Refuse a key, a flag or a policy that names a column which the tables lack, or gives a column two roles."""
    keys = plan.keys
    consent = plan.consent
    group = column_names([keys.group_column]) if keys.group_column != "none" else []
    by_key = {
        "data.ignore_columns": keys.ignore_columns,
        "data.categories": keys.categories,
        "data.group_column": [] if consent and consent.group_column else group,
        "data.accept_differences": keys.accept_differences,
        "data.features": keys.features,
        "data.time_column": column_names([keys.time_column]),
        "data.by": column_names([plan.by]),
        "data.levels": list(plan.levels),
        "data.missing": [] if plan.how.model else columns_named(keys.missing),
    }
    if not plan.how.model:
        for name, key in model_columns(plan.config).items():
            if name not in plan.names and not plan.forbids(name):
                raise MissingColumn(_no_such_column(plan, key, name), name, key)
    for key, names in by_key.items():
        for name in column_names(names):
            if name not in plan.names and name not in plan.variables and not plan.forbids(name):
                raise MissingColumn(_no_such_column(plan, key, name), name, key)
    if consent:  # a `MissingColumn` would reach the coordinator, who has no business with a site's own rules
        by_setting = {"policy.toml": [*consent.forbidden, *consent.only]}
        if consent.group_column and consent.group_column != "none":
            by_setting["--group-column"] = [consent.group_column]
        for setting, names in by_setting.items():
            for name in column_names(names):
                if name not in plan.names or name in plan.variables:
                    raise InputError(_no_such_column(plan, setting, name))
    if group == [plan.label]:
        raise InputError("data.group_column: is the label's column")
    if plan.time and plan.time == plan.label:
        raise InputError("data.time_column: is the label's column, which must hold the event")
    if plan.time in plan.categories:
        raise InputError("data.time_column: holds times, and cannot be among the categories")


def _no_such_column(plan: ReadingPlan, key: str, name: str) -> str:
    return f"{key}: {plan.origin} has no column {name}.{suggest(name, [*plan.names, *plan.variables])}"
