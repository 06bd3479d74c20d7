"""A program written against release 6129f5b. It uses every name that the release exports.

It is edited only by an upgrade step from the changelog.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_ssp as fs


def averaged_with_memory(config):
    """A method from outside that uses every part of a Method."""

    def send(work, memory):
        kept = work.replacement if work.replacement is not None else optax.tree.zeros_like(work.delta)
        update = optax.tree.add_scale(kept, config.options["boost"] * work.share, work.delta)
        return update, optax.tree.scale(work.steps / work.effective_steps, work.gradient)

    def receive(message, memory, receipt):
        update, gradient = message
        damping = (1 + receipt.staleness) ** -0.25
        change = optax.tree.scale(receipt.population_share, optax.tree.sub(gradient, memory))
        return (optax.tree.scale(damping, update), change), gradient

    def apply(params, state, total):
        return optax.tree.add_scale(params, config.server_learning_rate, total[0]), optax.tree.add(state, total[1])

    return fs.Method(
        pace=fs.Pace(config.threshold, max_extra_steps=20, judge="device", default_turn=10),
        init_server=optax.tree.zeros_like,
        init_memory=optax.tree.zeros_like,
        broadcast=lambda state: state,
        tilt=lambda shared, memory: optax.tree.scale(0.1, optax.tree.sub(shared, memory)),
        penalty=lambda params, latest: 0.01 * optax.tree.norm(optax.tree.sub(params, latest), squared=True),
        extra_weight=lambda share: 2 * share,
        send=send,
        receive=receive,
        apply=apply,
        needs_gradient=True,
    )


def main(folder):
    """Return figures that every release must give alike."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(90, 3)).astype("f4")
    y = np.array(["no", "yes"])[(x @ [1, -1, 0.5] > 0) * 1]
    np.savez(folder / "rows.npz", x=x, y=y)
    (folder / "run.toml").write_text('[data]\nsource = "rows.npz"\ndevices = 3\n[fleet]\nupload_mbps = 0.01\n')
    config = fs.load_config(folder / "run.toml", {"stop.time": 6, "method.options": {"boost": 1.5}})
    assert isinstance(config, fs.Config) and config.method.server_learning_rate == 1

    module = nn.Dense(2)
    result = fs.train(
        module,
        fs.load_data(config),
        config,
        out=folder / "run",
        loss=optax.softmax_cross_entropy_with_integer_labels,
        optimizer=optax.sgd,
        metrics={"margin": lambda outputs, labels: jnp.abs(outputs[:, 0] - outputs[:, 1])},
        params={"kernel": np.zeros((3, 2)), "bias": np.zeros(2)},
        augment=lambda key, example: 1.1 * example,
        method=averaged_with_memory,
    )
    loaded = fs.load_model(folder / "run", module)
    assert isinstance(result, fs.Result) and isinstance(loaded, fs.TrainedModel)
    assert loaded.classes == ["no", "yes"] and loaded.columns is None and result.config.local.steps == 5
    np.testing.assert_allclose(loaded.module(x), result.model.outputs(x), atol=1e-5)
    np.testing.assert_array_equal(loaded.variables["params"]["bias"], result.params["bias"])

    errors = []
    data = fs.from_arrays(x, y, device=np.arange(90) % 3, test=(x, y))
    for call in (lambda: fs.Config(seed=-1), lambda: fs.train(module, data, config, loss=lambda o, _: jnp.nan * o)):
        try:
            call()
        except (fs.InputError, fs.RunError) as error:
            errors.append(type(error).__name__)
    assert errors == ["InputError", "RunError"]

    def loss(w, target):
        return jnp.sum((w - target) ** 2)

    params, opt_state, losses = fs.local_steps(loss, optax.sgd(0.1, 0.5), jnp.zeros(2), jnp.ones((3, 2)))
    extra = fs.local_steps(loss, optax.sgd(0.1, 0.5), params, jnp.ones((1, 2)), opt_state=opt_state)
    best, (loss_latest, loss_copy, replaced) = fs.replace_if_better(
        loss, params, extra.params - params, 2.0, penalty=0.1
    )
    merged = jax.jit(fs.aggregate)(best, jnp.eye(2), jnp.array([0.25, 0.75]))

    figures = ("loss", "margin", "updates", "bytes_up", "bytes_down", "replacements", "extra_steps")
    return [
        *(result.summary[key] for key in figures),
        result.metrics[1]["loss"],
        float((loaded.predict(x) == y).mean()),
        *map(float, (*losses, loss_latest, loss_copy, replaced, *merged)),
    ]


if __name__ == "__main__":
    print(main(Path(sys.argv[1])))
