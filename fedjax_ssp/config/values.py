"""The types of the keys' values, with their limits and the shorthands that they accept."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, Field, TypeAdapter
from pydantic_core import to_jsonable_python

MAX_DEVICES = 1_000_000
MAX_EXPRESSIONS = 200  # in one key
MAX_TIMES = 10  # of `model.risk_at`


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_in_a_file(table: Any) -> Any:
    """Convert a table to the plain values that TOML can hold, so that `config.toml` repeats the run."""
    try:
        plain = to_jsonable_python(table, fallback=lambda array: array.tolist())
        tomli_w.dumps({"table": plain})
    except (AttributeError, TypeError, ValueError):
        raise ValueError("should hold only numbers, text, booleans, lists and tables") from None
    return plain


def _as_texts(given: Any) -> Any:
    """Convert one value or several to a list of texts: `positive = 1` and `positive = [1]` mean `["1"]`."""
    is_several = isinstance(given, list | tuple | set | range) or getattr(given, "ndim", 0) > 0
    values = given if is_several else [given]
    return [str(value) if isinstance(value, int | float) or hasattr(value, "dtype") else value for value in values]


def _as_texts_by_name(table: Any) -> Any:
    return {str(name): _as_texts(given) for name, given in table.items()} if isinstance(table, Mapping) else table


def _as_text_by_name(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {str(name): _as_texts(value)[0] for name, value in table.items() if value != []}


def _as_missing_codes(given: Any) -> Any:
    """Check the list or the table alone, so that a mistake gets one message and not one for each form."""
    if given is None:
        return None
    if isinstance(given, Mapping) and not given:  # which the flag's `[]` also becomes
        return []
    form = TextsByName if isinstance(given, Mapping) else Texts
    return TypeAdapter(form).validate_python(given)


def _as_count_or_ids(given: Any) -> Any:
    return _refuse_boolean(given) if isinstance(given, Integral) else _as_texts(given)


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, int | float) else given


def _joined_with_commas(names: Any) -> Any:
    return ",".join(map(str, names)) if isinstance(names, list | tuple) else names


def _with_text_keys(table: Any) -> Any:
    return {str(key): value for key, value in table.items()} if isinstance(table, dict) else table


# It must follow the limits in an annotation, so that pydantic checks and words those itself.
NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
Count = Annotated[int, Field(ge=1, le=10**9), NOT_BOOLEAN]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1), NOT_BOOLEAN]
UpToAMillion = Annotated[int, Field(ge=1, le=10**6), NOT_BOOLEAN]
Devices = Annotated[int, Field(ge=1, le=MAX_DEVICES), NOT_BOOLEAN]
Positive = Annotated[float, Field(gt=0), NOT_BOOLEAN]
NonNegative = Annotated[float, Field(ge=0), NOT_BOOLEAN]
Share = Annotated[float, Field(ge=0, lt=1), NOT_BOOLEAN]
UpToOne = Annotated[Positive, Field(le=1)]
PrivateClip = Annotated[float, Field(ge=1e-6, le=1e9), NOT_BOOLEAN]  # far from where float32 loses a square
Mbps = Annotated[float, Field(ge=1e-9), NOT_BOOLEAN]
Seconds = Annotated[float, Field(ge=1e-9, le=1e12), NOT_BOOLEAN]

Score = Literal["auc", "pr_auc", "f1", "precision", "recall", "balanced_accuracy", "r2", "c_index"]
ExtraScores = Annotated[list[Literal[Score, "brier"]], BeforeValidator(_as_texts)]
Texts = Annotated[list[str], BeforeValidator(_as_texts)]
TextsByName = Annotated[dict[str, list[str]], BeforeValidator(_as_texts_by_name)]
TextByName = Annotated[dict[str, str], BeforeValidator(_as_text_by_name)]
Conditions = Annotated[list[str], Field(max_length=MAX_EXPRESSIONS), BeforeValidator(_as_texts)]
Definitions = Annotated[dict[str, str], Field(max_length=MAX_EXPRESSIONS)]
CommaSeparated = Annotated[str | None, BeforeValidator(_joined_with_commas)]
Options = Annotated[dict[str, Any], BeforeValidator(_as_in_a_file)]
Widths = Annotated[list[Count], Field(max_length=1000), BeforeValidator(_as_list)]
Times = Annotated[list[Positive], Field(max_length=MAX_TIMES), BeforeValidator(_as_list)]
MissingCodes = Annotated[list[str] | dict[str, list[str]] | None, BeforeValidator(_as_missing_codes)]
ClassWeights = Annotated[Literal["balanced"] | dict[str, Positive] | None, BeforeValidator(_with_text_keys)]
CountOrIds = Annotated[Natural | list[str], BeforeValidator(_as_count_or_ids)]
PublicValues = Annotated[
    dict[str, Annotated[list[Any], Field(min_length=1, max_length=10_000)]], BeforeValidator(_as_in_a_file)
]
