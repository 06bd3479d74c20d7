"""The names of the kinds of study. A site stores them in its policy, approvals and audit log."""

from typing import Final, Literal, get_args

StudyName = Literal["describe", "newton", "evaluate", "train"]
KINDS: tuple[StudyName, ...] = get_args(StudyName)
# A list of analyses of those kinds, under one approval.
PROTOCOL: Final = "protocol"
ApprovalKind = Literal[StudyName, "protocol"]
