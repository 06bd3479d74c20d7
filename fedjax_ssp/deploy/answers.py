"""All that a device's answer to each order may hold. The coordinator checks it before use."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from fedjax_ssp.deploy.worker import QUESTIONS

Nanoseconds = Annotated[int, Field(ge=0, le=10**16)]


class _Answer(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    epsilon: Annotated[float, Field(ge=0)] = 0.0  # that a site's own account has spent


class _Opened(_Answer):
    summary: str = ""  # a `Summary`
    error: str = ""
    waits: bool = False  # for its approval
    needs_officer: bool = False  # though its policy approves studies of this kind
    refuses: Annotated[str, Field(max_length=1000)] = ""  # why


class _Prepared(_Answer):
    steps_left: Annotated[int, Field(ge=0, le=2**31)] = 0
    step_time: Annotated[Nanoseconds, Field(ge=1)]


class _Asked(_Answer):
    answer: Any  # which its `Question` reads
    left: Annotated[int, Field(ge=0)] | None = None  # of the questions of this kind that a site will answer


class _Finished(_Answer):
    path: str = ""  # of the model that a trusting device has kept


class _Timed(_Answer):
    in_all: Nanoseconds


class _Worked(_Timed):
    upload: Any = None  # an `Upload`; one of the wrong shape is refused later, and its device named
    computing: Nanoseconds


class _Masked(_Timed):
    masked: Any = None
    seal: str = ""  # a `Seal`
    report: Any = None


class _Offered(_Timed):
    offer: Any = None


class _Held(_Timed):
    steps: Annotated[int, Field(ge=0, le=2**31)]
    computing: Nanoseconds


ANSWERS: dict[str, type[BaseModel]] = {
    "open": _Opened,
    "prepare": _Prepared,
    **dict.fromkeys([*QUESTIONS, "describe", "terms", "derivatives", "leverage", "score"], _Asked),
    "interrupt": _Answer,
    "work": _Worked,
    "mask": _Masked,
    "offer": _Offered,
    "hold": _Held,
    "finish": _Finished,
}
