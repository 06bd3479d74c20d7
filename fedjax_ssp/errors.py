"""The errors that users see, and helpers that word them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, config key or argument is wrong. It is raised before any training; a command exits with status 2.

    Example:
        >>> fs.Config(stop={"time": -1})
        Traceback (most recent call last):
        fedjax_ssp.errors.InputError: stop.time: should be greater than or equal to 0.000000001, but is -1
    """


class Declined(InputError):
    """A site will not take part. The message is sent to the coordinator, so it must quote no cell and no path."""


class MissingColumn(InputError):
    """A key of the config names a column that the table lacks.

    The message may quote a path and other columns. So a site discloses only `key` and `column`.
    """

    def __init__(self, message: str, column: str = "", key: str = "the config") -> None:
        super().__init__(message)
        self.key = key
        self.column = column

    def for_coordinator(self) -> str:
        return f"{self.key} names the column {self.column[:200]}, which this site's table does not have"


class RunError(RuntimeError):
    """A run cannot continue. Its results so far are saved; a command exits with status 1.

    Example:
        >>> fs.train(config=config, loss=lambda outputs, labels: jnp.nan * outputs)
        Traceback (most recent call last):
        fedjax_ssp.errors.RunError: Stopped at ... seconds: every update is non-finite or malformed ...
    """


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM ended the run, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


@contextmanager
def as_input_error(cause: str) -> Iterator[None]:
    """Turn any exception from the user's code or file into an `InputError` that starts with `cause`."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
        raise InputError(f"{cause}: {detail[:400]}") from error


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn XLA's out-of-memory error into a `RunError` that names the keys to lower."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # XLA raises either
        if isinstance(error, InputError | RunError):
            raise
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            "The accelerator is out of memory. Lower local.micro_batch, runtime.block_width, runtime.data_memory_mb "
            "or fleet.concurrency, or see model.rematerialise and runtime.accelerators_per_device."
        ) from error


def missing_extra(key: str, extra: str) -> InputError:
    """Return the error for a config key that needs an optional dependency."""
    return InputError(f'{key}: needs an extra: pip install ".[{extra}]" in the project folder')


def suggest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """Return " Did you mean ...?" with the known word nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""
