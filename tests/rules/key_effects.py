"""Ways to see what a config does, from the cheapest to a whole run. None of them looks at the config itself."""

import functools
import hashlib
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.schedule.events import nanoseconds
from fedjax_ssp.schedule.virtual_clock import VirtualClock
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.storage.checkpoints import Checkpointer


class Reached(Exception):
    """Ends a command at the function that would do its work, and holds that function's arguments."""


def arguments_at(target, command):
    """Run `command` up to its call of `target`, and return the arguments of that call."""

    def stop(*arguments, **_):
        raise Reached(*arguments)

    with mock.patch(target, stop):
        try:
            command()
        except Reached as reached:
            return reached.args
    raise AssertionError(f"{target} was never called")


_data_read, _prepared = {}, {}


def _find_data_once(given, config, *more):
    if given is not None:
        return find_data(given, config, *more)
    key = repr((config.data, config.privacy, config.runtime.sites, config.model.name, config.model.pretrained))
    if key not in _data_read:
        _data_read[key] = find_data(None, config, *more)
    return _data_read[key]


def _prepare_once(config, *arguments, **options):
    key = config.model_dump_json(exclude_unset=True)
    if key not in _prepared:
        _prepared[key] = prepare(config, *arguments, **options)
    return _prepared[key]


def forget():
    _data_read.clear()
    _prepared.clear()


@contextmanager
def without_tracing():
    """Skip the slow parts of setting up a run: doing the same again, and tracing to find sizes and memory."""
    with (
        mock.patch("fedjax_ssp.setup.experiment.find_data", _find_data_once),
        mock.patch("fedjax_ssp.studies.comparison.find_data", _find_data_once),
        mock.patch("fedjax_ssp.api.prepare", _prepare_once),
        mock.patch("fedjax_ssp.studies.api.prepare", _prepare_once),
        mock.patch("fedjax_ssp.cli.commands.prepare", _prepare_once),
        mock.patch("fedjax_ssp.setup.experiment.find_shapes", lambda *_: None),
        mock.patch("fedjax_ssp.setup.experiment._in_memory", lambda experiment, _: experiment),
        mock.patch("fedjax_ssp.setup.experiment.sent_bytes", lambda *_: MessageBytes(100, 100, 100)),
    ):
        yield


def digest(tree):
    arrays = map(np.asarray, jax.tree.leaves(tree))
    return hashlib.sha256(b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)).hexdigest()


def experiment_of(config):
    """Return what `train` would run."""
    with without_tracing():
        return arguments_at("fedjax_ssp.api.run", lambda: fs.train(config=config))[0]


def dealt_data_and_events(config):
    """Return the examples of each device, the first weights, the columns of the metrics, and the schedule."""
    experiment = experiment_of(config)
    data, task, filled = experiment.federation.data, experiment.task, experiment.config
    examples = data.x[data.rows], data.y[data.rows], data.sizes, data.test, data.validation, experiment.evaluated
    moments = VirtualClock(experiment.workload).moments(filled.stop, nanoseconds(filled.eval.every))
    return digest(examples), digest(task.start), task.objective.columns, list(moments)


def programs(config):
    """Return the operations of one whole iteration of a device and the server, with the config's numbers in them."""
    experiment, operations = experiment_of(config), []

    def record(trace, constants, *arguments):
        tables = jax.tree.map(jnp.asarray, constants.numbers.by_device)  # which are indexed by a traced device
        constants = constants._replace(numbers=constants.numbers._replace(by_device=tables))
        with mock.patch("jax.eval_shape", eval_shape):
            program, shapes = jax.make_jaxpr(functools.partial(trace, constants), return_shape=True)(*arguments)
        operations.extend(_operations(program))
        return shapes

    eval_shape, data = jax.eval_shape, experiment.federation.data
    with mock.patch("jax.eval_shape", record):
        find_shapes(experiment.task, data.x, data.y)
    return operations


def _operations(program):
    if isinstance(program, ClosedJaxpr):
        yield digest(program.consts)
        program = program.jaxpr
    for equation in program.eqns:
        inputs = [digest(one.val) if isinstance(one, Literal) else one.aval for one in equation.invars]
        yield equation.primitive.name, inputs, [one.aval for one in equation.outvars]
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, ClosedJaxpr | Jaxpr):
                yield from _operations(parameter)


def whole_run(config):
    """Return the metrics of a real run, the names in its folder, and how often it saved."""
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Checkpointer, "save", autospec=True, side_effect=Checkpointer.save) as save,
        mock.patch.object(api, "write_run_report"),
    ):
        result = fs.train(config=config, out=out)
        return result.metrics, sorted(path.name for path in Path(out).iterdir()), save.call_count
