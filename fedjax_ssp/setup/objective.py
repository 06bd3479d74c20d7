"""Joins the model with its loss and metrics, and checks them on trial batches."""

import logging
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.core import trees
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import InputError, as_input_error, suggest
from fedjax_ssp.inputs import plugins
from fedjax_ssp.models.language import TokenObjective
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.objective import Measure, Objective, cross_entropy, each_example, squared_error
from fedjax_ssp.models.pieces import PiecewiseObjective
from fedjax_ssp.models.survival import SurvivalObjective
from fedjax_ssp.setup.augmentations import make_augmentations
from fedjax_ssp.setup.user_code import UserCode

FIXED_COLUMNS = ("time", "updates", "bytes_up", "bytes_down", "loss", "accuracy", "steps")
# A prime, so that no other axis is likely to be as long.
_TRIAL_EXAMPLES = 23
_OUTPUTS_AT_ONCE = 2**24
_TOKENS_AT_ONCE = 2**11
_MAX_RANKED = 10_000
_log = logging.getLogger(__name__)


def make_objective(config: Config, encoding: Encoding, network: Network, own: UserCode) -> Objective:
    """Return the objective, and refuse a model, loss or metric that does not fit the data."""
    own_loss = own.loss or (plugins.load(config.model.loss, "model.loss") if config.model.loss else None)
    if network.sown_losses and encoding.rules.is_current and not own_loss:
        raise InputError(
            f"model: what it sows in {network.sown_losses[0]!r} would not be added to the loss. "
            "Return it among the outputs, to a loss of your own."
        )
    metrics = {name.rpartition(":")[2]: plugins.load(name, "model.metrics") for name in config.model.metrics}
    metrics |= own.metrics or {}
    if taken := set(metrics) & {*FIXED_COLUMNS, "train_loss", "learning_rate"} - {"accuracy"}:
        raise InputError(f"model.metrics: the name {taken.pop()} is taken")
    augmentations = make_augmentations(config.data.augment, own.augment, encoding)
    loss = own_loss or (cross_entropy if encoding.classes else squared_error)
    objective = Objective(network.apply, encoding, loss, metrics, augmentations)
    objective = replace(objective, predicts_tokens=config.data.task == "next_token")
    if encoding.labels.time_column:
        given = {"model.loss": own_loss, "model.metrics": metrics, "local.micro_batch": config.local.micro_batch}
        for key, value in given.items():
            if value:
                raise InputError(f"{key}: is not for survival, whose loss compares the examples of a whole batch")
        if config.local.batch_size == 1:
            raise InputError("local.batch_size: must be 2 or more for survival, whose loss compares examples")
        objective = SurvivalObjective(**vars(objective))
    elif network.is_piecewise and not own_loss:
        objective = PiecewiseObjective(**vars(objective))
    is_usual = not (own_loss or metrics or augmentations)

    x = encoding.store(np.zeros((_TRIAL_EXAMPLES, *encoding.input_shape), np.uint8))
    with as_input_error(f"model: does not take examples of shape {objective.features(x).shape[1:]}"):
        outputs = jax.eval_shape(objective.outputs, network.start, x)
    trials = _trials(outputs, encoding) if own_loss or metrics else []
    if own_loss:
        encoding = _fitted_to_own_loss(own_loss, trials, encoding)
    else:
        _require_usual_outputs(outputs, encoding)
    whole_set = [name for name, metric in metrics.items() if _needs_whole_set(name, metric, trials)]
    if encoding.classes and (not own_loss or encoding.class_indices(trials[0][0]) is not None):
        metrics = {"accuracy": lambda outputs, labels: encoding.class_indices(outputs) == labels} | metrics
    elif encoding.classes and "accuracy" not in metrics:
        _log.warning(
            "model: its outputs are not a score for each of the %d classes, so there is no accuracy, and predict "
            "gives the outputs. If the labels are quantities, set data.task to regression.",
            len(encoding.classes),
        )
    # A pretrained model's activations are large, and so are the scores of every word at every token.
    largest = min(32 if network.pretrained else objective.evaluation_batch, config.local.micro_batch or 2**31)
    if (
        is_usual
        and network.backbone
        and network.backbone.head
        and "auc" not in (*config.eval.scores, *dict(config.stop.goals()))
    ):
        objective = TokenObjective(**vars(objective), backbone=network.backbone)
        fitting = _TOKENS_AT_ONCE // encoding.input_shape[0]
    else:
        fitting = 4 * _OUTPUTS_AT_ONCE * _TRIAL_EXAMPLES // max(trees.nbytes(outputs), 1)
    batch = int(np.clip(fitting, 1, largest))
    objective = replace(objective, encoding=encoding, metrics=metrics, whole_set=whole_set, evaluation_batch=batch)
    has_perplexity = (objective.predicts_tokens or encoding.text.alphabet) and encoding.classes and not own_loss
    can_score = () if objective.predicts_tokens else _possible_scores(encoding, outputs)
    if has_perplexity:
        can_score += ("perplexity",)
    return replace(objective, can_score=can_score)


