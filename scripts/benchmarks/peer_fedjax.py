"""FedAvg in FedJAX."""

import time
from typing import Any

import jax
import numpy as np
from task import BATCH_SIZE, DEVICES, STEPS, Task


def main(task: Task) -> None:
    jax.tree_map = jax.tree.map  # type: ignore[attr-defined]  # FedJAX predates its removal
    import fedjax
    import haiku as hk
    import optax
    from fedjax.algorithms.fed_avg import federated_averaging

    def start(shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.numpy.asarray(task.starting_kernel(shape), dtype)

    def forward(x: jax.Array) -> jax.Array:
        for channels in (6, 16) if task.model == "lenet" else ():
            x = hk.Conv2D(channels, 5, padding="VALID", w_init=start)(x)
            x = jax.nn.relu(hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"))
        widths = [120, 84, 10] if task.model == "lenet" else [200, 200, 10]
        return hk.nets.MLP(widths, w_init=start)(x.reshape(len(x), -1))

    def loss(params: Any, batch: Any, _: Any = None) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, batch["x"]), batch["y"]).mean()

    x, y, test_x, test_y = task.arrays()
    model, key = hk.without_apply_rng(hk.transform(forward)), jax.random.PRNGKey(0)
    shards = np.split(np.random.default_rng(0).permutation(len(x)), DEVICES)
    datasets = [fedjax.ClientDataset({"x": x[rows], "y": y[rows]}) for rows in shards]
    batches = fedjax.ShuffleRepeatBatchHParams(batch_size=BATCH_SIZE, num_epochs=None, num_steps=STEPS)
    sgd = fedjax.optimizers.sgd
    algorithm = federated_averaging(jax.jit(jax.grad(loss)), sgd(task.learning_rate), sgd(1.0), batches)
    state, ends = algorithm.init(model.init(key, x[:1])), []
    devices = [(str(number).encode(), dataset, key) for number, dataset in enumerate(datasets)]
    for _ in range(task.updates // DEVICES):
        state = jax.block_until_ready(algorithm.apply(state, devices)[0])
        ends.append(time.time())
    losses = [
        loss(state.params, {"x": test_x[at : at + 500], "y": test_y[at : at + 500]}) for at in range(0, 10000, 500)
    ]
    task.report_rounds(ends[0], ends[-1], float(np.mean(losses)))


if __name__ == "__main__":
    main(Task.given())
