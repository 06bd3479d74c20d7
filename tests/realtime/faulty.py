"""`python faulty.py FAULT ARGUMENTS...` is the command, with one fault built in.

Like many a user's program, it imports Ray before the package can set Ray's variables.
"""

import itertools
import sys
from unittest import mock

import jax
import numpy as np
import ray
from ray.exceptions import ActorUnavailableError

from fedjax_ssp.cli import main
from fedjax_ssp.realtime import calls, pool
from fedjax_ssp.realtime.worker import Worker


class LyingWorker(Worker):
    """Devices 0 and 1 spoil their updates, and still report them as sound."""

    def work(self, ticket, job, *rest):
        reply = super().work(ticket, job, *rest)
        spoil = {0: lambda leaf: leaf[:1], 1: lambda leaf: leaf * np.nan}.get(job.device, lambda leaf: leaf)
        return reply._replace(content=reply.content._replace(message=jax.tree.map(spoil, reply.content.message)))


def losing_answers():
    """Every third answer is lost after the device has done the work."""
    count = itertools.count(1)

    def get(reference):
        answer = ray.get(reference)
        if next(count) % 3 == 0:
            print("lost an answer")
            raise ActorUnavailableError("the link is down", None)
        return answer

    return mock.patch.object(calls, "ray", mock.Mock(wait=ray.wait, get=get))


if __name__ == "__main__":
    with losing_answers() if sys.argv[1] == "lose" else mock.patch.object(pool, "Worker", LyingWorker):
        sys.exit(main(sys.argv[2:]))
