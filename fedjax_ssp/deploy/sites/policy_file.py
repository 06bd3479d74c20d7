"""`policy.toml`: a site's policy, kept beside its keys. Its own flags write to it, and nothing else does."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.config.problems import describe
from fedjax_ssp.config.schema import Texts
from fedjax_ssp.data.consent import Consent
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.net.trust.certificates import write_private
from fedjax_ssp.storage.folder import writing
from fedjax_ssp.text import column_name, column_names, read_text

FILE = "policy.toml"
_HEADING = "# This site's policy. A flag of `fedjax-ssp join` sets its entry. To lift it, delete its line.\n"
_NOT_PINNED = {"source", "test", "devices"}


class PolicyFile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format_version: Literal[1] = 1
    allowed: Texts = []  # code and pretrained models
    allowed_columns: Texts = []
    group_column: str | None = None
    classes: Texts = []
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    max_delta: Annotated[float, Field(gt=0)] = 1e-5
    secure_sum: Annotated[int, Field(ge=0)] = 0
    account: str | None = None  # its file, if that is not among the keys
    data: DataConfig | None = None  # how the table must be read

    @classmethod
    def read(cls, keys: Path) -> Self:
        if not (path := keys / FILE).exists():
            return cls()
        with blaming(f"{path}: not valid TOML"):
            saved = tomllib.loads(read_text(path))
        try:
            return cls(**saved)
        except ValidationError as error:
            raise InputError(f"{path}: {describe(error.errors()[0], PolicyFile.model_fields)}") from None

    def write(self, keys: Path) -> None:
        entries = self.model_dump(exclude_unset=True, exclude_none=True) | {"format_version": self.format_version}
        with writing(keys / FILE):
            write_private(keys / FILE, (_HEADING + tomli_w.dumps(entries)).encode())

    def updated(self, given: "PolicyFile") -> Self:
        """With the entries that `given` sets. Lists grow."""
        entries, new = self.model_dump(exclude_unset=True), given.model_dump(exclude_unset=True)
        longer = {
            name: [*dict.fromkeys(entries.get(name, []) + new[name])] for name in new if isinstance(new[name], list)
        }
        return type(self)(**entries | new | longer)

    def consent(self) -> Consent:
        own = self.data or DataConfig()
        named = [own.label_column] * ("label_column" in own.model_fields_set) + [own.text_column]
        columns = column_names([*self.allowed_columns, *own.categories, *named])
        group, ignored = self.group_column or own.group_column, column_names(own.ignore_columns)
        return Consent(columns, group, self.classes, ignored, bool(own.columns))


def entries_in(own: Config) -> dict[str, Any]:
    """What a site's own config file sets."""
    label = column_name(own.data.label_column)
    public = {column_name(name): values for name, values in own.privacy.public.items()}
    data = own.data.model_dump(exclude_unset=True, exclude=_NOT_PINNED)
    return ({"data": data} if data else {}) | ({"classes": public[label]} if label in public else {})
