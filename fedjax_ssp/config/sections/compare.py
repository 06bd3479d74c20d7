"""The keys of `[compare]`."""
# ruff: noqa: RUF012 (pydantic copies a mutable default)

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from fedjax_ssp.config.key import Key, Section
from fedjax_ssp.config.sections.running import BOOKKEEPING
from fedjax_ssp.config.values import Natural, Positive, Score, UpToAMillion


class Range(Section):
    """An interval to search on a logarithmic scale."""

    low: Positive
    high: Positive

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


class CompareConfig(Section):
    """Comparing and tuning methods. Only the compare command reads these keys."""

    every_key = BOOKKEEPING.updated(Key(accepted_by=("newton",)))

    methods: list[str] = ["nowait_plus", "ssp", "fedavg", "fedbuff"]
    """The methods to compare if --methods is not given. They may include the references pooled and alone."""
    score: Literal["accuracy", "loss", Score] | None = None
    """The score on which the methods are compared. Default: the score in [stop], or else accuracy."""
    target: Positive | None = None
    """The value of that score that the methods race to reach. Default: the value in [stop], or else the best value that
    every run reached."""
    trials: UpToAMillion = 12
    """The number of tuning trials for each method."""
    built_in_search: bool = False
    """Tune each method that has no entry in compare.search over a built-in search space. --tune sets this key."""
    tuning_seeds: list[Natural] = [1000]
    """The seeds with which each tuning trial is run. They must differ from the seeds that are reported."""
    settings: Annotated[dict[str, dict[str, Any]], Key(sent=False)] = {}
    """For each method, the keys in which it differs from the rest of the config."""
    search: Annotated[dict[str, dict[str, Any]], Key(sent=False)] = {}
    """For each method, or for all, the values of a key to try in tuning: a list, or a range {low, high}."""

    @model_validator(mode="after")
    def _target_fits_score(self) -> Self:
        if self.target and self.target > 1 and self.score != "loss":
            raise ValueError("compare.target must be at most 1, unless compare.score is loss")
        return self
