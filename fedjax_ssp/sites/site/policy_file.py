"""`policy.toml`: a site's policy, kept beside its keys. Its own flags write to it, and nothing else does."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.config.formula import with_formula
from fedjax_ssp.config.problems import describe
from fedjax_ssp.config.values import Texts
from fedjax_ssp.data.tables.consent import MIN_CELL_SIZE, Consent
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.disclosure.study_names import KINDS, StudyName
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs.text import column_name, column_names, read_text
from fedjax_ssp.net.trust.certificates import write_private
from fedjax_ssp.storage.folder import writing

FILE = "policy.toml"
_HEADING = (
    "# This site's policy. A flag of `fedjax-ssp join` or `policy` sets its entry. To lift it, delete its line.\n"
)
_NOT_PINNED = {"source", "test", "devices"}
_GROWING = ("allowed", "allowed_columns", "classes", "forbidden_columns")

Code = Annotated[str, BeforeValidator(str)]
Unit = Annotated[
    list[float],
    Field(min_length=1, max_length=2),
    BeforeValidator(lambda unit: unit if isinstance(unit, list) else [unit]),
]


class PolicyFile(BaseModel):
    """The entries of `policy.toml`. They are stored by these names."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format_version: Literal[1] = 1
    allowed: Texts = []  # code and pretrained models
    allowed_columns: Texts = []
    group_column: str | None = None
    classes: Texts = []
    forbidden_columns: Texts = []
    only_columns: Texts = []
    smallest_cell: Annotated[int, Field(ge=MIN_CELL_SIZE)] = MIN_CELL_SIZE
    studies: list[StudyName] = list(KINDS)
    auto_approved: list[StudyName] = []
    allow_small_cells: bool = False  # whether a regression may be approved automatically despite rare levels
    data: DataConfig | None = None  # how the table must be read
    expressions: Texts = []  # of the site's own config, as `Expressions.shown`; any other needs the officer
    names: dict[str, str] = {}  # these three are a `Translation`'s
    codes: dict[str, dict[str, Code]] = {}
    units: dict[str, Unit] = {}
    max_epsilon: Annotated[float, Field(gt=0)] | None = None  # if set, the site trains only with DP-SGD
    max_delta: Annotated[float, Field(gt=0)] = 1e-5
    account: str | None = None  # the file of the privacy account, if that is not among the keys
    secure_sum: Annotated[int, Field(ge=0)] = 0  # if set, the fewest sites in a sum under secure aggregation

    @classmethod
    def read(cls, keys: Path) -> Self:
        if not (path := keys / FILE).exists():
            return cls()
        with as_input_error(f"{path}: not valid TOML"):
            saved = tomllib.loads(read_text(path))
        cls._refuse_misplaced_keys(saved, path)
        try:
            return cls(**saved)
        except ValidationError as error:
            raise InputError(f"{path}: {describe(error.errors()[0], cls.model_fields)}") from None

    @classmethod
    def _refuse_misplaced_keys(cls, saved: dict[str, Any], path: Path) -> None:
        """Refuse a rule under a heading. In TOML, a line at the end of the file belongs to the last table."""
        codes = saved.get("codes")
        tables = {name: saved.get(name) for name in ("names", "units", "codes")}
        if isinstance(codes, dict):
            tables |= {f"codes.{column}": table for column, table in codes.items()}
        for heading, table in tables.items():
            if not isinstance(table, dict):
                continue
            for key, value in table.items():
                if cls._is_rule(key, value, heading):
                    raise InputError(
                        f"{path}: {key} is under [{heading}], where it is no rule. "
                        "Move its line above the first table, or under [data] if it is a key of that section."
                    )

    @classmethod
    def _is_rule(cls, key: str, value: Any, heading: str) -> bool:
        """Return whether a line looks like a rule. A column may be called `account`, so the value counts too."""
        if isinstance(value, dict):
            return heading != "codes"
        if isinstance(value, list) and heading != "units":
            return True
        if key == "account":
            return isinstance(value, str) and Path(value).name != value
        return "_" in key and (key in cls.model_fields or key in DataConfig.model_fields)

    def require_keys_in_place(self, keys: Path) -> None:
        """Refuse a policy that could not be read again once it is written."""
        self._refuse_misplaced_keys(self.model_dump(), keys / FILE)

    def entries(self) -> dict[str, Any]:
        """Return every entry as JSON. Of `data`, only the keys that are set are rules."""
        data = self.data and self.data.model_dump(mode="json", exclude_unset=True)
        return self.model_dump(mode="json") | {"data": data}

    def write(self, keys: Path) -> None:
        entries = self.model_dump(exclude_unset=True, exclude_none=True) | {"format_version": self.format_version}
        if not self.expressions:
            entries.pop("expressions", None)
        with writing(keys / FILE):
            write_private(keys / FILE, (_HEADING + tomli_w.dumps(entries)).encode())

    def updated(self, given: "PolicyFile") -> Self:
        """Return the policy with the entries that `given` sets. Lists of names grow, and so does the translation."""
        entries = self.model_dump(exclude_unset=True)
        new = given.model_dump(exclude_unset=True)
        longer: dict[str, Any] = {
            name: [*dict.fromkeys(entries.get(name, []) + new[name])] for name in _GROWING if name in new
        }
        longer |= {name: entries.get(name, {}) | new[name] for name in ("names", "units") if name in new}
        if "codes" in new:
            longer["codes"] = self.codes | {
                name: self.codes.get(name, {}) | codes for name, codes in given.codes.items()
            }
        return type(self)(**entries | new | longer)

    def consent(self) -> Consent:
        """Return the rules for columns, by the study's names. The policy may use the site's names or the study's."""
        names = {column_name(ours): column_name(theirs) for ours, theirs in self.names.items()}

        def in_study(columns: Iterable[str | None]) -> list[str]:
            return [names.get(name, name) for name in column_names(columns)]

        own = self.data or DataConfig()
        label = own.label_column if "label_column" in own.model_fields_set else None
        named = [label, own.text_column, own.time_column]
        codes = dict(zip(in_study(self.codes), self.codes.values(), strict=True))
        translation = Translation(names, codes, dict(zip(in_study(self.units), self.units.values(), strict=True)))
        return Consent(
            in_study([*self.allowed_columns, *own.categories, *named]),
            next(iter(in_study([self.group_column or own.group_column])), None),
            self.classes,
            in_study([*own.ignore_columns, *self.forbidden_columns]),
            bool(own.columns),
            in_study(self.forbidden_columns),
            in_study(self.only_columns),
            translation,
        )


def entries_in(own: Config) -> dict[str, Any]:
    """Return the entries of the policy that a site's own config file sets."""
    label = column_name(own.data.label_column)
    public = {column_name(name): values for name, values in own.privacy.public.items()}
    # A study's config comes with its label and features spelt as in its formula.
    data = with_formula(own).data.model_dump(include=own.data.model_fields_set - _NOT_PINNED)
    entries: dict[str, Any] = {"data": data} if data else {}
    entries["expressions"] = own.expressions.shown
    if label in public:
        entries["classes"] = public[label]
    return entries
