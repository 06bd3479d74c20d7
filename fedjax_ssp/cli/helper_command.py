"""The command `helper`."""

import threading
from argparse import Namespace

from fedjax_ssp.sites.secure_aggregation.helper import run_helper


def helper(options: Namespace) -> None:
    run_helper(options.keys, options.listen, threading.Event())
