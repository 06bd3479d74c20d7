"""A device of several accelerators."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import fedjax_ssp as fs
from fedjax_ssp.core.trees import nbytes
from tests.fixtures.language_samples import RHYME, SHORT, TINY, prepared
from tests.helpers import BUSY, DATA, EDEN, LASTING, VARIANTS, assert_close, assert_same_run, configure, train, write

MLP = {"model.name": "mlp", "model.hidden": [8], "stop.time": 3}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({"method.name": "diloco"}, 2),
        pytest.param(LASTING | BUSY | {"method.clip": 1}, 4, marks=slow),
        pytest.param(EDEN | {"method.name": "async_diloco"}, 2, marks=slow),
        pytest.param(VARIANTS["server_judge"], 2, marks=slow),
    ],
)
@pytest.mark.slow
def test_sharded_devices_agree_with_the_serial_executor(keys, size):
    serial = train(keys | MLP | {"runtime.executor": "serial"})
    sharded = train(keys | MLP | {"runtime.accelerators_per_device": size})
    assert sharded.summary["accelerators"] == 4
    assert_close((sharded.params, sharded.summary["loss"]), (serial.params, serial.summary["loss"]), 1e-4)


@slow
def test_the_default_method_resumes_bit_for_bit(tmp_path):
    keys = MLP | {"method.name": "nowait_plus", "runtime.accelerators_per_device": 2, "local.keep_state": True}
    keys |= {"local.optimizer": "adamw", "local.learning_rate": 0.01}
    (
        train(keys, tmp_path / "whole"),
        train(keys | {"stop.time": 1.3}, tmp_path / "parts"),
        train(keys, tmp_path / "parts"),
    )
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@slow
def test_each_accelerator_holds_its_share(tmp_path):
    keys = SHORT | TINY | {"data.source": write(tmp_path / "a.txt", RHYME * 9), "model.width": 128, "model.depth": 4}

    def memory(size):
        experiment = prepared(keys, {"runtime.accelerators_per_device": size, "runtime.executor": "serial"})
        found = experiment.simulation().sketch().job().lower().compile().memory_analysis()
        sizes = found.argument_size_in_bytes, found.output_size_in_bytes, found.temp_size_in_bytes
        return np.array(sizes) / nbytes(experiment.task.start.params)

    whole, share = memory(1), memory(4)
    assert whole[:2] == pytest.approx([3, 3], rel=0.01)  # the weights or their change, and AdamW's two moments
    assert share[:2] == pytest.approx([3 / 4, 3 / 4], rel=0.02) and share[2] < whole[2] / 2


@slow
@pytest.mark.parametrize("as_params", [False, True])
def test_weights_that_come_sharded_stay_so(as_params):
    def module():
        return nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(8, 3, rngs=nnx.Rngs(1)))

    sharding = NamedSharding(jax.make_mesh((2, 2), ("rows", "columns")), PartitionSpec("rows", "columns"))
    own = module()
    kernel = jax.device_put(own.layers[0].kernel[...], sharding)
    if not as_params:
        own.layers[0].kernel = nnx.Param(kernel)
    params = {"layers": {"0": {"kernel": kernel}}} if as_params else None
    config = configure({"method.name": "diloco", "stop.time": 2})
    result, plain = fs.train(own, DATA, config, params=params), fs.train(module(), DATA, config)
    assert result.config.runtime.accelerators_per_device == 4
    assert result.params["layers"]["0"]["kernel"].sharding.is_equivalent_to(sharding, 2)
    assert_close((result.params, result.model.outputs(DATA.test.x)), (plain.params, plain.model.outputs(DATA.test.x)))


def test_more_accelerators_than_there_are_is_refused():
    with pytest.raises(fs.InputError, match=r"runtime\.accelerators_per_device: is 5, but this machine has 4"):
        train({"runtime.accelerators_per_device": 5})
