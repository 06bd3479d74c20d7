"""The questions of a training run: each device answers from the examples that it holds, and the answers are combined.

A simulation calls `put`. On the real clock, a device calls `ask`, and the coordinator calls `read` and `combine`.
The analyses have their own questions, in `analysis/ask.py`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Holder(NamedTuple):
    """What a device can answer from."""

    training: Any = None  # its `OwnRows`, as they were read
    held_out: Any = None  # its `HeldOut` examples, encoded for the model
    validation: Any = None  # likewise, if the best model is kept


class Question(NamedTuple):
    """An answer is a named tuple of arrays and of what JSON can hold. `context` is what the asker knows."""

    name: str
    # (holder, what comes with the question) -> answer
    ask: Callable[[Holder, Any], Any]
    # (the answers by device, context) -> result
    combine: Callable[[Mapping[Any, Any], Any], Any]
    # (the fields that a real device sent, context) -> answer, or None if it is none
    read: Callable[[Any, Any], Any] = lambda sent, context: None

    def ask_all(self, holders: Mapping[Any, Holder], given: Any, context: Any) -> Any:
        """Ask every holder, and return the combined answers."""
        return self.combine({name: self.ask(holder, given) for name, holder in holders.items()}, context)
