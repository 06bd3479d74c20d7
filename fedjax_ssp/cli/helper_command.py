"""The command `helper`. The docstring is its help."""

import threading
from argparse import Namespace


def helper(options: Namespace) -> None:
    """Be the second party of secure aggregation, until interrupted. It needs its own authority in --keys."""
    from fedjax_ssp.sites.secure_aggregation.helper import run_helper

    run_helper(options.keys, options.listen, threading.Event())
