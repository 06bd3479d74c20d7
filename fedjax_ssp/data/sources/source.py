"""The record that defines a source of data."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Reading
from fedjax_ssp.errors import InputError


class Source(NamedTuple):
    """A kind of `data.source`. To add one, define it and put it in `registry.SOURCES`."""

    # Whether `config.data.source` is of this kind. It may look at the names of files, but does not read them.
    recognises: Callable[[Config], bool]
    # The caller checks the examples, so the reader need not.
    read: Callable[[Config, Reading], Dataset]
    # The keys of `[data]` that the reader obeys, beside those that follow from the kind of data that it returns, as
    # `pixels` does for arrays. `setup/idle_data_keys.py` refuses the others.
    keys: tuple[str, ...] = ()


def path_of_test(config: Config, kind: str, is_of_kind: Callable[[Path], bool]) -> Path | None:
    """Return the path in `data.test`, if there is one. Refuse it unless it is of the same kind as `data.source`."""
    if not config.data.test:
        return None
    path = Path(config.data.test)
    if not path.exists():
        raise InputError(f"data.test: {path} does not exist.")
    if not is_of_kind(path):
        raise InputError(f"data.test: {path} must be {kind}, as data.source is")
    if path.samefile(config.data.source):
        raise InputError("data.test: is data.source itself. Leave it out, to hold out data.test_share.")
    return path
