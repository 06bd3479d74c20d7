"""Prints the log of a command. Text from users is never read as Rich markup."""

import logging

from rich.console import Console

from fedjax_ssp.buckets.copies import with_urls
from fedjax_ssp.inputs.text import for_terminal

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class LogHandler(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(for_terminal(with_urls(record.getMessage())), soft_wrap=True)
