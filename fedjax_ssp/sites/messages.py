"""The orders and answers that sites have beyond those of `deploy/messages.py`."""

from typing import Literal, get_args

Kind = Literal["describe", "newton", "train", "evaluate"]
KINDS: tuple[Kind, ...] = get_args(Kind)
