"""The `fedjax-ssp` command."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fedjax_ssp.cli.interrupts import ending_at_once, ending_at_second_interrupt
from fedjax_ssp.errors import InputError, Interrupted, RunError, explaining_out_of_memory


def command(arguments: Sequence[str] | None = None) -> int:
    """Run a command as the entry point of its own process, with the garbage collector tuned.

    The libraries make a million objects that live to the end. Searching them for garbage took a quarter of a short run.
    """
    gc.disable()
    atexit.register(gc.freeze)
    return _run(arguments, owns_process=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    return _run(arguments, owns_process=False)


def _run(arguments: Sequence[str] | None, owns_process: bool) -> int:
    with ending_at_once():
        from fedjax_ssp.cli.arguments import parse
        from fedjax_ssp.cli.log_handler import LogHandler
        from fedjax_ssp.inputs import plugins

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text may not fit the terminal's encoding
    log = logging.getLogger("fedjax_ssp")
    log.handlers = [LogHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # it would announce each retry of a download
    try:
        with ending_at_second_interrupt(), explaining_out_of_memory():
            plugins.search_folder(Path.cwd())
            with ending_at_once():  # it imports the command's module
                options = parse(sys.argv[1:] if arguments is None else arguments)
            if owns_process:
                gc.freeze()
                gc.set_threshold(5000, 10, 5)
                gc.enable()
            options.command(options)
        return 0
    except InputError as error:
        log.error("error: %s", error)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (RunError, OSError, MemoryError) as error:
        log.error("error: %s", str(error) or "out of memory")
        return 1
    except Interrupted as interruption:
        log.warning("Interrupted and saved. The same command with the same --out continues the run.")
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 130
