"""The defaults that depend on the method and the model."""

from typing import Any

from fedjax_ssp.config import SYNTHETIC_FLEET, Config, LocalConfig, flatten, given_keys, with_keys
from fedjax_ssp.methods import METHODS, BuiltIn
from fedjax_ssp.methods.fedavg import adaptive_defaults
from fedjax_ssp.models.defaults import model_defaults
from fedjax_ssp.privacy.differential import uses_dp_sgd
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup.conflicts import conflict_in
from fedjax_ssp.setup.idle_transform_keys import idle_transform_keys
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.transforms.sparse import USUAL_KEEP

_JOBS_IN_AVERAGE = 4
_RATE = "local.learning_rate"
# A method's default for each of these keys is dropped if the user gives the other key.
_GIVE_WAY_TO = {
    "method.offer_every": "method.max_extra_steps",  # which is for extra work that is saved up
    "method.whiten": "method.orthogonalise",  # the two were chosen together
    "method.balance": "fleet.concurrency",  # random turns are fair already
    "local.steps": "local.epochs",
}
_EXTRA_WORK = ("max_extra_steps", "offer_every")


def _is_built_in(config: Config, user_code: UserCode) -> bool:
    return user_code.method is None and config.method.name in METHODS


def recipe_of(config: Config, user_code: UserCode) -> BuiltIn | None:
    """Return the built-in method that the config names, or that the user's method is built on."""
    if _is_built_in(config, user_code):
        return METHODS[config.method.name]
    user_code.pace(config)  # refuses a factory that returns no `Method`
    return METHODS.get(user_code.method_factory(config)(config.method).built_on or "")


def method_defaults(config: Config, user_code: UserCode) -> dict[str, Any]:
    """Return the defaults that the method and the model bring, without those that the given keys rule out."""
    recipe = recipe_of(config, user_code)
    wanted = dict(recipe.defaults) if recipe else {}
    of_model = model_defaults(config, user_code.model)
    is_compressed = "none" not in (config.compression.upload, config.compression.download)
    if recipe and of_model:
        wanted |= recipe.for_compressed_transformers if is_compressed else recipe.for_transformers
    elif recipe and is_compressed:
        wanted |= recipe.when_compressed
    if recipe and config.fleet.availability:
        wanted |= recipe.when_devices_come_and_go
    if recipe and uses_dp_sgd(config) and not _asks_for_extra_work(config):
        wanted |= recipe.under_a_budget
    if not wanted and user_code.pace(config).rounds:
        wanted = adaptive_defaults(config.method.server_optimizer)
    if config.compression.upload == "sparse":
        wanted["compression.keep"] = USUAL_KEEP
    taken: dict[str, Any] = {}
    for key, value in _beside_own_optimizer(wanted | of_model, config, user_code).items():
        is_essential = recipe and key in recipe.essential
        if is_essential or not is_ruled_out(config, key, value, beside=taken, user_code=user_code):
            taken[key] = value
    if recipe and not _is_built_in(config, user_code):
        # An idle key is refused unless it is a default of `method.name`, which names no built-in method here.
        filled = with_keys(config, taken | given_keys(config))
        idle = idle_transform_keys(filled, user_code.pace(filled))
        return {key: value for key, value in taken.items() if key not in idle}
    return taken


def _beside_own_optimizer(wanted: dict[str, Any], config: Config, user_code: UserCode) -> dict[str, Any]:
    """Return the defaults without those that do not suit the optimiser that the user has chosen."""
    unwanted = []
    if config.model.trainer:
        unwanted += [key for key in wanted if key.startswith("local.") and key != "local.steps"]
    elif user_code.optimizer is not None:
        unwanted.append("local.optimizer")
        if not callable(user_code.optimizer):  # it has its rate already
            unwanted.append("local.learning_rate")
    elif given_keys(config).get("local.optimizer") == "sgd":
        unwanted.append("local.learning_rate")  # a default rate is for AdamW, and plain SGD would stand still
    return {key: value for key, value in wanted.items() if key not in unwanted}


