"""The part of a method that decides who works when."""

from typing import Literal, NamedTuple


class Pace(NamedTuple):
    """The default is fully asynchronous: no gate, and each update applied as it arrives."""

    threshold: int | None = None
    buffer: int | None = None  # arrivals that the server applies together
    rounds: bool = False  # lockstep, applied when the round is whole
    over_selection: float = 0.0
    deadline: float | None = None
    fill_round: bool = False  # each device does the steps that fit in the slowest one's job
    max_extra_steps: int = 0
    judge: Literal["device", "server", "none"] = "none"
    models_per_message: int = 1
    default_turn: int = 1