def _possible_scores(encoding: Encoding, outputs: Any) -> tuple[str, ...]:
    """Return the built-in scores that suit these labels and outputs."""
    if encoding.are_targets(outputs):
        return ("c_index",) if encoding.labels.time_column else ("r2",)
    if jax.eval_shape(encoding.class_indices, outputs) is None:
        return ()
    classes = len(encoding.classes or ())
    scores = ("f1", "precision", "recall", "balanced_accuracy")
    if classes * np.prod(encoding.label_shape) > _MAX_RANKED:
        return scores
    return (*scores, "auc", "pr_auc", "brier") if classes == 2 else (*scores, "auc")


def with_scores(objective: Objective, config: Config) -> Objective:
    """Add the scores that the config asks for or stops at. The user's own metric wins a clash of names."""
    encoding, goals = objective.encoding, [goal.score for goal in config.stop.goals()]
    wanted = {name: config.stop.key_of(name) for name in goals} | dict.fromkeys(config.eval.scores, "eval.scores")
    for name in config.stop.metrics:
        if name not in objective.metrics:
            raise InputError(f"stop.metrics: the run has no metric {name!r}.{suggest(name, objective.metrics)}")
    for name, key in wanted.items():
        require_score(objective, name, key)
    is_two_class_table = (encoding.tabular.columns or encoding.text.column) and len(encoding.classes or ()) == 2
    names = ["perplexity", "c_index", *config.eval.scores, *goals]
    if is_two_class_table:
        names.insert(0, "auc")
    scores = [name for name in dict.fromkeys(names) if name in objective.can_score and name not in objective.metrics]
    return replace(objective, scores=scores)


def require_score(objective: Objective, name: str, key: str) -> None:
    """Refuse a score that this objective cannot give. `key` is the config key to blame."""
    if name in ("loss", *objective.metrics, *objective.can_score):
        return
    if objective.predicts_tokens:
        raise InputError(f"{key}: next_token has a loss, a perplexity and an accuracy, but no {name}")
    if not objective.can_score:
        raise InputError(f"{key}: the model's outputs are neither scores of classes nor targets, so there is no {name}")
    if objective.encoding.labels.time_column or name == "c_index":
        raise InputError(f"{key}: survival is scored by c_index and its loss, and nothing else has a c_index")
    if objective.encoding.classes is None:
        raise InputError(f"{key}: a regression has no {name}")
    if name == "r2":
        raise InputError(f"{key}: r2 is for a regression, but the labels are classes. See data.task.")
    if name != "auc" and len(objective.encoding.classes) != 2:
        raise InputError(f"{key}: {name} is for two classes. See data.positive.")
    raise InputError(f"{key}: {name} ranks at most {_MAX_RANKED:,} scores an example")


def _require_usual_outputs(outputs: Any, encoding: Encoding) -> None:
    shape, labels = getattr(outputs, "shape", None), (_TRIAL_EXAMPLES, *encoding.label_shape)
    if shape is None:
        raise InputError("model: must return one array, unless you give a loss of your own")
    if encoding.classes and (shape[:-1] != labels or shape[-1] < len(encoding.classes)):
        needed = (*labels[1:], len(encoding.classes))
        raise InputError(f"model: an output has shape {shape[1:]}, but the data's classes need {needed}")
    if not encoding.classes and np.prod(shape) != np.prod(labels):
        raise InputError(f"model: an output has shape {shape[1:]}, but a regression target has {labels[1:]}")


