"""`join` for Python programs."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.paths import local_path
from fedjax_ssp.trainers.messages import showing_messages
from fedjax_ssp.trainers.protocol import Trainer

_SECONDS_TO_LOAD = 60


def join(
    invitation: str | Path | None,
    trainer: Trainer,
    *,
    keys: str | Path,
    url: str | None = None,
    helper: str | Path | None = None,
    secure_sum: int = 0,
) -> dict[str, np.ndarray]:
    """Take part in a served training run with your own trainer, and return the final weights.

    The trainer is given those weights too, and they are saved as `model/model.safetensors` among the keys. As with the
    `join` command, the first study that the site's policy allows is approved, and each message is logged.

    Args:
        invitation: The file from the coordinator's `invite`. It is needed only the first time.
        trainer: This site's `Trainer`.
        keys: This site's folder of keys.
        url: The coordinator's address, in place of the invitation's.
        helper: The helper's invitation, for secure aggregation.
        secure_sum: Require secure aggregation over at least this many sites.

    Raises:
        InputError: If the trainer is wrong, the site refuses the study, or it is turned away.
        RunError: If the run fails.

    Example:
        >>> weights = fs.join("north.invitation", trainer, keys="keys")  # doctest: +SKIP
        >>> fs.join("north.invitation", object(), keys="keys")
        Traceback (most recent call last):
        fedjax_ssp.errors.InputError: The trainer: a trainer needs the method get_weights, which object lacks
    """
    from fedjax_ssp.deploy.trainer_worker import OwnTrainer  # these need an extra
    from fedjax_ssp.sites.site import join as site
    from fedjax_ssp.sites.site.policy import Policy
    from fedjax_ssp.trainers.thread import Abandoned

    if type(secure_sum) is not int or secure_sum < 0:
        raise InputError(f"secure_sum: expected a number of sites, but got {secure_sum!r}")
    own = OwnTrainer(lambda: trainer, f"{type(trainer).__qualname__} in {Path(sys.argv[0]).name}")
    joining = site.Joining(
        None if invitation is None else local_path(invitation, "invitation"),
        local_path(keys, "keys"),
        site.NO_DATA,
        Policy(secure_sum=secure_sum) if secure_sum else Policy(),
        url,
        local_path(helper, "helper") if helper else None,
        trainer=lambda name: own,
    )
    with showing_messages():
        _outside_event_loop(partial(site.join, joining))
    if own.final is None:
        raise RunError("The study has ended without a model.")
    model, variables = own.final
    patience = time.monotonic() + _SECONDS_TO_LOAD * (not own.thread.is_stuck)
    with contextlib.suppress(Abandoned):  # it still hangs, as a warning has said
        own.thread.call(partial(own.driver.load, model, variables), lambda: time.monotonic() > patience)
    return model.arrays(variables, copy=True)


def _outside_event_loop(function: Callable[[], Any]) -> None:
    """Call a function that starts an event loop. A notebook's thread has one already."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(function).result()
        return
    function()
