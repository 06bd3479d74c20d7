"""A protocol as it travels to the sites: what it is for, and the config of each analysis."""

import datetime
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

MAX_ANALYSES = 100
# An evaluation of an earlier analysis is approved before its model exists. Only these keys then change.
SETTLED_BY_MODEL = ("data.features", "data.categories", "data.task")


def _as_folder_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w -]{0,58}\w)?", name) or name.casefold() == "figures":
        raise ValueError(
            "names a folder, so it should be up to 60 letters, digits, spaces and hyphens, and not figures"
        )
    return name


AnalysisName = Annotated[str, AfterValidator(_as_folder_name)]
_Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=300)]


class Heading(BaseModel):
    """Who runs a protocol, why, and until when."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    title: _Line
    purpose: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=5000)]
    investigator: _Line
    expires: datetime.date  # its last day


class OfferedAnalysis(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: AnalysisName
    kind: Literal["describe", "newton", "evaluate"]
    config: str  # as JSON
    of: AnalysisName | None = None  # the earlier regression whose model is evaluated
    model: Annotated[str, Field(max_length=64)] | None = None  # or else the digest of that model


class Offer(BaseModel):
    """All that a site approves."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    heading: Heading
    analyses: Annotated[list[OfferedAnalysis], Field(min_length=1, max_length=MAX_ANALYSES)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kinds: dict[str, str] = {}
        for analysis in self.analyses:
            if analysis.name.casefold() in map(str.casefold, kinds):
                raise ValueError("two analyses have one name")
            if bool(analysis.of) + bool(analysis.model) != (analysis.kind == "evaluate"):
                raise ValueError("an evaluation names one model, and no other analysis does")
            if analysis.of and kinds.get(analysis.of) != "newton":
                raise ValueError("an evaluation names no earlier regression")
            kinds[analysis.name] = analysis.kind
        return self