def _trials(outputs: Any, encoding: Encoding) -> list[tuple[Any, jax.Array]]:
    """Return two batches of random outputs and labels: one like probabilities, and one like logits."""
    rng, shape = np.random.default_rng(0), (_TRIAL_EXAMPLES, *encoding.label_shape)

    def trial(low: float, high: float) -> tuple[Any, Any]:
        def draw(like: Any) -> jax.Array:
            return jnp.asarray(rng.uniform(low, high, like.shape).astype(like.dtype))

        if encoding.labels.layout:
            return jax.tree.map(draw, (outputs, encoding.finish_labels(np.zeros(shape, np.uint8))))
        labels = (
            rng.permutation(np.prod(shape)) % len(encoding.classes)
            if encoding.classes
            else rng.uniform(low, high, shape)
        )
        return jax.tree.map(draw, outputs), jnp.asarray(labels.reshape(shape))

    return [trial(0.05, 0.95), trial(-2, 2)]


def _fitted_to_own_loss(loss: Measure, trials: list[tuple[Any, jax.Array]], encoding: Encoding) -> Encoding:
    """Check the user's loss, and return the encoding with the cutoff for a single output: a logit or a probability."""
    outputs, labels = trials[0]
    each = jax.jit(lambda outputs, labels: each_example(loss, outputs, labels))
    with as_input_error("model: the loss does not take the model's outputs and the labels"):
        each(outputs, labels)
    if encoding.classes and getattr(outputs, "shape", None) == (*labels.shape, len(encoding.classes)):
        # In a batch of one, a loss that expects one-hot labels would broadcast the class's index without a word.
        examples = len(encoding.classes) + 1
        batch = (jax.ShapeDtypeStruct((examples, *array.shape[1:]), array.dtype) for array in (outputs, labels))
        with as_input_error("model: the loss must take a batch of outputs and class indices, not one-hot labels"):
            jax.eval_shape(loss, *batch)
    if len(encoding.classes or ()) != 2 or getattr(outputs, "size", None) != labels.size:
        return encoding

    def loss_at(output: float, label: int) -> float:
        return float(each(jnp.full_like(outputs, output), jnp.full_like(labels, label))[0])

    # A logit below zero is a better answer for the first class than zero. For a probability it is none.
    is_logit = loss_at(-0.5, 0) < loss_at(0, 0) and np.isfinite([loss_at(-0.5, 1), loss_at(1.5, 0)]).all()
    return encoding.with_fields(cutoff=0.0 if is_logit else 0.5)


def _needs_whole_set(name: str, metric: Measure, trials: list[tuple[Any, jax.Array]]) -> bool:
    """Return whether a metric needs all examples at once, because it is no mean of values for each example."""

    @jax.jit
    def both_ways(outputs: Any, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Outputs of shape (n, 1) less labels of shape (n,) would broadcast, which they do not for one example.
        is_column = getattr(labels, "ndim", None) == 1 and getattr(outputs, "shape", ())[1:] == (1,)
        aligned = labels[:, None] if is_column else labels
        together = [jnp.mean(metric(outputs, given)) for given in (labels, aligned)]
        return each_example(metric, outputs, labels).mean(), jnp.array(together)

    with as_input_error(f"model.metrics: {name} does not take the model's outputs and the labels"):
        shape = np.shape(metric(*trials[0]))
    if shape and _TRIAL_EXAMPLES not in shape and np.prod(shape) % _TRIAL_EXAMPLES:
        raise InputError(
            f"model.metrics: {name} returns shape {shape}. It must give one number, or one for each example."
        )
    try:
        results = [both_ways(*trial) for trial in trials]
    except Exception:  # not JAX code, as scikit-learn's is not
        if shape:
            raise InputError(f"model.metrics: {name} must be JAX code, or else return one number") from None
        return True
    agreed = [
        np.isclose(one_by_one, together, 1e-2 if one_by_one.dtype.itemsize < 4 else 1e-4, 1e-6).any()
        for one_by_one, together in results
        if np.isfinite(together).any()
    ]
    return not shape and not (agreed and all(agreed))