def _asks_for_extra_work(config: Config) -> bool:
    return any(key in config.method.model_fields_set and getattr(config.method, key) for key in _EXTRA_WORK)


def is_ruled_out(
    config: Config, key: str, value: Any, beside: dict[str, Any] | None = None, user_code: UserCode | None = None
) -> bool:
    """Return whether the config's other keys, and the defaults `beside` it, leave no room for this value."""
    if value == flatten(Config())[key]:
        return False
    given = keys_with_values(config)
    if _GIVE_WAY_TO.get(key) in given:
        return True
    defaults = {name: default for name, default in (beside or {}).items() if name not in given}
    trial = with_keys(config, defaults | {key: value})
    method = (user_code or UserCode()).method_factory(trial)(trial.method)
    return conflict_in(trial, method, trial.method.name) is not None


def with_method_defaults(config: Config, user_code: UserCode, earlier: dict[str, Any] | None) -> Config:
    """Fill in the method's defaults. A resumed run keeps its method, and the values with which it began."""
    given = keys_with_values(config)
    if earlier and user_code.method is None and "method.name" not in given:
        config = _with_earlier_method(config, earlier["keys"].get("method.name"))
    defaults = method_defaults(config, user_code)
    usual_rate = defaults.pop(_RATE, None)
    if earlier and earlier["keys"].get("method.name") == (None if user_code.method else config.method.name):
        began_with = flatten(Config()) | earlier["keys"]
        recipe = recipe_of(config, user_code)
        kept = *defaults, *(recipe.keys_with_defaults if recipe else ()), *[_RATE] * bool(usual_rate)
        defaults = {key: began_with[key] for key in kept}
    if earlier and config.fleet.table:  # an older run may have recorded these beside its table
        defaults |= {key: earlier["keys"][key] for key in SYNTHETIC_FLEET if key in earlier["keys"]}
    config = with_keys(config, {key: value for key, value in defaults.items() if key not in given})
    if config.local.learning_rate != "auto" and (_RATE in given or _RATE in defaults):
        return config
    if _searches_for_rate(config, user_code):
        return with_keys(config, {_RATE: "auto"})
    if usual_rate or config.local.learning_rate == "auto":
        return with_keys(config, {_RATE: usual_rate or LocalConfig().learning_rate})
    return config


def _searches_for_rate(config: Config, user_code: UserCode) -> bool:
    """Return whether steering may raise the rate. It would undo a schedule, and large steps spoil trained weights."""
    model = config.model
    trains_given_weights = user_code.params is not None or model.start_from
    trains_pretrained = model.pretrained and (model.tuning == "full" or model.lora_rank)
    has_own_rate = config.local.schedule or not (user_code.optimizer is None or callable(user_code.optimizer))
    return bool(
        config.method.steer and not (trains_given_weights or trains_pretrained or has_own_rate or model.trainer)
    )


def keys_with_values(config: Config) -> list[str]:
    return [key for key, value in given_keys(config).items() if value is not None]


def _with_earlier_method(config: Config, name: str | None) -> Config:
    """Return the config with a resumed run's method, if that is built in. A folder must not name code to run."""
    return with_keys(config, {"method.name": name}) if name in METHODS else config


def automatic_keys(config: Config) -> list[str]:
    """Return the keys that are "auto", and so follow the devices' speeds."""
    return [f"method.{name}" for name in ("average", "offer_every") if getattr(config.method, name) == "auto"]


def spans_in_seconds(config: Config, slowest_job: int) -> dict[str, float]:
    """Return the spans of time that the config leaves to follow the slowest job, which is given in nanoseconds."""
    jobs = {}
    if config.method.average == "auto":
        jobs["method.average"] = _JOBS_IN_AVERAGE
    if config.eval.every is None:
        jobs["eval.every"] = 1
    return {key: min(count * slowest_job / NANOSECONDS, 1e12) for key, count in jobs.items()}
