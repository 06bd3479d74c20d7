"""The folder that a command writes to."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.inputs.paths import Url

Place = TypeVar("Place", bound=Path | Url)


@contextmanager
def run_folder(given: Place | None) -> Iterator[Place | Path]:
    """Yield the given folder, or a new one under `runs/`.

    The new folder is made at once, so that another run that starts in the same second cannot take it too.
    """
    if given:
        yield given
        return
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for name in itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2))):
        path = Path("runs") / name
        with as_input_error("--out: no folder can be made under runs/"), suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    try:
        yield path
    finally:
        with suppress(OSError):  # a refused run leaves nothing
            path.rmdir()
            path.parent.rmdir()
