"""The lane executor's compiled programs. None has a loop whose length is known only at run time.

Nor has any a branch, but for the one by which the server orthogonalises only at its quorum.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Change
from fedjax_ssp.core.server import ServerProgram
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.simulate.placement import EVERYWHERE, SPLIT, Placement
from fedjax_ssp.simulate.programs import SPECS, Programs, outputs_in, read, with_outputs, write

# The steps of a hold that one call takes in each lane.
CHUNK = 4
# The stores, the holds in progress, the constants, the examples, and a line for each lane.
_JOB_INPUTS = (SPECS, SPLIT, EVERYWHERE, SPLIT, SPLIT)


class LanePrograms(Programs):
    def __init__(self, task: Task, placement: Placement) -> None:
        super().__init__(task, placement)
        self.all_see_arrivals = True  # so that every accelerator has as many
        self.jobs, self.holds = functools.cache(self._jobs_program), functools.cache(self._holds_program)
        self.step = functools.cache(self._step_program)

    def _jobs_program(self, regular: bool, batch_size: int, most_steps: int) -> Any:
        def jobs(
            stores: Stores, holds: Any, constants: Constants, examples: Any, lines: jax.Array
        ) -> tuple[Stores, Any]:
            def lane(line: jax.Array) -> Any:
                address, job, device = self._read_line(line, constants, examples, batch_size, most_steps)
                return self._simulate(device, job, address, stores, regular, read(holds, address.slot))

            outputs = write(outputs_in(stores, regular), lines[:, 0], jax.vmap(lane)(lines))
            return with_outputs(stores, regular, outputs), lines[0, :1]

        return self._placement.program(jobs, _JOB_INPUTS, (SPECS, SPLIT), [0])

    def _holds_program(self, batch_size: int) -> Any:
        def holds(stores: Stores, holds: Any, constants: Constants, examples: Any, lines: jax.Array) -> Any:
            def lane(line: jax.Array) -> Any:
                """In place of the job's regular steps, its line has the extra ones that are done."""
                address, job, device = self._read_line(line, constants, examples, batch_size, CHUNK)
                kept, done = read(stores.kept, address.slot), job.steps
                so_far = trees.where(done > 0, read(holds, address.slot), kept)
                return device.extra_steps(job, kept, so_far, done, jnp.minimum(done + CHUNK, job.extra_steps))

            return write(holds, lines[:, 0], jax.vmap(lane)(lines))

        return self._placement.program(holds, _JOB_INPUTS, SPLIT, [1])

    def _step_program(self, commits: bool) -> Any:
        """Take these arrivals, perhaps commit, and keep a snapshot. Each number of arrivals is compiled anew."""

        def step(stores: Stores, constants: Constants, arrivals: Any, change: Any, row: Any, at_work: Any) -> Any:
            server, state = ServerProgram(self._task, constants), stores.server
            received = self._nothing_received(server, stores, len(arrivals))
            if len(arrivals):
                received, _ = jax.lax.scan(
                    lambda so_far, line: (
                        self._receive(server, stores.upload, stores.server, so_far, line, at_work),
                        None,
                    ),
                    received,
                    arrivals,
                )
            if commits:
                state, received = self._commit(server, state, received, Change(*change))
            return self._stored(stores, state, write(stores.snapshot, row, server.snapshot(state)), received)

        return self._placement.program(step, (SPECS, *[EVERYWHERE] * 5), (SPECS, EVERYWHERE), [0])
