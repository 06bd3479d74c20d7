"""Refuses a regression whose estimates would rest on a guess at which rows are one person's."""

from collections.abc import Sequence
from typing import NamedTuple

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.errors import InputError

_INDEPENDENT = config_line("data.group_column", "none")


class UnsettledGuess(InputError):
    """Only a guess could say which rows are one person's. The message names columns, and so stays at a site."""


class Guesses(NamedTuple):
    """Words each refusal with the config's lines that settle it, or at a site with the site's flags."""

    origin: str
    keys: DataConfig
    is_site: bool

    def many_levels(self, name: str) -> InputError:
        """For a column that would be left out only because of its values."""
        problem = f"the column {name} has many values that repeat, so it may be a predictor or may name people"
        return self._refusal(
            problem,
            [
                ("If it is a predictor", self._as_predictor(name)),
                ("If its equal values are one person", self._as_group(name)),
                ("If it is neither", config_line("data.ignore_columns", [*self.keys.ignore_columns, name])),
            ],
        )

    def group(self, name: str, is_ignored: bool) -> InputError:
        """For a column that would be the group though its name does not say that it holds people."""
        choices = [
            ("If its equal values are one person or cluster", self._as_group(name)),
            ("If the rows are independent", "--group-column none" if self.is_site else _INDEPENDENT),
        ]
        if not is_ignored:
            choices.insert(0, ("If it is a predictor", self._as_predictor(name)))
        return self._refusal(f"the column {name} has repeats, but its name does not say that it names people", choices)

    def copies(self, rows: int) -> InputError:
        problem = (
            f"{rows:,} rows repeat other rows, in more detail than chance explains. Copies would make the standard "
            "errors too small, so delete them, or name the column of people's ids in data.group_column"
        )
        return self._refusal(problem, [("If every row is a different person", _INDEPENDENT)])

    def _as_predictor(self, name: str) -> str:
        if self.is_site:
            return f"--allow-column {name}"
        return config_line("data.categories", [*self.keys.categories, name])

    def _as_group(self, name: str) -> str:
        return f"--group-column {name}" if self.is_site else config_line("data.group_column", name)

    def _refusal(self, problem: str, choices: Sequence[tuple[str, str]]) -> InputError:
        where = "a flag to join, or have the coordinator add a key" if self.is_site else "a line to the config"
        lines = "".join(f"\n  {condition}: {remedy}" for condition, remedy in choices)
        return UnsettledGuess(f"{self.origin}: {problem}. newton does not guess, so add {where}.{lines}")
